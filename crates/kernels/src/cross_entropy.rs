//! The cross-entropy between dense rows of logits and class indices.

use std::ops::Range;

use crate::math::lanes::{EXP_NORMAL, exp_above, log};
use crate::rows::{COARSE_LOG_SUM_EXP, for_each_block, greatest, row, row_mut, rows_per_task, sum_of_powers};
use pelton_simd::{Vector, dispatch, for_lanes};

/// The first target that is neither a class nor the ignored index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BadTarget(pub i64);

#[derive(Clone, Copy)]
pub struct CrossEntropy<'a> {
    /// One row of `classes` numbers for each target.
    pub logits: &'a [f32],
    pub classes: usize,
    pub targets: &'a [i64],
    pub ignore_index: i64,
}

impl CrossEntropy<'_> {
    /// Writes each row's loss, which is zero where the target is ignored, and its log-sum-exp.
    pub fn forward(self, loss: &mut [f32], log_sum_exp: &mut [f32]) -> Result<(), BadTarget> {
        let (rows, block) = (self.targets.len(), rows_per_task(self.classes));
        assert!(self.logits.len() == rows * self.classes && loss.len() == rows && log_sum_exp.len() == rows);
        let is_bad = |&&target: &&i64| target != self.ignore_index && target as u64 >= self.classes as u64;
        if let Some(&target) = self.targets.iter().find(is_bad) {
            return Err(BadTarget(target));
        }
        for_each_block(rows, block, [(loss, block), (log_sum_exp, block)], |rows, [loss, log_sum_exp]| {
            dispatch!(|V| self.forward_rows::<V>(rows, loss, log_sum_exp));
        });
        Ok(())
    }

    /// Writes the logits' gradient, from that of each row's loss. Ignored rows get zeros, whatever their gradient.
    pub fn backward(self, grad: &[f32], log_sum_exp: &[f32], logits_grad: &mut [f32]) {
        let (rows, block) = (self.targets.len(), rows_per_task(self.classes));
        assert!(self.logits.len() == rows * self.classes && logits_grad.len() == self.logits.len());
        assert!(grad.len() == rows && log_sum_exp.len() == rows);
        for_each_block(rows, block, [(logits_grad, block * self.classes)], |rows, [logits_grad]| {
            dispatch!(|V| self.backward_rows::<V>(rows, grad, log_sum_exp, logits_grad));
        });
    }

    #[inline(always)]
    fn forward_rows<V: Vector>(self, rows: Range<usize>, loss: &mut [f32], log_sum_exp: &mut [f32]) {
        // The outputs first hold each row's top and total, so that the logarithms are taken a vector at a time.
        let (tops, totals) = (log_sum_exp, loss);
        for (place, index) in rows.clone().enumerate() {
            let logits = row(self.logits, index, self.classes);
            tops[place] = greatest::<V>(logits);
            totals[place] = sum_of_powers::<V>(logits, tops[place]);
        }
        for_lanes!(V, 0..rows.len(), |at| at.store(totals, log(at.load(totals))));
        for ((index, log_sum_exp), loss) in rows.zip(tops).zip(totals) {
            let (logits, target) = (row(self.logits, index, self.classes), self.targets[index]);
            let (top, log_total) = (*log_sum_exp, *loss);
            *log_sum_exp = top + log_total;
            *loss = if target == self.ignore_index { 0.0 } else { log_total - (logits[target as usize] - top) };
        }
    }

    #[inline(always)]
    fn backward_rows<V: Vector>(self, rows: Range<usize>, grad: &[f32], log_sum_exp: &[f32], logits_grad: &mut [f32]) {
        for (place, index) in rows.enumerate() {
            let (logits, target) = (row(self.logits, index, self.classes), self.targets[index]);
            let out = row_mut(logits_grad, place, self.classes);
            if target == self.ignore_index {
                out.fill(0.0);
                continue;
            }
            let (grad, shift) = (grad[index], log_sum_exp[index]);
            let total = if shift.abs() < COARSE_LOG_SUM_EXP { 1.0 } else { sum_of_powers::<V>(logits, shift) };
            let (shift, factor) = (V::splat(shift), V::splat(grad / total));
            for_lanes!(V, 0..self.classes, |at| at.store(out, exp_above(at.load(logits) - shift, EXP_NORMAL) * factor));
            if let Some(chosen) = out.get_mut(target as usize) {
                *chosen -= grad;
            }
        }
    }
}
