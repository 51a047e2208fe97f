//! The shape rules of reductions.

use super::Reduction;
use super::checks::has_axis;
use crate::{Axes, DType, Result, Size, TensorType, ensure};

#[inline]
pub(super) fn reduce(x: &TensorType, reduction: Reduction, axes: Axes, keep_dims: bool) -> Result<TensorType> {
    check_reducible(x, axes, reduction.has_identity())?;
    Ok(TensorType::new(x.dtype, x.shape.reduced(axes, keep_dims)))
}

pub(super) fn arg_reduce(x: &TensorType, axis: usize) -> Result<TensorType> {
    has_axis(x, axis)?;
    check_reducible(x, Axes::one(axis), false)?;
    Ok(TensorType::new(DType::I64, x.shape.with(axis, Size::ONE)))
}

fn check_reducible(x: &TensorType, axes: Axes, has_identity: bool) -> Result<()> {
    for axis in axes.iter() {
        has_axis(x, axis)?;
        ensure!(has_identity || x.shape[axis] != Size::ZERO, Value, "axis {axis} of shape {} is empty", x.shape);
    }
    Ok(())
}
