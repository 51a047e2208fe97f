//! Sorting, searching, and finding true elements: all by bisection.

use pelton_ir::CompareOp::Ne;
use pelton_ir::{BinaryOp, DType, Reduction, Result, Scalar, error};

use super::Planner;
use crate::expr::{Expr, Term};
use crate::kernel::Store;
use crate::{Layout, View};

pub(super) struct Sorted {
    pub values: View,
    /// Where each value came from along the axis, as int64.
    pub places: View,
}

/// The int64 place of a value in an ascending 1-d tensor.
pub(super) fn place_in(sorted: &View, value: &Expr, after_equals: bool) -> Expr {
    let (start, len) = (Expr::index(sorted.layout.offset), Expr::index(sorted.dims()[0] as i64));
    let operands = [&start, &len, value, &Expr::number(after_equals, DType::Bool)];
    Expr::new(Term::Place(sorted.clone()), &operands, DType::U32).cast(DType::I64)
}

impl Planner {
    /// A stable merge sort. To descend it sorts the reversed elements and reverses the result, which is stable too.
    pub(super) fn sort(&mut self, x: &View, axis: usize, descending: bool) -> Result<Sorted> {
        let len = x.dims()[axis];
        let directed = |view: &View| match descending {
            true => view.with(view.layout.slice(axis, len as i64 - 1, -1, len)),
            false => view.clone(),
        };
        let places = self.compute(&[len], &Expr::position(Layout::row_major(&[len])).cast(DType::I64))?;
        let places = places.with(Layout::index_along(x.dims(), axis));
        let mut sorted = Sorted { values: directed(x), places: directed(&places) };
        for level in 0..len.next_power_of_two().ilog2() {
            sorted = self.merge_runs(&sorted, axis, level)?;
        }
        Ok(Sorted { values: directed(&sorted.values), places: directed(&sorted.places) })
    }

    /// Merges pairs of sorted runs of `2^level` elements. Each element finds how many of the other run go before it.
    fn merge_runs(&mut self, Sorted { values, places }: &Sorted, axis: usize, level: u32) -> Result<Sorted> {
        let (dims, width) = (values.dims(), 1i64 << level);
        let len = Expr::index(dims[axis] as i64);
        let along = |view: &View, index: &Expr| {
            Expr::position(view.narrow(axis, 0, 1).layout) + index * Expr::index(view.layout.strides[axis])
        };
        let (value, index) = (Expr::load(values), Expr::position(Layout::index_along(dims, axis)));
        let other_start = ((&index & Expr::index(-width)) ^ width).binary(BinaryOp::Min, &len);
        let other_len = (len - &other_start).binary(BinaryOp::Min, width);
        let is_second = (&index & width).is(Ne, 0);
        let search = [&along(values, &other_start), &other_len, &value, &is_second];
        let before = Expr::new(Term::Place(values.with_axis_last(axis)), &search, DType::U32);
        let destination = (index & Expr::index(!width)) + before;

        let merged = Sorted { values: self.allocate(values.dtype, dims)?, places: self.allocate(DType::I64, dims)? };
        let position = along(&merged.values, &destination);
        let store = |target: &View, value| Store { target: target.clone(), position: position.clone(), value };
        self.map(dims, vec![store(&merged.values, value), store(&merged.places, Expr::load(places))]);
        Ok(merged)
    }

    /// True element `i` is the first at which the running count passes `i`.
    pub(super) fn nonzero(&mut self, mask: &View, count: usize) -> Result<View> {
        let ones = self.compute(mask.dims(), &Expr::load(mask).cast(DType::U32))?;
        let ones = self.reshape(&ones, &[mask.layout.count()])?;
        let counts = self.scan(&ones, Reduction::Sum, 0)?;
        let found = match counts.dims()[0] {
            0 => self.full(&Scalar::Int(0), DType::U32, &[])?,
            len => counts.item(len - 1),
        };
        self.check(
            &found,
            |found| found.cast(DType::I64).is(Ne, count as i64),
            move |_, found| error!(Value, "the mask has {found} true elements, not {count}"),
        )?;
        self.compute(&[count], &place_in(&counts, &Expr::position(Layout::row_major(&[count])), true))
    }
}
