//! The backward pass. A tile of keys meets all the queries, and their weights are recomputed from the log-sum-exp.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::forward::{self, RunningSoftmax};
use super::head::{
    Buffers, FEW_QUERIES, Head, Horizon, LONGEST_TILE, STAIR, comes_in_fours, pack, padded, take_rows, tile_len,
};
use super::masks::{Scores, multiply};
use super::{Attention, Gradients, Heads, Output, Sizes, for_each_task};
use crate::math::lanes::{EXP_NORMAL, exp_above};
use crate::rows::{COARSE_LOG_SUM_EXP, TASK_ELEMENTS, row};
use pelton_gemm::{Matrix, Start, multiply_serial, spans};
use pelton_simd::{Four, Lanes, Vector, dispatch, for_lanes, vectorized};

/// The queries whose weights for one tile are held at once.
const BLOCK: usize = 192;
/// With fewer heads than this, each head's tiles are dealt to several units, so that all threads have work.
const FEWEST_UNITS: usize = 16;
const FEWEST_TILES_PER_UNIT: usize = 4;

impl Attention<'_> {
    /// `result` and `log_sum_exp` come from the forward pass, and `grad` is the result's gradient.
    pub fn backward(&self, grad: Heads, result: Heads, log_sum_exp: &[f32], out: Gradients) -> Result<(), OutOfMemory> {
        let sizes @ Sizes { queries, keys, key_width, value_width, .. } = self.sizes;
        assert_eq!(log_sum_exp.len(), sizes.all_heads() * queries);
        let (tile, len) = (tile_len(sizes), out.query.len());
        let shares = (FEWEST_UNITS / sizes.all_heads().max(1)).min(keys / tile / FEWEST_TILES_PER_UNIT).max(1);
        // Each share but the first leaves its part of the queries' gradient here.
        let mut later_shares = Scratch::new((shares - 1) * len)?;
        let mut rest = &mut later_shares[..];
        let parts = std::iter::once(&mut *out.query).chain((1..shares).filter_map(|_| rest.split_off_mut(..len)));
        let query_grads: Vec<_> = parts.map(|part| Output::new(part, sizes, queries, key_width)).collect();
        let key_grad = Output::new(out.key, sizes, keys, key_width);
        let value_grad = Output::new(out.value, sizes, keys, value_width);

        let room = || Ok((Queries::buffers(sizes)?, Queries::tile_buffers(sizes)?));
        for_each_task(
            sizes,
            sizes.all_heads() * shares,
            [queries, keys / shares],
            room,
            |units, (for_queries, for_tile)| {
                for unit in units {
                    let (index, share) = (unit / shares, unit % shares);
                    let (head, log_sum_exp) = (self.head(index), row(log_sum_exp, index, queries));
                    let [grad, result] = [grad, result].map(|of| sizes.dense_rows(of, index, queries, value_width));
                    let mut all = Queries::new(head, grad, result, log_sum_exp, for_queries);
                    if log_sum_exp.iter().any(is_coarse) {
                        all.recompute_softmax(sizes)?;
                        all.refine_expected(log_sum_exp, tile, for_tile);
                    }
                    for keys in spans(0..keys, tile).skip(share).step_by(shares) {
                        let [key_sums, value_sums] = all.meet(keys.clone(), tile, for_tile);
                        // SAFETY: each tile of each head belongs to one unit, which is visited once.
                        unsafe {
                            key_grad.copy(index, keys.clone(), key_sums);
                            value_grad.copy(index, keys, value_sums);
                        }
                    }
                    // SAFETY: a unit has its head to itself within its share.
                    unsafe { query_grads[share].copy(index, 0..queries, all.query_grad) };
                }
                Ok(())
            },
        )?;

        for share in later_shares.chunks(len.max(1)) {
            pool::for_each_chunk(out.query, TASK_ELEMENTS, |first, totals| {
                totals.iter_mut().zip(&share[first..]).for_each(|(total, part)| *total += part);
            });
        }
        Ok(())
    }
}

fn is_coarse(log_sum_exp: &f32) -> bool {
    log_sum_exp.is_finite() && log_sum_exp.abs() >= COARSE_LOG_SUM_EXP
}

impl Output<'_> {
    /// Fills some positions from padded rows.
    ///
    /// # Safety
    /// As for [`Output::rows`].
    unsafe fn copy(&self, index: usize, positions: Range<usize>, from: &[f32]) {
        // SAFETY: as the caller promises.
        let rows = unsafe { self.rows(index, positions) };
        dispatch!(|V| for (place, to) in rows.enumerate() {
            let from = row(from, place, padded(self.width));
            for_lanes!(V, 0..to.len(), |at| at.store(to, at.load(from)));
        });
    }
}

/// All the queries of a head, ready to meet its keys.
struct Queries<'a> {
    head: Head<'a>,
    grad: Matrix<'a, f32>,
    /// A weight is `e^(score - top - log_total)`.
    tops: &'a mut [f32],
    log_totals: &'a mut [f32],
    /// The weighted mean of the weights' gradients, which is `grad · result`.
    expected: &'a mut [f32],
    query_grad: &'a mut [f32],
}

impl<'a> Queries<'a> {
    fn buffers(Sizes { queries, key_width, value_width, .. }: Sizes) -> Result<Buffers<6>, OutOfMemory> {
        Buffers::new([padded(key_width), padded(value_width), 1, 1, 1, padded(key_width)].map(|width| queries * width))
    }

    fn tile_buffers(sizes: Sizes) -> Result<Buffers<7>, OutOfMemory> {
        let (key, value, block) = (padded(sizes.key_width), padded(sizes.value_width), sizes.queries.min(BLOCK));
        Buffers::new([key, key, value, block, block, key, value].map(|width| tile_len(sizes) * width))
    }

    fn new(
        head: Head<'a>,
        grad: Matrix<f32>,
        result: Matrix<f32>,
        log_sum_exp: &[f32],
        buffers: &'a mut Buffers<6>,
    ) -> Self {
        let [packed_query, packed_grad, tops, log_totals, expected, query_grad] = buffers.split();
        let (head, grad) = (Head { query: pack(head.query, packed_query), ..head }, pack(grad, packed_grad));
        tops[..log_sum_exp.len()].copy_from_slice(log_sum_exp);
        log_totals.fill(0.0);
        query_grad.fill(0.0);
        dispatch!(|V| for (query, expected) in expected[..grad.rows].iter_mut().enumerate() {
            let (grads, results) =
                (&grad.data[query * grad.row_stride..], result.data.get(query * result.row_stride..));
            let mut dot = V::zero();
            for_lanes!(V, 0..grad.cols, |at| dot = at.load(grads).mul_add(at.load(results.unwrap_or_default()), dot));
            *expected = dot.sum();
        });
        Self { head, grad, tops, log_totals, expected, query_grad }
    }

    /// Recovers the two terms that a large log-sum-exp has blurred, as under a mask of -1e9 on a whole row.
    fn recompute_softmax(&mut self, sizes: Sizes) -> Result<(), OutOfMemory> {
        let mut softmax = RunningSoftmax::new(sizes)?;
        for block in spans(0..sizes.queries, forward::BLOCK) {
            let sums = softmax.run(&Head { dropout: None, ..self.head }, block.clone(), None);
            for (place, query) in block.enumerate() {
                let total = sums.totals[place];
                (self.tops[query], self.log_totals[query]) =
                    (sums.tops[place], if total == 0.0 { 0.0 } else { total.ln() });
            }
        }
        Ok(())
    }

    /// Huge scores give one key all the weight. Its gradient is then zero only if `expected` has the very bits of its
    /// weight's gradient, and any other rounding would be multiplied by a huge key or query. The gradients of a query's
    /// scores should sum to zero, so their sum tells what `expected` lacks.
    fn refine_expected(&mut self, log_sum_exp: &[f32], stride: usize, buffers: &mut Buffers<7>) {
        let [_, flipped_key, flipped_value, weights, score_grads, ..] = buffers.split();
        let (head, mut sums) = (self.head, [0.0; BLOCK]);
        let has_coarse = |queries: &Range<usize>| log_sum_exp[queries.clone()].iter().any(is_coarse);
        for block in spans(0..self.grad.rows, BLOCK).filter(has_coarse) {
            sums.fill(0.0);
            for tile in spans(0..head.seen(block.end - 1, &(0..head.key.rows)), stride) {
                let columns = self.columns(&tile, [flipped_key, flipped_value]);
                for (strip, keys) in head.strips(&block, tile).filter(|(strip, _)| has_coarse(strip)) {
                    self.pair(&strip, &keys, columns, [weights, score_grads], stride);
                    for (query, grads) in strip.zip(score_grads.chunks(stride)) {
                        sums[query - block.start] += grads[..keys.len()].iter().sum::<f32>();
                    }
                }
            }
            for (query, lack) in block.zip(sums.map(|sum| sum / head.scale)) {
                if is_coarse(&log_sum_exp[query]) && lack.is_finite() {
                    self.expected[query] += lack;
                }
            }
        }
    }

    /// A tile's keys and values, transposed.
    fn columns<'b>(&self, tile: &Range<usize>, [for_keys, for_values]: [&'b mut [f32]; 2]) -> [Matrix<'b, f32>; 2]
    where
        'a: 'b,
    {
        [(self.head.key, for_keys), (self.head.value, for_values)].map(|(rows, room)| {
            let columns = take_rows(rows, tile.clone()).transposed();
            if self.grad.rows > FEW_QUERIES { pack(columns, room) } else { columns }
        })
    }

    /// Writes the weights that a strip gives the first keys of a tile, and the gradients of their scaled scores.
    fn pair(
        &self,
        strip: &Range<usize>,
        keys: &Range<usize>,
        [key_columns, value_columns]: [Matrix<f32>; 2],
        [weights, score_grads]: [&mut [f32]; 2],
        stride: usize,
    ) {
        let products = [(self.head.query, key_columns, &mut *weights), (self.grad, value_columns, score_grads)];
        for (left, right, out) in products {
            let right = right.block(0..right.rows, 0..keys.len());
            multiply_serial(take_rows(left, strip.clone()), right, Start::Zero, out, stride);
        }
        dispatch!(|V| match comes_in_fours::<V>(keys.len()) {
            true => self.differentiate::<Four<V>>(strip.clone(), keys.clone(), weights, score_grads, stride),
            false => self.differentiate::<V>(strip.clone(), keys.clone(), weights, score_grads, stride),
        });
    }

    /// Adds to the queries' gradient, and gives those of the tile's keys and values, in padded rows.
    fn meet<'b>(&mut self, tile: Range<usize>, stride: usize, buffers: &'b mut Buffers<7>) -> [&'b [f32]; 2] {
        let [packed_key, flipped_key, flipped_value, weights, score_grads, key_grad, value_grad] = buffers.split();
        let (head, grad) = (self.head, self.grad);
        let (key_stride, value_stride) = (padded(head.key.cols), padded(head.value.cols));
        key_grad.fill(0.0);
        value_grad.fill(0.0);
        let (key, columns) = (take_rows(head.key, tile.clone()), self.columns(&tile, [flipped_key, flipped_value]));
        let key = if grad.rows > FEW_QUERIES { pack(key, packed_key) } else { key };

        for block in spans(head.seeing(&(0..grad.rows), tile.start), BLOCK) {
            for (strip, keys) in head.strips(&block, tile.clone()) {
                let (first, seen) = ((strip.start - block.start) * stride, keys.len());
                let (weights, score_grads) = (&mut weights[first..], &mut score_grads[first..]);
                self.pair(&strip, &keys, columns, [weights, score_grads], stride);
                let grads = Scores { queries: strip.clone(), keys, data: score_grads, stride };
                vectorized(
                    #[inline(always)]
                    || head.stop_hidden_gradients(grads),
                );
                let score_grads = Matrix::row_major(score_grads, strip.len(), seen, stride);
                let query_grad = &mut self.query_grad[strip.start * key_stride..];
                multiply_serial(score_grads, take_rows(key, 0..seen), Start::Output, query_grad, key_stride);
            }
            // On the diagonal, each strip of keys has its own queries.
            let step = if head.seen(block.start, &tile) < tile.len() { STAIR } else { tile.len() };
            for keys in spans(0..head.seen(block.end - 1, &tile), step) {
                let queries = head.seeing(&block, tile.start + keys.start);
                let places = queries.start - block.start..block.len();
                let products = [
                    (&*weights, grad, &mut *value_grad, value_stride),
                    (&*score_grads, head.query, key_grad, key_stride),
                ];
                for (left, right, out, out_stride) in products {
                    let left =
                        Matrix::row_major(left, block.len(), tile.len(), stride).block(places.clone(), keys.clone());
                    let (right, out) = (take_rows(right, queries.clone()), &mut out[keys.start * out_stride..]);
                    multiply_serial(left.transposed(), right, Start::Output, out, out_stride);
                }
            }
        }
        [key_grad, value_grad]
    }

    /// Turns a strip's products into weights, and the weights' gradients into those of the products.
    #[inline(always)]
    fn differentiate<V: Vector>(
        &self,
        strip: Range<usize>,
        keys: Range<usize>,
        products: &mut [f32],
        grads: &mut [f32],
        stride: usize,
    ) {
        let scores = Scores { queries: strip.clone(), keys: keys.clone(), data: products, stride };
        let factor = V::splat(self.head.apply_masks::<V>(scores));
        let (scale, len) = (V::splat(self.head.scale), keys.len().next_multiple_of(V::LANES));
        let mut dropout = self.head.dropout.map(|dropout| (dropout, [0.0; LONGEST_TILE]));
        for (query, (products, grads)) in
            strip.zip(products.chunks_exact_mut(stride).zip(grads.chunks_exact_mut(stride)))
        {
            let (log_total, expected) = (V::splat(self.log_totals[query]), V::splat(self.expected[query]));
            // All the scores of a query that sees no key are minus infinity, so any finite top gives it no weights.
            let top = if self.tops[query] == f32::NEG_INFINITY { 0.0 } else { self.tops[query] };
            let mut factors: &[f32] = &[];
            if let Some((dropout, room)) = &mut dropout {
                factors = self.head.dropout_factors(*dropout, (query, &keys), room);
                multiply::<V>(grads, factors);
            }
            let mut horizon = Horizon::<V>::new(self.head.seen(query, &keys));
            for at in Lanes::<V>::whole(0..len) {
                let visible = horizon.advance();
                let excess = V::zero().min(at.load(products) * factor - V::splat(top)) - log_total;
                let weight = exp_above(V::select(visible, excess, V::splat(f32::NEG_INFINITY)), EXP_NORMAL);
                at.store(products, weight);
                at.store(grads, V::select(visible, (at.load(grads) - expected) * scale, V::zero()) * weight);
            }
            multiply::<V>(products, factors);
        }
    }
}
