//! Normalization of each row by its own statistics.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};

use super::{Gradients, Moments, inverse_deviation, rows_per_summing_task};
use crate::rows::{for_each_block, row, row_mut, rows_per_task, sum_lanes};
use pelton_simd::{Vector, dispatch, for_lanes};

#[derive(Clone, Copy)]
pub struct LayerNorm<'a> {
    /// Dense rows, each as long as the weight.
    pub x: &'a [f32],
    pub weight: &'a [f32],
    /// Without centering the mean is taken as zero, which is RMS norm.
    pub centered: bool,
}

impl LayerNorm<'_> {
    /// Writes the result, and each row's mean and `rstd = 1 / sqrt(variance + eps)`.
    pub fn forward(self, bias: Option<&[f32]>, eps: f32, y: &mut [f32], mean: &mut [f32], rstd: &mut [f32]) {
        let (rows, width) = (mean.len(), self.weight.len());
        assert!(self.x.len() == rows * width && y.len() == self.x.len() && rstd.len() == rows);
        assert!(bias.is_none_or(|bias| bias.len() == width));
        let block = rows_per_task(width);
        for_each_block(rows, block, [(y, block * width), (mean, block), (rstd, block)], |rows, outputs| {
            dispatch!(|V| self.forward_rows::<V>(rows, bias, eps, outputs));
        });
    }

    pub fn backward(self, grad: Option<&[f32]>, mean: &[f32], rstd: &[f32], out: Gradients) -> Result<(), OutOfMemory> {
        let (rows, width) = (mean.len(), self.weight.len());
        assert!(self.x.len() == rows * width && grad.unwrap_or(out.x).len() == self.x.len() && rstd.len() == rows);
        assert!(out.x.len() == self.x.len() && out.weight.len() == width && out.bias.len() == width);
        let block = rows_per_summing_task(rows, width);
        let mut sums = Scratch::new(rows.div_ceil(block) * 2 * width)?;
        let mut totals = Scratch::<f64>::zeroed(2 * width)?;
        for_each_block(rows, block, [(out.x, block * width), (&mut sums, 2 * width)], |rows, outputs| {
            dispatch!(|V| self.backward_rows::<V>(rows, grad, mean, rstd, outputs));
        });
        for sums in sums.chunks(totals.len().max(1)) {
            totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += f64::from(sum));
        }
        out.weight.iter_mut().chain(out.bias).zip(totals.iter()).for_each(|(out, &total)| *out = total as f32);
        Ok(())
    }

    #[inline(always)]
    fn forward_rows<V: Vector>(
        self,
        rows: Range<usize>,
        bias: Option<&[f32]>,
        eps: f32,
        [y, mean, rstd]: [&mut [f32]; 3],
    ) {
        let (weight, width) = (self.weight, self.weight.len());
        for (place, index) in rows.enumerate() {
            let (x, y) = (row(self.x, index, width), row_mut(y, place, width));
            let moments =
                if self.centered { Moments::of::<V>(x) } else { Moments { sum: 0.0, ..Moments::about::<V>(0.0, x) } };
            let (offset, variance) = moments.offset_and_variance();
            let scale = inverse_deviation(variance, eps);
            (mean[place], rstd[place]) = (moments.pivot + offset, scale);
            for_lanes!(V, 0..width, |at| {
                let unit = (at.load(x) - V::splat(moments.pivot) - V::splat(offset)) * V::splat(scale);
                match bias {
                    Some(bias) => at.store(y, unit.mul_add(at.load(weight), at.load(bias))),
                    None => at.store(y, unit * at.load(weight)),
                }
            });
        }
    }

    /// `sums` gets these rows' share of the weight's gradient, and then of the bias's.
    #[inline(always)]
    fn backward_rows<V: Vector>(
        self,
        rows: Range<usize>,
        grad: Option<&[f32]>,
        mean: &[f32],
        rstd: &[f32],
        [x_grad, sums]: [&mut [f32]; 2],
    ) {
        let (weight, width) = (self.weight, self.weight.len());
        let minus_share = -(width as f64).recip();
        sums.fill(0.0);
        let (weight_grad, bias_grad) = sums.split_at_mut(width);
        for (place, index) in rows.enumerate() {
            let (x, x_grad) = (row(self.x, index, width), row_mut(x_grad, place, width));
            let grad = grad.map(|grad| row(grad, index, width));
            let (mean, scale) = (V::splat(mean[index]), V::splat(rstd[index]));
            let [total, alignment, drift] = sum_lanes!(V, width, |at| {
                let (weighted, unit) = (at.load(grad.unwrap_or(x_grad)) * at.load(weight), (at.load(x) - mean) * scale);
                [weighted, weighted * unit, unit]
            });
            let (level, recentering) =
                if self.centered { (total * minus_share, drift * minus_share) } else { (0.0, 0.0) };
            let slope = (alignment + total * recentering) * minus_share;
            let (level, recentering, slope) =
                (V::splat(level as f32), V::splat(recentering as f32), V::splat(slope as f32));
            for_lanes!(V, 0..width, |at| {
                let (grad, unit) = (at.load(grad.unwrap_or(x_grad)), (at.load(x) - mean).mul_add(scale, recentering));
                at.store(weight_grad, grad.mul_add(unit, at.load(weight_grad)));
                at.store(bias_grad, grad + at.load(bias_grad));
                at.store(x_grad, unit.mul_add(slope, grad.mul_add(at.load(weight), level)) * scale);
            });
        }
    }
}
