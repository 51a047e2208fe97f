//! Normalization of each channel by the statistics of the batch: the formulas, and the choice of traversal.

use pelton_runtime::memory::OutOfMemory;

use super::{Gradients, Moments, columns, inverse_deviation, planes};
use pelton_simd::Vector;

/// Shorter planes are not worth a reduction each.
const SHORTEST_PLANE: usize = 32;

/// Training-mode batch normalization. Either pass reads its inputs from memory at most twice.
#[derive(Clone, Copy)]
pub struct BatchNorm<'a> {
    /// Dense, of shape `(outer, channels, plane)`.
    pub x: &'a [f32],
    /// The consecutive elements that share a channel: one if channels come last.
    pub plane: usize,
    /// One number for each channel.
    pub weight: &'a [f32],
    pub eps: f32,
}

impl BatchNorm<'_> {
    /// Writes the result, and each channel's mean and biased variance.
    pub fn forward(
        self,
        bias: Option<&[f32]>,
        y: &mut [f32],
        mean: &mut [f32],
        variance: &mut [f32],
    ) -> Result<(), OutOfMemory> {
        self.assert_sizes(&[y], &[bias.unwrap_or(self.weight), mean, variance]);
        if self.plane < SHORTEST_PLANE {
            return columns::forward(self, bias, y, mean, variance);
        }
        planes::forward(self, bias, y, mean, variance);
        Ok(())
    }

    pub fn backward(
        self,
        grad: Option<&[f32]>,
        mean: &[f32],
        variance: &[f32],
        out: Gradients,
    ) -> Result<(), OutOfMemory> {
        self.assert_sizes(&[grad.unwrap_or(out.x), out.x], &[mean, variance, out.weight, out.bias]);
        if self.plane < SHORTEST_PLANE {
            return columns::backward(self, grad, mean, variance, out);
        }
        planes::backward(self, grad, mean, variance, out);
        Ok(())
    }

    fn assert_sizes(self, whole: &[&[f32]], per_channel: &[&[f32]]) {
        assert!(!self.x.is_empty() && self.x.len().is_multiple_of(self.weight.len() * self.plane));
        assert!(whole.iter().all(|slice| slice.len() == self.x.len()));
        assert!(per_channel.iter().all(|slice| slice.len() == self.weight.len()));
    }

    /// A channel's mean and variance, and the coefficients for [`normalize`].
    #[inline]
    pub(super) fn settle_forward(self, channel: usize, moments: Moments, bias: Option<&[f32]>) -> (f32, f32, [f32; 3]) {
        let (offset, variance) = moments.offset_and_variance();
        let mean = moments.pivot + offset;
        let scale = self.weight[channel] * inverse_deviation(variance, self.eps);
        let lost = offset - (mean - moments.pivot);
        (mean, variance, [mean, scale, bias.map_or(0.0, |bias| bias[channel]) - lost * scale])
    }

    /// From a channel's sums of [`gradient_terms`]: the gradients of its weight and bias, and the coefficients for
    /// [`input_grad`].
    #[inline]
    pub(super) fn settle_backward(
        self,
        channel: usize,
        mean: f32,
        variance: f32,
        [total, alignment, drift]: [f64; 3],
    ) -> (f32, f32, [f32; 4]) {
        let rstd = f64::from(inverse_deviation(variance, self.eps));
        let scale = f64::from(self.weight[channel]) * rstd;
        let share = self.weight.len() as f64 / self.x.len() as f64;
        let alignment = alignment - total * drift * share;
        let slope = -scale * share * alignment * rstd * rstd;
        let coefficients = [mean, scale as f32, slope as f32, (-share * (scale * total + slope * drift)) as f32];
        ((alignment * rstd) as f32, total as f32, coefficients)
    }
}

#[inline(always)]
pub(super) fn normalize<V: Vector>(x: V, [mean, scale, shift]: [V; 3]) -> V {
    (x - mean).mul_add(scale, shift)
}

#[inline(always)]
pub(super) fn gradient_terms<V: Vector>(grad: V, x: V, mean: V) -> [V; 3] {
    [grad, grad * (x - mean), x - mean]
}

#[inline(always)]
pub(super) fn input_grad<V: Vector>(grad: V, x: V, [mean, scale, slope, level]: [V; 4]) -> V {
    grad.mul_add(scale, (x - mean).mul_add(slope, level))
}
