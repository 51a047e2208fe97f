//! Runs the steps of a bound schedule.

use std::sync::{Arc, OnceLock};

use pelton_device::{Host, Value, spans};
use pelton_ir::{Op, Outputs, Result, Shape, TensorType, bail, ensure};
use pelton_runtime::memory::unplanned;
use pelton_runtime::profile::{self, Category};
use smallvec::SmallVec;

use super::binding::Binding;
use super::list;
use super::schedule::{Definition, Instruction, Use, Work};
use crate::ops;
use crate::ops::fused::FusedPlan;
use crate::view::{MemoryId, Operand, View, Viewing};

#[derive(Clone)]
pub(super) enum Item {
    Tensor(View),
    List(Arc<Vec<View>>),
}

impl Item {
    pub fn into_tensor(self) -> Result<View> {
        match self {
            Self::Tensor(view) => Ok(view),
            Self::List(_) => bail!(Unsupported, "a program can return only tensors, not a list"),
        }
    }
}

/// The live values of one schedule.
pub(super) struct Frame(Vec<Option<Item>>);

impl Frame {
    fn of(binding: &Binding) -> Self {
        Self(vec![None; binding.schedule.slot_count])
    }

    #[inline]
    fn item(&self, value: Use) -> &Item {
        self.0[value.slot as usize].as_ref().expect("a value lives until its last use")
    }

    #[inline]
    pub fn tensor(&self, value: Use) -> &View {
        match self.item(value) {
            Item::Tensor(view) => view,
            Item::List(_) => unreachable!("graphs are well typed"),
        }
    }

    /// Moves the value out at its last use, and shares it before that.
    #[inline]
    pub fn take(&mut self, value: Use) -> Item {
        let last = if value.is_last { self.0[value.slot as usize].take() } else { None };
        last.unwrap_or_else(|| self.item(value).clone())
    }

    /// Gives `to` the value of `from`, which it shares unless this is its last use.
    #[inline]
    fn forward(&mut self, from: Use, to: u32) -> &mut View {
        if from.slot != to {
            self.0[to as usize] = Some(self.take(from));
        }
        match &mut self.0[to as usize] {
            Some(Item::Tensor(view)) => view,
            _ => unreachable!("graphs are well typed"),
        }
    }

    #[inline]
    fn release(&mut self, values: &[Use]) {
        values.iter().filter(|value| value.is_last).for_each(|value| self.0[value.slot as usize] = None);
    }

    #[inline]
    fn put(&mut self, value: Definition, item: Item) {
        if let Some(slot) = value.slot {
            self.0[slot as usize] = Some(item);
        }
    }

    fn put_all(&mut self, values: &[Definition], items: impl IntoIterator<Item = Item>) {
        values.iter().zip(items).for_each(|(&value, item)| self.put(value, item));
    }

    /// Shares only the items that will be read.
    fn lend(&mut self, values: &[Definition], items: &[Item]) {
        let read = values.iter().zip(items).filter(|(value, _)| value.slot.is_some());
        read.for_each(|(&value, item)| self.put(value, item.clone()));
    }
}

/// One call of a program, with its regions.
pub(super) struct Interpreter<'a> {
    host: &'a dyn Host,
    /// The memory of the inputs that nobody but the caller holds, sorted.
    donated: Vec<MemoryId>,
    /// Whether those may be overwritten by now.
    has_committed: bool,
}

impl<'a> Interpreter<'a> {
    pub fn new(host: &'a dyn Host, mut donated: Vec<MemoryId>) -> Self {
        donated.sort_unstable();
        Self { host, donated, has_committed: false }
    }

    pub fn program<'v>(
        mut self,
        binding: &Binding,
        inputs: impl ExactSizeIterator<Item = &'v View>,
    ) -> Result<Vec<View>> {
        let (mut frame, expected) = (Frame::of(binding), &binding.schedule.inputs);
        let count = expected.len();
        ensure!(inputs.len() == count, Value, "the program takes {count} inputs, not {}", inputs.len());
        for (position, (&input, view)) in expected.iter().zip(inputs).enumerate() {
            ensure!(!input.is_list, Unsupported, "a program can take only tensors, not a list");
            let ty = &binding.types[input.ty as usize];
            view.check_type(ty).map_err(|error| error.within(&format!("input {position}")))?;
            frame.put(input, Item::Tensor(view.clone()));
        }
        self.schedule(binding, &mut frame)?;
        binding.schedule.outputs.iter().map(|&output| frame.take(output).into_tensor()).collect()
    }

    /// Takes a frame that holds the inputs, and leaves the outputs in it.
    fn schedule(&mut self, first: &Binding, frame: &mut Frame) -> Result<()> {
        let mut next = self.stage(first, frame)?;
        while let Some(binding) = next {
            next = self.stage(&binding, frame)?;
        }
        Ok(())
    }

    /// Gives the next stage, if there is one.
    fn stage(&mut self, binding: &Binding, frame: &mut Frame) -> Result<Option<Arc<Binding>>> {
        let types = &binding.types[..];
        for step @ Instruction { work, operands, results, .. } in &binding.stage().steps {
            self.host.may_go_on()?;
            match work {
                Work::Op(op) => self.operation(op, step, binding, frame)?,
                Work::SymbolicOp(op) => self.operation(&binding.symbolic_ops[*op], step, binding, frame)?,
                Work::Constant(view) => frame.put(results[0], Item::Tensor(view.clone())),
                Work::CheckIndices { name, indexed, axis } => {
                    let (shape, indices) = (&types[*indexed as usize].shape, frame.tensor(operands[0]));
                    let len = Shape::product(&shape[Op::indexed_axes(*axis, shape.len(), indices.rank())]).known()?;
                    ops::index::check(indices, len, true).map_err(|error| error.within(name))?;
                }
                Work::Commit => self.has_committed = true,
                Work::Cond(regions) => self.cond(&binding.regions[*regions], step, frame)?,
                Work::Loop(regions) => self.repeat(&binding.regions[*regions], step, frame)?,
                Work::List(op) => {
                    let item = list::run(op, frame, operands, &types[results[0].ty as usize])?;
                    frame.release(operands);
                    frame.put(results[0], item);
                }
                Work::Callback(function) => self.callback(*function, step, types, frame)?,
                Work::Measure(symbol) => {
                    let count = frame.take(operands[0]).into_tensor()?.data()[0];
                    return Ok(Some(binding.next(symbol, count)?));
                }
            }
        }
        Ok(None)
    }

    #[inline]
    fn operation(&self, op: &Op, step: &Instruction, binding: &Binding, frame: &mut Frame) -> Result<()> {
        let _span = profile::span(Category::Kernel, || {
            let [operands, results] = step.types(&binding.types);
            spans::of_kernel(op, &operands, &results, step.site.as_ref())
        });
        let outcome = match (step.viewing, &step.operands[..], step.results[0]) {
            (Some(viewing), &[operand], Definition { slot: Some(slot), ty, .. }) => {
                let (ty, known) = (&binding.types[ty as usize], &binding.viewings[viewing as usize]);
                view(op, frame.forward(operand, slot), ty, known)
            }
            _ => self.launch(op, step, &binding.types, frame),
        };
        outcome.map_err(|error| error.within(op.name()))
    }

    fn launch(&self, op: &Op, step: &Instruction, types: &[TensorType], frame: &mut Frame) -> Result<()> {
        let donated = if self.has_committed { &self.donated[..] } else { &[] };
        let mut views = {
            let (mut operands, mut results) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
            for &value in &step.operands {
                let view = frame.tensor(value);
                operands.push(if value.is_donated { Operand::last_use(view, donated) } else { Operand::lent(view) });
            }
            step.results.iter().for_each(|result| results.push(&types[result.ty as usize]));
            match op {
                Op::Fused(fused) => {
                    step.plan.get_or_init(|| FusedPlan::new(fused, &operands)).run(fused, &operands, &results)?
                }
                _ => ops::run(op, &operands, &results)?,
            }
        };
        frame.release(&step.operands);
        for &result in step.results.iter().rev() {
            frame.put(result, Item::Tensor(views.pop().expect("the shape rule has counted the results")));
        }
        Ok(())
    }

    fn cond(
        &mut self,
        [if_true, if_false]: &[Result<Binding>; 2],
        step: &Instruction,
        outer: &mut Frame,
    ) -> Result<()> {
        let branch = bound(if is_true(outer.take(step.operands[0]))? { if_true } else { if_false })?;
        let mut frame = Frame::of(branch);
        frame.put_all(&branch.schedule.inputs, step.operands[1..].iter().map(|&capture| outer.take(capture)));
        self.schedule(branch, &mut frame)?;
        outer.put_all(&step.results, branch.schedule.outputs.iter().map(|&output| frame.take(output)));
        Ok(())
    }

    fn repeat(
        &mut self,
        [condition, body]: &[Result<Binding>; 2],
        step: &Instruction,
        outer: &mut Frame,
    ) -> Result<()> {
        let mut state: Vec<_> = step.operands.iter().map(|&operand| outer.take(operand)).collect();
        let captures = state.split_off(step.results.len());
        let condition = bound(condition)?;
        let (mut test, mut iteration) = (Frame::of(condition), None);
        loop {
            let (for_state, for_captures) = condition.schedule.inputs.split_at(state.len());
            test.lend(for_state, &state);
            test.lend(for_captures, &captures);
            self.schedule(condition, &mut test)?;
            if !is_true(test.take(condition.schedule.outputs[0]))? {
                break;
            }
            self.host.may_repeat()?;
            let body = bound(body)?;
            let frame = iteration.get_or_insert_with(|| Frame::of(body));
            let (for_state, for_captures) = body.schedule.inputs.split_at(state.len());
            frame.put_all(for_state, state.drain(..));
            frame.lend(for_captures, &captures);
            self.schedule(body, frame)?;
            state.extend(body.schedule.outputs.iter().map(|&output| frame.take(output)));
        }
        outer.put_all(&step.results, state);
        Ok(())
    }

    fn callback(&self, function: usize, step: &Instruction, types: &[TensorType], frame: &mut Frame) -> Result<()> {
        let argument = |&operand: &Use| frame.take(operand).into_tensor().map(to_value);
        let arguments = step.operands.iter().map(argument).collect::<Result<_>>()?;
        let declared: Outputs<_> = step.results.iter().map(|result| types[result.ty as usize].clone()).collect();
        let answers = unplanned(|| self.host.call(function, arguments, &declared))?;
        let (found, count) = (answers.len(), declared.len());
        ensure!(found == count, Value, "host_callback: gave {found} results, not {count}");
        for ((answer, ty), &result) in answers.iter().zip(&declared).zip(&step.results) {
            let view = View::of(&*answer.buffer);
            view.check_type(ty).map_err(|error| error.within("host_callback"))?;
            // The host may write to its memory again in the next callback.
            frame.put(result, Item::Tensor(view.clone().detached()?));
        }
        Ok(())
    }
}

/// Replaces `x` by `op` of it.
#[inline]
fn view(op: &Op, x: &mut View, result: &TensorType, known: &OnceLock<Option<Viewing>>) -> Result<()> {
    if !matches!(known.get(), Some(Some(viewing)) if viewing.apply(x)) {
        let viewed = ops::run(op, &[Operand::lent(x)], &[result])?.remove(0);
        known.get_or_init(|| Viewing::between(x, &viewed));
        *x = viewed;
    }
    Ok(())
}

pub(super) fn to_value(view: View) -> Value {
    Value { ty: ops::type_of(&view, view.dtype), buffer: Arc::new(view) }
}

fn bound(region: &Result<Binding>) -> Result<&Binding> {
    region.as_ref().map_err(Clone::clone)
}

fn is_true(flag: Item) -> Result<bool> {
    Ok(flag.into_tensor()?.data::<u8>()[0] != 0)
}
