//! Failures that values cause. Their kinds and messages are the CPU's.

use std::sync::Arc;

use pelton_ir::CompareOp::{Eq, Ge, Lt};
use pelton_ir::{BinaryOp, DType, Error, Reduction, Result, error};

use super::Planner;
use crate::expr::Expr;
use crate::kernel::{Map, Store};
use crate::plan::Wording;
use crate::{Checks, Layout, StorageId, View};

impl Planner<'_> {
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
        let wording = Box::new(move |at, element| culprit.into_iter().fold(describe(at, element), Error::within));
        let (x, row) = (self.reshape(x, &[x.layout.count()])?, self.record_row(wording));
        let position = Expr::position(Layout::row_major(x.dims())).cast(DType::I64);
        let faults = Expr::number(Checks::PASSED, DType::I64).unless(&is_fault(&Expr::load(&x)), position);
        let first = Expr::total(0, DType::I64);
        let within = first.binary(BinaryOp::Min, x.dims()[0] as i64 - 1).cast(DType::U32);
        let element = Expr::element(&x, &(within * Expr::index(x.layout.strides[0]) + Expr::index(x.layout.offset)));
        let results = vec![Store::new(&row.item(0), &first), Store::new(&row.item(1), &element)];
        self.reduce(Map::new(x.dims(), Vec::new()), &[0], vec![(Reduction::Min, faults)], results)
    }

    fn record_row(&mut self, wording: Wording) -> View {
        let storage_bytes = &mut self.plan.storage_bytes;
        let (storage, wordings) = self.unverified.get_or_insert_with(|| {
            storage_bytes.push(0);
            (storage_bytes.len() - 1, Vec::new())
        });
        wordings.push(wording);
        storage_bytes[*storage] += size_of::<[i64; 2]>();
        record(*storage, wordings.len()).item(wordings.len() - 1)
    }

    /// The checks since it was last called, if there have been any.
    pub(super) fn take_checks(&mut self) -> Option<Checks> {
        let (storage, wordings) = self.unverified.take()?;
        Some(Checks { record: record(storage, wordings.len()), wordings: wordings.into() })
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
        self.once(indices, format!("checked from {lowest} to {len}"), |planner| {
            let describe = move |_, index| error!(Index, "index {index} is out of range for size {len}");
            planner.check(indices, |index| index.is(Lt, lowest) | index.is(Ge, len), describe).map(|()| Vec::new())
        })?;
        let index = Expr::load(indices);
        Ok(clamped(&index.unless(&index.is(Lt, 0), &index + len), len))
    }
}

pub(super) fn clamped(index: &Expr, len: i64) -> Expr {
    index.binary(BinaryOp::Min, len - 1).binary(BinaryOp::Max, 0)
}

fn record(storage: StorageId, checks: usize) -> View {
    View { storage, dtype: DType::I64, layout: Layout::row_major(&[checks, 2]) }
}
