//! Runs a cell over a sequence, and differentiates it where a trace records the steps as a loop.

use std::cmp::Ordering;

use pelton_ir::Combine;
use pelton_tensor::autograd::{self, Options, Pull};
use pelton_tensor::control::Scan;
use pelton_tensor::mode::{self, Mode};

use super::Cell;
use crate::prelude::*;

impl Cell {
    /// Gives the hidden state after each step of `x`, which is `(steps, batch, features)`, and then the last state.
    /// `lens` has the number of steps of each row.
    pub fn run(&self, x: &Tensor, start: Vec<Tensor>, lens: Option<&Tensor>, scan: Scan) -> Result<Vec<Tensor>> {
        let ([steps, batch, _], parts) = (x.sizes("the input")?, start.len());
        let lens = lens.map(|lens| lens.reshape([&batch, &Size::ONE])?.check_indices(&steps + 1, false)).transpose()?;
        let is_within = lens.as_ref().map(|lens| arange(&steps)?.along_axis(0, 3)?.lt(lens)).transpose()?;
        let sequences: Vec<_> = [self.input.apply(x)?].into_iter().chain(is_within.clone()).collect();
        let mut last = match scan.is_loop(&steps) {
            true => self.run_as_loop(sequences, start, scan)?,
            false => scan.run(&sequences, start, &|state, items| self.step(state, items, 1))?,
        };
        let outputs = last.split_off(parts).swap_remove(0);
        let outputs = is_within.map_or(Ok(outputs.clone()), |is_within| is_within.choose(&outputs, 0));
        // A row of no steps ends in zeros, as in ONNX Runtime. The specification leaves it open.
        let ended = |part: Tensor| lens.as_ref().map_or(Ok(part.clone()), |lens| part.unless(&lens.eq(0)?, 0));
        [outputs].into_iter().chain(last.into_iter().map(ended)).collect()
    }

    /// The next state, and then its first `collected` parts again, for a scan to stack. `items` has the projected input,
    /// and perhaps flags that are false for the rows that have ended, whose state stays as it is.
    fn step(&self, state: &[Tensor], items: &[Tensor], collected: usize) -> Result<Vec<Tensor>> {
        let mut next = self.next(state, &items[0])?;
        if let Some(is_within) = items.get(1) {
            next = next.iter().zip(state).map(|(next, old)| is_within.choose(next, old)).collect::<Result<_>>()?;
        }
        next.extend_from_within(..collected);
        Ok(next)
    }

    /// The general derivative of a loop would run it a second time, and add up a gradient as large as the whole
    /// sequence at each step. So this keeps the state of each step, and records a derivative of its own.
    fn run_as_loop(&self, sequences: Vec<Tensor>, start: Vec<Tensor>, scan: Scan) -> Result<Vec<Tensor>> {
        // A loop must keep its dtypes, which autocast may change. A trial step, whose values go unused, finds them.
        let trial = self.next(&start, &zeros(sequences[0].dtype(), &sequences[0].shape()[1..])?)?;
        let start = start.iter().zip(&trial).map(|(part, next)| part.astype(next.dtype()));
        let (start, mut cell, autocast) = (start.collect::<Result<Vec<_>>>()?, self.clone(), mode::autocast());
        let weights = cell.trained_weights().map(|weight| &*weight);
        let inputs: Vec<_> = start.iter().chain(&sequences[..1]).chain(weights).cloned().collect();
        let is_on_tape = mode::is_grad_enabled() && inputs.iter().any(Tensor::requires_grad);
        let (parts, collected) = (start.len(), if is_on_tape { start.len() } else { 1 });
        let mut results = {
            let _mode = Mode { grad: false, autocast }.enter();
            scan.run(&sequences, start, &|state, items| self.step(state, items, collected))?
        };
        let states = results[parts..].to_vec();
        let recorded = Loop { cell, scan, autocast, sequences, inputs: inputs.clone(), states };
        autograd::record_custom(&Vec::from_iter(&inputs), &mut results, move |pull| recorded.backward(pull));
        Ok(results)
    }
}

/// What the backward pass of a loop needs. The results of the loop are its last state, and then `states`.
struct Loop {
    cell: Cell,
    scan: Scan,
    autocast: Option<DType>,
    sequences: Vec<Tensor>,
    /// The parts of the first state, then the projected input, then the trained weights.
    inputs: Vec<Tensor>,
    /// For each part of the state, its value after each step.
    states: Vec<Tensor>,
}

impl Loop {
    /// A scan from the last step to the first, which carries the gradient of each input.
    fn backward(&self, pull: &Pull<'_>) -> Result<Vec<Option<Tensor>>> {
        let (parts, len, create_graph) = (self.states.len(), &self.states[0].shape()[0], mode::is_grad_enabled());
        let or_zeros = |grad: Option<Tensor>, x: &Tensor| grad.map_or_else(|| x.full_beside(x.ty().clone(), 0), Ok);
        let retreat = |totals: &[Tensor], at: &[Tensor]| {
            let (at, mut cell, mut variables) = (&at[0], self.cell.clone(), Vec::new());
            let earlier = at.add(if self.scan.is_reversed { 1 } else { -1 })?.clamp(0, len - 1)?;
            for (part, states) in self.states.iter().enumerate() {
                let state = pull.result(parts + part, states).take(&earlier, 0)?;
                // Only the first step has no earlier one.
                variables.push(at.eq(&earlier)?.choose(&self.inputs[part], state)?.variable()?);
            }
            let mut items = self.sequences.iter().map(|sequence| sequence.take(at, 0)).collect::<Result<Vec<_>>>()?;
            for x in items[..1].iter_mut().chain(cell.trained_weights()) {
                *x = x.variable()?;
                variables.push(x.clone());
            }
            variables.iter().for_each(Tensor::release_variable);
            let next = {
                let _mode = Mode { grad: true, autocast: self.autocast }.enter();
                cell.step(&variables[..parts], &items, 0)?
            };
            let root = |(part, next): (usize, Tensor)| match pull.grad(parts + part) {
                Some(grads) => Ok((next, Some(totals[part].add(grads.take(at, 0)?)?))),
                None => Ok((next, Some(totals[part].clone()))),
            };
            let roots = next.into_iter().enumerate().map(root).collect::<Result<Vec<_>>>()?;
            let grads = autograd::gradients(&roots, &variables, Options { retain_graph: create_graph, create_graph })?;
            let updated = |(input, grad): (usize, Option<Tensor>)| {
                let (grad, total) = (or_zeros(grad, &variables[input])?, &totals[input]);
                match input.cmp(&parts) {
                    Ordering::Less => Ok(grad),
                    Ordering::Equal => {
                        total.put_along_axis(&at.with_rank(3)?, grad.with_rank(3)?.into(), 0, Combine::Replace)
                    }
                    Ordering::Greater => total.add(grad),
                }
            };
            grads.into_iter().enumerate().map(updated).collect()
        };
        let first = |(input, x)| or_zeros(pull.grad(input).filter(|_| input < parts).cloned(), x);
        let totals = self.inputs.iter().enumerate().map(first).collect::<Result<_>>()?;
        let backwards = Scan { is_reversed: !self.scan.is_reversed, ..self.scan };
        Ok(backwards.run(&[arange(len)?], totals, &retreat)?.into_iter().map(Some).collect())
    }
}
