//! The forward pass for a decoder, whose heads share the keys of a cache and whose queries each see a band of them.
//!
//! The keys are cut into *parts* at fixed places. A query weighs each part on its own, and the parts' sums are then
//! merged in order. Many queries are shared among threads in blocks, and a few share out the parts. Either way a query
//! goes through the same arithmetic, so its result has the same bits whatever it is computed with. A decoder therefore
//! gives the same tokens whether it reads a text at once, in pieces, or in a batch.

use std::ops::Range;

use pelton_gemm::{FEW_ROWS, Matrix, Start, Strip, StripLayout, Term, Upcoming, spans};
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};
use pelton_simd::{Four, Lanes, MOST_LANES, Register, Vector, dispatch, for_lanes};

use super::head::{Buffers, Head, STRIP, padded, take_rows};
use super::masks::Scores;
use super::{Attention, Cached, Output, Sizes, TASK_WORK};
use crate::math::lanes::{exp_above, tanh};

/// The keys of a part. Its keys, its values and a strip's scores then each fit in L1.
const PART: usize = 128;
/// The rows that share the packing of a part.
const BLOCK_ROWS: usize = 4 * STRIP;
/// A weight below `e` to this power is zero, so that it is no subnormal number after its division by [`PART`].
const LEAST_EXPONENT: f32 = -80.0;
/// Reading a key from memory takes as long as multiplying it by so many rows.
const READING_ROWS: usize = 24;
/// A row of [`Sums`] begins with its greatest score and the total of its weights. Its values follow, aligned.
const HEADER: usize = MOST_LANES;

/// Attention without dropout, in which each head of the key and the value serves `sharers` heads of the query.
pub struct DecoderAttention<'a, Keys = f32> {
    pub attention: Attention<'a, f32, Keys>,
    pub sharers: usize,
    /// If it is positive, each scaled score becomes `softcap * tanh(score / softcap)`.
    pub softcap: f32,
}

/// Some queries of the heads that share keys. Each query has a row for each head, and these follow one another.
#[derive(Clone)]
struct Rows {
    group: usize,
    queries: Range<usize>,
}

/// For each row: its greatest score, the total of its weights relative to that, and its weighted values.
type Sums = [f32];

impl<Keys: Cached> DecoderAttention<'_, Keys> {
    /// Writes what [`Attention::forward`] does.
    pub fn forward(&self, result: &mut [f32], log_sum_exp: &mut [f32]) -> Result<(), OutOfMemory> {
        let sizes @ Sizes { queries, keys, key_width, value_width, .. } = self.attention.sizes;
        assert!(self.attention.dropout.is_none() && sizes.heads.is_multiple_of(self.sharers) && key_width > 0);
        assert_eq!(log_sum_exp.len(), sizes.all_heads() * queries);
        let outputs = &(Output::new(result, sizes, queries, value_width), DisjointSlice::new(log_sum_exp));
        let (groups, block) = (sizes.all_heads() / self.sharers, (BLOCK_ROWS / self.sharers).clamp(1, queries.max(1)));
        let (blocks, block_len) = (queries.div_ceil(block), block * self.sharers * self.row_len());
        // Masks take whole strides of each head's scores, which for the later heads reach one query further.
        let strip_rows = (self.strip_len().min(block) + 1) * self.sharers;
        let widened = |width: usize| if size_of::<Keys>() < size_of::<f32>() { PART * padded(width) } else { 0 };
        let lens = [
            PART.next_multiple_of(f32::kernel().panel_cols()) * key_width,
            PART * padded(value_width),
            strip_rows * PART,
            widened(key_width),
            widened(value_width),
        ];
        let work_of = |keys: usize| (block * self.sharers + READING_ROWS) * keys.max(1) * (key_width + value_width);

        if queries * self.sharers > STRIP || groups >= 8 * pool::threads() {
            let room = || Ok((Buffers::new(lens)?, Buffers::new([block_len; 2])?));
            return pool::for_each_range_in(groups * blocks, TASK_WORK / work_of(keys), room, |units, (room, sums)| {
                let [merged, own] = sums.split();
                for unit in units {
                    // Later queries see more keys, and the longest tasks should start first.
                    let first = (blocks - 1 - unit % blocks) * block;
                    let rows = Rows { group: unit / blocks, queries: first..queries.min(first + block) };
                    self.clear(merged);
                    for part in self.parts(&rows) {
                        self.weigh_part(&rows, part, room, own);
                        self.merge(&rows, merged, own);
                    }
                    // SAFETY: each block of each group is one unit, which is visited once.
                    unsafe { self.finish(&rows, merged, outputs) };
                }
            });
        }

        let of_group = |group| Rows { group, queries: 0..queries };
        let used = (0..groups).map(|group| self.parts(&of_group(group)).end).max().unwrap_or(0);
        // There is room for all the keys' parts, so that the memory that a call needs does not depend on its data.
        let mut all = Scratch::new((groups * keys.div_ceil(PART) + 1) * block_len)?;
        let (merged, partial) = all.split_at_mut(block_len);
        let shared = DisjointSlice::new(partial);
        pool::for_each_range_in(
            groups * used,
            TASK_WORK / 2 / work_of(PART),
            || Buffers::new(lens),
            |units, room| {
                for unit in units {
                    // SAFETY: each unit has its own sums.
                    let own = unsafe { shared.slice(unit * block_len..(unit + 1) * block_len) };
                    self.weigh_part(&of_group(unit / used), unit % used, room, own);
                }
            },
        )?;
        for rows in (0..groups).map(of_group) {
            self.clear(merged);
            for part in self.parts(&rows) {
                self.merge(&rows, merged, &partial[(rows.group * used + part) * block_len..]);
            }
            // SAFETY: only this thread is at work.
            unsafe { self.finish(&rows, merged, outputs) };
        }
        Ok(())
    }

    fn row_len(&self) -> usize {
        HEADER + padded(self.attention.sizes.value_width)
    }

    /// The queries of a strip.
    fn strip_len(&self) -> usize {
        (STRIP / self.sharers).max(1)
    }

    fn head(&self, group: usize, member: usize) -> Head<'_, f32, Keys> {
        self.attention.head_among(group * self.sharers + member, self.sharers)
    }

    fn parts(&self, rows: &Rows) -> Range<usize> {
        let hull = self.head(rows.group, 0).hull(rows.queries.clone());
        hull.start / PART..hull.end.div_ceil(PART)
    }

    /// Makes the sums those of no keys.
    fn clear(&self, sums: &mut Sums) {
        sums.fill(0.0);
        sums.iter_mut().step_by(self.row_len()).for_each(|top| *top = f32::NEG_INFINITY);
    }

    /// Writes the sums of the rows over one part.
    fn weigh_part(&self, Rows { group, queries }: &Rows, part: usize, room: &mut Buffers<5>, sums: &mut Sums) {
        let (head, kernel, row_len) = (self.head(*group, 0), f32::kernel(), self.row_len());
        let within = |hull: Range<usize>| hull.start.max(part * PART)..hull.end.min((part + 1) * PART);
        let all_keys = within(head.hull(queries.clone()));
        let [packed_keys, packed_values, scores, wide_keys, wide_values] = room.split();
        if all_keys.is_empty() {
            return self.clear(sums);
        }
        // Each score has its fixed place in a row, since the order in which the weights are added up depends on that.
        let (first_key, key_width) = (part * PART, head.key.cols);
        let (panel_cols, mut packed) = (kernel.panel_cols(), 0);
        // Only a panel that several strips read needs a place of its own.
        let panel_step = if queries.len() > self.strip_len() { panel_cols * key_width } else { 0 };
        let values = take_rows(head.value, all_keys.clone());
        // A few rows are limited by memory, so their products fetch the values, and then the next keys, meanwhile.
        let next_keys = take_rows(head.key, all_keys.end..head.key.rows.min(all_keys.end + PART));
        let mut upcoming = Upcoming::at_full_pace([values.dense_data(), next_keys.dense_data()]);
        let mut values = Keys::widened(values, wide_values);
        if queries.len() * self.sharers > FEW_ROWS || !values.cols.is_multiple_of(kernel.lanes) {
            values = super::head::pack(values, packed_values);
        }
        let [_, head_stride, query_stride, _] = self.attention.query.strides;
        for strip in spans(queries.clone(), self.strip_len()) {
            let (keys, rows) = (within(head.hull(strip.clone())), strip.len() * self.sharers);
            let sums = &mut sums[(strip.start - queries.start) * self.sharers * row_len..][..rows * row_len];
            if keys.is_empty() {
                self.clear(sums);
                continue;
            }
            let query_at =
                |row: usize| (strip.start + row / self.sharers) * query_stride + row % self.sharers * head_stride;
            assert!(query_at(rows - 1) + key_width <= head.query.data.len());
            for (at, cols) in spans(0..keys.end - first_key, panel_cols).enumerate() {
                let panel = &mut packed_keys[at * panel_step..];
                if at == packed {
                    let own = first_key + cols.start..all_keys.end.min(first_key + cols.start + panel_cols);
                    kernel.pack(Keys::widened(take_rows(head.key, own), wide_keys).transposed(), panel, panel_cols);
                    packed += 1;
                }
                let panel = Matrix::row_major(panel, key_width, cols.len(), panel_cols);
                // SAFETY: the queries were just checked, the panel is padded, and each row of scores has a whole part.
                unsafe {
                    multiply((head.query.data, rows, query_at), panel, (&mut scores[cols.start..], PART), &mut upcoming)
                };
            }
            dispatch!(|V| self.weigh::<V>(
                &Rows { group: *group, queries: strip.clone() },
                first_key..keys.end,
                scores,
                sums
            ));
            let weights = &scores[keys.start - first_key..];
            for cols in spans(0..values.cols, panel_cols) {
                let panel = values.block(keys.start - all_keys.start..keys.end - all_keys.start, cols.clone());
                // SAFETY: each row has a weight for each key, and the values and the sums consist of whole vectors.
                unsafe {
                    multiply(
                        (weights, rows, |row| row * PART),
                        panel,
                        (&mut sums[HEADER + cols.start..], row_len),
                        &mut upcoming,
                    )
                };
            }
        }
    }

    /// Turns a strip's products into weights, and writes the headers of its sums. The weights are divided by [`PART`],
    /// so that the weighted sum of finite values cannot overflow.
    #[inline(always)]
    fn weigh<V: Vector>(
        &self,
        Rows { group, queries }: &Rows,
        keys: Range<usize>,
        scores: &mut [f32],
        sums: &mut Sums,
    ) {
        let (len, hidden) = (keys.len().next_multiple_of(4 * V::LANES), f32::NEG_INFINITY);
        for member in 0..self.sharers {
            let (mut head, data, stride) =
                (self.head(*group, member), &mut scores[member * PART..], self.sharers * PART);
            if self.softcap > 0.0 {
                let (factor, cap) = (V::splat(head.scale / self.softcap), V::splat(self.softcap));
                for row in data.chunks_mut(stride).take(queries.len()) {
                    for_lanes!(V, 0..keys.len(), |at| at.store(row, tanh(at.load(row) * factor) * cap));
                }
                head.scale = 1.0;
            }
            let factor = head.apply_masks::<V>(Scores { queries: queries.clone(), keys: keys.clone(), data, stride });
            for (place, query) in queries.clone().enumerate() {
                let (row, seen) = (&mut data[place * stride..][..len], head.seen(query, &keys));
                if factor != 1.0 {
                    for_lanes!(V, 0..seen, |at| at.store(row, at.load(row) * V::splat(factor)));
                }
                row[seen..].fill(hidden);
                let mut best = V::splat(hidden);
                for at in Lanes::<V>::whole(0..len) {
                    best = at.load(row).max(best);
                }
                let (top, mut total) = (best.greatest(), Four::<V>::zero());
                let shift = Four::splat(if top == hidden { 0.0 } else { top });
                for at in Lanes::<Four<V>>::whole(0..len) {
                    let weight = exp_above(at.load(row) - shift, LEAST_EXPONENT) * Four::splat(1.0 / PART as f32);
                    at.store(row, weight);
                    total = total + weight;
                }
                sums[(place * self.sharers + member) * self.row_len()..][..2].copy_from_slice(&[top, total.sum()]);
            }
        }
    }

    /// Adds a part's sums to the merged ones, whose values are kept as their weighted mean.
    fn merge(&self, rows: &Rows, merged: &mut Sums, part: &Sums) {
        let (row_len, width) = (self.row_len(), self.attention.sizes.value_width);
        let pairs = merged.chunks_exact_mut(row_len).zip(part.chunks_exact(row_len));
        dispatch!(|V| for (merged, part) in
            pairs.take(rows.queries.len() * self.sharers).filter(|(_, part)| part[1] != 0.0)
        {
            let top = merged[0].max(part[0]);
            let fade = (merged[0].min(part[0]) - top).exp();
            let [earlier, later] = if merged[0] < part[0] { [merged[1] * fade, 1.0] } else { [merged[1], fade] };
            let total = earlier + part[1] * later;
            merged[..2].copy_from_slice(&[top, total]);
            let (means, values) = (&mut merged[HEADER..], &part[HEADER..]);
            let [kept, added] = [V::splat(earlier / total), V::splat(later / total)];
            for_lanes!(V, 0..width, |at| at.store(means, at.load(values).mul_add(added, at.load(means) * kept)));
        });
    }

    /// # Safety
    /// Nothing else uses these rows of the outputs.
    unsafe fn finish(&self, rows: &Rows, merged: &Sums, (result, log_sum_exp): &(Output<f32>, DisjointSlice<f32>)) {
        for member in 0..self.sharers {
            let (index, Range { start, end }) = (rows.group * self.sharers + member, rows.queries.clone());
            let first = index * self.attention.sizes.queries;
            // SAFETY: as the caller promises.
            let (results, logs) =
                unsafe { (result.rows(index, start..end), log_sum_exp.slice(first + start..first + end)) };
            for ((result, log), sums) in
                results.zip(logs).zip(merged.chunks(self.row_len()).skip(member).step_by(self.sharers))
            {
                result.copy_from_slice(&sums[HEADER..][..result.len()]);
                *log = sums[0] + (sums[1] * PART as f32).ln();
            }
        }
    }
}

/// Multiplies rows that begin at `start_of(row)` by one panel. Tiles of every height add up their terms in order.
///
/// # Safety
/// The rows exist, the panel is readable to the end of its last vector, and `out` has the result's rows `stride` apart.
unsafe fn multiply(
    (left, rows, start_of): (&[f32], usize, impl Fn(usize) -> usize),
    panel: Matrix<f32>,
    (out, stride): (&mut [f32], usize),
    upcoming: &mut Upcoming,
) {
    let [mut a_rows, mut c_rows] = [[0; STRIP]; 2];
    for rows in spans(0..rows, STRIP) {
        rows.clone().enumerate().for_each(|(at, row)| (a_rows[at], c_rows[at]) = (start_of(row), row * stride));
        let strip = Strip {
            a: left.as_ptr(),
            a_rows: &a_rows[..rows.len()],
            runs: &[0],
            run_len: panel.rows,
            a_step: 1,
            b: panel.data.as_ptr(),
            b_runs: &[],
            b_step: panel.row_stride,
            c: out.as_mut_ptr(),
            c_rows: &c_rows,
            cols: panel.cols,
            start: Start::Zero,
            requantizer: None,
        };
        // SAFETY: the caller makes the same promise.
        unsafe { f32::kernel().multiply_strip(&strip, StripLayout::General, upcoming) };
    }
}
