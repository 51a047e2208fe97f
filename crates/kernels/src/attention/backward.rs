//! The backward pass. A tile of keys meets all the queries, and their weights are recomputed from the log-sum-exp.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::forward::{self, RunningSoftmax, Tops};
use super::head::{
    Buffers, FEW_QUERIES, Head, Horizon, LONGEST_TILE, STAIR, comes_in_fours, expect, pack, padded, take_positions,
    take_rows, tile_len, width_of,
};
use super::masks::{Scores, multiply};
use super::{Attention, Element, Gradients, Heads, Output, Sizes, for_each_task};
use crate::rows::{COARSE_LOG_SUM_EXP, TASK_ELEMENTS, row};
use pelton_gemm::{Matrix, Start, multiply_serial, spans};
use pelton_simd::{Four, Lanes, Vector, dispatch, vectorized};

/// The queries whose weights for one tile are held at once.
const BLOCK: usize = 192;
/// With fewer heads than this, each head's tiles are dealt to several units, so that all threads have work.
const FEWEST_UNITS: usize = 16;
const FEWEST_TILES_PER_UNIT: usize = 4;

impl<T: Element> Attention<'_, T> {
    /// `result` and `log_sum_exp` come from the forward pass, and `grad` is the result's gradient.
    pub fn backward(
        &self,
        grad: Heads<T>,
        result: Heads<T>,
        log_sum_exp: &[f32],
        out: Gradients<T>,
    ) -> Result<(), OutOfMemory> {
        let sizes @ Sizes { queries, keys, key_width, value_width, .. } = self.sizes;
        assert_eq!(log_sum_exp.len(), sizes.all_heads() * queries);
        let (tile, len) = (tile_len::<T>(sizes), out.query.len() * T::NUMBERS);
        let shares = (FEWEST_UNITS / sizes.all_heads().max(1)).min(keys / tile / FEWEST_TILES_PER_UNIT).max(1);
        // If there are several shares, each leaves its part of the queries' gradient here, not yet rounded.
        let mut parts = Scratch::<f32>::new(if shares > 1 { shares * len } else { 0 })?;
        let shared_grads: Vec<_> =
            parts.chunks_mut(len.max(1)).map(|part| Output::new(part, sizes, queries, key_width)).collect();
        let query_grad = Output::new(&mut *out.query, sizes, queries, key_width);
        let key_grad = Output::new(out.key, sizes, keys, key_width);
        let value_grad = Output::new(out.value, sizes, keys, value_width);

        let room = || Ok((Queries::<T>::buffers(sizes)?, Queries::<T>::tile_buffers(sizes)?));
        for_each_task(
            sizes,
            sizes.all_heads() * shares,
            [queries, keys / shares],
            room,
            |units, (for_queries, for_tile)| {
                for unit in units {
                    let (index, share) = (unit / shares, unit % shares);
                    let (head, log_sum_exp) = (self.head(index), row(log_sum_exp, index, queries));
                    let given = [grad, result];
                    let [grad, result] = given.map(|of| sizes.dense_rows::<T, _>(of, index, queries, value_width));
                    let mut all = Queries::new(head, grad, result, log_sum_exp, for_queries);
                    if shares == 1 && index + 1 < sizes.all_heads() {
                        let next = self.head(index + 1);
                        expect(&[next.query, next.key, next.value]);
                        expect(&given.map(|of| sizes.dense_rows::<T, _>(of, index + 1, queries, value_width)));
                    }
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
                    unsafe {
                        match shared_grads.get(share) {
                            Some(own) => own.copy(index, 0..queries, all.query_grad),
                            None => query_grad.copy(index, 0..queries, all.query_grad),
                        }
                    }
                }
                Ok(())
            },
        )?;

        if let Some((totals, later)) = parts.split_at_mut_checked(len).filter(|_| len > 0) {
            pool::for_each_chunk(totals, TASK_ELEMENTS, |first, totals| {
                for share in later.chunks(len) {
                    totals.iter_mut().zip(&share[first..]).for_each(|(total, part)| *total += part);
                }
            });
            pool::for_each_chunk(out.query, TASK_ELEMENTS, |first, to| {
                T::store_rows(&totals[first * T::NUMBERS..], std::iter::once(to));
            });
        }
        Ok(())
    }
}

fn is_coarse(log_sum_exp: &f32) -> bool {
    log_sum_exp.is_finite() && log_sum_exp.abs() >= COARSE_LOG_SUM_EXP
}

impl<T: Element> Output<'_, T> {
    /// Fills some positions from padded rows.
    ///
    /// # Safety
    /// As for [`Output::rows`].
    unsafe fn copy(&self, index: usize, positions: Range<usize>, from: &[f32]) {
        // SAFETY: as the caller promises.
        T::store_rows(from, unsafe { self.rows(index, positions) });
    }
}

/// All the queries of a head, ready to meet its keys.
struct Queries<'a, T> {
    head: Head<'a, T>,
    grad: Matrix<'a, T>,
    /// The queries and `grad` again, for the products that sum over the queries.
    summed: [Matrix<'a, T>; 2],
    /// A weight is `e^(score - top - log_total)`.
    tops: &'a mut [f32],
    log_totals: &'a mut [f32],
    /// The weighted mean of the weights' gradients, which is `grad · result`.
    expected: &'a mut [f32],
    query_grad: &'a mut [f32],
}

impl<'a, T: Element> Queries<'a, T> {
    fn buffers(Sizes { queries, key_width, value_width, .. }: Sizes) -> Result<Buffers<8>, OutOfMemory> {
        let [query, grad] = [key_width, value_width].map(|width| queries * padded(width / T::NUMBERS));
        let summed = [key_width, value_width].map(|width| T::room(queries.next_multiple_of(2) * padded(width)));
        Buffers::new([query, grad, summed[0], summed[1], queries, queries, queries, queries * padded(key_width)])
    }

    fn tile_buffers(sizes: Sizes) -> Result<Buffers<8>, OutOfMemory> {
        let (key, value, block) = (padded(sizes.key_width), padded(sizes.value_width), sizes.queries.min(BLOCK));
        let [key_terms, value_terms] = [key, value].map(|width| width / T::NUMBERS);
        let widths = [key_terms, key_terms, value_terms, block, block, T::room(block), key, value];
        Buffers::new(widths.map(|width| tile_len::<T>(sizes) * width))
    }

    fn new(
        head: Head<'a, T>,
        grad: Matrix<T>,
        result: Matrix<T>,
        log_sum_exp: &[f32],
        buffers: &'a mut Buffers<8>,
    ) -> Self {
        let [packed_query, packed_grad, summed_query, summed_grad, tops, log_totals, expected, query_grad] =
            buffers.split();
        let (head, grad) = (Head { query: pack(head.query, packed_query), ..head }, pack(grad, packed_grad));
        let summed = [(head.query, summed_query), (grad, summed_grad)]
            .map(|(rows, room)| T::summed_over_rows(rows, false, room));
        tops[..log_sum_exp.len()].copy_from_slice(log_sum_exp);
        log_totals.fill(0.0);
        query_grad.fill(0.0);
        dispatch!(|V| for (query, expected) in expected[..grad.rows].iter_mut().enumerate() {
            let (grads, results) =
                (&grad.data[query * grad.row_stride..], result.data.get(query * result.row_stride..));
            *expected = T::dot::<V>(grads, results.unwrap_or_default(), grad.cols);
        });
        Self { head, grad, summed, tops, log_totals, expected, query_grad }
    }

    /// Recovers the two terms that a large log-sum-exp has blurred, as under a mask of -1e9 on a whole row.
    fn recompute_softmax(&mut self, sizes: Sizes) -> Result<(), OutOfMemory> {
        let mut softmax = RunningSoftmax::new::<T>(sizes)?;
        for block in spans(0..sizes.queries, forward::BLOCK) {
            let sums = softmax.run(&Head { dropout: None, ..self.head }, block.clone(), Tops::Greatest);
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
    fn refine_expected(&mut self, log_sum_exp: &[f32], stride: usize, buffers: &mut Buffers<8>) {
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
    fn columns<'b>(&self, tile: &Range<usize>, [for_keys, for_values]: [&'b mut [f32]; 2]) -> [Matrix<'b, T>; 2]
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
        [key_columns, value_columns]: [Matrix<T>; 2],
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
    fn meet<'b>(&mut self, tile: Range<usize>, stride: usize, buffers: &'b mut Buffers<8>) -> [&'b [f32]; 2] {
        let [packed_key, flipped_key, flipped_value, weights, score_grads, rounded, key_grad, value_grad] =
            buffers.split();
        let (head, grad) = (self.head, self.grad);
        let (key_stride, value_stride) = (padded(width_of(head.key)), padded(width_of(head.value)));
        key_grad.fill(0.0);
        value_grad.fill(0.0);
        // A key that no query sees must not be paired with one that is seen, since it may be NaN.
        let seen = tile.start..tile.start + head.seen(grad.rows.saturating_sub(1), &tile);
        let key = T::summed_over_rows(take_rows(head.key, seen), grad.rows > FEW_QUERIES, packed_key);
        let columns = self.columns(&tile, [flipped_key, flipped_value]);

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
                let score_grads = T::left(Matrix::row_major(score_grads, strip.len(), seen, stride), rounded);
                let query_grad = &mut self.query_grad[strip.start * key_stride..];
                multiply_serial(score_grads, take_positions(key, 0..seen), Start::Output, query_grad, key_stride);
            }
            // On the diagonal, each strip of keys has its own queries.
            let step = if head.seen(block.start, &tile) < tile.len() { STAIR } else { tile.len() };
            for keys in spans(0..head.seen(block.end - 1, &tile), step) {
                let queries = head.seeing(&block, tile.start + keys.start);
                let places = queries.start - block.start..block.len();
                let products = [
                    (&*weights, self.summed[1], &mut *value_grad, value_stride),
                    (&*score_grads, self.summed[0], key_grad, key_stride),
                ];
                for (left, right, out, out_stride) in products {
                    let left =
                        Matrix::row_major(left, block.len(), tile.len(), stride).block(places.clone(), keys.clone());
                    let (right, out) = (take_positions(right, queries.clone()), &mut out[keys.start * out_stride..]);
                    multiply_serial(T::left_transposed(left, rounded), right, Start::Output, out, out_stride);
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
                let weight = T::exp(V::select(visible, excess, V::splat(f32::NEG_INFINITY)));
                at.store(products, weight);
                at.store(grads, V::select(visible, (at.load(grads) - expected) * scale, V::zero()) * weight);
            }
            multiply::<V>(products, factors);
        }
    }
}
