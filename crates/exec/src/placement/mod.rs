//! Runs a graph on several devices. Each device compiles its segments, which are runs of nodes without control flow.
//! Copies, control flow and symbolic sizes are handled here, so that a plugin needs to know nothing of them.

mod plan;
mod run;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Device, DeviceHandle, Host, Program, Value, transfer};
use pelton_ir::{Bindings, Graph, Result};

use self::plan::Planner;
use self::run::{Divided, upload};
use crate::{Binding, Schedule};

/// Where a graph's values are, and where its nodes should run.
pub struct Placement<'a> {
    pub inputs: &'a [DeviceHandle],
    pub outputs: &'a [DeviceHandle],
    /// The first choice of each node, which holds for its regions too. A node on "anywhere" follows its readers.
    pub nodes: &'a [DeviceHandle],
    /// In order of priority, the devices that get what a first choice does not support.
    pub fallbacks: &'a [DeviceHandle],
    /// Whether the graph is one eager operation. Its result may then be a view of shared memory, and it may not be the
    /// last to read what a session was donated.
    pub is_operation: bool,
}

/// By the name of a device, how many operations of each name it runs.
pub type Report = BTreeMap<String, BTreeMap<&'static str, usize>>;

pub struct Placed {
    pub program: Arc<dyn Program>,
    pub report: Report,
}

/// `host` is the CPU, which supports every node. A graph that stays on the CPU is compiled whole.
pub fn compile(graph: &Arc<Graph>, placement: &Placement<'_>, host: &DeviceHandle) -> Result<Placed> {
    let Placement { inputs, outputs, nodes, fallbacks, is_operation } = *placement;
    if inputs.iter().chain(outputs).chain(nodes).all(|device| device.is_host()) {
        let (device, mut report) = (nodes.first().unwrap_or(host), Report::new());
        count(graph, device.name(), &mut report);
        return Ok(Placed { program: device.compile(graph.clone())?, report });
    }
    let mut handles = vec![host];
    let [inputs, outputs, firsts, fallbacks] = [inputs, outputs, nodes, fallbacks].map(|devices| {
        let number = |device| {
            handles.iter().position(|&known| known == device).unwrap_or_else(|| {
                handles.push(device);
                handles.len() - 1
            })
        };
        devices.iter().map(number).collect::<Vec<_>>()
    });
    let members = handles.iter().map(|handle| Member { name: handle.name().into(), device: handle.device() }).collect();
    let team = Arc::new(Team { members, fallbacks, is_operation });
    let wanted: Vec<_> = nodes.iter().zip(firsts).map(|(node, first)| (!node.is_anywhere()).then_some(first)).collect();
    let mut planner = Planner { team: &team, report: Report::new() };
    let (schedule, report) = (planner.plan(graph, &inputs, &wanted, &outputs, true)?, planner.report);
    let outputs = outputs.into_iter().map(|at| if handles[at].is_host() { HOST } else { at }).collect();
    Ok(Placed { report, program: Arc::new(DividedProgram { team, schedule, inputs, outputs }) })
}

fn count(graph: &Graph, device: &str, report: &mut Report) {
    for node in graph.nodes() {
        node.kind.regions().for_each(|region| count(region, device, report));
        // A node without operands is data, wherever it is made, so it does not count as an operation.
        if !node.inputs.is_empty() {
            *report.entry(device.into()).or_default().entry(node.kind.name()).or_default() += 1;
        }
    }
}

/// The devices of a program. Everything else names a device by its position here.
struct Team {
    members: Vec<Member>,
    fallbacks: Vec<usize>,
    is_operation: bool,
}

const HOST: usize = 0;

struct Member {
    name: String,
    device: Arc<dyn Device>,
}

struct DividedProgram {
    team: Arc<Team>,
    schedule: Arc<Schedule<Divided>>,
    /// The device of each input, and of each output.
    inputs: Vec<usize>,
    outputs: Arc<[usize]>,
}

impl Program for DividedProgram {
    fn text(&self) -> String {
        text::describe(&self.schedule, &|input| &self.team.members[self.inputs[input]].name)
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        let (team, outputs) = (self.team.clone(), self.outputs.clone());
        Ok(Arc::new(Bound { binding: Binding::new(&self.schedule, bindings)?, team, outputs }))
    }
}

struct Bound {
    binding: Binding<Divided>,
    team: Arc<Team>,
    outputs: Arc<[usize]>,
}

impl BoundProgram for Bound {
    fn nanoseconds(&self) -> usize {
        usize::MAX
    }

    /// Prepares the segments that surely run, and whose sizes are known before the run.
    fn prepare(&self) -> Result<()> {
        self.binding.steps.iter().flat_map(|step| &step.kernel).try_for_each(|segment| segment.prepare())
    }

    fn finish(&self) -> Result<()> {
        self.team.members.iter().try_for_each(|member| member.device.finish())
    }

    /// Only the last segment may write over inputs, so no failure can cost any of them.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let types = self.binding.schedule.inputs.iter().map(|&input| self.binding.sizes.type_of(input));
        let values: Vec<_> =
            types.zip(&*inputs).map(|(ty, buffer)| Value { ty: ty.clone(), buffer: buffer.clone() }).collect();
        let outputs = Divided::keeping(inputs, |divided| crate::run(divided, &self.binding, values.into_iter(), host));
        // A result must not be memory that another library can change.
        let unshared = |(value, &at): (Value, &usize)| {
            let device = &*self.team.members[at].device;
            match value.buffer.is_shared() {
                true if at == HOST => upload(&value.ty, &transfer::read(&value, device)?, device),
                true if !self.team.is_operation => {
                    Ok(Value { buffer: transfer::copy(&value, device, device)?, ..value })
                }
                _ => Ok(value),
            }
        };
        outputs?.into_iter().zip(&*self.outputs).map(unshared).collect()
    }
}
