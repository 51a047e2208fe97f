//! Cross-entropy. Unlike its decomposition, this keeps no tensor of the logits' size, and names a bad target's row.

use pelton_ir::CompareOp::{Eq, Ge, Lt, Ne};
use pelton_ir::{Axes, Reduction, Result, UnaryOp, error};

use super::Planner;
use super::checks::clamped;
use crate::View;
use crate::expr::Expr;

impl Planner {
    pub(super) fn cross_entropy(&mut self, logits: &View, targets: &View, ignore_index: i64) -> Result<Vec<View>> {
        let (rows, classes) = (logits.dims()[0], logits.dims()[1] as i64);
        self.check(
            targets,
            |target| target.is(Ne, ignore_index) & (target.is(Lt, 0) | target.is(Ge, classes)),
            move |row, target| {
                error!(
                    Index,
                    "target {target} in row {row} is out of range for {classes} classes; a target must be at least 0 \
                     and below {classes}, or the ignore_index {ignore_index}"
                )
            },
        )?;
        let (wide, grid) = (logits.widened(), logits.dims());
        let logit = Expr::load(&wide);
        let top = Expr::load(&self.reduction(grid, Axes::one(1), Reduction::Max, &logit)?);
        let total = self.reduction(grid, Axes::one(1), Reduction::Sum, &(logit - &top).unary(UnaryOp::Exp))?;
        let log_total = Expr::load(&total).unary(UnaryOp::Log);
        let target = Expr::load(&self.reshape(targets, &[rows, 1])?);
        let chosen = if classes == 0 { top.clone() } else { Expr::load_along(&wide, 1, &clamped(&target, classes)) };
        let loss = (&log_total - (chosen - &top)).unless(&target.is(Eq, ignore_index), 0.0);
        let columns = self.compute_all(&[rows, 1], &[loss.cast(logits.dtype), top + log_total])?;
        Ok(columns.iter().map(|column| column.select([0])).collect())
    }
}
