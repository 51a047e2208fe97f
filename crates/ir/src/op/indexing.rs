//! The shape rules of the operations that take or find indices.

use std::ops::Range;

use super::Op;
use super::checks::{has_axis, has_dtype, same_dtype};
use crate::{DType, Result, Size, TensorType, ensure, error};

impl Op {
    /// The axes of its operand in which a gather or scatter finds row-major positions: as many as make the ranks equal.
    #[inline]
    pub fn indexed_axes(axis: usize, rank: usize, rank_of_indices: usize) -> Range<usize> {
        axis..axis + rank + 1 - rank_of_indices
    }
}

pub(super) fn search_sorted(sorted: &TensorType, values: &TensorType) -> Result<TensorType> {
    same_dtype(&[sorted, values])?;
    ensure!(sorted.rank() == 1, Value, "the sorted tensor must have one dimension, not {}", sorted.shape);
    Ok(TensorType::new(DType::I64, values.shape.clone()))
}

pub(super) fn check_index(indices: &TensorType, len: &Size) -> Result<TensorType> {
    TensorType::new(DType::I64, [len]).check()?;
    has_dtype("the indices", indices, DType::I64).map(|()| indices.clone())
}

pub(super) fn gather(x: &TensorType, indices: &TensorType, axis: usize) -> Result<TensorType> {
    has_axis(indices, axis)?;
    has_dtype("the indices", indices, DType::I64)?;
    let mismatch = || error!(Value, "indices {} must match shape {} on all axes but {axis}", indices.shape, x.shape);
    if indices.rank() > x.rank() + 1 {
        return Err(mismatch());
    }
    let indexed = Op::indexed_axes(axis, x.rank(), indices.rank());
    let shape = x.shape.spliced(indexed, &[Size::ONE]).broadcast(&indices.shape).map_err(|_| mismatch())?;
    Ok(TensorType::new(x.dtype, shape))
}

pub(super) fn scatter(x: &TensorType, indices: &TensorType, updates: &TensorType, axis: usize) -> Result<TensorType> {
    same_dtype(&[x, updates])?;
    gather(x, indices, axis)?;
    let targets = x.shape.spliced(Op::indexed_axes(axis, x.rank(), indices.rank()), &indices.shape[axis..=axis]);
    indices.shape.check_broadcasts_to(&targets)?;
    updates.shape.check_broadcasts_to(&targets).map(|()| x.clone())
}
