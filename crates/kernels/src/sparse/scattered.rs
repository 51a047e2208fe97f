//! Where rows come in any order, each block is added to the result in memory.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::stripes::{Pass, Stripe, add_scaled};
use super::{GRAIN, Pattern, Real, Sizes, Verdict};
use pelton_simd::vectorized;

/// From so much work for each block, threads can afford to look at all blocks and skip those of others' rows.
const WORTH_SKIPPING: usize = 48;
/// A partial result must be added up in the end, so it needs so many blocks for each of its rows.
const BLOCKS_PER_ROW: usize = 2;
const MOST_PARTS: usize = 8;

pub(super) fn product<T: Real>(
    pattern: Pattern<'_>,
    sizes: Sizes,
    blocks: &[T],
    dense: &[T],
    sums: &mut [T],
) -> Result<Option<()>, OutOfMemory> {
    let (count, len, row_len) = (pattern.len(), sums.len(), sizes.height * sizes.depth);
    let (rows, tasks) = (len / row_len, count.saturating_mul(sizes.multiply_adds()).div_ceil(GRAIN));
    if rows == 0 {
        return Ok((count == 0).then_some(()));
    }
    let verdict = Verdict::default();
    let add = |range: Range<usize>, first_row: usize, sums: &mut [T]| {
        let mut share = Share { pattern, range, sizes, rows, first_row, sums, blocks, dense };
        verdict.note(vectorized(
            #[inline(always)]
            || match (sizes.height * sizes.width, sizes.depth) {
                (1, 1) => Share { sizes: Sizes::single(1), ..share }.stripe::<1>(0),
                (1, depth) => Share { sizes: Sizes::single(depth), ..share }.all_stripes(depth),
                (_, depth) => share.all_stripes(depth),
            },
        ));
    };
    if sizes.multiply_adds() >= WORTH_SKIPPING {
        let own_rows = rows.div_ceil(tasks.clamp(1, pool::threads()));
        pool::for_each_chunk(sums, own_rows * row_len, |start, sums| add(0..count, start / row_len, sums));
        return Ok(verdict.outcome());
    }
    // The parts decide the order of the additions, so they do not depend on the threads.
    let parts = 1 << (count / (BLOCKS_PER_ROW * rows)).min(tasks).clamp(1, MOST_PARTS).ilog2();
    let mut others = Scratch::<T>::new((parts - 1) * len)?;
    let (own, partial) = (DisjointSlice::new(&mut *sums), DisjointSlice::new(&mut others));
    pool::for_each(parts, |part| {
        // SAFETY: each part has a result to itself.
        let sums = unsafe { if part == 0 { own.slice(0..len) } else { partial.slice((part - 1) * len..part * len) } };
        if part > 0 {
            sums.fill(T::ZERO);
        }
        add(part * count / parts..(part + 1) * count / parts, 0, sums);
    });
    pool::for_each_chunk(sums, GRAIN, |start, sums| {
        for other in others.chunks_exact(len) {
            sums.iter_mut().zip(&other[start..]).for_each(|(sum, &term)| *sum = *sum + term);
        }
    });
    Ok(verdict.outcome())
}

/// A task's blocks, and its share of the result, which has `rows` rows of blocks in all.
struct Share<'a, T> {
    pattern: Pattern<'a>,
    range: Range<usize>,
    sizes: Sizes,
    rows: usize,
    first_row: usize,
    sums: &'a mut [T],
    blocks: &'a [T],
    dense: &'a [T],
}

impl<T: Real> Pass for Share<'_, T> {
    #[inline(always)]
    fn stripe<const LEN: usize>(&mut self, start: usize) -> Option<()> {
        let &mut Self { rows, first_row, sizes: Sizes { height, width, depth }, .. } = self;
        let (dense, own_rows) = (Stripe::<T, LEN>::new(self.dense, depth, start), self.sums.len() / (height * depth));
        let (sums, blocks) = (self.sums.as_mut_ptr(), &self.blocks[..self.range.end * height * width]);
        self.pattern.each(
            self.range.clone(),
            #[inline(always)]
            |at, row, column| {
                let own = row.wrapping_sub(first_row);
                if own >= own_rows {
                    return (row < rows).then_some(());
                }
                for line in 0..height {
                    // SAFETY: the row is one of the share's, and `Stripe::new` has checked that the stripe is within it.
                    let sums = unsafe { &mut *sums.add((own * height + line) * depth + start).cast::<[T; LEN]>() };
                    let mut tile = *sums;
                    for inner in 0..width {
                        // SAFETY: the block's number is within the range.
                        let value = unsafe { *blocks.get_unchecked((at * height + line) * width + inner) };
                        add_scaled(&mut tile, value, dense.row(column, width, inner)?);
                    }
                    *sums = tile;
                }
                Some(())
            },
        )
    }
}
