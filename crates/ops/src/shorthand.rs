//! Small functions that formulas use to make tensors and to check shapes.

use crate::prelude::*;

pub fn integer(value: impl Into<Size>) -> Result<Tensor> {
    Tensor::full(TensorType::scalar(DType::I64), value.into())
}

pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::full(TensorType::new(dtype, shape), 0)
}

pub fn arange(len: impl Into<Size>) -> Result<Tensor> {
    Tensor::arange(len.into())
}

pub fn stack(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis as i64)
}

/// A trace answers from its example, and then holds only where the answer does. If it depends on data, it is false.
pub fn is_less(a: &Size, b: &Size) -> bool {
    trace::decide(&(a - b), trace::Relation::NotNegative) == Some(false)
}

/// Counts a negative axis from the end.
pub fn axis_among(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Axis, "axis {axis} is out of range for {rank} dimensions");
    Ok(axis.rem_euclid(count) as usize)
}

/// Checks that `x`, which the operation calls `name`, has one of the shapes.
pub fn check_shape(operation: &str, name: &str, x: &Tensor, shapes: &[&[Size]]) -> Result<()> {
    let wanted = || shapes.iter().map(|&shape| Shape::from(shape).to_string()).collect::<Vec<_>>().join(" or ");
    let fits = shapes.iter().any(|shape| trace::are_equal(x.shape(), shape));
    ensure!(fits, Value, "{operation}: {name} must have shape {}, not {}", wanted(), x.shape());
    Ok(())
}
