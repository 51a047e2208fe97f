//! The forward pass. A block of queries meets one tile of keys after another, and keeps a running softmax.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use pelton_runtime::DisjointSlice;
use pelton_runtime::memory::OutOfMemory;

use super::head::{
    Buffers, FEW_QUERIES, Head, Horizon, LONGEST_TILE, STRIP, comes_in_fours, expect, pack, padded, take_positions,
    take_rows, tile_len, width_of,
};
use super::masks::{Scores, multiply};
use super::rounded::{self, Row};
use super::{Attention, Element, Output, Sizes, for_each_task};
use crate::math::lanes::{EXP_NORMAL, exp_above, log};
use crate::rows::row_mut;
use pelton_gemm::{FEW_ROWS, Matrix, Start, multiply_serial, spans};
use pelton_simd::{Four, Lanes, Vector, dispatch, for_lanes};

/// The queries that share the packing of a tile.
pub const BLOCK: usize = 256;
/// Pairs take half as long to multiply, but as long to pack. So their blocks are twice as long, if that leaves so many.
const FEWEST_LONG_BLOCKS: usize = 16;
/// If a tile's weights add up to more, they are taken again relative to its own greatest score.
const MOST_ADDED: f32 = 65536.0;

fn block_len<T: Element>(sizes: Sizes) -> usize {
    let long = BLOCK * T::NUMBERS;
    if sizes.all_heads().saturating_mul(sizes.queries.div_ceil(long)) >= FEWEST_LONG_BLOCKS { long } else { BLOCK }
}

impl<T: Element> Attention<'_, T> {
    pub fn forward(&self, result: &mut [T], log_sum_exp: &mut [f32]) -> Result<(), OutOfMemory> {
        let sizes @ Sizes { queries, keys, value_width, .. } = self.sizes;
        assert_eq!(log_sum_exp.len(), sizes.all_heads() * queries);
        let (result, log_sum_exp) = (Output::new(result, sizes, queries, value_width), DisjointSlice::new(log_sum_exp));
        let (block_len, blocks) = (block_len::<T>(sizes), queries.div_ceil(block_len::<T>(sizes)));
        let room = || RunningSoftmax::new::<T>(sizes);
        for_each_task(sizes, sizes.all_heads() * blocks, [queries.min(block_len), keys], room, |units, softmax| {
            for unit in units {
                // Later queries see more keys, and the longest tasks should start first.
                let (index, first) = (unit / blocks, (blocks - 1 - unit % blocks) * block_len);
                let block = first..queries.min(first + block_len);
                let (head, rows) = (self.head(index), index * queries + first..index * queries + block.end);
                if blocks == 1 && index + 1 < sizes.all_heads() {
                    let next = self.head(index + 1);
                    expect(&[next.query, next.key, next.value]);
                }
                // SAFETY: each block of each head is one unit, which is visited once.
                let (result, log_sum_exp) = unsafe { (|| result.rows(index, block.clone()), log_sum_exp.slice(rows)) };
                if !softmax.run(&head, block.clone(), Tops::Near).finish(result(), value_width, log_sum_exp) {
                    // Huge values can overflow under the early weights, which later scores then shrink, even to zero.
                    // From the log-sum-exp, each weight is final at once.
                    softmax.run(&head, block.clone(), Tops::AtLeast(log_sum_exp)).finish(
                        result(),
                        value_width,
                        log_sum_exp,
                    );
                }
            }
            Ok(())
        })
    }
}

/// For each query, over the keys so far.
pub struct Sums<'a> {
    /// The greatest score, or what [`Tops`] allows in its place.
    pub tops: &'a mut [f32],
    /// The sum of the weights `e^(score - top)`.
    pub totals: &'a mut [f32],
    /// The weighted sum of the values, in padded rows.
    values: &'a mut [f32],
}

impl Sums<'_> {
    /// Writes the queries' results and log-sum-exps. Tells whether all results are finite.
    fn finish<'r, T: Element>(
        self,
        results: impl Iterator<Item = &'r mut [T]>,
        width: usize,
        log_sum_exp: &mut [f32],
    ) -> bool {
        let Self { tops, totals, values } = self;
        let is_finite = dispatch!(|V| {
            for_lanes!(V, 0..log_sum_exp.len(), |at| {
                let total = at.load(totals);
                at.store(log_sum_exp, at.load(tops) + log(total));
                at.store(totals, V::select(total.eq(V::zero()), total, V::splat(1.0) / total));
            });
            let mut zeros = V::zero();
            for (place, &share) in totals[..log_sum_exp.len()].iter().enumerate() {
                let (values, share) = (row_mut(values, place, padded(width)), V::splat(share));
                for_lanes!(V, 0..width, |at| {
                    let mean = at.load(values) * share;
                    at.store(values, mean);
                    zeros = zeros | (mean * V::zero());
                });
            }
            V::all(zeros.eq(V::zero()))
        });
        T::store_rows(values, results);
        is_finite
    }
}

/// What each query's weights are relative to.
#[derive(Clone, Copy)]
pub enum Tops<'a> {
    /// Its greatest score.
    Greatest,
    /// That, or this number if it is more.
    AtLeast(&'a [f32]),
    /// Any of its scores that is not far below the greatest.
    Near,
}

pub struct RunningSoftmax {
    buffers: Buffers<7>,
    tile: usize,
}

impl RunningSoftmax {
    pub fn new<T: Element>(sizes: Sizes) -> Result<Self, OutOfMemory> {
        let (tile, block, width) =
            (tile_len::<T>(sizes), sizes.queries.min(block_len::<T>(sizes)), padded(sizes.value_width));
        let packed = if block > FEW_QUERIES { tile } else { 0 };
        let (keys, values) =
            (packed * sizes.key_width / T::NUMBERS, (packed * width / T::NUMBERS).max(T::room(tile * width)));
        let scores = block.min(STRIP) * tile;
        let lens = [keys, values, scores, T::room(scores), block, block, block * width];
        Ok(Self { buffers: Buffers::new(lens)?, tile })
    }

    /// Takes a block of queries through all the keys.
    pub fn run<T: Element>(&mut self, head: &Head<T>, block: Range<usize>, wanted: Tops) -> Sums<'_> {
        let [packed_keys, packed_values, scores, narrow, tops, totals, values] = self.buffers.split();
        let (stride, width) = (self.tile, padded(width_of(head.value)));
        let rounds_at_once = T::NUMBERS == 2 && head.dropout.is_none() && rounded::is_available();
        tops.fill(f32::NEG_INFINITY);
        if let Tops::AtLeast(least) = wanted {
            tops[..least.len()].copy_from_slice(least);
        }
        totals.fill(0.0);
        if head.key.rows == 0 {
            values.fill(0.0);
        }
        for tile in spans(0..head.seen(block.end - 1, &(0..head.key.rows)), self.tile) {
            let mut key = take_rows(head.key, tile.clone()).transposed();
            if block.len() > FEW_QUERIES {
                key = pack(key, packed_keys);
            }
            let value = T::summed_over_rows(take_rows(head.value, tile.clone()), block.len() > FEW_ROWS, packed_values);
            for (strip, keys) in head.strips(&block, tile) {
                let (place, rows, seen) = (strip.start - block.start, strip.len(), keys.len());
                let start = if keys.start == 0 { Start::Zero } else { Start::Output };
                let (queries, seen_keys) = (take_rows(head.query, strip.clone()), key.block(0..key.rows, 0..seen));
                multiply_serial(queries, seen_keys, Start::Zero, scores, stride);
                let values = &mut values[place * width..];
                let sums = Sums { tops: &mut tops[place..], totals: &mut totals[place..], values };
                let at_once = rounds_at_once.then(|| (cast_slice_mut(narrow), wanted));
                dispatch!(|V| match comes_in_fours::<V>(seen) {
                    true => weigh::<Four<V>, T>(head, strip, keys, (scores, at_once), stride, sums),
                    false => weigh::<V, T>(head, strip, keys, (scores, at_once), stride, sums),
                });
                let weights = match rounds_at_once {
                    true => Matrix::row_major(cast_slice(narrow), rows, seen.div_ceil(2), stride / 2),
                    false => T::left(Matrix::row_major(scores, rows, seen, stride), narrow),
                };
                multiply_serial(weights, take_positions(value, 0..seen), start, values, width);
            }
        }
        Sums { tops, totals, values }
    }
}

/// Turns a strip's products into weights, and brings its sums to the new greatest scores. If there is a `narrow`
/// buffer, the weights go there, and otherwise over the products.
#[inline(always)]
fn weigh<V: Vector, T: Element>(
    head: &Head<T>,
    strip: Range<usize>,
    keys: Range<usize>,
    (scores, narrow): (&mut [f32], Option<(&mut [bf16], Tops)>),
    stride: usize,
    sums: Sums,
) {
    let products = Scores { queries: strip.clone(), keys: keys.clone(), data: scores, stride };
    let (scale, mut narrow) = (head.apply_masks::<V>(products), narrow.filter(|_| T::NUMBERS == 2));
    let factor = V::splat(scale);
    let (len, hidden) = (keys.len().next_multiple_of(V::LANES), V::splat(f32::NEG_INFINITY));
    let [mut shifts, mut fades, mut added] = [[0.0; STRIP]; 3];
    let weigh_and_round = |products: &[f32], shifts: &[f32], narrow: &mut [bf16], added: &mut [f32]| {
        let rows = strip.clone().zip(products.chunks_exact(stride)).zip(shifts);
        let rows =
            rows.map(|((query, row), &shift)| Row { products: &row[..head.seen(query, &keys)], factor: scale, shift });
        let rows = rows.zip(narrow.chunks_exact_mut(stride)).zip(added);
        rounded::weigh(rows.map(|((row, out), total)| (row, &mut out[..keys.len().next_multiple_of(2)], total)));
    };
    // bfloat16 has the range of float32, so the tops of earlier tiles mostly serve, which saves a pass.
    if let Some((narrow, Tops::Near)) = &mut narrow
        && sums.tops[..strip.len()].iter().all(|top| top.is_finite())
    {
        weigh_and_round(scores, sums.tops, narrow, &mut added);
        if added.iter().fold(true, |are_modest, &total| are_modest & (total <= MOST_ADDED)) {
            for_lanes!(V, 0..strip.len(), |at| at.store(sums.totals, at.load(sums.totals) + at.load(&added)));
            return;
        }
    }
    for ((query, scores), top) in strip.clone().zip(scores.chunks_exact_mut(stride)).zip(&mut shifts) {
        let (mut horizon, mut best) = (Horizon::<V>::new(head.seen(query, &keys)), hidden);
        if narrow.is_some() && head.seen(query, &keys) == len {
            for scores in scores[..len].chunks_exact(V::LANES) {
                best = (V::load(scores) * factor).max(best);
            }
        } else {
            for at in Lanes::<V>::whole(0..len) {
                let score = V::select(horizon.advance(), at.load(scores) * factor, hidden);
                if narrow.is_none() {
                    at.store(scores, score);
                }
                best = score.max(best);
            }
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
    if let Some((narrow, _)) = narrow {
        weigh_and_round(scores, &shifts, narrow, &mut added);
    } else {
        for ((scores, &shift), added) in scores.chunks_exact_mut(stride).zip(&shifts[..strip.len()]).zip(&mut added) {
            let mut total = V::zero();
            for at in Lanes::<V>::whole(0..len) {
                let weight = exp_above(at.load(scores) - V::splat(shift), EXP_NORMAL);
                at.store(scores, weight);
                total = total + weight;
            }
            *added = total.sum();
        }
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
        let width = width_of(head.value);
        for (place, &fade) in fades[..strip.len()].iter().enumerate().filter(|&(_, &fade)| fade != 1.0) {
            let values = row_mut(sums.values, place, padded(width));
            for_lanes!(V, 0..width, |at| at.store(values, at.load(values) * V::splat(fade)));
        }
    }
}
