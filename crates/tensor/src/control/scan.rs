//! A loop over the items of sequences. A trace either writes out its steps or records it as a loop.

use pelton_ir::{CompareOp, DType, Result, Size, Span, TensorType, ensure};

use super::repetition::collecting_loop;
use crate::ops::concat;
use crate::{Tensor, trace};

/// By default a trace writes out a scan of up to this many steps, which lets passes work across the steps.
pub const MOST_UNROLLED: i64 = 32;
/// An empty sequence takes no memory however long it is, but each step takes time, so the steps are limited.
const MOST_EMPTY_STEPS: i64 = 1 << 20;

type ScanBody<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>>;

/// Walks along the first axis of `sequences`. From the state and an item of each, `step` makes the next state and then
/// any further values. Gives the last state, and then those values stacked.
pub fn scan(sequences: &[Tensor], state: Vec<Tensor>, step: ScanBody<'_>) -> Result<Vec<Tensor>> {
    scan_unrolling(MOST_UNROLLED, sequences, state, step)
}

/// Whether a scan of `len` steps is recorded as a loop, if a trace writes out at most `most_unrolled` steps.
pub fn scans_as_loop(len: &Size, most_unrolled: i64) -> bool {
    len.constant().is_none_or(|steps| steps > most_unrolled && trace::is_active())
}

/// A [`scan`] of which a trace writes out at most `most` steps.
pub fn scan_unrolling(
    most: i64,
    sequences: &[Tensor],
    mut state: Vec<Tensor>,
    step: ScanBody<'_>,
) -> Result<Vec<Tensor>> {
    let len = sequences.first().and_then(|first| first.shape().first()).cloned().unwrap_or(Size::ZERO);
    let fits =
        |sequence: &Tensor| sequence.rank() > 0 && trace::are_equal(&sequence.shape()[..1], &sequences[0].shape()[..1]);
    ensure!(
        !sequences.is_empty() && sequences.iter().all(fits),
        Value,
        "scan: needs sequences of one length, not {sequences:?}"
    );
    ensure!(
        !Size::from(MOST_EMPTY_STEPS).surely_less(&len) || sequences.iter().any(|one| one.ty().known_elements() > 0),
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
    let Some(steps) = len.constant().filter(|_| !scans_as_loop(&len, most)) else {
        state.insert(0, Tensor::full(TensorType::scalar(DType::I64), 0)?);
        let body = |state: &[Tensor]| {
            Ok([vec![state[0].add(1)?], advance(&state[1..], &|sequence| sequence.take(&state[0], 0))?].concat())
        };
        let goes_on = |state: &[Tensor]| state[0].compare(CompareOp::Lt, len.clone());
        return Ok(collecting_loop(&goes_on, &body, state, &|| Some(len.clone()))?.split_off(1));
    };

    let mut stacks: Vec<Vec<Tensor>> = Vec::new();
    let mut collect = |values: Vec<Tensor>, kept: usize| -> Result<()> {
        stacks.resize(values.len(), Vec::new());
        for (stack, value) in stacks.iter_mut().zip(values) {
            stack.push(value.merge_axes(0..0)?.narrow(0, Span::new(Size::ZERO, kept))?);
        }
        Ok(())
    };
    for at in 0..steps {
        state =
            advance(&state, &|sequence| sequence.narrow(0, Span::new(at, Size::ONE))?.reshape(&sequence.shape()[1..]))?;
        collect(state.split_off(carried), 1)?;
    }
    if steps == 0 {
        // The types of the empty stacks are known only from a step, so one runs on zeros.
        let zeros = |sequence: &Tensor| Tensor::full(TensorType::new(sequence.dtype(), &sequence.shape()[1..]), 0);
        collect(advance(&state, &zeros)?.split_off(carried), 0)?;
    }
    state.into_iter().map(Ok).chain(stacks.iter().map(|stack| concat(stack, 0))).collect()
}
