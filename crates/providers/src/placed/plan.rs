//! A partition as steps over slots, each of which holds one value on one device, with the copies between them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use pelton_compiler::{Devices, Part, Partition, partition};
use pelton_device::{BoundProgram, Buffer, Program, Value};
use pelton_ir::{Bindings, Error, Graph, ListOp, Node, NodeKind, Op, Result, Symbol, TensorType, Type, ValueId, error};
use pelton_runtime::sync::lock;

use super::{HOST, Report, Team, count};

const MOST_BINDINGS: usize = 32;

pub(super) struct PlacedGraph {
    pub graph: Graph,
    /// The value and the device of each. The inputs come first.
    pub slots: Vec<(ValueId, usize)>,
    pub steps: Vec<PlacedStep>,
    pub outputs: Vec<usize>,
}

pub(super) struct PlacedStep {
    pub work: Work,
    pub device: usize,
    pub operands: Vec<usize>,
    pub results: Vec<usize>,
    /// The slots that nothing reads after this step.
    pub spent: Vec<usize>,
}

pub(super) enum Work {
    Segment(Segment),
    Constant(Value),
    /// Weights and constants are the same run after run, so the latest copy of an input or a constant is kept.
    Copy {
        from: usize,
        latest: Option<Mutex<Option<Replica>>>,
    },
    Cond(Box<[PlacedGraph; 2]>),
    Loop(Box<[PlacedGraph; 2]>),
    /// With the type of its result, or of that one's items.
    List(ListOp, TensorType, Stacker),
    Measure(Symbol),
}

/// A source and its copy. The weak reference also keeps the source from being donated and overwritten.
pub(super) type Replica = (Weak<dyn Buffer>, Arc<dyn Buffer>);

/// The plan that last stacked a list, and the type that it gives.
pub(super) type Stacker = Mutex<Option<(TensorType, Arc<PlacedGraph>)>>;

pub(super) struct Segment {
    pub program: Arc<dyn Program>,
    symbols: BTreeSet<Symbol>,
    recent: Mutex<VecDeque<(Bindings, Arc<dyn BoundProgram>)>>,
}

impl Segment {
    /// Sizes that it does not use cost it no new program.
    pub fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        let mut own = bindings.clone();
        own.retain(|symbol, _| self.symbols.contains(symbol));
        let mut recent = lock(&self.recent);
        if let Some((_, bound)) = recent.iter().find(|(known, _)| *known == own) {
            return Ok(bound.clone());
        }
        let bound = self.program.bind(&own)?;
        recent.truncate(MOST_BINDINGS - 1);
        recent.push_front((own, bound.clone()));
        Ok(bound)
    }
}

impl PlacedGraph {
    /// Those that surely run, and whose sizes are known before the run.
    pub fn first_segments(&self) -> impl Iterator<Item = &Segment> {
        let steps = self.steps.iter().take_while(|step| !matches!(step.work, Work::Measure(_)));
        steps.filter_map(|step| if let Work::Segment(segment) = &step.work { Some(segment) } else { None })
    }
}

pub(super) struct Planner<'a> {
    pub team: &'a Team,
    pub report: Report,
}

impl Planner<'_> {
    pub fn plan(
        &mut self,
        graph: &Graph,
        inputs: &[usize],
        wanted: &[Option<usize>],
        outputs: &[usize],
    ) -> Result<PlacedGraph> {
        let team = self.team;
        let devices = Devices {
            supports: &|device, node| team.members[device].device.supports(node),
            fallbacks: &team.fallbacks,
            host: HOST,
            refusal: &|device, node| refusal(team, device, node),
        };
        let Partition { graph, parts } = partition(graph, &devices, wanted)?;
        let mut slots = Slots::default();
        graph.inputs().iter().zip(inputs).for_each(|(&input, &device)| _ = slots.define(input, device));
        slots.lasting = inputs.len();
        for part in parts {
            match part {
                Part::Segment { device, graph, inputs, outputs } => {
                    let (member, symbols) = (&team.members[device], graph.free_symbols());
                    count(&graph, &member.name, &mut self.report);
                    let program = member.device.compile(Arc::new(graph))?;
                    let segment = Segment { program, symbols, recent: Mutex::default() };
                    slots.push(Work::Segment(segment), device, &inputs, &outputs);
                }
                Part::Single { device, node } => {
                    let work = self.single(&graph, &node, device)?;
                    let is_constant = matches!(work, Work::Constant(_));
                    slots.push(work, device, &node.inputs, &node.outputs);
                    slots.lasting += usize::from(is_constant);
                }
            }
        }
        let outputs = graph.outputs().iter().zip(outputs).map(|(&output, &device)| slots.on(output, device)).collect();
        Ok(slots.finish(graph, outputs))
    }

    /// For a graph that is wholly meant for one device.
    pub fn region(&mut self, graph: &Graph, device: usize) -> Result<PlacedGraph> {
        let [inputs, outputs] = [graph.inputs(), graph.outputs()].map(|values| vec![device; values.len()]);
        self.plan(graph, &inputs, &vec![Some(device); graph.nodes().len()], &outputs)
    }

    fn single(&mut self, graph: &Graph, node: &Node, device: usize) -> Result<Work> {
        let mut both =
            |first, second| Ok::<_, Error>(Box::new([self.region(first, device)?, self.region(second, device)?]));
        Ok(match &node.kind {
            NodeKind::Cond { if_true, if_false } => Work::Cond(both(if_true, if_false)?),
            NodeKind::Loop { condition, body } => Work::Loop(both(condition, body)?),
            NodeKind::List(op) => {
                let (Type::Tensor(ty) | Type::List(ty)) = graph.type_of(node.outputs[0]);
                Work::List(op.clone(), ty.clone(), Mutex::default())
            }
            NodeKind::Measure(symbol) => Work::Measure(symbol.clone()),
            NodeKind::Op(Op::Constant(literal)) => {
                let buffer = self.team.members[device].device.upload(literal.ty(), literal.bytes())?;
                Work::Constant(Value { ty: literal.ty().clone(), buffer })
            }
            NodeKind::Op(_) | NodeKind::Callback { .. } => unreachable!("these are in segments"),
        })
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

#[derive(Default)]
struct Slots {
    slots: Vec<(ValueId, usize)>,
    /// The slots of each value, of which the first is where it was made.
    of_value: HashMap<ValueId, Vec<usize>>,
    /// So many of the first slots are inputs and constants.
    lasting: usize,
    steps: Vec<PlacedStep>,
}

impl Slots {
    fn define(&mut self, value: ValueId, device: usize) -> usize {
        self.of_value.entry(value).or_default().push(self.slots.len());
        self.slots.push((value, device));
        self.slots.len() - 1
    }

    /// Adds a copy if the value is not there yet.
    fn on(&mut self, value: ValueId, device: usize) -> usize {
        let known = &self.of_value[&value];
        if let Some(&slot) = known.iter().find(|&&slot| self.slots[slot].1 == device) {
            return slot;
        }
        let source = known[0];
        let work = Work::Copy { from: self.slots[source].1, latest: (source < self.lasting).then(Mutex::default) };
        let slot = self.define(value, device);
        self.steps.push(PlacedStep { work, device, operands: vec![source], results: vec![slot], spent: Vec::new() });
        slot
    }

    fn push(&mut self, work: Work, device: usize, inputs: &[ValueId], outputs: &[ValueId]) {
        let operands = inputs.iter().map(|&input| self.on(input, device)).collect();
        let results = outputs.iter().map(|&output| self.define(output, device)).collect();
        self.steps.push(PlacedStep { work, device, operands, results, spent: Vec::new() });
    }

    fn finish(mut self, graph: Graph, outputs: Vec<usize>) -> PlacedGraph {
        let mut is_needed = vec![false; self.slots.len()];
        outputs.iter().for_each(|&slot| is_needed[slot] = true);
        for step in self.steps.iter_mut().rev() {
            step.spent = step.operands.clone();
            step.spent.retain(|&slot| !std::mem::replace(&mut is_needed[slot], true));
        }
        PlacedGraph { graph, slots: self.slots, steps: self.steps, outputs }
    }
}
