use std::sync::Arc;

use pelton_ir::{CompareOp, DType, ListOp, NodeKind, Result, Size, TensorType, bail, ensure};

use super::{Writes, as_flag, is_true, isolated, written};
use crate::Tensor;
use crate::autograd::{Edge, Pull, record_between};
use crate::mode::{self, Mode};
use crate::placement::device_of;
use crate::slot::Slot;
use crate::trace::{self, Region};

type LoopBody<'a, Next = Vec<Tensor>> = &'a dyn Fn(&[Tensor]) -> Result<Next>;

/// Replaces `state` by what `body` makes of it, for as long as `condition` holds.
pub fn while_loop(
    condition: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    body: LoopBody<'_>,
    mut state: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    if trace::is_active() {
        return collecting_loop(condition, &|state| checked(state, body(state)?), state, &|| None);
    }
    while is_true(&as_flag(&condition(&state)?, "while_loop")?)? {
        state = body(&state)?;
    }
    Ok(state)
}

/// A loop in a trace. What `body` gives beyond the next state is stacked over the steps, and follows the last state.
/// `step_count` is asked once the body has been traced; without an answer, the count is a size that depends on data.
pub fn collecting_loop(
    condition: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    body: LoopBody<'_>,
    state: Vec<Tensor>,
    step_count: &dyn Fn() -> Option<Size>,
) -> Result<Vec<Tensor>> {
    trace::check_active("a collecting loop")?;
    let goes_on = |state: &[Tensor]| as_flag(&condition(state)?, "while_loop");
    // The condition is worked out at the end of the body, so that it, too, may change handles.
    let (count, flag) = (state.len(), goes_on(&state)?);
    let step = |state: &[Tensor]| {
        let results = body(state)?;
        let next = checked(state, results.iter().take(count).cloned().collect())?;
        Ok((goes_on(&next)?, results))
    };
    // Slots that the body writes must be carried, and only a trace of it tells which they are.
    let mut slots = Vec::new();
    let (mut body, next_flag) = loop {
        let (body, next_flag, writes) = Body::trace(&state, &slots, &step)?;
        let known = slots.len();
        for (slot, _) in writes {
            if !slots[..known].iter().any(|carried| Arc::ptr_eq(carried, &slot)) {
                slots.push(slot);
            }
        }
        if slots.len() == known {
            break (body, next_flag);
        }
    };

    let zero = integer(0)?;
    let (_, steps) = (body.region.argument(&flag), body.region.argument(&zero));
    let mut nexts = [body.nexts.clone(), vec![next_flag, body.region.enter(|| steps.add(1))?]].concat();
    let mut starts = [body.starts.clone(), vec![flag, zero]].concat();
    for item in &body.collected {
        let empty = list(ListOp::Empty(item.ty().clone()), &[], item)?;
        let items = body.region.argument(&empty);
        nexts.push(body.region.enter(|| list(ListOp::Push, &[&items, item], item))?);
        starts.push(empty);
    }
    let carried = body.starts.len();
    let mut outputs = emit(&mut body.region, &starts, &nexts, |state| Ok(state[carried].clone()))?;
    let lists = outputs.split_off(carried + 2);
    let steps = outputs.split_off(carried).swap_remove(1);
    if !lists.is_empty() {
        let len = step_count().map_or_else(|| steps.to_size(), Ok)?;
        for items in &lists {
            outputs.push(list(ListOp::Stack(len.clone()), &[items], items)?);
        }
    }
    let leaves: Vec<_> = body.starts[count..].iter().map(leaf_of).collect();
    body.record(steps, &mut outputs);
    for ((slot, leaf), output) in slots.iter().zip(leaves).zip(outputs.drain(count..carried)) {
        slot.write(Tensor { edge: leaf.or(output.edge), data: output.data });
    }
    Ok(outputs)
}

fn checked(state: &[Tensor], next: Vec<Tensor>) -> Result<Vec<Tensor>> {
    ensure!(state.len() == next.len(), Value, "while_loop: the body turns {} values into {}", state.len(), next.len());
    for (position, (old, new)) in state.iter().zip(&next).map(|(old, new)| (old.ty(), new.ty())).enumerate() {
        let rule = "in a compiled function each must keep its shape and dtype";
        ensure!(
            old.dtype == new.dtype,
            DType,
            "while_loop: the body turns value {position} from {old} to {new}; {rule}"
        );
        ensure!(old == new, Value, "while_loop: the body turns value {position} from {old} to {new}; {rule}");
    }
    Ok(next)
}

/// A weight that the body updates stays the leaf that it is.
fn leaf_of(value: &Tensor) -> Option<Edge> {
    value.edge.clone().filter(Edge::is_leaf)
}

fn integer(value: i64) -> Result<Tensor> {
    Tensor::full(TensorType::scalar(DType::I64), value)
}

/// The lists go by carried value: the user's state, and then the slots.
struct Body {
    region: Region,
    starts: Vec<Tensor>,
    /// The edge of each argument that a gradient could be carried through.
    variables: Vec<Option<Edge>>,
    nexts: Vec<Tensor>,
    /// What each step gives besides.
    collected: Vec<Tensor>,
}

impl Body {
    /// Also gives the next flag.
    fn trace(
        state: &[Tensor],
        slots: &[Arc<Slot>],
        step: LoopBody<'_, (Tensor, Vec<Tensor>)>,
    ) -> Result<(Self, Tensor, Writes)> {
        let (mut region, mut arguments, mut variables) = (Region::new(), Vec::new(), Vec::new());
        let starts: Vec<_> = state.iter().cloned().chain(slots.iter().map(|slot| slot.read(u64::MAX))).collect();
        for (at, start) in starts.iter().enumerate() {
            let (argument, leaf) = (region.argument(start), leaf_of(start).filter(|_| at >= state.len()));
            let is_variable = leaf.is_none() && start.dtype().is_float() && mode::is_grad_enabled();
            let argument = if is_variable { argument.variable()? } else { Tensor { edge: leaf, ..argument } };
            variables.push(argument.edge.clone().filter(|_| is_variable));
            arguments.push(argument);
        }
        let held = arguments.split_off(state.len());
        let one_step = || {
            slots.iter().zip(&held).for_each(|(slot, value)| slot.write(value.clone()));
            step(&arguments)
        };
        let ((flag, mut nexts), writes) = region.enter(|| isolated(one_step))?;
        let collected = nexts.split_off(state.len());
        let last = slots.iter().map(|slot| written(&writes, slot).cloned().unwrap_or_else(|| slot.read(u64::MAX)));
        nexts.extend(checked(&held, last.collect())?);
        Ok((Self { region, starts, variables, nexts, collected }, flag, writes))
    }

    /// Puts the loop on the tape as one step, from the starts and then from the outer values that the body uses.
    fn record(mut self, steps: Tensor, outputs: &mut [Tensor]) {
        let entries_of = |nexts: &[Tensor]| {
            let mut entries = Vec::new();
            self.region.tape().find_entries(nexts, &mut entries);
            entries
        };
        let carrier =
            |entry: &Edge| self.variables.iter().position(|own| own.as_ref().is_some_and(|own| own.is(entry)));
        let results = [self.nexts.as_slice(), &self.collected].concat();
        let sources: Vec<Vec<_>> =
            results.chunks(1).map(|next| entries_of(next).iter().map(carrier).collect()).collect();
        let mut is_tracked = vec![false; outputs.len()];
        while let Some(at) = (0..outputs.len()).find(|&at| {
            let is_fed = sources[at].iter().any(|source| source.is_none_or(|carrier| is_tracked[carrier]));
            let is_seeded = self.starts.get(at).is_some_and(Tensor::requires_grad);
            !is_tracked[at] && self.variables.get(at).is_none_or(Option::is_some) && (is_seeded || is_fed)
        }) {
            is_tracked[at] = true;
        }
        if !is_tracked.contains(&true) {
            return;
        }
        let outer: Vec<_> = entries_of(&results).into_iter().filter(|entry| carrier(entry).is_none()).collect();
        self.variables
            .iter_mut()
            .zip(&is_tracked)
            .for_each(|(own, &is_tracked)| *own = own.take().filter(|_| is_tracked));
        let starts = self.starts.iter().map(|start| start.edge.clone());
        let inputs: Vec<_> = starts.chain(outer.iter().cloned().map(Some)).collect();
        record_between(inputs.clone(), outputs, &is_tracked, move |pull| {
            let grads = self.backward(&steps, &outer, pull)?;
            let seeds = pull.grads.iter().flatten().map(|seed| seed.edge.clone());
            Ok(without_derivative(grads, inputs.iter().cloned().chain(seeds)))
        });
    }

    /// Runs the loop again to collect each step's state, and then pulls the gradients through the steps in reverse.
    fn backward(&self, steps: &Tensor, outer: &[Edge], pull: &Pull<'_>) -> Result<Vec<Option<Tensor>>> {
        trace::check_active("a traced while_loop")?;
        let (_mode, count) = (Mode { grad: false, autocast: None }.enter(), self.starts.len());
        let empty = self.starts.iter().map(|start| list(ListOp::Empty(start.ty().clone()), &[], start));
        let starts = self.starts.iter().map(|start| Ok(start.detach())).chain(empty).collect::<Result<_>>()?;
        let histories = counted(steps, starts, |_, state| {
            let (carried, histories) = state.split_at(count);
            self.region.repeat(carried)?;
            let longer =
                histories.iter().zip(carried).map(|(history, item)| list(ListOp::Push, &[history, item], item));
            self.nexts.iter().map(|next| Ok(next.detach())).chain(longer).collect()
        })?
        .split_off(count);

        let tracked: Vec<_> = (0..count).filter(|&at| self.variables[at].is_some()).collect();
        let or_zeros = |grad: Option<&Tensor>, at: usize| {
            grad.map_or_else(|| Tensor::full(self.starts[at].ty().clone(), 0), |grad| Ok(grad.detach()))
        };
        let seeds = tracked.iter().map(|&at| or_zeros(pull.grad(at), at)).collect::<Result<_>>()?;
        let mut gives: Vec<_> = self.variables.iter().map(Option::is_some).collect();
        let grads = counted(steps, seeds, |step, seeds| {
            let position = steps.sub(step)?.sub(1)?;
            let carried = histories.iter().map(|history| list(ListOp::Get, &[history, &position], history));
            self.region.repeat(&carried.collect::<Result<Vec<_>>>()?)?;
            let item_seed = |at| pull.grad(count + at).map(|grad| grad.detach().take(&position, 0)).transpose();
            let item_seeds = (0..self.collected.len()).map(item_seed).collect::<Result<Vec<_>>>()?;
            let outputs = tracked.iter().zip(seeds).map(|(&at, seed)| (&self.nexts[at], Some(seed)));
            let outputs = outputs.chain(self.collected.iter().zip(item_seeds.iter().map(Option::as_ref)));
            let wanted = outer.iter().zip(&pull.needs[count..]).map(|(entry, needed)| needed.then_some(entry));
            let grads =
                self.region.tape().pull(outputs, self.variables.iter().map(Option::as_ref).chain(wanted), false)?;
            gives.extend(grads[count..].iter().map(Option::is_some));
            let carried = tracked.iter().map(|&at| or_zeros(grads[at].as_ref(), at));
            carried.chain(grads[count..].iter().flatten().cloned().map(Ok)).collect()
        })?;
        let mut grads = grads.into_iter();
        Ok(gives.iter().map(|&gives| if gives { grads.next() } else { None }).collect())
    }
}

/// Makes it an error to differentiate these gradients again, where that would otherwise give too little.
fn without_derivative(grads: Vec<Option<Tensor>>, inputs: impl Iterator<Item = Option<Edge>>) -> Vec<Option<Tensor>> {
    if !mode::is_grad_enabled() {
        return grads;
    }
    let mut given: Vec<_> = grads.iter().flatten().cloned().collect();
    record_between(inputs, &mut given, &vec![true; grads.len()], |_| {
        bail!(Unsupported, "a while_loop has no second derivative inside a compiled function; take it outside jit")
    });
    let mut given = given.into_iter();
    grads.iter().map(|grad| grad.as_ref().and_then(|_| given.next())).collect()
}

fn list(op: ListOp, operands: &[&Tensor], beside: &Tensor) -> Result<Tensor> {
    Ok(trace::push(NodeKind::List(op), operands, beside.device())?.swap_remove(0))
}

/// A loop of so many steps, off the tape. What `body` gives beyond the next state is summed over the steps.
fn counted(
    steps: &Tensor,
    mut starts: Vec<Tensor>,
    body: impl FnOnce(&Tensor, &[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let mut region = Region::new();
    starts.insert(0, integer(0)?);
    let state: Vec<_> = starts.iter().map(|start| region.argument(start)).collect();
    let mut nexts = region.enter(|| Ok([vec![state[0].add(1)?], body(&state[0], &state[1..])?].concat()))?;
    for term in &mut nexts[state.len()..] {
        starts.push(Tensor::full(term.ty().clone(), 0)?);
        let sum = region.argument(term);
        *term = region.enter(|| sum.add(&*term))?;
    }
    Ok(emit(&mut region, &starts, &nexts, |state| state[0].compare(CompareOp::Lt, steps))?.split_off(1))
}

/// Adds the node to the graph. `body` has an argument for each start.
fn emit(
    body: &mut Region,
    starts: &[Tensor],
    nexts: &[Tensor],
    goes_on: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let mut condition = Region::new();
    let state: Vec<_> = starts.iter().map(|start| condition.argument(start)).collect();
    let flag = [condition.enter(|| goes_on(&state))?];
    let ([condition, body], captures) = Region::join([(&mut condition, &flag), (body, nexts)])?;
    let inputs: Vec<_> = starts.iter().chain(&captures).collect();
    let outputs = trace::push(NodeKind::Loop { condition, body }, &inputs, flag[0].device())?;
    let placed = |(output, (start, next)): (&Tensor, _)| output.to_device(device_of(|| "while_loop", &[start, next])?);
    outputs.iter().zip(starts.iter().zip(nexts)).map(placed).collect()
}
