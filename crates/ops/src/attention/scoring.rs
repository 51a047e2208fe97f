//! Attention with all that the front ends add to its scores: masks, windows, caps, sinks and dropout.
//!
//! The fused kernel ([`Attention`]) never holds a score for each query and each key. Where it does not apply, the
//! queries are taken in chunks, so that only a chunk's scores are held at once.

use pelton_ir::sharers;
use pelton_tensor::ops::{Attention, attention_scale};

use super::heads::{shared_by, times_shared};
use crate::chunks::{Chunk, Chunked};
use crate::prelude::*;

/// With fewer queries in a chunk, reading the keys would take longer than the arithmetic.
const FEWEST_QUERIES: i64 = 128;

/// Lets query `i` see the keys from `i + offset - before` to `i + offset + after`. A bound of `None` is no bound.
#[derive(Clone, Default)]
pub struct Window {
    /// `None` stands for zero.
    pub offset: Option<Tensor>,
    pub before: Option<i64>,
    pub after: Option<i64>,
    /// How many keys each item of the batch has. The keys and values past those may hold anything.
    pub lengths: Option<Tensor>,
}

impl Window {
    fn is_bounded(&self) -> bool {
        self.before.or(self.after).is_some() || self.lengths.is_some()
    }

    /// Whether query `i` sees just the keys `0..=i`, for which the kernel needs no mask.
    fn is_causal(&self) -> bool {
        self.is_within_causal() && self.before.is_none() && self.lengths.is_none()
    }

    fn is_within_causal(&self) -> bool {
        self.offset.is_none() && self.after == Some(0)
    }

    /// The first key that each query of the chunk sees, and the one after its last, unless the window has no bounds.
    fn band(&self, queries: &Chunk, key: &Tensor) -> Result<Option<[Tensor; 2]>> {
        /// No sequence is longer than this, which keeps the sums from overflowing.
        const LONGEST: i64 = 1 << 30;
        if !self.is_bounded() {
            return Ok(None);
        }
        let places = queries.positions()?.along_axis(key.rank() - 2, key.rank())?;
        let places = self.offset.as_ref().map_or(Ok(places.clone()), |offset| places.add(offset))?;
        let first = self.before.map_or_else(|| places.number(0), |reach| places.sub(reach.min(LONGEST)))?;
        let end = self.after.map_or_else(|| places.number(2 * LONGEST), |reach| places.add(reach.min(LONGEST) + 1))?;
        Ok(Some([first, self.lengths.as_ref().map_or(Ok(end.clone()), |lengths| end.minimum(lengths))?]))
    }

    /// Whether each query of the chunk sees each key. There is no mask if the window has no bounds.
    fn mask(&self, queries: &Chunk, key: &Tensor) -> Result<Option<Tensor>> {
        let Some([first, end]) = self.band(queries, key)? else { return Ok(None) };
        let keys = arange(&key.shape()[key.rank() - 2])?;
        let is_early = keys.lt(end)?;
        Ok(Some(if self.before.is_some() { is_early.and(keys.ge(first)?)? } else { is_early }))
    }
}

/// How the scores become weights. Unless a method says otherwise, operands are `(batch, heads, length, width)`.
#[derive(Clone, Default)]
pub struct Scoring {
    /// The factor of the scores. By default it is one over the square root of the width.
    pub scale: Option<f64>,
    /// If it is positive, each score becomes `softcap * tanh(score / softcap)`.
    pub softcap: f64,
    pub window: Window,
    /// A bool mask is true where a query may look, and any other is added to the scores. The masks stay apart, since
    /// their sum can be far larger than all of them.
    pub masks: Vec<Tensor>,
    /// For each head, the score of one more key, whose value is zero.
    pub sink: Option<Tensor>,
    /// The probability that the kernel drops a weight.
    pub dropout: f64,
    /// Whether to assume that only a mask hides a key. It saves passes over the scores, but a row that is minus
    /// infinity by itself then gets NaN as its weights, as in PyTorch.
    pub trusts_scores: bool,
}

type Attend = fn(&Scoring, [&Tensor; 3], &Chunk) -> Result<Tensor>;

impl Scoring {
    /// Adds a mask, with four axes.
    pub fn mask(&mut self, mask: &Tensor) -> Result<()> {
        ensure!(mask.rank() <= 4, Value, "a mask must have at most 4 dimensions, not shape {}", mask.shape());
        mask.with_rank(4).map(|mask| self.masks.push(mask))
    }

    /// The heads of the key and of the value may each serve several heads of the query.
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let ([_, heads, len, _], [_, _, keys, _]) = (query.sizes("the query")?, key.sizes("the key")?);
        value.sizes::<4>("the value")?;
        let operands = [query, key, &value.astype(query.dtype())?];
        // The kernel has no backward pass for a cap.
        let is_capped_in_training = self.softcap > 0.0 && operands.iter().any(|x| x.requires_grad());
        let is_fused = self.sink.is_none() && !self.masks.iter().any(Tensor::requires_grad) && !is_capped_in_training;
        if is_fused && query.dtype() != DType::F64 {
            return self.attend_fused(operands, &heads, &Chunk::whole(&len));
        }
        // No mask hides a NaN in a value, nor from the gradient in a key.
        let within_lengths = |x: &Tensor| match &self.window.lengths {
            Some(lengths) => x.unless(&arange(&keys)?.along_axis(2, 4)?.ge(lengths)?, 0),
            None => Ok(x.clone()),
        };
        let operands = [query, &within_lengths(key)?, &within_lengths(operands[2])?];
        self.in_chunks(operands, FEWEST_QUERIES, |scoring, operands @ [query, key, value], chunk| {
            match scoring.suits_kernel() {
                true => scoring.attend_fused(operands, &query.shape()[1], chunk),
                false => times_shared(&scoring.stages_of(query, key, chunk)?[3], value),
            }
        })
    }

    /// For operands of `(..., length, width)`, whose leading axes broadcast, with no cap, sink or window but the causal
    /// one. Dynamic sizes are never taken in chunks, since that needs a loop, which has no second derivative.
    pub(super) fn attend_broadcasting(&self, operands: [&Tensor; 3]) -> Result<Tensor> {
        let ([query, key, _], all) = (operands, || operands.into_iter().chain(&self.masks));
        if (self.suits_kernel() && query.dtype() != DType::F64)
            || operands.iter().any(|x| x.rank() < 2)
            || all().flat_map(|x| x.shape().iter()).any(|size| size.constant().is_none())
        {
            return self.kernel(self.masks.clone(), self.window.is_causal()).apply(operands);
        }
        // The gradient of a mask is as large as the mask for each chunk, so a chunk's scores are made larger still.
        let room = self.masks.iter().map(|mask| mask.ty().known_elements() as i64).max().unwrap_or(0).saturating_mul(4);
        let shortest = (room / trace::specialize(&scores_of_a_query(query, key))?.max(1)).max(FEWEST_QUERIES / 2);
        self.in_chunks(operands, shortest, |scoring, [query, key, value], chunk| {
            let (masks, causal) = scoring.masks_of(chunk, key, true)?;
            scoring.kernel(masks, causal).apply([&rows_of(query, chunk)?, key, value])
        })
    }

    /// The scores at each stage: as they are, capped, masked, and as weights.
    pub fn stages(&self, query: &Tensor, key: &Tensor) -> Result<[Tensor; 4]> {
        self.stages_of(query, key, &Chunk::whole(&query.shape()[2]))
    }

    fn suits_kernel(&self) -> bool {
        self.softcap <= 0.0 && self.sink.is_none() && !self.masks.iter().any(Tensor::requires_grad)
    }

    fn kernel(&self, masks: Vec<Tensor>, causal: bool) -> Attention {
        let Self { scale, dropout, softcap, .. } = *self;
        let masks = masks.into_iter().map(Into::into).collect();
        Attention { masks, scale, causal, dropout, softcap, ..Attention::default() }
    }

    /// Calls `attend` for chunks of at least `shortest` queries, and joins its results.
    fn in_chunks(&self, operands: [&Tensor; 3], shortest: i64, attend: Attend) -> Result<Tensor> {
        let ([query, key, value], scoring) = (operands, self.clone());
        let (axis, len) = (query.rank().max(key.rank()).max(value.rank()) - 2, &query.shape()[query.rank() - 2]);
        let operands: Vec<_> = operands.into_iter().chain(&self.masks).chain(&self.sink).cloned().collect();
        let queries = Chunked { axis, len, elements_each: scores_of_a_query(query, key), shortest };
        queries.map(&operands, move |operands, chunk| {
            let (masks, sink) = operands[3..].split_at(scoring.masks.len());
            let scoring = Self { masks: masks.into(), sink: sink.first().cloned(), ..scoring.clone() };
            attend(&scoring, [&operands[0], &operands[1], &operands[2]], chunk)
        })
    }

    /// The masks for a chunk of queries, and whether the kernel must be causal. Otherwise the last mask is the window's.
    fn masks_of(&self, chunk: &Chunk, key: &Tensor, is_for_kernel: bool) -> Result<(Vec<Tensor>, bool)> {
        let causal = is_for_kernel && self.window.is_causal() && chunk.is_whole();
        let window = if causal { None } else { self.window.mask(chunk, key).transpose() };
        Ok((self.masks.iter().map(|mask| rows_of(mask, chunk)).chain(window).collect::<Result<_>>()?, causal))
    }

    fn attend_fused(&self, [query, key, value]: [&Tensor; 3], heads: &Size, chunk: &Chunk) -> Result<Tensor> {
        let query = rows_of(query, chunk)?;
        let is_grouped = sharers(query.shape(), key.shape()).is_some() && key.shape()[1] == value.shape()[1];
        let shares_heads = is_grouped && self.dropout == 0.0;
        let [key, value] = [key, value].map(|x| if shares_heads { Ok(x.clone()) } else { shared_by(x, heads) });
        let (key, value) = (key?, value?);
        if self.dropout != 0.0 || self.window.is_causal() && chunk.is_whole() {
            let (masks, causal) = self.masks_of(chunk, &key, true)?;
            return Attention { shares_heads, ..self.kernel(masks, causal) }.apply([&query, &key, &value]);
        }
        // The band says it all, but the backward pass skips the keys that are hidden only if it knows that it is causal.
        let causal = self.window.is_within_causal() && chunk.is_whole();
        let masks = self.masks.iter().map(|mask| rows_of(mask, chunk)).collect::<Result<_>>()?;
        Attention { band: self.window.band(chunk, &key)?, shares_heads, ..self.kernel(masks, causal) }
            .apply([&query, &key, &value])
    }

    fn stages_of(&self, query: &Tensor, key: &Tensor, chunk: &Chunk) -> Result<[Tensor; 4]> {
        let scaled = rows_of(query, chunk)?.mul(attention_scale(self.scale, &query.shape()[3])?)?;
        let (scores, (masks, _)) = (times_shared(&scaled, &key.transposed()?)?, self.masks_of(chunk, key, false)?);
        let capped =
            if self.softcap > 0.0 { scores.div(self.softcap)?.tanh()?.mul(self.softcap)? } else { scores.clone() };
        let masked = masks.iter().try_fold(capped.clone(), |scores, mask| match mask.dtype() {
            DType::Bool => mask.choose(scores, f64::NEG_INFINITY),
            _ => scores.add(mask),
        })?;
        // A blind query is one that sees no key. Its weights are zeros, where a softmax would give NaN.
        let (keys, over_keys) = (&masked.shape()[3], |x: Tensor, how| x.reduce(how, Axes::one(3), true));
        let is_blind = match (self.trusts_scores && masks.is_empty(), Size::ZERO.surely_less(keys)) {
            (true, _) => None,
            (_, true) => Some(over_keys(masked.detach(), Reduction::Max)?.eq(f64::NEG_INFINITY)?),
            (_, false) => Some(over_keys(masked.ne(f64::NEG_INFINITY)?, Reduction::Sum)?.eq(0)?),
        };
        let unless_blind = |x: &Tensor| is_blind.as_ref().map_or(Ok(x.clone()), |is_blind| x.unless(is_blind, 0));
        let mut rivals = unless_blind(&masked)?;
        if let Some(sink) = &self.sink {
            let sink = sink.astype(rivals.dtype())?.along_axis(1, 4)?;
            rivals = concat(&[rivals.clone(), sink.broadcast_to(rivals.shape().with(3, Size::ONE))?], 3)?;
        }
        let weights = unless_blind(&rivals.softmax(3, false)?.part(3, Size::ZERO, keys)?)?;
        Ok([scores, capped, masked, weights])
    }
}

/// The chunk's rows of the queries or of a mask.
fn rows_of(x: &Tensor, chunk: &Chunk) -> Result<Tensor> {
    if x.rank() < 2 { Ok(x.clone()) } else { chunk.of(x, x.rank() - 2) }
}

/// The number of scores at one position of the queries, over all heads and the whole batch.
fn scores_of_a_query(query: &Tensor, key: &Tensor) -> Size {
    Shape::product(&query.shape()[..query.rank() - 2]) * &key.shape()[key.rank() - 2]
}
