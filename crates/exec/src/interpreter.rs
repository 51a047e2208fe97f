//! The interpreter of control flow. It runs a bound schedule's instructions, and hands each kernel to the backend.

use std::sync::Arc;

use pelton_device::Host;
use pelton_ir::{NodeKind, Result, ensure};

use crate::{Backend, Binding, Frame, Instruction, Item, Work, list};

/// Calls a program once.
pub fn run<B: Backend>(
    backend: B,
    binding: &Binding<B>,
    inputs: impl ExactSizeIterator<Item = B::Tensor>,
    host: &dyn Host,
) -> Result<Vec<B::Tensor>> {
    let (mut frame, expected) = (Frame::new(binding.schedule.slot_count), &binding.schedule.inputs);
    let count = expected.len();
    ensure!(inputs.len() == count, Value, "the program takes {count} inputs, not {}", inputs.len());
    for (position, (&input, tensor)) in expected.iter().zip(inputs).enumerate() {
        ensure!(!input.is_list, Unsupported, "a program can take only tensors, not a list");
        let ty = binding.sizes.type_of(input);
        B::check_type(&tensor, ty).map_err(|error| error.within(&format!("input {position}")))?;
        frame.put(input, Item::Tensor(tensor));
    }
    Interpreter { backend, host }.schedule(binding, &mut frame)?;
    binding.schedule.outputs.iter().map(|&output| frame.take(output).into_tensor()).collect()
}

struct Interpreter<'a, B> {
    backend: B,
    host: &'a dyn Host,
}

/// The bindings of a branch's or a loop's two regions. Sizes that do not suit a region are an error only if it runs.
pub(crate) type Regions<B> = [Result<Binding<B>>; 2];

impl<B: Backend> Interpreter<'_, B> {
    /// Takes a frame that holds the inputs, and leaves the outputs in it.
    fn schedule(&mut self, first: &Binding<B>, frame: &mut Frame<B::Tensor>) -> Result<()> {
        let mut next = self.stage(first, frame)?;
        while let Some(binding) = next {
            next = self.stage(&binding, frame)?;
        }
        Ok(())
    }

    /// Runs one stage, and gives the binding of the next one, if there is one.
    fn stage(&mut self, binding: &Binding<B>, frame: &mut Frame<B::Tensor>) -> Result<Option<Arc<Binding<B>>>> {
        for (step, bound) in binding.stage().steps.iter().zip(&binding.steps) {
            self.host.may_go_on()?;
            let regions = || bound.regions.as_deref().expect("regions are bound with their stage");
            match &step.work {
                Work::Kernel(kernel) => {
                    self.backend.launch(kernel, &bound.kernel, step, &binding.sizes, frame, self.host)?;
                }
                Work::Cond(_) => self.cond(regions(), step, frame)?,
                Work::Loop(_) => self.repeat(regions(), step, frame)?,
                Work::List(op) => {
                    let item = list::run(op, step, binding.sizes.type_of(step.results[0]), frame);
                    frame.put(step.results[0], item.map_err(|error| error.within(NodeKind::List(op.clone()).name()))?);
                }
                Work::Measure(symbol) => {
                    let count = step.scalar(frame.take(step.operands[0]))?;
                    return binding.next(symbol, count).map(Some);
                }
            }
        }
        Ok(None)
    }

    fn cond(&mut self, branches: &Regions<B>, step: &Instruction<B>, outer: &mut Frame<B::Tensor>) -> Result<()> {
        let is_false = step.scalar(outer.take(step.operands[0]))? == 0;
        let branch = branches[usize::from(is_false)].as_ref().map_err(Clone::clone)?;
        let mut frame = Frame::new(branch.schedule.slot_count);
        frame.put_all(&branch.schedule.inputs, step.operands[1..].iter().map(|&capture| outer.take(capture)));
        self.schedule(branch, &mut frame)?;
        outer.put_all(&step.results, branch.schedule.outputs.iter().map(|&output| frame.take(output)));
        Ok(())
    }

    /// The state is moved into the body and not shared with it, so that the body can update it in place.
    fn repeat(&mut self, regions: &Regions<B>, step: &Instruction<B>, outer: &mut Frame<B::Tensor>) -> Result<()> {
        let mut state: Vec<_> = step.operands.iter().map(|&operand| outer.take(operand)).collect();
        let captures = state.split_off(step.results.len());
        let condition = regions[0].as_ref().map_err(Clone::clone)?;
        let (mut test, mut iteration) = (Frame::new(condition.schedule.slot_count), None);
        loop {
            let (for_state, for_captures) = condition.schedule.inputs.split_at(state.len());
            test.lend(for_state, &state);
            test.lend(for_captures, &captures);
            self.schedule(condition, &mut test)?;
            if step.scalar(test.take(condition.schedule.outputs[0]))? == 0 {
                break;
            }
            self.host.may_go_on().and_then(|()| self.host.may_repeat())?;
            let body = regions[1].as_ref().map_err(Clone::clone)?;
            let frame = iteration.get_or_insert_with(|| Frame::new(body.schedule.slot_count));
            let (for_state, for_captures) = body.schedule.inputs.split_at(state.len());
            frame.put_all(for_state, state.drain(..));
            frame.lend(for_captures, &captures);
            self.schedule(body, frame)?;
            state.extend(body.schedule.outputs.iter().map(|&output| frame.take(output)));
        }
        outer.put_all(&step.results, state);
        Ok(())
    }
}

impl<B: Backend> Instruction<B> {
    /// Reads a flag, a count or a position from the instruction's device.
    pub(crate) fn scalar(&self, item: Item<B::Tensor>) -> Result<i64> {
        B::read_scalar(&self.place, &item.into_tensor()?)
    }
}
