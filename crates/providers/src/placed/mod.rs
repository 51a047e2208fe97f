//! A graph on several devices. Each compiles its segments; copies, control flow and symbolic sizes are handled here, so
//! that a plugin needs to know nothing of them.

mod plan;
mod run;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Device, DeviceHandle, Host, Program, Value};
use pelton_ir::{Bindings, Graph, Result, bail};

use self::plan::{PlacedGraph, Planner};
use self::run::{Item, PlacedRun};

/// Where a graph's values are, and where its nodes should run.
pub struct Placement<'a> {
    pub inputs: &'a [DeviceHandle],
    pub outputs: &'a [DeviceHandle],
    /// The first choice of each node, which holds for its regions too. "Anywhere" follows the node's readers.
    pub nodes: &'a [DeviceHandle],
    /// In order of priority, the devices that get what a first choice does not support.
    pub fallbacks: &'a [DeviceHandle],
}

/// By the name of a device, how many operations of each name it has.
pub type Report = BTreeMap<String, BTreeMap<&'static str, usize>>;

pub struct Placed {
    pub program: Arc<dyn Program>,
    pub report: Report,
}

pub fn compile(graph: &Arc<Graph>, placement: &Placement<'_>) -> Result<Placed> {
    let Placement { inputs, outputs, nodes, fallbacks } = *placement;
    let host = pelton_cpu::host()?;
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
    let team = Arc::new(Team { members, fallbacks });
    let wanted: Vec<_> = nodes.iter().zip(firsts).map(|(node, first)| (!node.is_anywhere()).then_some(first)).collect();
    let mut planner = Planner { team: &team, report: Report::new() };
    let plan = Arc::new(planner.plan(graph, &inputs, &wanted, &outputs)?);
    Ok(Placed { report: planner.report, program: Arc::new(Divided { team, plan, bindings: Bindings::new() }) })
}

fn count(graph: &Graph, device: &str, report: &mut Report) {
    for node in graph.nodes() {
        node.kind.regions().for_each(|region| count(region, device, report));
        // What depends on nothing is data, wherever it is made.
        if !node.inputs.is_empty() {
            *report.entry(device.into()).or_default().entry(node.kind.name()).or_default() += 1;
        }
    }
}

/// The devices of a program, by number.
struct Team {
    members: Vec<Member>,
    fallbacks: Vec<usize>,
}

const HOST: usize = 0;

struct Member {
    name: String,
    device: Arc<dyn Device>,
}

struct Divided {
    team: Arc<Team>,
    plan: Arc<PlacedGraph>,
    bindings: Bindings,
}

impl Program for Divided {
    fn text(&self) -> String {
        text::describe(&self.plan, &self.team)
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        self.plan.first_segments().try_for_each(|segment| segment.bind(bindings).map(drop))?;
        Ok(Arc::new(Self { team: self.team.clone(), plan: self.plan.clone(), bindings: bindings.clone() }))
    }
}

impl BoundProgram for Divided {
    fn nanoseconds(&self) -> usize {
        usize::MAX
    }

    fn prepare(&self) -> Result<()> {
        self.plan.first_segments().try_for_each(|segment| segment.bind(&self.bindings)?.prepare())
    }

    fn finish(&self) -> Result<()> {
        self.team.members.iter().try_for_each(|member| member.device.finish())
    }

    /// It only borrows the inputs, so no failure can cost any of them.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let graph = &self.plan.graph;
        let item = |(&input, buffer): (_, &Arc<dyn Buffer>)| {
            Ok(Item::Tensor(Value { ty: graph.type_of(input).tensor()?.bind(&self.bindings), buffer: buffer.clone() }))
        };
        let items = graph.inputs().iter().zip(&*inputs).map(item).collect::<Result<_>>()?;
        let outputs = PlacedRun { team: &self.team, host }.plan(&self.plan, items, &self.bindings)?;
        let result = |output| match output {
            Item::Tensor(value) if value.buffer.is_shared() => run::unshared(&value, &self.team),
            Item::Tensor(value) => Ok(value),
            Item::List(_) => bail!(Unsupported, "a program can return only tensors, not a list"),
        };
        outputs.into_iter().map(result).collect()
    }
}
