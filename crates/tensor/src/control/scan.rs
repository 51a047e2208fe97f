//! A loop over the items of sequences. A trace either writes out its steps or records it as a loop.

use pelton_ir::{CompareOp, DType, Result, Size, Span, TensorType, ensure};
use pelton_runtime::sync::poll;

use super::repetition::collecting_loop;
use crate::ops::concat;
use crate::{Tensor, trace};

/// An empty sequence takes no memory however long it is, but each step takes time, so the steps are limited.
const MOST_EMPTY_STEPS: i64 = 1 << 20;

type ScanBody<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>>;

/// Walks along the first axis of `sequences`. From the state and an item of each, `step` makes the next state and then
/// any further values. Gives the last state, and then those values stacked.
pub fn scan(sequences: &[Tensor], state: Vec<Tensor>, step: ScanBody<'_>) -> Result<Vec<Tensor>> {
    Scan::DEFAULT.run(sequences, state, step)
}

/// The options of a [`scan`].
#[derive(Clone, Copy)]
pub struct Scan {
    /// A trace writes out a scan of up to this many steps, which lets passes work across the steps.
    pub most_unrolled: i64,
    /// Whether the scan begins with the last items. The stacked values are in the order of the items either way.
    pub is_reversed: bool,
}

impl Scan {
    pub const DEFAULT: Self = Self { most_unrolled: 32, is_reversed: false };

    /// Whether a scan of `len` steps is recorded as a loop.
    pub fn is_loop(self, len: &Size) -> bool {
        len.constant().is_none_or(|steps| steps > self.most_unrolled && trace::is_active())
    }

    pub fn run(self, sequences: &[Tensor], mut state: Vec<Tensor>, step: ScanBody<'_>) -> Result<Vec<Tensor>> {
        let len = sequences.first().and_then(|first| first.shape().first()).cloned().unwrap_or(Size::ZERO);
        let fits = |one: &Tensor| one.rank() > 0 && trace::are_equal(&one.shape()[..1], &sequences[0].shape()[..1]);
        let have_one_length = !sequences.is_empty() && sequences.iter().all(fits);
        ensure!(have_one_length, Value, "scan: needs sequences of one length, not {sequences:?}");
        let is_empty = sequences.iter().all(|one| one.ty().known_elements() == 0);
        let is_endless = is_empty && Size::from(MOST_EMPTY_STEPS).surely_less(&len);
        ensure!(
            !is_endless,
            Value,
            "scan: {len} steps are too many for empty sequences; the limit is {MOST_EMPTY_STEPS}"
        );
        let carried = state.len();
        let advance = |state: &[Tensor], item: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let mut results = step(state, &sequences.iter().map(item).collect::<Result<Vec<_>>>()?)?;
            ensure!(results.len() >= carried, Value, "scan: the step turns {carried} values into {}", results.len());
            // Broadcasting can give a symbolic size another form.
            for (next, old) in results.iter_mut().zip(state).filter(|(next, old)| next.shape().may_equal(old.shape())) {
                *next = next.reshape(old.shape().clone())?;
            }
            Ok(results)
        };
        let Some(steps) = len.constant().filter(|_| !self.is_loop(&len)) else {
            state.insert(0, Tensor::full(TensorType::scalar(DType::I64), 0)?);
            let body = |state: &[Tensor]| {
                let at = if self.is_reversed { state[0].neg()?.add(&len - 1)? } else { state[0].clone() };
                Ok([vec![state[0].add(1)?], advance(&state[1..], &|sequence| sequence.take(&at, 0))?].concat())
            };
            let goes_on = |state: &[Tensor]| state[0].compare(CompareOp::Lt, len.clone());
            let results = collecting_loop(&goes_on, &body, state, &|| Some(len.clone()))?.into_iter().skip(1);
            return results
                .enumerate()
                .map(|(at, x)| if self.is_reversed && at >= carried { x.flip(0) } else { Ok(x) })
                .collect();
        };

        let mut stacks: Vec<Vec<Tensor>> = Vec::new();
        let mut collect = |values: Vec<Tensor>, kept: usize| -> Result<()> {
            stacks.resize(values.len(), Vec::new());
            for (stack, value) in stacks.iter_mut().zip(values) {
                stack.push(value.merge_axes(0..0)?.narrow(0, Span::new(Size::ZERO, kept))?);
            }
            Ok(())
        };
        for at in (0..steps).map(|at| if self.is_reversed { steps - 1 - at } else { at }) {
            poll()?;
            state = advance(&state, &|one| one.narrow(0, Span::new(at, Size::ONE))?.reshape(&one.shape()[1..]))?;
            collect(state.split_off(carried), 1)?;
        }
        if steps == 0 {
            // The types of the empty stacks are known only from a step, so one runs on zeros.
            let zeros = |sequence: &Tensor| Tensor::full(TensorType::new(sequence.dtype(), &sequence.shape()[1..]), 0);
            collect(advance(&state, &zeros)?.split_off(carried), 0)?;
        }
        stacks.iter_mut().filter(|_| self.is_reversed).for_each(|stack| stack.reverse());
        state.into_iter().map(Ok).chain(stacks.iter().map(|stack| concat(stack, 0))).collect()
    }
}
