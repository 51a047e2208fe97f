//! ONNX models, sessions and trainable graphs.

mod codes;
mod export;
mod model;
mod session;
mod trainable;
mod value;

use pelton_onnx::Element;
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<model::OnnxModel>()?;
    module.add_class::<session::OnnxSession>()?;
    module.add_class::<session::OnnxStop>()?;
    module.add_class::<trainable::OnnxTrainable>()?;
    module.add_class::<trainable::OnnxSaved>()?;
    module.add("ONNX_OPSET", pelton_onnx::NEWEST_OPSET)?;
    crate::add_functions!(module: onnx_operators, onnx_elements);
    codes::register(module)?;
    export::register(module)
}

#[pyfunction]
fn onnx_operators() -> Vec<String> {
    pelton_onnx::operator_names()
}

/// Each with its number, its name in ONNX, its name in NumPy and its bits.
#[pyfunction]
fn onnx_elements() -> Vec<(i32, &'static str, &'static str, usize)> {
    Element::all().map(|element| (element.code(), element.onnx_name(), element.numpy_name(), element.bits())).collect()
}
