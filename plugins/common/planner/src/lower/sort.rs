//! Sorting, searching, and finding true elements.

use pelton_ir::CompareOp::{Eq, Lt, Ne};
use pelton_ir::{BinaryOp, DType, Reduction, Result, Scalar, UnaryOp, error};

use super::{Planner, resized};
use crate::expr::{Expr, Term};
use crate::kernel::{Map, Store};
use crate::{Layout, View};

/// The bounds of a sort that compares all pairs.
const MOST_COUNTED: usize = 4096;
const MOST_COMPARISONS: usize = 1 << 24;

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

impl Planner<'_> {
    /// A stable merge sort. To descend it sorts the reversed elements and reverses the result, which is stable too.
    pub(super) fn sort(&mut self, x: &View, axis: usize, descending: bool) -> Result<Sorted> {
        let len = x.dims()[axis];
        let directed = |view: &View| match descending {
            true => view.with(view.layout.slice(axis, len as i64 - 1, -1, len)),
            false => view.clone(),
        };
        if len <= MOST_COUNTED && x.layout.count() * len <= MOST_COMPARISONS {
            let sorted = self.sort_by_counting(&directed(x), axis, descending)?;
            return Ok(Sorted { values: directed(&sorted.values), places: directed(&sorted.places) });
        }
        let places = self.compute(&[len], &Expr::position(Layout::row_major(&[len])).cast(DType::I64))?;
        let places = places.with(Layout::index_along(x.dims(), axis));
        let mut sorted = Sorted { values: directed(x), places: directed(&places) };
        for level in 0..len.next_power_of_two().ilog2() {
            sorted = self.merge_runs(&sorted, axis, level)?;
        }
        Ok(Sorted { values: directed(&sorted.values), places: directed(&sorted.places) })
    }

    /// In one launch, in which each element counts those that go before it.
    fn sort_by_counting(&mut self, x: &View, axis: usize, is_reversed: bool) -> Result<Sorted> {
        let (dims, rank) = (x.dims(), x.layout.rank());
        let (grid, own_axes) = ([dims, &[dims[axis]]].concat(), (0..rank).collect::<Vec<_>>());
        let [own, other] = [&own_axes, &resized(&own_axes, axis, rank)].map(|axes| Expr::load(&x.spread(&grid, axes)));
        let precedes = |a: &Expr, b: &Expr| a.is(Lt, b) | (b.is_nan() & a.is(Eq, a));
        let is_earlier = Expr::index_along(&grid, rank).is(Lt, Expr::index_along(&grid, axis));
        let goes_before = precedes(&other, &own).unless(&is_earlier, precedes(&own, &other).unary(UnaryOp::Not));

        let sorted = Sorted { values: self.allocate(x.dtype, dims)?, places: self.allocate(DType::I64, dims)? };
        let start = Expr::position(sorted.values.narrow(axis, 0, 1).layout);
        let position = start + Expr::total(0, DType::U32) * Expr::index(sorted.values.layout.strides[axis]);
        let index = Expr::index_along(dims, axis).cast(DType::I64);
        let place = if is_reversed { Expr::number(dims[axis] as i64 - 1, DType::I64) - index } else { index };
        let store = |target: &View, value| Store { target: target.clone(), position: position.clone(), value };
        let results = vec![store(&sorted.values, Expr::load(x)), store(&sorted.places, place)];
        self.reduce(
            Map::new(&grid, Vec::new()),
            &[rank],
            vec![(Reduction::Sum, goes_before.cast(DType::U32))],
            results,
        )?;
        Ok(sorted)
    }

    /// Merges pairs of sorted runs of `2^level` elements. Each element finds how many of the other run go before it.
    fn merge_runs(&mut self, Sorted { values, places }: &Sorted, axis: usize, level: u32) -> Result<Sorted> {
        let (dims, width) = (values.dims(), 1i64 << level);
        let len = Expr::index(dims[axis] as i64);
        let along = |view: &View, index: &Expr| {
            Expr::position(view.narrow(axis, 0, 1).layout) + index * Expr::index(view.layout.strides[axis])
        };
        let (value, index) = (Expr::load(values), Expr::index_along(dims, axis));
        let other_start = ((&index & Expr::index(-width)) ^ width).binary(BinaryOp::Min, &len);
        let other_len = (len - &other_start).binary(BinaryOp::Min, width);
        let is_second = (&index & width).is(Ne, 0);
        let search = [&along(values, &other_start), &other_len, &value, &is_second];
        let before = Expr::new(Term::Place(values.with_axis_last(axis)), &search, DType::U32);
        let destination = (index & Expr::index(!width)) + before;

        let merged = Sorted { values: self.allocate(values.dtype, dims)?, places: self.allocate(DType::I64, dims)? };
        let position = along(&merged.values, &destination);
        let store = |target: &View, value| Store { target: target.clone(), position: position.clone(), value };
        self.map(Map::new(dims, vec![store(&merged.values, value), store(&merged.places, Expr::load(places))]));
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
