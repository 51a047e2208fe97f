use std::sync::{Arc, Mutex};

use pelton_ir::Reduction;
use pelton_parallel::Averaging;
use pelton_runtime::sync::lock;
use pelton_tensor::collective::{self, Collective};
use pyo3::prelude::*;

use crate::arguments::{Count, TensorArg, tensors};
use crate::autograd::same;
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyAveraging>()?;
    crate::add_functions!(module: membership, all_reduce, all_gather, reduce_scatter, broadcast);
    Ok(())
}

/// This thread's rank and the size of its group, if it has one.
#[pyfunction]
fn membership() -> Option<(usize, usize)> {
    collective::current().map(|communicator| (communicator.rank(), communicator.size()))
}

#[pyfunction]
fn all_reduce(x: TensorArg, op: &str) -> Result<PyTensor> {
    let reduction = match op {
        "mean" | "avg" => return wrap(collective::all_mean(&x)),
        "sum" => Reduction::Sum,
        "prod" => Reduction::Prod,
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        _ => raise!(Value, "all_reduce: op must be \"sum\", \"mean\", \"prod\", \"max\" or \"min\", not {op:?}"),
    };
    wrap(collective::all_reduce(&x, reduction))
}

#[pyfunction]
fn all_gather(x: TensorArg) -> Result<PyTensor> {
    wrap(collective::all_gather(&x))
}

#[pyfunction]
fn reduce_scatter(x: TensorArg) -> Result<PyTensor> {
    wrap(Collective::ReduceScatter.apply(&x))
}

#[pyfunction]
fn broadcast(x: TensorArg, root: Count) -> Result<PyTensor> {
    wrap(Collective::Broadcast { root: *root }.apply(&x))
}

#[pyclass(frozen, name = "Averaging", module = "pelton._core")]
struct PyAveraging {
    bucket_bytes: usize,
    latest: Mutex<Option<Arc<Averaging>>>,
}

#[pymethods]
impl PyAveraging {
    #[new]
    #[pyo3(signature = (bucket_bytes, /))]
    fn new(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, latest: Mutex::default() }
    }

    #[pyo3(signature = (outputs, weights, /))]
    fn attach(&self, outputs: Vec<TensorArg>, weights: Vec<TensorArg>) -> Vec<PyTensor> {
        let (mut outputs, weights, mut latest) = (tensors(outputs), tensors(weights), lock(&self.latest));
        latest.take_if(|averaging| !averaging.suits(&weights));
        latest.get_or_insert_with(|| Averaging::new(&weights, self.bucket_bytes)).attach(&mut outputs, &weights);
        outputs.into_iter().map(same).collect()
    }

    fn pause(&self) {
        lock(&self.latest).iter().for_each(Averaging::pause);
    }

    fn __getnewargs__(&self) -> (usize,) {
        (self.bucket_bytes,)
    }
}
