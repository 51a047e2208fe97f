//! Reductions of strided arrays, which read memory in its own order.
//!
//! Sums and products of float32 are kept in float64. Long reductions are cut into blocks, at sizes that depend on the
//! layout alone, and the blocks' totals combine in order.

mod fold;
mod tile;

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

pub(crate) use self::fold::tuned;
pub use self::fold::{Element, Fold, Max, Min, Prod, Sum};
use self::fold::{fold_rows, fold_run, merge};
pub use self::tile::TileFold;
use crate::grid::Grid;

/// Elements that one pool task reads.
const GRAIN: usize = 1 << 15;
/// The most results that are worked on side by side: their totals stay in the first-level cache.
const STRIP: usize = 1024;
/// So many short rows that follow each other in memory are folded as one long row.
const JOINED_ROWS: usize = 16;

/// Folds the `reduced` positions of `x` into one element of `out` for each `kept` position.
pub fn reduce<T: Element, F: Fold<T>>(
    x: &[T],
    kept: &Grid<1>,
    reduced: &Grid<1>,
    out: &mut [T],
) -> Result<(), OutOfMemory> {
    assert_eq!(out.len(), kept.positions());
    let (results, depth) = (out.len(), reduced.positions());
    if results == 0 || depth == 0 {
        out.fill(F::finish(F::IDENTITY));
        return Ok(());
    }
    let plan = ReductionPlan::new(kept, reduced);
    let blocks = depth.div_ceil(plan.block);
    let finish = |totals: &[F::Total], out: &mut [T]| {
        out.iter_mut().zip(totals).for_each(|(out, &total)| *out = F::finish(total));
    };
    if blocks == 1 {
        pool::for_each_chunk(out, plan.results_per_task, |first, out| {
            let totals = &mut [F::IDENTITY; STRIP][..out.len()];
            plan.fold::<T, F>(x, first, 0..depth, totals);
            finish(totals, out);
        });
        return Ok(());
    }
    let mut partials = Scratch::<F::Total>::new(blocks.saturating_mul(results))?;
    let (shared, strips) = (DisjointSlice::new(&mut partials), results.div_ceil(plan.results_per_task));
    pool::for_each(blocks * strips, |task| {
        let (block, first) = (task / strips, task % strips * plan.results_per_task);
        let totals = &mut [F::IDENTITY; STRIP][..plan.results_per_task.min(results - first)];
        plan.fold::<T, F>(x, first, block * plan.block..depth.min((block + 1) * plan.block), totals);
        let home = block * results + first;
        // SAFETY: each task has its own strip of its own block's totals.
        unsafe { shared.slice(home..home + totals.len()) }.copy_from_slice(totals);
    });
    let (totals, later) = partials.split_at_mut(results);
    later.chunks_exact(results).for_each(|block| merge::<T, F>(totals, block));
    finish(totals, out);
    Ok(())
}

struct ReductionPlan<'a> {
    kept: &'a Grid<1>,
    reduced: &'a Grid<1>,
    /// Whether neighbours in memory go to different results, which are then computed side by side.
    by_columns: bool,
    results_per_task: usize,
    /// The reduced positions in one task.
    block: usize,
}

impl<'a> ReductionPlan<'a> {
    fn new(kept: &'a Grid<1>, reduced: &'a Grid<1>) -> Self {
        let (results, depth) = (kept.positions(), reduced.positions());
        let by_columns = kept.inner().spacing(0) < reduced.inner().spacing(0);
        let columns = if by_columns { kept.inner().len } else { 1 };
        let width = columns.div_ceil(columns.div_ceil(STRIP));
        // Blocks cost a pass over their totals, so they are as long as keeps the pool fed and float64 sums accurate.
        let longest = (depth * results / width / 64).clamp(32, 4096).max(GRAIN / width);
        let block = depth.div_ceil((depth / longest).max(1));
        let results_per_task = width * (GRAIN / (block * width)).clamp(1, STRIP / width);
        Self { kept, reduced, by_columns, results_per_task, block }
    }

    /// Folds a block into the totals of the results from `first` on, which start as the identity.
    #[inline(never)]
    fn fold<T: Element, F: Fold<T>>(&self, x: &[T], first: usize, block: Range<usize>, mut totals: &mut [F::Total]) {
        for ([start], width) in self.kept.runs(first..first + totals.len()) {
            let strip = totals.split_off_mut(..width).expect("the runs cover the totals");
            for ([offset], len) in self.reduced.runs(block.clone()) {
                let (x, strides) =
                    (&x[start + offset..], [self.reduced.inner().strides[0], self.kept.inner().strides[0]]);
                tuned::<T, _>(
                    #[inline(always)]
                    || match self.by_columns {
                        true => fold_columns::<T, F>(strip, x, len, strides),
                        false => fold_runs::<T, F>(strip, x, len, strides),
                    },
                );
            }
        }
    }
}

#[inline(always)]
fn fold_runs<T: Element, F: Fold<T>>(totals: &mut [F::Total], x: &[T], len: usize, [along, across]: [usize; 2]) {
    for (at, total) in totals.iter_mut().enumerate() {
        *total = F::combine(*total, fold_run::<T, F>(&x[at * across..], len, along));
    }
}

#[inline(always)]
fn fold_columns<T: Element, F: Fold<T>>(totals: &mut [F::Total], x: &[T], rows: usize, strides: [usize; 2]) {
    let (width, mut done) = (totals.len(), 0);
    if strides == [width, 1] && width * JOINED_ROWS < STRIP && rows >= 4 * JOINED_ROWS {
        let joined = &mut [F::IDENTITY; STRIP][..width * JOINED_ROWS];
        fold_rows::<T, F>(joined, x, rows / JOINED_ROWS, [width * JOINED_ROWS, 1]);
        for row in joined.chunks_exact(width) {
            merge::<T, F>(totals, row);
        }
        done = rows / JOINED_ROWS * JOINED_ROWS;
    }
    if done < rows {
        fold_rows::<T, F>(totals, &x[done * strides[0]..], rows - done, strides);
    }
}
