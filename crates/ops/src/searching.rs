//! Finding, selecting and grouping elements. NaN sorts as the largest value, and equals nothing.

use pelton_ir::{Combine, Extreme};

use super::elementwise::promoted;
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(is_in(elements, members)),
    operation!(nonzero(x)),
    operation!(top_k(x, count, axis, largest)),
    operation!(unique(x, with_inverse, with_counts)),
];

/// For each axis, the coordinates of the elements that are not zero, in row-major order.
pub fn nonzero(x: &Tensor) -> Result<Vec<Tensor>> {
    let mut coordinates = vec![x.flat_nonzero()?; x.rank()];
    for axis in (1..x.rank()).rev() {
        let len = x.shape()[axis].maximum(&Size::ONE);
        coordinates[axis - 1] = coordinates[axis].floor_div(len.clone())?;
        coordinates[axis] = coordinates[axis].rem(len)?;
    }
    Ok(coordinates)
}

/// The `count` largest or smallest values along an axis, in order, and their positions. Ties keep their order.
pub fn top_k(x: &Tensor, count: &Size, axis: usize, largest: bool) -> Result<[Tensor; 2]> {
    let positions = if *count == Size::ONE && largest {
        x.arg_reduce(Extreme::Max, axis, true)?
    } else {
        let lines = x.detach().swap_axes(axis as i64, -1)?;
        first_in_order(&lines, count, largest)?.swap_axes(axis as i64, -1)?.copy()?
    };
    Ok([x.take_along_axis(&positions, axis)?, positions])
}

/// The first `count` positions that a stable sort of the last axis gives.
///
/// A long axis is cut into blocks. The winners can only be in the `count` blocks whose own winners come first, or in
/// the remainder after the last block, so only those are sorted.
fn first_in_order(x: &Tensor, count: &Size, descending: bool) -> Result<Tensor> {
    const BLOCK: i64 = 16;
    let last = x.rank() - 1;
    let first_of = |x: &Tensor| {
        // Where the length depends on data, the reshape checks during the run that there are enough elements.
        let firsts = x.argsort(last, descending)?.part(last, Size::ZERO, count.minimum(&x.shape()[last]))?;
        firsts.reshape(x.shape().with(last, count.clone()))
    };
    let is_long = |len: &i64| count.constant().is_some_and(|count| count > 0 && len / (4 * BLOCK) >= count.max(16));
    let Some(len) = x.shape()[last].constant().filter(is_long) else { return first_of(x) };
    let covered = len - len % BLOCK;
    let blocks = x.part(last, Size::ZERO, covered)?.split_axis(last, &[(len / BLOCK).into(), BLOCK.into()])?;
    let chosen = first_in_order(&winners(&blocks, descending)?, count, descending)?;
    let starts = chosen.take_along_axis(&chosen.argsort(last, false)?, last)?.mul(BLOCK)?;
    let inside = starts.unsqueeze(last + 1)?.add(arange(BLOCK)?)?.merge_axes(last..last + 2)?;
    let remainder = arange(len % BLOCK)?.add(covered)?.broadcast_to(x.shape().with(last, (len % BLOCK).into()))?;
    let candidates = concat(&[inside, remainder], -1)?;
    candidates.take_along_axis(&first_of(&x.take_along_axis(&candidates, last)?)?, last)
}

/// The value that a sort of the last axis puts first.
fn winners(blocks: &Tensor, descending: bool) -> Result<Tensor> {
    let last = blocks.rank() - 1;
    if descending || !blocks.dtype().is_float() {
        return blocks.fold(if descending { Reduction::Max } else { Reduction::Min }, last);
    }
    // NaN wins a minimum, but an ascending sort puts it last.
    let is_number = blocks.eq(blocks)?;
    let least = is_number.choose(blocks, f64::INFINITY)?.fold(Reduction::Min, last)?;
    is_number.fold(Reduction::Max, last)?.choose(least, f64::NAN)
}

/// The runs of equal rows in a matrix, once its rows are sorted. Each run stands for one distinct row.
pub struct EqualRows {
    /// The positions that sort the rows.
    order: Tensor,
    /// Whether each sorted row begins a run, and the positions of those that do.
    is_start: Tensor,
    starts: Tensor,
}

impl EqualRows {
    /// Sorts by each of the first `columns` columns in turn, so the caller limits their number.
    pub fn of(rows: &Tensor, columns: usize) -> Result<Self> {
        let (rows, len) = (rows.detach(), &rows.shape()[0]);
        let mut keys = (0..columns).rev().map(|column| rows.at(1, column));
        let by_last = keys.next().map_or_else(|| arange(len), |key| key?.argsort(0, false))?;
        let order = keys.try_fold(by_last, |order, key| order.take(&key?.take(&order, 0)?.argsort(0, false)?, 0))?;
        let sorted = rows.take(&order, 0)?;
        let differs = sorted.range(0, Some(1), None)?.ne(sorted.range(0, None, Some(-1))?)?;
        let differs = if columns == 1 { differs.flat()? } else { differs.fold(Reduction::Sum, 1)?.gt(0)? };
        let first = Tensor::full(TensorType::new(DType::Bool, [len.minimum(&Size::ONE)]), true)?;
        let is_start = concat(&[first, differs], 0)?.reshape([len])?;
        Ok(Self { starts: is_start.flat_nonzero()?, order, is_start })
    }

    /// Where each distinct row first occurs.
    pub fn firsts(&self) -> Result<Tensor> {
        self.order.take(&self.starts, 0)
    }

    /// Which of the distinct rows each row is.
    pub fn inverse(&self) -> Result<Tensor> {
        let runs = self.is_start.scan(Reduction::Sum, 0)?.sub(1)?;
        runs.put_along_axis(&self.order, (&runs).into(), 0, Combine::Replace)
    }

    /// How often each distinct row occurs.
    pub fn counts(&self) -> Result<Tensor> {
        let bounds = self.starts.pad_axis(0, Size::ZERO, Size::ONE, self.order.shape()[0].clone().into())?;
        bounds.part(0, Size::ONE, &self.starts.shape()[0])?.sub(&self.starts)
    }
}

/// The distinct values, ascending, their first positions, and if asked the inverse and the counts of [`EqualRows`].
pub fn unique(x: &Tensor, with_inverse: bool, with_counts: bool) -> Result<[Option<Tensor>; 4]> {
    let flat = x.flat()?;
    let runs = EqualRows::of(&flat.unsqueeze(1)?, 1)?;
    let firsts = runs.firsts()?;
    let inverse = with_inverse.then(|| runs.inverse()?.reshape(x.shape().clone())).transpose()?;
    Ok([Some(flat.take(&firsts, 0)?), Some(firsts), inverse, with_counts.then(|| runs.counts()).transpose()?])
}

/// Whether each of the elements is somewhere among the members.
pub fn is_in(elements: Operand<'_>, members: Operand<'_>) -> Result<Tensor> {
    let [elements, members] = promoted(elements, members)?;
    let members = members.detach().flat()?;
    let members = members.take(&members.argsort(0, false)?, 0)?;
    let places = members.search_sorted((&elements).into(), false)?;
    let nearest = members.pad_axis(0, Size::ZERO, Size::ONE, false.into())?.take(&places, 0)?;
    nearest.eq(elements)?.and(places.lt(members.shape()[0].clone())?)
}
