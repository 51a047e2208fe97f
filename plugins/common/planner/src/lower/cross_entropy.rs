//! Cross-entropy. Unlike its decomposition, this keeps no tensor of the logits' size, and names a bad target's row.

use pelton_ir::CompareOp::{Eq, Ge, Lt, Ne};
use pelton_ir::{Reduction, Result, UnaryOp, error};

use super::Planner;
use super::checks::clamped;
use crate::View;
use crate::expr::Expr;
use crate::kernel::{Map, Store};

impl Planner<'_> {
    pub(super) fn cross_entropy(&mut self, logits: &View, targets: &View, ignore_index: i64) -> Result<Vec<View>> {
        let (rows, classes) = (logits.dims()[0], logits.dims()[1] as i64);
        self.check(
            targets,
            |target| target.is(Ne, ignore_index) & (target.is(Lt, 0) | target.is(Ge, classes)),
            move |_, target| {
                error!(
                    Index,
                    "target {target} is out of range for {classes} classes; a target must be at least 0 \
                     and below {classes}, or the ignore_index {ignore_index}"
                )
            },
        )?;
        let (logit, wide) = (Expr::load(logits).widened(), logits.dtype.widened());
        let [top, total] = [0, 1].map(|number| Expr::total(number, wide));
        let (log_total, target) = (total.unary(UnaryOp::Log), Expr::load(&targets.spread(&[rows, 1], &[0])));
        let chosen = if classes == 0 { top.clone() } else { Expr::load_along(logits, 1, &clamped(&target, classes)) };
        let loss = (&log_total - (chosen.widened() - &top)).unless(&target.is(Eq, ignore_index), 0.0);
        let columns = [self.allocate(logits.dtype, &[rows, 1])?, self.allocate(wide, &[rows, 1])?];
        let row_stores = vec![Store::new(&columns[0], &loss), Store::new(&columns[1], &(&top + log_total))];
        let totals = vec![(Reduction::Max, logit.clone()), (Reduction::Sum, (logit - top).exp())];
        self.along_rows(Map::new(logits.dims(), Vec::new()), totals, row_stores)?;
        Ok(columns.iter().map(|column| column.select([0])).collect())
    }

    /// It sums the powers again, since the log-sum-exp of large logits has too few digits to normalize them.
    pub(super) fn cross_entropy_grad(
        &mut self,
        [grad, logits, targets, log_sum_exp]: [&View; 4],
        ignore_index: i64,
    ) -> Result<View> {
        let (dims, result) = (logits.dims(), self.allocate(logits.dtype, logits.dims())?);
        let [grad, target, log_sum_exp] =
            [grad, targets, log_sum_exp].map(|x| Expr::load(&x.spread(dims, &[0])).widened());
        let power = (Expr::load(logits).widened() - log_sum_exp).exp();
        let chosen = target.is(Eq, Expr::index_along(dims, 1).cast(target.dtype)).cast(power.dtype);
        let slope = ((&power / Expr::total(0, power.dtype) - chosen) * grad).unless(&target.is(Eq, ignore_index), 0.0);
        self.along_rows(Map::new(dims, vec![Store::new(&result, &slope)]), vec![(Reduction::Sum, power)], Vec::new())?;
        Ok(result)
    }
}
