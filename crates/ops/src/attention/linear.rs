//! Linear attention, which keeps a matrix for each head in place of all the earlier keys and values.

use pelton_tensor::control::scan;
use pelton_tensor::ops::attention_scale;

use super::heads::{shared_by, split_heads};
use crate::chunks::checkpointed;
use crate::prelude::*;

/// The settings of linear attention. Each step adds the outer product of a key and a value to a head's matrix, which
/// is its state, and then multiplies the query by that.
pub struct LinearAttention {
    /// The numbers of heads of the query, the key and the value.
    pub heads: [usize; 3],
    /// The factor of the output. By default it is one over the square root of the keys' width.
    pub scale: Option<f64>,
}

impl LinearAttention {
    /// The operands are `(batch, length, heads * width)`. Each step first multiplies the state by `exp(decay)`. With
    /// `beta`, it stores only `beta` times the difference between the value and what the state recalls for the key.
    /// Gives the output, the last state and, if they are wanted, the states after all steps.
    pub fn apply(
        &self,
        [query, key, value]: [Tensor; 3],
        [past, decay, beta]: [Option<Tensor>; 3],
        wants_states: bool,
    ) -> Result<Vec<Tensor>> {
        let [query_heads, key_heads, state_heads] = self.heads;
        let (heads, dtype, decays, corrects) =
            (query_heads.max(state_heads), query.dtype(), decay.is_some(), beta.is_some());
        // Each sequence becomes (length, batch, heads, width, 1).
        let by_step = |x: &Tensor, own: usize, heads: usize| {
            x.sizes::<3>("an input")?;
            shared_by(&split_heads(x, Some(own))?, &heads.into())?.move_axis(2, 0)?.unsqueeze(4)
        };
        let operands = [(query, query_heads, heads), (key, key_heads, state_heads), (value, state_heads, state_heads)];
        let sequences = (operands.into_iter().map(|(x, own, heads)| by_step(&x, own, heads)))
            .chain(decay.map(|decay| by_step(&decay, state_heads, state_heads)?.exp()))
            .chain(beta.map(|beta| beta.swap_axes(0, 1)?.unsqueeze(3)?.unsqueeze(4)))
            .collect::<Result<Vec<_>>>()?;
        let shape: Shape = sequences[1].shape()[1..4].iter().chain([&sequences[2].shape()[3]]).collect();
        let past = past.map_or_else(|| zeros(dtype, shape.clone()), |past| past.reshape(shape.clone()))?;
        let scale = attention_scale(self.scale, &shape[2])?;
        let read = |state: &Tensor, with: &Tensor| with.transposed()?.matmul(state);
        let results = scan_in_stretches(&sequences, past, move |state, items| {
            let state = if decays { state[0].mul(&items[3])? } else { state[0].clone() };
            let mut value = items[2].transposed()?;
            if corrects {
                value = value.sub(read(&state, &items[1])?)?.mul(&items[items.len() - 1])?;
            }
            let state = state.add(items[1].mul(value)?)?;
            let output = read(&shared_by(&state, &heads.into())?, &items[0])?.mul(scale)?.merge_axes(1..4)?;
            Ok([state.clone(), output].into_iter().chain(wants_states.then_some(state)).collect())
        })?;
        let states = results.get(2).map(|states| states.swap_axes(0, 1));
        [results[1].swap_axes(0, 1)?.astype(dtype), Ok(results[0].clone())].into_iter().chain(states).collect()
    }
}

/// A [`scan`] with one state. The tape keeps that state only once for each stretch of steps, to spare memory.
fn scan_in_stretches(
    sequences: &[Tensor],
    mut state: Tensor,
    step: impl Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>> + Copy + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    const SHORTEST: i64 = 64;
    let is_on_tape = sequences.iter().chain([&state]).any(Tensor::requires_grad);
    let Some(len) = sequences[0].shape()[0].constant().filter(|&len| is_on_tape && len > SHORTEST) else {
        return scan(sequences, vec![state], &step);
    };
    let have_one_length = sequences.iter().all(|sequence| trace::are_equal(&sequence.shape()[..1], &[len.into()]));
    ensure!(have_one_length, Value, "needs sequences of one length, not {sequences:?}");
    let (each, mut collected) = (len.isqrt().max(SHORTEST), Vec::new());
    for start in (0..len).step_by(each as usize) {
        let parts = sequences.iter().map(|sequence| sequence.part(0, start, each.min(len - start)));
        let operands = [Ok(state)].into_iter().chain(parts).collect::<Result<Vec<_>>>()?;
        let mut results = checkpointed(&operands, move |operands| scan(&operands[1..], operands[..1].to_vec(), &step))?;
        state = results.remove(0);
        collected.resize(results.len(), Vec::new());
        collected.iter_mut().zip(results).for_each(|(parts, part)| parts.push(part));
    }
    [Ok(state)].into_iter().chain(collected.iter().map(|parts| concat(parts, 0))).collect()
}
