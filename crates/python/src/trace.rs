//! Tracing a Python function.

use pelton_ir::TensorType;
use pelton_tensor::trace::{self, Output};
use pelton_tensor::{Tensor, control};
use pyo3::prelude::*;

use crate::arguments::{DTypeArg, Int, Object, ShapeArg, TensorArg, tensors};
use crate::autograd::same;
use crate::error::{Result, call_back};
use crate::executable::PyExecutable;
use crate::symbolic;
use crate::tensor::{PyTensor, handle_of};

crate::forward! {
    is_tracing() -> bool => trace::is_active();
    trace_argument(example: &PyTensor, names: Vec<Option<String>>) -> (PyTensor, usize) =>
        trace::argument(&example.0, &names).map(|(handle, position)| (PyTensor(handle), position))?;
    trace_declare(state: &PyTensor, names: Vec<Option<String>>) => trace::declare(&state.0, &names)?;
    trace_share_bases(bases: Vec<Bound<'_, PyTensor>>) => trace::share_bases(&crate::executable::handles(&bases))?;
    trace_position(x: &PyTensor) -> Option<usize> => trace::position(&x.0);
    trace_stage(stage: Option<usize>) -> Option<usize> => trace::set_stage(stage);
    handle_id(x: &PyTensor) -> usize => x.0.id();
    hold_one_value(a: TensorArg, b: TensorArg) -> bool => a.is(&b);
}

/// `run` gives each result with the position of its fallback.
#[pyfunction]
pub fn trace_function(run: &Object<'_>) -> Result<(PyExecutable, Vec<PyTensor>)> {
    let (recording, handles) = trace::trace(|| {
        call_back(|_| {
            let results: Vec<(Object<'_>, Option<usize>)> = run.call0()?.extract()?;
            let output = |(result, fallback)| {
                handle_of(&result).map(|handle| Output { value: handle.get(), fallback, handle: Some(handle) })
            };
            results.into_iter().map(output).collect()
        })
    })?;
    Ok((PyExecutable(pelton_jit::Executable::new(recording)?.into()), handles.into_iter().map(PyTensor).collect()))
}

#[pyfunction]
pub fn outside_trace<'py>(run: &Object<'py>) -> PyResult<Object<'py>> {
    trace::outside(|| run.call0())
}

#[pyfunction]
pub fn trace_integer<'py>(py: Python<'py>, name: &str, example: Int) -> Result<Object<'py>> {
    symbolic::to_python(py, &trace::integer(name, *example)?)
}

#[pyfunction]
pub fn trace_callback(
    function: usize,
    arguments: Vec<TensorArg>,
    results: Vec<(ShapeArg, DTypeArg)>,
) -> Result<Vec<PyTensor>> {
    let arguments: Vec<&Tensor> = arguments.iter().map(|argument| &argument.0).collect();
    let results: Vec<TensorType> = results.into_iter().map(|(shape, dtype)| shape.with_dtype(*dtype)).collect();
    Ok(trace::callback(function, &arguments, results)?.into_iter().map(same).collect())
}

#[pyfunction]
pub fn cond(condition: TensorArg, if_true: &Object<'_>, if_false: &Object<'_>) -> Result<Vec<PyTensor>> {
    let run = |branch: &Object<'_>| call_back(|_| Ok(tensors(branch.call0()?.extract()?)));
    Ok(handles(&control::cond(&condition, [&|| run(if_true), &|| run(if_false)])?))
}

#[pyfunction]
pub fn while_loop(condition: &Object<'_>, body: &Object<'_>, state: Vec<TensorArg>) -> Result<Vec<PyTensor>> {
    let goes_on = |state: &[Tensor]| call_back(|_| Ok(condition.call1((handles(state),))?.extract::<TensorArg>()?.0));
    let step = |state: &[Tensor]| call_back(|_| Ok(tensors(body.call1((handles(state),))?.extract()?)));
    Ok(handles(&control::while_loop(&goes_on, &step, tensors(state))?))
}

fn handles(tensors: &[Tensor]) -> Vec<PyTensor> {
    tensors.iter().cloned().map(same).collect()
}
