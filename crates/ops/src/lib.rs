//! Composed operations: formulas over tensor operations, each written once for Python, ONNX and the PyTorch backend.
//!
//! A composed operation has no kernel and no derivative of its own. It gets both from the operations that it calls.
//! Each file holds one family as plain functions, and lists in `OPERATIONS` those that front ends find by name.

#![forbid(unsafe_code)]

pub mod activation;
pub mod attention;
pub mod chunks;
pub mod columns;
pub mod determinant;
pub mod distance;
pub mod dropout;
pub mod einsum;
pub mod elementwise;
pub mod fourier;
pub mod linear;
pub mod loss;
pub mod normalization;
pub mod padding;
pub mod pooling;
pub mod positions;
pub mod quantization;
pub mod recurrent;
pub mod reduction;
pub mod repetition;
pub mod resize;
pub mod rotary;
pub mod sampling;
pub mod scatter;
pub mod searching;
pub mod special;

mod shorthand;
pub mod table;

const FAMILIES: &[&[table::Operation]] = &[
    // One family to a line, in the order of the alphabet.
    activation::OPERATIONS,
    attention::OPERATIONS,
    columns::OPERATIONS,
    distance::OPERATIONS,
    dropout::OPERATIONS,
    einsum::OPERATIONS,
    elementwise::OPERATIONS,
    linear::OPERATIONS,
    loss::OPERATIONS,
    normalization::OPERATIONS,
    padding::OPERATIONS,
    pooling::OPERATIONS,
    positions::OPERATIONS,
    quantization::OPERATIONS,
    recurrent::OPERATIONS,
    reduction::OPERATIONS,
    repetition::OPERATIONS,
    resize::OPERATIONS,
    sampling::OPERATIONS,
    scatter::OPERATIONS,
    searching::OPERATIONS,
    special::OPERATIONS,
];

/// The rows of all families.
pub fn operations() -> impl Iterator<Item = &'static table::Operation> {
    FAMILIES.iter().copied().flatten()
}

/// What nearly every family uses.
pub mod prelude {
    pub use pelton_ir::{Axes, DType, Reduction, Result, Scalar, Shape, Size, TensorType, bail, ensure, error};
    pub use pelton_tensor::ops::concat;
    pub use pelton_tensor::{Operand, Tensor, trace};

    pub use crate::shorthand::{arange, axis_among, check_shape, integer, is_less, stack, zeros};
    pub(crate) use crate::table::{Operation, operation};
}
