//! Bounds that tell where Winograd's method is accurate enough.
//!
//! The direct sum's error is relative to the magnitudes of a result's own terms, `Σ |weight| |input|`. The transforms
//! mix all the inputs under a tile and all the taps of a kernel, so their error is relative to the largest of these,
//! even if the result does not depend on them. The method is therefore used only where an upper bound on what it mixes
//! is within a fixed factor of a lower bound on each result's own terms.
//!
//! Both bounds are sums of products, so they are computed beside the points and by the same matrix products.

use pelton_simd::Vector;

/// How far the upper bound may exceed the lower one. In a trained ResNet-50, the ratio is typically 15 to 80.
const SLACK: f32 = 512.0;
/// Most of that slack is for a kernel's smallest tap, which underrates the others. Taps that are alike get only this.
const SLACK_OF_EVEN_TAPS: f32 = 64.0;
/// The slack of a weight's gradient, whose lower bound may count as few as one term in 80.
const SLACK_OF_SAMPLES: f32 = 4096.0;
/// Both factors of the bounds are scaled up by this, so that a bound overflows before any transform does, and
/// underflows after.
const HEADROOM: f32 = 1024.0;
/// The smallest normal number, as a bound gives it. Errors do not shrink with smaller terms, and could flip their sign.
const SMALLEST_NORMAL: f32 = f32::MIN_POSITIVE * HEADROOM * HEADROOM;

/// The places of the two bounds among the results of a [`Measure`].
pub(super) const UPPER: usize = 0;
pub(super) const LOWER: usize = 1;

/// Gives one factor of each bound, from the square of numbers that a transform reads.
pub(super) trait Measure {
    const OUTPUTS: usize;

    /// `inside` counts the rows and columns of the tile that lie within the target.
    fn square<V: Vector>(load: impl Fn(usize) -> V, inside: [usize; 2], store: impl FnMut(usize, V));
}

/// The largest and the smallest sum of magnitudes among the 3 × 3 windows of a tile.
pub(super) struct Windows<const SIDE: usize>;

impl<const SIDE: usize> Measure for Windows<SIDE> {
    const OUTPUTS: usize = 2;

    #[inline(always)]
    fn square<V: Vector>(load: impl Fn(usize) -> V, [rows, cols]: [usize; 2], mut store: impl FnMut(usize, V)) {
        let mut across = [[V::zero(); 4]; 6];
        unrolled!(row < SIDE + 2, {
            let mut line = [V::zero(); 6];
            unrolled!(col < SIDE + 2, { line[col] = load(row * (SIDE + 2) + col).abs() });
            across[row] = sums_of_three(line);
        });
        let (mut windows, mut smallest) = ([[V::zero(); 4]; 6], V::splat(f32::INFINITY));
        unrolled!(col < SIDE, {
            let mut line = [V::zero(); 6];
            unrolled!(row < SIDE + 2, { line[row] = across[row][col % 4] });
            windows[col] = sums_of_three(line);
            if col < cols {
                unrolled!(row < SIDE, {
                    if row < rows {
                        smallest = smallest.min(windows[col][row % 4]);
                    }
                });
            }
        });
        // The windows in the corners cover the square.
        let (left, right) = (windows[0], windows[SIDE - 1]);
        store(UPPER, largest([left[0], left[SIDE - 1], right[0], right[SIDE - 1]]) * V::splat(HEADROOM));
        store(LOWER, as_lower_factor(smallest));
    }
}

/// A subnormal number loses its digits in a transform, so it counts as nothing.
#[inline(always)]
fn as_lower_factor<V: Vector>(magnitude: V) -> V {
    V::select(magnitude.lt(V::splat(f32::MIN_POSITIVE)), V::zero(), magnitude * V::splat(HEADROOM))
}

#[inline(always)]
fn sums_of_three<V: Vector>(x: [V; 6]) -> [V; 4] {
    let (first, second) = (x[1] + x[2], x[3] + x[4]);
    [x[0] + first, first + x[3], x[2] + second, second + x[5]]
}

/// The largest of some magnitudes, or NaN if one is not finite.
#[inline(always)]
fn largest<V: Vector, const COUNT: usize>(magnitudes: [V; COUNT]) -> V {
    let (mut most, mut total) = (magnitudes[0], magnitudes[0]);
    for &magnitude in &magnitudes[1..] {
        (most, total) = (most.max(magnitude), total + magnitude);
    }
    total.mul_add(V::zero(), most)
}

/// The factors that go with [`Windows`]: a kernel's largest tap, and its smallest one times the slack.
#[inline(always)]
pub(super) fn of_kernel<V: Vector>(load: impl Fn(usize) -> V) -> [V; 2] {
    let (mut taps, mut smallest) = ([V::zero(); 9], V::splat(f32::INFINITY));
    for (tap, magnitude) in taps.iter_mut().enumerate() {
        *magnitude = load(tap).abs();
        smallest = smallest.min(*magnitude);
    }
    let (largest, smallest) = (largest(taps) * V::splat(HEADROOM), as_lower_factor(smallest));
    [largest, (smallest * V::splat(SLACK)).min(largest * V::splat(SLACK_OF_EVEN_TAPS))]
}

/// Whether each upper bound is finite, and within the lower one, which includes the slack.
pub(super) fn are_within(upper: &[f32], lower: &[f32]) -> bool {
    upper.iter().zip(lower).fold(true, |all, (&upper, &lower)| {
        let is_normal = (upper == 0.0) | (lower >= SLACK * SMALLEST_NORMAL);
        all & is_normal & (upper <= lower) & (upper < f32::INFINITY)
    })
}

/// For a weight's gradient: how far the lower bound, with its slack, exceeds the upper one. Margins can be added up.
#[inline(always)]
pub(super) fn margin<V: Vector>(upper: V, lower: V) -> V {
    let least = V::select(upper.eq(V::zero()), V::zero(), V::splat(SLACK_OF_SAMPLES * SMALLEST_NORMAL));
    lower * V::splat(SLACK_OF_SAMPLES) - least.max(upper)
}

/// For a weight's gradient: the largest input under a tile, and then the nine in the window of one sampled position.
///
/// Inputs and gradients may both be sparse, so their smallest values bound nothing. Any part of the terms does.
pub(super) struct SampledInputs;

/// The row and the column of the sampled position in its tile, whose window is free of padding in most images.
const SAMPLE: usize = 1;

impl Measure for SampledInputs {
    const OUTPUTS: usize = LOWER + 9;

    #[inline(always)]
    fn square<V: Vector>(load: impl Fn(usize) -> V, _: [usize; 2], mut store: impl FnMut(usize, V)) {
        let mut most = [V::zero(); 6];
        unrolled!(row < 6, { unrolled!(col < 6, { most[col] = most[col].max(load(row * 6 + col).abs()) }) });
        store(UPPER, most[0].max(most[1]).max(most[2].max(most[3])).max(most[4].max(most[5])) * V::splat(HEADROOM));
        unrolled!(row < 3, {
            unrolled!(col < 3, {
                store(LOWER + row * 3 + col, as_lower_factor(load((SAMPLE + row) * 6 + SAMPLE + col).abs()))
            })
        });
    }
}

/// The factors that go with [`SampledInputs`]: the sum of a tile's gradients, and the one at the sampled position.
pub(super) struct SampledGradients;

impl Measure for SampledGradients {
    const OUTPUTS: usize = 2;

    #[inline(always)]
    fn square<V: Vector>(load: impl Fn(usize) -> V, _: [usize; 2], mut store: impl FnMut(usize, V)) {
        let mut sums = [V::zero(); 6];
        unrolled!(row < 4, { unrolled!(col < 4, { sums[col] = sums[col] + load(row * 4 + col).abs() }) });
        store(UPPER, ((sums[0] + sums[1]) + (sums[2] + sums[3])) * V::splat(HEADROOM));
        store(LOWER, as_lower_factor(load(SAMPLE * 4 + SAMPLE).abs()));
    }
}
