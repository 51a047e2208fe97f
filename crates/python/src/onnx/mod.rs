//! ONNX models, sessions, trainable graphs and training checkpoints.

mod checkpoint;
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
    module.add("ONNX_TRAINING_MODEL_MARK", pelton_onnx::artifacts::TRAINING_MODEL_MARK)?;
    crate::add_functions!(module: onnx_operators, onnx_elements);
    checkpoint::register(module)?;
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
