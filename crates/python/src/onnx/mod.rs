//! ONNX models, sessions, trainable graphs and training checkpoints.

pub mod checkpoint;
pub mod codes;
pub mod export;
pub mod model;
pub mod session;
pub mod trainable;
mod value;

use pelton_onnx::Element;
use pyo3::prelude::*;

#[pyfunction]
pub fn onnx_operators() -> Vec<String> {
    pelton_onnx::operator_names()
}

/// Each with its number, its name in ONNX, its name in NumPy and its bits.
#[pyfunction]
pub fn onnx_elements() -> Vec<(i32, &'static str, &'static str, usize)> {
    Element::all().map(|element| (element.code(), element.onnx_name(), element.numpy_name(), element.bits())).collect()
}
