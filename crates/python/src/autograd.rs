//! The tape's entry points, and the Python functions that it calls back.

use pelton_tensor::autograd::{self, Hook, Options, Pull, Root};
use pelton_tensor::{Handle, Tensor, mode};
use pyo3::prelude::*;

use crate::arguments::{DTypeArg, Flag, Object, TensorArg, tensors};
use crate::dtype::PyDType;
use crate::error::{Result, call_back, raise};
use crate::held::{self, Held};
use crate::tensor::PyTensor;

crate::forward! {
    is_grad_enabled() -> bool => mode::is_grad_enabled();
    set_grad_enabled(enabled: bool) -> bool => mode::set_grad_enabled(enabled);
    set_autocast(py: Python<'_>, dtype: Option<DTypeArg>) -> Option<Py<PyDType>> =>
        mode::set_autocast(dtype.as_deref().copied())?.map(|dtype| PyDType::of(py, dtype)).transpose()?;
    snapshot(x: TensorArg) -> PyTensor => same(x.unshared()?);
    variable(x: TensorArg) -> PyTensor => same(x.variable()?);
    release_variables(variables: Vec<TensorArg>) => variables.iter().for_each(|variable| variable.release_variable());
    depends_on_more(outputs: Vec<TensorArg>, variables: Vec<TensorArg>) -> bool =>
        autograd::depends_on_more(&tensors(outputs), &tensors(variables));
    get_autocast(py: Python<'_>) -> Option<Py<PyDType>> =>
        mode::autocast().map(|dtype| PyDType::of(py, dtype)).transpose()?;
}

/// A new handle that keeps the tensor's place on the tape.
pub fn same(tensor: Tensor) -> PyTensor {
    crate::exit::protect_thread();
    PyTensor(Handle::new(tensor))
}

/// A hook on a tensor's gradient.
#[pyclass(frozen, name = "Hook", module = "pelton._core")]
pub struct PyHook(Hook);

impl PyHook {
    pub fn add(tensor: &Tensor, hook: Object<'_>) -> Result<Self> {
        if !hook.is_callable() {
            raise!(DType, "register_hook: {hook:?} is not callable");
        }
        let (hook, weak) = Held::new(hook.unbind());
        tensor.note_held(weak);
        Ok(Self(tensor.add_hook(move |grad| {
            call_back(|py| {
                let argument = Py::new(py, same(grad.clone()))?;
                let replacement = hook.0.call1(py, (&argument,))?.extract::<Option<TensorArg>>(py)?;
                // A hook that changes its argument in place means that, too.
                Ok(Some(replacement.map_or_else(|| argument.get().0.get(), |replacement| replacement.0)))
            })
        })?))
    }
}

#[pymethods]
impl PyHook {
    /// Stops the hook from being called.
    fn remove(&self) {
        self.0.remove();
    }
}

fn roots(outputs: Vec<TensorArg>, seeds: Vec<Option<TensorArg>>) -> Result<Vec<Root>> {
    if outputs.len() != seeds.len() {
        raise!(Value, "backward: got {} gradients for {} outputs", seeds.len(), outputs.len());
    }
    Ok(tensors(outputs).into_iter().zip(seeds.into_iter().map(|seed| seed.map(|seed| seed.0))).collect())
}

#[pyfunction]
pub fn backward(
    outputs: Vec<TensorArg>,
    seeds: Vec<Option<TensorArg>>,
    retain_graph: Flag,
    create_graph: Flag,
) -> Result<()> {
    let options = Options { retain_graph: *retain_graph, create_graph: *create_graph };
    Ok(autograd::backward(&roots(outputs, seeds)?, options)?)
}

#[pyfunction]
pub fn gradients(
    outputs: Vec<TensorArg>,
    seeds: Vec<Option<TensorArg>>,
    inputs: Vec<TensorArg>,
    retain_graph: Flag,
    create_graph: Flag,
) -> Result<Vec<Option<PyTensor>>> {
    let options = Options { retain_graph: *retain_graph, create_graph: *create_graph };
    let grads = autograd::gradients(&roots(outputs, seeds)?, &tensors(inputs), options)?;
    Ok(grads.into_iter().map(|grad| grad.map(|grad| same(if *create_graph { grad } else { grad.detach() }))).collect())
}

/// `backward` gets the outputs' gradients, which inputs need one, and the `kept` outputs back on the tape.
#[pyfunction]
pub fn record(inputs: Vec<TensorArg>, outputs: Vec<TensorArg>, kept: Vec<usize>, backward: Py<PyAny>) -> Vec<PyTensor> {
    let mut outputs = tensors(outputs);
    let kept: Vec<_> = kept.into_iter().filter_map(|output| Some((output, outputs.get(output)?.detach()))).collect();
    let (count, (backward, weak)) = (outputs.len(), Held::new(backward));
    let inputs: Vec<_> = inputs.iter().map(|input| &input.0).collect();
    autograd::record_custom(&inputs, &mut outputs, move |pull: &Pull<'_>| {
        call_back(|py| {
            let grads: Vec<_> = (0..count).map(|output| pull.grad(output).cloned().map(same)).collect();
            let kept: Vec<_> = kept.iter().map(|(output, value)| same(pull.result(*output, value))).collect();
            let results: Vec<Option<TensorArg>> = backward.0.call1(py, (grads, pull.needs, kept))?.extract(py)?;
            Ok(results.into_iter().map(|grad| grad.map(|grad| grad.0)).collect())
        })
    });
    held::note(&outputs, weak);
    outputs.into_iter().map(same).collect()
}

#[pyfunction]
pub fn checkpoint(run: Py<PyAny>) -> Result<Vec<PyTensor>> {
    let (run, weak) = Held::new(run);
    let outputs = autograd::checkpoint(move || call_back(|py| Ok(tensors(run.0.call0(py)?.extract(py)?))))?;
    held::note(&outputs, weak);
    Ok(outputs.into_iter().map(same).collect())
}
