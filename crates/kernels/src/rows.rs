//! What the kernels over rows of `f32` share: how rows are dealt to threads, and accurate reductions of one row.

use std::ops::Range;

use pelton_runtime::{DisjointSlice, pool};

use crate::math::lanes::{EXP_NORMAL, exp_above};
use pelton_simd::{Vector, for_lanes};

/// The elements of one task: some microseconds of work, which repay waking the pool.
pub const TASK_ELEMENTS: usize = 16 << 10;
/// The vectors that a reduction takes in one chain. Short chains lose little to rounding, and overlap in time.
pub const CHAIN: usize = 16;
/// A log-sum-exp beyond this is rounded too coarsely for `exp(x - log_sum_exp)` to sum to one.
pub const COARSE_LOG_SUM_EXP: f32 = 256.0;

pub fn rows_per_task(width: usize) -> usize {
    TASK_ELEMENTS.div_ceil(width.max(1))
}

#[inline(always)]
pub fn row(rows: &[f32], index: usize, width: usize) -> &[f32] {
    &rows[index * width..][..width]
}

#[inline(always)]
pub fn row_mut(rows: &mut [f32], index: usize, width: usize) -> &mut [f32] {
    &mut rows[index * width..][..width]
}

/// Calls `work`, on any thread, for each range of `block` rows with its part of each output. An output comes with the
/// length of one block's part; the last part may be shorter.
pub fn for_each_block<const OUTPUTS: usize>(
    rows: usize,
    block: usize,
    outputs: [(&mut [f32], usize); OUTPUTS],
    work: impl Fn(Range<usize>, [&mut [f32]; OUTPUTS]) + Sync,
) {
    let outputs = outputs.map(|(output, part)| (output.len(), DisjointSlice::new(output), part));
    pool::for_each(rows.div_ceil(block), |task| {
        // SAFETY: each task runs once, and takes the parts that bear its number.
        let parts = outputs
            .each_ref()
            .map(|(len, output, part)| unsafe { output.slice(task * part..(*len).min((task + 1) * part)) });
        work(task * block..rows.min((task + 1) * block), parts);
    });
}

/// `sum_lanes!(V, len, |at| [a, b])` sums each of the vectors over `0..len`, into an array of `f64`.
macro_rules! sum_lanes {
    ($vector:ty, $len:expr, |$at:ident| $terms:expr) => {{
        let mut totals = [0.0; _];
        for chain in pelton_gemm::spans(0..$len, $crate::rows::CHAIN * <$vector>::LANES) {
            let mut sums = [<$vector>::zero(); _];
            pelton_simd::for_lanes!($vector, chain, |$at| sums = $crate::rows::add_terms($at, sums, $terms));
            totals = $crate::rows::add_sums(totals, sums);
        }
        totals
    }};
}
pub(crate) use sum_lanes;

#[inline(always)]
pub fn add_terms<V: Vector, const N: usize>(at: pelton_simd::Lanes<V>, mut sums: [V; N], terms: [V; N]) -> [V; N] {
    for index in 0..N {
        sums[index] = sums[index] + at.pad(terms[index], 0.0);
    }
    sums
}

#[inline(always)]
pub fn add_sums<V: Vector, const N: usize>(mut totals: [f64; N], sums: [V; N]) -> [f64; N] {
    for index in 0..N {
        totals[index] += f64::from(sums[index].sum());
    }
    totals
}

/// The greatest element, passing over NaN.
#[inline(always)]
pub fn greatest<V: Vector>(x: &[f32]) -> f32 {
    let mut top = V::splat(f32::NEG_INFINITY);
    for chain in x.chunks(CHAIN * V::LANES) {
        let mut best = V::splat(f32::NEG_INFINITY);
        for_lanes!(V, 0..chain.len(), |at| best = at.pad(at.load(chain), f32::NAN).max(best));
        top = best.max(top);
    }
    top.greatest()
}

/// The sum of `e^(x - shift)`, for a shift that no element exceeds.
#[inline(always)]
pub fn sum_of_powers<V: Vector>(x: &[f32], shift: f32) -> f32 {
    let [total] = sum_lanes!(V, x.len(), |at| [exp_above(at.load(x) - V::splat(shift), EXP_NORMAL)]);
    total as f32
}
