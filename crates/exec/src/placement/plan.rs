//! Makes a schedule of a graph's partition among devices, and adds the copies between them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pelton_compiler::{Devices, Part, Partition, partition};
use pelton_device::Value;
use pelton_ir::{Error, Few, Graph, NodeKind, Op, Result, ValueId, error};

use super::run::{Divided, Finale, Kernel, Place, Segment};
use super::{HOST, Report, Team, count};
use crate::order::is_symbolic;
use crate::{Draft, Schedule, Variable, Work};

pub(super) struct Planner<'a> {
    pub team: &'a Arc<Team>,
    pub report: Report,
}

impl Planner<'_> {
    /// Takes the device of each input, the first choice of each node, and the device of each output. Nothing runs after
    /// a graph that `is_whole`, unlike a region.
    pub fn plan(
        &mut self,
        graph: &Graph,
        inputs: &[usize],
        wanted: &[Option<usize>],
        outputs: &[usize],
        is_whole: bool,
    ) -> Result<Arc<Schedule<Divided>>> {
        let (team, is_operation) = (self.team, self.team.is_operation);
        let devices = Devices {
            supports: &|device, node| team.members[device].device.supports(node),
            fallbacks: &team.fallbacks,
            host: HOST,
            refusal: &|device, node| refusal(team, device, node),
        };
        let Partition { graph, parts } = partition(graph, &devices, wanted)?;
        let (lasting, homes, drafts) = (inputs.len(), HashMap::new(), Vec::new());
        let mut plan = Drafting { team, graph: &graph, variable_count: 0, lasting, homes, drafts };
        let inputs: Vec<_> = graph.inputs().iter().zip(inputs).map(|(&input, &on)| plan.define(input, on)).collect();
        let (last, returned) = (parts.len().saturating_sub(1), graph.outputs());
        for (position, part) in parts.into_iter().enumerate() {
            match part {
                Part::Segment { device, graph, inputs: operands, outputs } => {
                    let (member, symbols) = (&team.members[device], graph.free_symbols());
                    let origin = |operand: &ValueId| {
                        let number = plan.homes[operand].iter().find(|(home, _)| *home == device)?.1.number;
                        (number < inputs.len() && !returned.contains(operand)).then_some(number)
                    };
                    let finale = (is_whole && position == last && !member.device.is_host())
                        .then(|| Finale { origins: operands.iter().map(origin).collect(), is_operation });
                    count(&graph, &member.name, &mut self.report);
                    let program = member.device.compile(Arc::new(graph))?;
                    let segment = Kernel::Segment(Segment { program, symbols, finale, recent: Mutex::default() });
                    plan.push(Work::Kernel(segment), true, device, &operands, &outputs);
                }
                Part::Single { device, node } => {
                    let work = if let NodeKind::Op(Op::Constant(literal)) = &node.kind {
                        let buffer = team.members[device].device.upload(literal.ty(), literal.bytes())?;
                        plan.lasting += 1;
                        Work::Kernel(Kernel::Constant(Value { ty: literal.ty().clone(), buffer }))
                    } else if let NodeKind::Callback { function, .. } = node.kind {
                        Work::Kernel(Kernel::Collective(function))
                    } else {
                        Work::control(&node.kind, |region| self.region(region, device))?
                    };
                    plan.push(work, is_symbolic(&graph, &node), device, &node.inputs, &node.outputs);
                }
            }
        }
        let outputs: Vec<_> = graph.outputs().iter().zip(outputs).map(|(&output, &on)| plan.on(output, on)).collect();
        Ok(Schedule::new(plan.variable_count, &inputs, plan.drafts, &outputs))
    }

    /// Plans a graph that is wholly meant for one device.
    pub fn region(&mut self, graph: &Graph, device: usize) -> Result<Arc<Schedule<Divided>>> {
        let [inputs, outputs] = [graph.inputs(), graph.outputs()].map(|values| vec![device; values.len()]);
        self.plan(graph, &inputs, &vec![Some(device); graph.nodes().len()], &outputs, false)
    }
}

fn refusal(team: &Team, first: usize, node: &Graph) -> Error {
    let mut names = vec![team.members[first].name.as_str()];
    names
        .extend(team.fallbacks.iter().filter(|&&other| other != first).map(|&other| team.members[other].name.as_str()));
    let operands: Vec<_> = node.inputs().iter().map(|&input| node.type_of(input).to_string()).collect();
    error!(
        Unsupported,
        "{} of ({}) is not supported on {}; to run it on the CPU, use `with pelton.providers.fallback(\"cpu\"):`, or \
         list \"cpu\" among a session's providers",
        node.nodes()[0].kind.name(),
        operands.join(", "),
        names.join(" or ")
    )
}

/// The instructions so far. Each of their variables is one value of the graph on one device.
struct Drafting<'a> {
    team: &'a Arc<Team>,
    graph: &'a Graph,
    variable_count: usize,
    /// This many of the first variables are inputs and constants, which tend to be the same run after run.
    lasting: usize,
    /// The devices that have each value, with its variable there. The first device is the one that made it.
    homes: HashMap<ValueId, Vec<(usize, Variable<'a>)>>,
    drafts: Vec<Draft<'a, Divided>>,
}

impl<'a> Drafting<'a> {
    fn define(&mut self, value: ValueId, device: usize) -> Variable<'a> {
        let variable = Variable { number: self.variable_count, ty: self.graph.type_of(value) };
        self.variable_count += 1;
        self.homes.entry(value).or_default().push((device, variable));
        variable
    }

    /// The value on the device. A copy is added if it is not there yet.
    fn on(&mut self, value: ValueId, device: usize) -> Variable<'a> {
        let homes = &self.homes[&value];
        if let Some(&(_, variable)) = homes.iter().find(|(home, _)| *home == device) {
            return variable;
        }
        let (from, source) = homes[0];
        let work = Work::Kernel(Kernel::Copy { from, latest: (source.number < self.lasting).then(Mutex::default) });
        let (copy, place) = (self.define(value, device), Place::new(self.team, device));
        let [reads, writes] = [source, copy].map(|variable| Few::from_slice(&[variable]));
        self.drafts.push(Draft { work, place, reads, writes, needs_binding: false });
        copy
    }

    fn push(
        &mut self,
        work: Work<Divided>,
        needs_binding: bool,
        device: usize,
        inputs: &[ValueId],
        outputs: &[ValueId],
    ) {
        let reads = inputs.iter().map(|&input| self.on(input, device)).collect();
        let writes = outputs.iter().map(|&output| self.define(output, device)).collect();
        self.drafts.push(Draft { work, place: Place::new(self.team, device), reads, writes, needs_binding });
    }
}
