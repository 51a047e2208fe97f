//! With compressed rows, each row of the result is summed in registers, a stripe at a time.

use pelton_runtime::{DisjointSlice, pool};

use super::stripes::{Pass, Stripe, add_scaled};
use super::{GRAIN, Real, Sizes, Verdict};
use pelton_simd::vectorized;

pub(super) fn product<T: Real>(
    starts: &[i64],
    columns: &[i64],
    sizes: Sizes,
    blocks: &[T],
    dense: &[T],
    sums: &mut [T],
) -> Option<()> {
    let (sums, verdict, row_len) = (DisjointSlice::new(sums), Verdict::default(), sizes.height * sizes.depth);
    // A task takes the rows that start among its blocks, so that uneven rows still give even tasks.
    let first_row = |block: usize| starts.partition_point(|&start| start < block as i64);
    pool::for_each_range(columns.len(), GRAIN.div_ceil(sizes.multiply_adds()), |own| {
        let rows = first_row(own.start)..first_row(own.end);
        // SAFETY: the tasks' rows do not overlap.
        let sums = unsafe { sums.slice(rows.start * row_len..rows.end * row_len) };
        let starts = &starts[rows.start..=rows.end];
        let mut rows = Rows { starts, columns, sizes, blocks, dense, sums };
        verdict.note(vectorized(
            #[inline(always)]
            || match (sizes.height * sizes.width, sizes.depth) {
                (1, 1) => rows.numbers_times_vector(),
                (_, 1) => BlocksTimesVector(rows).all_stripes(sizes.width),
                (1, depth) => Rows { sizes: Sizes::single(depth), ..rows }.all_stripes(depth),
                (_, depth) => rows.all_stripes(depth),
            },
        ));
    });
    verdict.outcome()
}

/// A task's rows. `starts` and `sums` are its own, and the rest is whole.
struct Rows<'a, T> {
    starts: &'a [i64],
    columns: &'a [i64],
    sizes: Sizes,
    blocks: &'a [T],
    dense: &'a [T],
    sums: &'a mut [T],
}

impl<T: Real> Rows<'_, T> {
    /// Calls `visit` with the columns, the blocks and the sums of each row of blocks.
    #[inline(always)]
    fn each(&mut self, mut visit: impl FnMut(&[i64], &[T], &mut [T]) -> Option<()>) -> Option<()> {
        let Sizes { height, width, depth } = self.sizes;
        for (sums, bounds) in self.sums.chunks_exact_mut(height * depth).zip(self.starts.windows(2)) {
            let (first, end) = (bounds[0] as usize, bounds[1] as usize);
            visit(&self.columns[first..end], &self.blocks[first * height * width..end * height * width], sums)?;
        }
        Some(())
    }

    #[inline(always)]
    fn numbers_times_vector(&mut self) -> Option<()> {
        /// In a shorter row, the additions overlap those of the next, and a second loop's exit would cost more.
        const LONG: usize = 48;
        let dense = self.dense;
        self.sizes = Sizes::single(1);
        self.each(
            #[inline(always)]
            |mut columns, mut values, sum| {
                let mut total = sum[0];
                if columns.len() >= LONG {
                    let (mut totals, fours, their_values) = ([T::ZERO; 4], columns.as_chunks(), values.as_chunks());
                    for (columns, values) in fours.0.iter().zip(their_values.0) {
                        let (columns, values): (&[i64; 4], &[T; 4]) = (columns, values);
                        for lane in 0..4 {
                            totals[lane] = totals[lane] + values[lane] * *dense.get(columns[lane] as usize)?;
                        }
                    }
                    total = total + ((totals[0] + totals[2]) + (totals[1] + totals[3]));
                    (columns, values) = (fours.1, their_values.1);
                }
                for (&column, &value) in columns.iter().zip(values) {
                    total = total + value * *dense.get(column as usize)?;
                }
                sum[0] = total;
                Some(())
            },
        )
    }
}

impl<T: Real> Pass for Rows<'_, T> {
    #[inline(always)]
    fn stripe<const LEN: usize>(&mut self, start: usize) -> Option<()> {
        let Sizes { height, width, depth } = self.sizes;
        let dense = Stripe::<T, LEN>::new(self.dense, depth, start);
        self.each(
            #[inline(always)]
            |columns, blocks, sums| {
                for line in 0..height {
                    let sums = sums[line * depth + start..].first_chunk_mut::<LEN>()?;
                    let mut tile = *sums;
                    for (&column, block) in columns.iter().zip(blocks.chunks_exact(height * width)) {
                        for (inner, &value) in block[line * width..][..width].iter().enumerate() {
                            add_scaled(&mut tile, value, dense.row(column as usize, width, inner)?);
                        }
                    }
                    *sums = tile;
                }
                Some(())
            },
        )
    }
}

/// Here the stripes are those of the blocks' own columns.
struct BlocksTimesVector<'a, T>(Rows<'a, T>);

impl<T: Real> Pass for BlocksTimesVector<'_, T> {
    #[inline(always)]
    fn stripe<const LEN: usize>(&mut self, start: usize) -> Option<()> {
        let Sizes { height, width, .. } = self.0.sizes;
        let dense = Stripe::<T, LEN>::new(self.0.dense, width, start);
        self.0.each(
            #[inline(always)]
            |columns, blocks, sums| {
                // Four lines share each load from the vector. Beyond the last one, that one is repeated.
                for first in (0..height).step_by(4) {
                    let places: [_; 4] = std::array::from_fn(|line| (first + line).min(height - 1) * width + start);
                    let mut tiles = [[T::ZERO; LEN]; 4];
                    for (at, &column) in columns.iter().enumerate() {
                        let (block, factors) = (&blocks[at * height * width..], dense.row(column as usize, 1, 0)?);
                        for (tile, place) in tiles.iter_mut().zip(places) {
                            let values = block[place..].first_chunk::<LEN>()?;
                            *tile = std::array::from_fn(|lane| tile[lane] + values[lane] * factors[lane]);
                        }
                    }
                    for (sum, tile) in sums[first..].iter_mut().zip(tiles) {
                        *sum = tile.into_iter().fold(*sum, T::add);
                    }
                }
                Some(())
            },
        )
    }
}
