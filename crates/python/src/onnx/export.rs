use pelton_ir::Symbol;
use pelton_onnx::{Export, Input};
use pelton_tensor::trace;
use pyo3::prelude::*;

use super::trainable::OnnxSaved;
use crate::arguments::TensorArg;
use crate::error::Result;
use crate::executable::PyExecutable;

#[pyfunction]
pub fn keep_attention_as_written() -> Result<()> {
    Ok(trace::keep_attention_as_written()?)
}

#[derive(FromPyObject)]
pub enum PyInput {
    Tensor(usize),
    Integer(String),
}

/// Also tells whether the model draws random numbers, and gives its restrictions on sizes.
#[pyfunction]
pub fn onnx_export(
    program: &PyExecutable,
    ports: Vec<(String, Option<TensorArg>)>,
    inputs: Vec<(String, PyInput)>,
    outputs: Vec<String>,
    file_name: &str,
    external: Option<bool>,
) -> Result<(OnnxSaved, bool, Vec<String>)> {
    let input = |(name, input)| match input {
        PyInput::Tensor(port) => (name, Input::Tensor(port)),
        PyInput::Integer(symbol) => (name, Input::Integer(Symbol::new(&symbol))),
    };
    let export = Export {
        executable: &program.0,
        ports: ports.into_iter().map(|(name, value)| (name, value.map(|value| value.0))).collect(),
        inputs: inputs.into_iter().map(input).collect(),
        outputs,
    };
    Ok((OnnxSaved(export.saved(file_name, external)?), export.is_random(), export.restrictions()))
}
