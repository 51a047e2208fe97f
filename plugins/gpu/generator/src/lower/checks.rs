//! Failures that values cause. Their kinds and messages are the CPU's.

use std::sync::Arc;

use pelton_ir::CompareOp::{Eq, Ge, Lt};
use pelton_ir::{BinaryOp, DType, Error, Reduction, Result, error};

use super::Planner;
use crate::expr::Expr;
use crate::{Check, Command, Layout, StorageId, View};

impl Planner {
    /// Records the first integer of `x` that is at fault. `describe` gets its row-major position and its value.
    pub(super) fn check(
        &mut self,
        x: &View,
        is_fault: impl FnOnce(&Expr) -> Expr,
        describe: impl Fn(i64, i64) -> Error + Send + Sync + 'static,
    ) -> Result<()> {
        if x.is_empty() {
            return Ok(());
        }
        let culprit = self.culprit;
        let check = Check(Box::new(move |at, element| culprit.into_iter().fold(describe(at, element), Error::within)));
        let (x, row) = (self.reshape(x, &[x.layout.count()])?, self.record_row(check));
        let (first, element) = (row.item(0), row.item(1));
        let position = Expr::position(Layout::row_major(x.dims())).cast(DType::I64);
        let faults = Expr::number(Check::PASSED, DType::I64).unless(&is_fault(&Expr::load(&x)), position);
        self.reduce_into(&first, x.dims(), &[0], Reduction::Min, &faults)?;
        let within = Expr::load(&first).binary(BinaryOp::Min, x.dims()[0] as i64 - 1);
        self.write(&element, &Expr::load_along(&x, 0, &within));
        Ok(())
    }

    fn record_row(&mut self, check: Check) -> View {
        let (storage, checks) = self.unverified.get_or_insert_with(|| {
            self.storage_bytes.push(0);
            (self.storage_bytes.len() - 1, Vec::new())
        });
        checks.push(check);
        self.storage_bytes[*storage] += size_of::<[i64; 2]>();
        record(*storage, checks).item(checks.len() - 1)
    }

    /// Makes the plan wait here for the outcome of the checks so far.
    pub(super) fn verify(&mut self) {
        if let Some((storage, checks)) = self.unverified.take() {
            self.steps.push(Command::Verify { record: record(storage, &checks), checks });
        }
    }

    pub(super) fn require(&mut self, condition: &View, message: &Arc<str>) -> Result<()> {
        let message = Arc::clone(message);
        self.check(condition, |holds| holds.is(Eq, false), move |_, _| error!(Value, "{message}"))
    }

    pub(super) fn check_right_operand(&mut self, op: BinaryOp, operand: &View) -> Result<()> {
        match op {
            BinaryOp::Pow if operand.dtype.is_unsigned() => Ok(()),
            BinaryOp::Pow => self.check(
                operand,
                |exponent| exponent.is(Lt, 0),
                |_, _| error!(Value, "an integer has no negative powers; convert to a float first"),
            ),
            _ => self.check(operand, |n| n.is(Eq, 0), |_, _| error!(ZeroDivision, "integer division by zero")),
        }
    }

    /// The indices counted from the start. Those that fail the check are clamped, so that kernels stay in bounds.
    pub(super) fn checked_indices(&mut self, indices: &View, len: usize, from_end_if_negative: bool) -> Result<Expr> {
        let len = len as i64;
        let lowest = if from_end_if_negative { -len } else { 0 };
        self.check(
            indices,
            |index| index.is(Lt, lowest) | index.is(Ge, len),
            move |_, index| error!(Index, "index {index} is out of range for size {len}"),
        )?;
        let index = Expr::load(indices);
        Ok(clamped(&index.unless(&index.is(Lt, 0), &index + len), len))
    }
}

pub(super) fn clamped(index: &Expr, len: i64) -> Expr {
    index.binary(BinaryOp::Min, len - 1).binary(BinaryOp::Max, 0)
}

fn record(storage: StorageId, checks: &[Check]) -> View {
    View { storage, dtype: DType::I64, layout: Layout::row_major(&[checks.len(), 2]) }
}
