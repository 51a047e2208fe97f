//! A graph as instructions over numbered slots, with everything worked out that does not depend on its sizes.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::Load;
use pelton_ir::{Few, Graph, ListOp, NodeKind, Op, Result, Symbol, TensorType, Type, ValueId};
use smallvec::SmallVec;

use crate::Backend;

/// What an instruction costs, however small its tensors are.
const STEP_NANOSECONDS: usize = 100;

pub struct Schedule<B: Backend> {
    /// A slot holds one value, and is used again once that is dead, so that few are needed and they stay in cache.
    pub(crate) slot_count: usize,
    /// The types of the inputs are in the table of the first stage.
    pub(crate) inputs: Vec<Definition>,
    pub(crate) stages: Vec<Stage<B>>,
    pub(crate) outputs: Vec<Use>,
}

/// Instructions that are bound together. Each stage but the last ends by measuring a size that the later ones need.
pub(crate) struct Stage<B: Backend> {
    pub steps: Vec<Instruction<B>>,
    /// Each distinct type of the stage's values. A list counts as the type of its items.
    pub types: Vec<TensorType>,
    /// The positions of the instructions that are prepared again for each set of sizes.
    pub steps_to_bind: Vec<usize>,
    /// The duration of all other instructions.
    pub nanoseconds: usize,
}

pub struct Instruction<B: Backend> {
    pub work: Work<B>,
    pub place: B::Place,
    pub operands: SmallVec<[Use; 3]>,
    pub results: SmallVec<[Definition; 1]>,
}

/// What an instruction does. All but a kernel mean the same as the [`NodeKind`] of that name.
pub enum Work<B: Backend> {
    Kernel(B::Kernel),
    Cond([Arc<Schedule<B>>; 2]),
    Loop([Arc<Schedule<B>>; 2]),
    List(ListOp),
    Measure(Symbol),
}

/// An operand of an instruction.
#[derive(Clone, Copy)]
pub struct Use {
    pub(crate) slot: u32,
    /// A position in the stage's table of types.
    pub(crate) ty: u32,
    /// Whether no later operand or instruction reads the value.
    pub(crate) is_last: bool,
    /// Whether the instruction may write over the value: this is its last use, and the instruction's only one.
    pub is_donated: bool,
}

/// A result of an instruction, or an input of a schedule.
#[derive(Clone, Copy)]
pub struct Definition {
    /// There is no slot if nothing reads the value.
    pub slot: Option<u32>,
    pub(crate) ty: u32,
    pub(crate) is_list: bool,
}

/// A value that has not been given a slot yet.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    pub number: usize,
    pub ty: &'a Type,
}

impl<'a> Variable<'a> {
    /// Values of a graph, under the numbers that they have there.
    pub fn all_of(graph: &'a Graph, values: &[ValueId]) -> Few<Self> {
        values.iter().map(|&value| Self { number: value.index(), ty: graph.type_of(value) }).collect()
    }
}

/// An instruction whose values have not been given slots yet.
pub struct Draft<'a, B: Backend> {
    pub work: Work<B>,
    pub place: B::Place,
    pub reads: Few<Variable<'a>>,
    pub writes: Few<Variable<'a>>,
    /// Whether the instruction has to be checked or prepared for each set of sizes.
    pub needs_binding: bool,
}

impl<B: Backend> Work<B> {
    /// The work of a node that is neither an operation nor a callback. `schedule` is called for each of its regions.
    pub fn control(kind: &NodeKind, mut schedule: impl FnMut(&Graph) -> Result<Arc<Schedule<B>>>) -> Result<Self> {
        Ok(match kind {
            NodeKind::Cond { if_true, if_false } => Self::Cond([schedule(if_true)?, schedule(if_false)?]),
            NodeKind::Loop { condition, body } => Self::Loop([schedule(condition)?, schedule(body)?]),
            NodeKind::List(op) => Self::List(op.clone()),
            NodeKind::Measure(symbol) => Self::Measure(symbol.clone()),
            NodeKind::Op(_) | NodeKind::Callback { .. } => unreachable!("a backend makes kernels of these"),
        })
    }

    pub(crate) fn regions(&self) -> Option<&[Arc<Schedule<B>>; 2]> {
        if let Self::Cond(regions) | Self::Loop(regions) = self { Some(regions) } else { None }
    }
}

impl<B: Backend> Schedule<B> {
    /// The drafts run in the given order. The numbers of their variables are below `variable_count`.
    pub fn new<'a>(
        variable_count: usize,
        inputs: &[Variable<'a>],
        drafts: Vec<Draft<'a, B>>,
        outputs: &[Variable<'a>],
    ) -> Arc<Self> {
        let mut slots = Slots { lives: vec![Life::default(); variable_count], ..Slots::default() };
        let reads = drafts.iter().flat_map(|draft| &draft.reads).chain(outputs);
        reads.for_each(|value| slots.lives[value.number].reads_left += 1);

        let inputs = inputs.iter().map(|&input| slots.define(input)).collect();
        let blank = || Stage { steps: Vec::new(), types: Vec::new(), steps_to_bind: Vec::new(), nanoseconds: 0 };
        let (mut stages, mut stage) = (Vec::new(), blank());
        for Draft { work, place, reads, writes, needs_binding } in drafts {
            let (operands, ends_stage) = (slots.read(&reads), matches!(work, Work::Measure(_)));
            let results = writes.iter().map(|&value| slots.define(value)).collect();
            let step = Instruction { work, place, operands, results };
            if needs_binding || step.work.regions().is_some() {
                stage.steps_to_bind.push(stage.steps.len());
            } else {
                let duration = step.nanoseconds(&B::Bound::default(), &slots.types);
                stage.nanoseconds = stage.nanoseconds.saturating_add(duration);
            }
            stage.steps.push(step);
            if ends_stage {
                slots.known_types.clear();
                let types = std::mem::take(&mut slots.types);
                stages.push(Stage { types, ..std::mem::replace(&mut stage, blank()) });
            }
        }
        let outputs = slots.read(outputs).into_vec();
        stages.push(Stage { types: slots.types, ..stage });
        Arc::new(Self { slot_count: slots.count as usize, inputs, stages, outputs })
    }

    /// Whether a size depends on data, so that one run may need other memory than the next.
    pub fn measures(&self) -> bool {
        self.stages.len() > 1
    }
}

impl<B: Backend> Instruction<B> {
    /// Looks up the types of the operands and of the results in the stage's table.
    pub fn types<'a>(&self, table: &'a [TensorType]) -> [SmallVec<[&'a TensorType; 8]>; 2] {
        [
            self.operands.iter().map(|operand| &table[operand.ty as usize]).collect(),
            self.results.iter().map(|result| &table[result.ty as usize]).collect(),
        ]
    }

    /// The instruction's rough duration, without that of its regions.
    pub(crate) fn nanoseconds(&self, bound: &B::Bound, types: &[TensorType]) -> usize {
        STEP_NANOSECONDS.saturating_add(match &self.work {
            Work::Kernel(kernel) => B::nanoseconds(kernel, bound, self, types),
            Work::List(ListOp::Stack(_)) => {
                let [_, results] = self.types(types);
                Load::of(&Op::Copy, &results, results.iter().copied()).nanoseconds
            }
            Work::Loop(_) | Work::Measure(_) => usize::MAX,
            Work::Cond(_) | Work::List(_) => 0,
        })
    }
}

#[derive(Clone, Default)]
struct Life {
    slot: u32,
    reads_left: usize,
}

/// Gives out slots, and collects the table of types of the present stage.
#[derive(Default)]
struct Slots<'a> {
    lives: Vec<Life>,
    free: Vec<u32>,
    count: u32,
    types: Vec<TensorType>,
    known_types: HashMap<&'a TensorType, u32>,
}

impl<'a> Slots<'a> {
    fn read(&mut self, values: &[Variable<'a>]) -> SmallVec<[Use; 3]> {
        let mut uses = SmallVec::<[Use; 3]>::with_capacity(values.len());
        for &value in values {
            let Life { slot, reads_left } = self.lives[value.number];
            uses.push(Use { slot, ty: self.type_of(value), is_last: false, is_donated: reads_left == 1 });
        }
        for (value, Use { slot, is_last, .. }) in values.iter().zip(&mut uses) {
            self.lives[value.number].reads_left -= 1;
            *is_last = self.lives[value.number].reads_left == 0;
            self.free.extend(is_last.then_some(*slot));
        }
        uses
    }

    fn define(&mut self, value: Variable<'a>) -> Definition {
        let life = &mut self.lives[value.number];
        let slot = (life.reads_left > 0).then(|| {
            life.slot = self.free.pop().unwrap_or(self.count);
            self.count = self.count.max(life.slot + 1);
            life.slot
        });
        Definition { slot, ty: self.type_of(value), is_list: matches!(value.ty, Type::List(_)) }
    }

    fn type_of(&mut self, value: Variable<'a>) -> u32 {
        let (Type::Tensor(ty) | Type::List(ty)) = value.ty;
        *self.known_types.entry(ty).or_insert_with(|| {
            self.types.push(ty.clone());
            self.types.len() as u32 - 1
        })
    }
}
