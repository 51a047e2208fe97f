//! A graph as steps over numbered slots, with all worked out that does not depend on the values of its symbols.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use pelton_device::Load;
use pelton_ir::{Graph, ListOp, Node, NodeKind, Op, Result, Site, Symbol, TensorType, Type, ValueId};
use smallvec::SmallVec;

use super::order::{Task, is_symbolic};
use crate::ops;
use crate::ops::fused::FusedPlan;
use crate::view::View;

/// A filled tensor up to this size is made once, like a constant.
const LARGEST_KEPT_FILL_BYTES: usize = 256;
/// What a step costs, however small its tensors.
const STEP_NANOSECONDS: usize = 100;

pub(super) struct Schedule {
    /// A slot is used again once its value is dead, so that few are needed and they stay in cache.
    pub slot_count: usize,
    /// Their types are in the first stage.
    pub inputs: Vec<Definition>,
    pub stages: Vec<Stage>,
    pub outputs: Vec<Use>,
}

/// Steps that are bound together. Each stage but the last ends by measuring a size that the later ones need.
#[derive(Default)]
pub(super) struct Stage {
    pub steps: Vec<Instruction>,
    /// Each distinct type of its values; for a list, that of the items.
    pub types: Vec<TensorType>,
    pub symbolic_ops: Vec<Op>,
    pub regions: Vec<[Arc<Schedule>; 2]>,
    pub view_count: u32,
    /// The steps that are checked again when sizes are bound.
    pub symbolic_steps: Vec<usize>,
    /// The duration of the other steps, without their regions.
    pub nanoseconds: usize,
}

pub(super) struct Instruction {
    pub work: Work,
    pub operands: SmallVec<[Use; 3]>,
    pub results: SmallVec<[Definition; 1]>,
    /// For a view, its number among the stage's views.
    pub viewing: Option<u32>,
    /// For a fused operation, from the first time that it ran.
    pub plan: OnceLock<FusedPlan>,
    pub site: Option<Site>,
}

/// Numbers are positions in the stage's tables.
pub(super) enum Work {
    Op(Op),
    SymbolicOp(usize),
    Constant(View),
    /// For the operation called `name`, along an axis of the type `indexed`.
    CheckIndices {
        name: &'static str,
        indexed: u32,
        axis: usize,
    },
    Commit,
    Cond(usize),
    Loop(usize),
    List(ListOp),
    Measure(Symbol),
    Callback(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Use {
    pub slot: u32,
    pub ty: u32,
    /// Whether no later step reads the value.
    pub is_last: bool,
    /// Whether, besides, this step reads it only once.
    pub is_donated: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Definition {
    /// None if nothing reads the value.
    pub slot: Option<u32>,
    pub ty: u32,
    pub is_list: bool,
}

impl Schedule {
    pub fn new(graph: &Graph, tasks: &[Task<'_>]) -> Result<Arc<Self>> {
        let mut values = vec![Life::default(); graph.value_count()];
        let reads = tasks.iter().flat_map(|task| task.reads()).chain(graph.outputs());
        reads.for_each(|value| values[value.index()].reads_left += 1);
        let (stage, known_types) = Default::default();
        let mut builder = Builder { graph, values, free_slots: Vec::new(), slot_count: 0, stage, known_types };

        let inputs = graph.inputs().iter().map(|&input| builder.define(input)).collect();
        let mut stages = Vec::new();
        for &task in tasks {
            builder.push(task)?;
            if matches!(task, Task::Run(Node { kind: NodeKind::Measure(_), .. })) {
                stages.push(std::mem::take(&mut builder.stage));
                builder.known_types.clear();
            }
        }
        let outputs = builder.read(graph.outputs()).into_vec();
        stages.push(builder.stage);
        Ok(Arc::new(Self { slot_count: builder.slot_count as usize, inputs, stages, outputs }))
    }

    pub fn for_each_constant(&self, visit: &dyn Fn(&View)) {
        for stage in &self.stages {
            stage.steps.iter().for_each(|step| {
                if let Work::Constant(view) = &step.work {
                    visit(view)
                }
            });
            stage.regions.iter().flatten().for_each(|region| region.for_each_constant(visit));
        }
    }
}

impl Instruction {
    /// The types of the operands and of the results.
    pub fn types<'a>(&self, table: &'a [TensorType]) -> [SmallVec<[&'a TensorType; 8]>; 2] {
        [
            self.operands.iter().map(|operand| &table[operand.ty as usize]).collect(),
            self.results.iter().map(|result| &table[result.ty as usize]).collect(),
        ]
    }

    /// Without its regions.
    pub fn nanoseconds(&self, types: &[TensorType], symbolic_ops: &[Op]) -> usize {
        let [operands, results] = self.types(types);
        let load = match &self.work {
            Work::Op(op) => Load::of(op, &operands, results),
            Work::SymbolicOp(op) => Load::of(&symbolic_ops[*op], &operands, results),
            Work::List(ListOp::Stack(_)) => Load::of(&Op::Copy, &results, results.iter().copied()),
            Work::Loop(_) | Work::Measure(_) | Work::Callback(_) => return usize::MAX,
            _ => Load::default(),
        };
        load.nanoseconds.saturating_add(STEP_NANOSECONDS)
    }
}

#[derive(Clone, Default)]
struct Life {
    slot: u32,
    reads_left: usize,
}

struct Builder<'a> {
    graph: &'a Graph,
    values: Vec<Life>,
    free_slots: Vec<u32>,
    slot_count: u32,
    stage: Stage,
    known_types: HashMap<&'a TensorType, u32>,
}

impl Builder<'_> {
    fn push(&mut self, task: Task<'_>) -> Result<()> {
        let work = match task {
            Task::Run(node) => self.work(&node.kind)?,
            Task::CheckIndices { node, axis } => {
                Work::CheckIndices { name: node.kind.name(), indexed: self.type_of(node.inputs[0]), axis }
            }
            Task::Commit => Work::Commit,
        };
        let operands = self.read(task.reads());
        let results = task.writes().iter().map(|&value| self.define(value)).collect();
        let stage = &mut self.stage;
        let is_view = matches!(task, Task::Run(Node { kind: NodeKind::Op(op), .. }) if op.is_view());
        let site = if let Task::Run(node) = task { node.site.clone() } else { None };
        let (viewing, plan) = (is_view.then_some(stage.view_count), OnceLock::new());
        let step = Instruction { work, operands, results, viewing, plan, site };
        stage.view_count += u32::from(is_view);
        if matches!(task, Task::Run(node) if is_symbolic(self.graph, node)) {
            stage.symbolic_steps.push(stage.steps.len());
        } else {
            stage.nanoseconds = stage.nanoseconds.saturating_add(step.nanoseconds(&stage.types, &[]));
        }
        stage.steps.push(step);
        Ok(())
    }

    fn work(&mut self, kind: &NodeKind) -> Result<Work> {
        let constant = |op, ty| {
            let view = ops::run(op, &[], &[ty])?.remove(0);
            view.expect_reuse();
            Ok(Work::Constant(view))
        };
        Ok(match kind {
            NodeKind::Op(op) if op.symbolic_size().is_some() => {
                Work::SymbolicOp(append(&mut self.stage.symbolic_ops, op.clone()))
            }
            NodeKind::Op(op @ Op::Constant(literal)) => return constant(op, literal.ty()),
            NodeKind::Op(op @ Op::Full { ty, .. }) if ty.known_bytes() <= LARGEST_KEPT_FILL_BYTES => {
                return constant(op, ty);
            }
            NodeKind::Op(op) => Work::Op(op.clone()),
            NodeKind::Cond { if_true, if_false } => Work::Cond(self.regions(if_true, if_false)?),
            NodeKind::Loop { condition, body } => Work::Loop(self.regions(condition, body)?),
            NodeKind::List(op) => Work::List(op.clone()),
            NodeKind::Measure(symbol) => Work::Measure(symbol.clone()),
            NodeKind::Callback { function, .. } => Work::Callback(*function),
        })
    }

    fn regions(&mut self, first: &Graph, second: &Graph) -> Result<usize> {
        let schedule = |region| Schedule::new(region, &Task::all_of(region));
        Ok(append(&mut self.stage.regions, [schedule(first)?, schedule(second)?]))
    }

    fn read(&mut self, values: &[ValueId]) -> SmallVec<[Use; 3]> {
        let mut uses = SmallVec::<[Use; 3]>::with_capacity(values.len());
        for &value in values {
            let Life { slot, reads_left } = self.values[value.index()];
            uses.push(Use { slot, ty: self.type_of(value), is_last: false, is_donated: reads_left == 1 });
        }
        for (value, Use { slot, is_last, .. }) in values.iter().zip(&mut uses) {
            self.values[value.index()].reads_left -= 1;
            *is_last = self.values[value.index()].reads_left == 0;
            self.free_slots.extend(is_last.then_some(*slot));
        }
        uses
    }

    fn define(&mut self, value: ValueId) -> Definition {
        let life = &mut self.values[value.index()];
        let slot = (life.reads_left > 0).then(|| {
            life.slot = self.free_slots.pop().unwrap_or(self.slot_count);
            self.slot_count = self.slot_count.max(life.slot + 1);
            life.slot
        });
        Definition { slot, ty: self.type_of(value), is_list: matches!(self.graph.type_of(value), Type::List(_)) }
    }

    fn type_of(&mut self, value: ValueId) -> u32 {
        let (Type::Tensor(ty) | Type::List(ty)) = self.graph.type_of(value);
        *self.known_types.entry(ty).or_insert_with(|| append(&mut self.stage.types, ty.clone()) as u32)
    }
}

/// Gives the item's position.
fn append<T>(table: &mut Vec<T>, item: T) -> usize {
    table.push(item);
    table.len() - 1
}
