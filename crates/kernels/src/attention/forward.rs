//! The forward pass. A block of queries meets one tile of keys after another, and keeps a running softmax.

use std::ops::Range;

use pelton_runtime::DisjointSlice;
use pelton_runtime::memory::OutOfMemory;

use super::head::{
    Buffers, FEW_QUERIES, Head, Horizon, LONGEST_TILE, STRIP, comes_in_fours, pack, padded, take_rows, tile_len,
};
use super::masks::{Scores, multiply};
use super::{Attention, Output, Sizes, for_each_task};
use crate::math::lanes::{EXP_NORMAL, exp_above, log};
use crate::rows::{row, row_mut};
use pelton_gemm::{FEW_ROWS, Matrix, Start, multiply_serial, spans};
use pelton_simd::{Four, Lanes, Vector, dispatch, for_lanes};

/// The queries that share the packing of a tile.
pub const BLOCK: usize = 256;

impl Attention<'_> {
    pub fn forward(&self, result: &mut [f32], log_sum_exp: &mut [f32]) -> Result<(), OutOfMemory> {
        let sizes @ Sizes { queries, keys, value_width, .. } = self.sizes;
        assert_eq!(log_sum_exp.len(), sizes.all_heads() * queries);
        let (result, log_sum_exp) = (Output::new(result, sizes, queries, value_width), DisjointSlice::new(log_sum_exp));
        let blocks = queries.div_ceil(BLOCK);
        let room = || RunningSoftmax::new(sizes);
        for_each_task(sizes, sizes.all_heads() * blocks, [queries.min(BLOCK), keys], room, |units, softmax| {
            for unit in units {
                // Later queries see more keys, and the longest tasks should start first.
                let (index, first) = (unit / blocks, (blocks - 1 - unit % blocks) * BLOCK);
                let block = first..queries.min(first + BLOCK);
                let (head, rows) = (self.head(index), index * queries + first..index * queries + block.end);
                // SAFETY: each block of each head is one unit, which is visited once.
                let (result, log_sum_exp) = unsafe { (|| result.rows(index, block.clone()), log_sum_exp.slice(rows)) };
                if !softmax.run(&head, block.clone(), None).finish(result(), value_width, log_sum_exp) {
                    // Huge values can overflow under the early weights, which later scores then shrink, even to zero.
                    // From the log-sum-exp, each weight is final at once.
                    softmax.run(&head, block.clone(), Some(log_sum_exp)).finish(result(), value_width, log_sum_exp);
                }
            }
            Ok(())
        })
    }
}

/// For each query, over the keys so far.
pub struct Sums<'a> {
    /// The greatest score.
    pub tops: &'a mut [f32],
    /// The sum of the weights `e^(score - top)`.
    pub totals: &'a mut [f32],
    /// The weighted sum of the values, in padded rows.
    values: &'a mut [f32],
}

impl Sums<'_> {
    /// Writes the queries' results and log-sum-exps. Tells whether all results are finite.
    fn finish<'r>(self, results: impl Iterator<Item = &'r mut [f32]>, width: usize, log_sum_exp: &mut [f32]) -> bool {
        let Self { tops, totals, values } = self;
        dispatch!(|V| {
            for_lanes!(V, 0..log_sum_exp.len(), |at| {
                let total = at.load(totals);
                at.store(log_sum_exp, at.load(tops) + log(total));
                at.store(totals, V::select(total.eq(V::zero()), total, V::splat(1.0) / total));
            });
            let mut zeros = V::zero();
            for (place, result) in results.enumerate() {
                let (values, share) = (row(values, place, padded(width)), V::splat(totals[place]));
                for_lanes!(V, 0..width, |at| {
                    let mean = at.load(values) * share;
                    at.store(result, mean);
                    zeros = zeros | (mean * V::zero());
                });
            }
            V::all(zeros.eq(V::zero()))
        })
    }
}

pub struct RunningSoftmax {
    buffers: Buffers<6>,
    tile: usize,
}

impl RunningSoftmax {
    pub fn new(sizes: Sizes) -> Result<Self, OutOfMemory> {
        let (tile, block, width) = (tile_len(sizes), sizes.queries.min(BLOCK), padded(sizes.value_width));
        let packed = if block > FEW_QUERIES { tile } else { 0 };
        let lens = [packed * sizes.key_width, packed * width, block.min(STRIP) * tile, block, block, block * width];
        Ok(Self { buffers: Buffers::new(lens)?, tile })
    }

    /// Takes at most `BLOCK` queries through all the keys. Their tops are at least `first_tops`.
    pub fn run(&mut self, head: &Head, block: Range<usize>, first_tops: Option<&[f32]>) -> Sums<'_> {
        let [packed_keys, packed_values, scores, tops, totals, values] = self.buffers.split();
        let (stride, width) = (self.tile, padded(head.value.cols));
        tops.fill(f32::NEG_INFINITY);
        tops.iter_mut().zip(first_tops.unwrap_or_default()).for_each(|(top, &first)| *top = first);
        totals.fill(0.0);
        if head.key.rows == 0 {
            values.fill(0.0);
        }
        for tile in spans(0..head.seen(block.end - 1, &(0..head.key.rows)), self.tile) {
            let (mut key, mut value) =
                (take_rows(head.key, tile.clone()).transposed(), take_rows(head.value, tile.clone()));
            if block.len() > FEW_QUERIES {
                key = pack(key, packed_keys);
            }
            if block.len() > FEW_ROWS {
                value = pack(value, packed_values);
            }
            for (strip, keys) in head.strips(&block, tile) {
                let (place, rows, seen) = (strip.start - block.start, strip.len(), keys.len());
                let start = if keys.start == 0 { Start::Zero } else { Start::Output };
                let (queries, seen_keys) = (take_rows(head.query, strip.clone()), key.block(0..key.rows, 0..seen));
                multiply_serial(queries, seen_keys, Start::Zero, scores, stride);
                let values = &mut values[place * width..];
                let sums = Sums { tops: &mut tops[place..], totals: &mut totals[place..], values };
                dispatch!(|V| match comes_in_fours::<V>(seen) {
                    true => weigh::<Four<V>>(head, strip, keys, scores, stride, sums),
                    false => weigh::<V>(head, strip, keys, scores, stride, sums),
                });
                let weights = Matrix::row_major(scores, rows, seen, stride);
                multiply_serial(weights, take_rows(value, 0..seen), start, values, width);
            }
        }
        Sums { tops, totals, values }
    }
}

/// Turns a strip's products into weights, and brings its sums to the new greatest scores.
#[inline(always)]
fn weigh<V: Vector>(
    head: &Head,
    strip: Range<usize>,
    keys: Range<usize>,
    scores: &mut [f32],
    stride: usize,
    sums: Sums,
) {
    let products = Scores { queries: strip.clone(), keys: keys.clone(), data: scores, stride };
    let factor = V::splat(head.apply_masks::<V>(products));
    let (len, hidden) = (keys.len().next_multiple_of(V::LANES), V::splat(f32::NEG_INFINITY));
    let [mut shifts, mut fades, mut added] = [[0.0; STRIP]; 3];
    for ((query, scores), top) in strip.clone().zip(scores.chunks_exact_mut(stride)).zip(&mut shifts) {
        let (mut horizon, mut best) = (Horizon::<V>::new(head.seen(query, &keys)), hidden);
        for at in Lanes::<V>::whole(0..len) {
            let score = V::select(horizon.advance(), at.load(scores) * factor, hidden);
            at.store(scores, score);
            best = score.max(best);
        }
        *top = best.greatest();
    }
    for_lanes!(V, 0..strip.len(), |at| {
        let old = at.load(sums.tops);
        let top = old.max(at.load(&shifts));
        let shift = V::select(top.eq(hidden), V::zero(), top);
        at.store(sums.tops, top);
        at.store(&mut shifts, shift);
        at.store(&mut fades, exp_above(old - shift, EXP_NORMAL));
    });
    for ((scores, &shift), added) in scores.chunks_exact_mut(stride).zip(&shifts[..strip.len()]).zip(&mut added) {
        let mut total = V::zero();
        for at in Lanes::<V>::whole(0..len) {
            let weight = exp_above(at.load(scores) - V::splat(shift), EXP_NORMAL);
            at.store(scores, weight);
            total = total + weight;
        }
        *added = total.sum();
    }
    for_lanes!(V, 0..strip.len(), |at| {
        at.store(sums.totals, at.load(sums.totals).mul_add(at.load(&fades), at.load(&added)));
    });
    if let Some(dropout) = head.dropout {
        let mut room = [0.0; LONGEST_TILE];
        for (query, weights) in strip.clone().zip(scores.chunks_exact_mut(stride)) {
            multiply::<V>(weights, head.dropout_factors(dropout, (query, &keys), &mut room));
        }
    }
    if keys.start > 0 {
        let width = padded(head.value.cols);
        for (place, &fade) in fades[..strip.len()].iter().enumerate().filter(|&(_, &fade)| fade != 1.0) {
            let values = row_mut(sums.values, place, width);
            for_lanes!(V, 0..head.value.cols, |at| at.store(values, at.load(values) * V::splat(fade)));
        }
    }
}
