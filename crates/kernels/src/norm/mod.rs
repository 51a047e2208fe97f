//! Layer, RMS and batch normalization.
//!
//! Variances are summed from differences to an estimate of the mean, so that a large mean does not drown them.
//! For the same reason a backward pass measures what the saved mean lost to rounding, and makes up for it.

mod batch;
mod columns;
mod layer;
mod planes;

pub use batch::BatchNorm;
pub use layer::LayerNorm;

use crate::rows::sum_lanes;
use pelton_simd::Vector;

/// Where a backward pass writes.
pub struct Gradients<'a> {
    /// A pass that is given no `grad` finds it here, and works in place.
    pub x: &'a mut [f32],
    pub weight: &'a mut [f32],
    pub bias: &'a mut [f32],
}

/// Sums over some numbers of `x - pivot` and its square.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    pivot: f32,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline(always)]
    fn about<V: Vector>(pivot: f32, x: &[f32]) -> Self {
        let [sum, squares] = sum_lanes!(V, x.len(), |at| {
            let offset = at.load(x) - V::splat(pivot);
            [offset, offset * offset]
        });
        Self { count: x.len() as f64, pivot, sum, squares }
    }

    /// Two passes, of which the first finds the pivot.
    #[inline(always)]
    fn of<V: Vector>(x: &[f32]) -> Self {
        let [total] = sum_lanes!(V, x.len(), |at| [at.load(x)]);
        Self::about::<V>(total as f32 * (x.len() as f32).recip(), x)
    }

    /// Takes in other numbers, keeping the first pivot.
    #[inline(always)]
    fn merge(&mut self, other: Self) {
        if self.count == 0.0 {
            self.pivot = other.pivot;
        }
        let shift = f64::from(other.pivot) - f64::from(self.pivot);
        self.count += other.count;
        self.sum += other.sum + other.count * shift;
        self.squares += other.squares + shift * (2.0 * other.sum + other.count * shift);
    }

    /// The mean's distance from the pivot, and the biased variance.
    #[inline(always)]
    fn offset_and_variance(self) -> (f32, f32) {
        let share = self.count.recip();
        let offset = self.sum * share;
        let variance = self.squares * share - offset * offset;
        (offset as f32, if variance < 0.0 { 0.0 } else { variance as f32 })
    }
}

/// The rows of one task that sums columns. There are few enough for sums in `f32`, and mostly so many that
/// combining the tasks' sums costs little.
fn rows_per_summing_task(rows: usize, width: usize) -> usize {
    crate::rows::rows_per_task(width).min(1024).max((rows / 16).clamp(8, 256))
}

#[inline(always)]
fn inverse_deviation(variance: f32, eps: f32) -> f32 {
    (variance + eps).sqrt().recip()
}
