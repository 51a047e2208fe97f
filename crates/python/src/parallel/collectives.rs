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

crate::tensor_functions! {
    all_gather(x: TensorArg) => collective::all_gather(&x);
    reduce_scatter(x: TensorArg) => Collective::ReduceScatter.apply(&x);
    broadcast(x: TensorArg, root: Count) => Collective::Broadcast { root: *root }.apply(&x);
}

/// This thread's rank and the size of its group, if it has one.
#[pyfunction]
pub fn membership() -> Option<(usize, usize)> {
    collective::current().map(|communicator| (communicator.rank(), communicator.size()))
}

#[pyfunction]
pub fn all_reduce(x: TensorArg, op: &str) -> Result<PyTensor> {
    wrap(match Reduction::ALL.iter().find(|reduction| reduction.name() == op) {
        Some(&reduction) => collective::all_reduce(&x, reduction),
        None if op == "mean" || op == "avg" => collective::all_mean(&x),
        None => raise!(Value, "all_reduce: op must be \"sum\", \"mean\", \"prod\", \"max\" or \"min\", not {op:?}"),
    })
}

#[pyclass(frozen, name = "Averaging", module = "pelton._core")]
pub struct PyAveraging {
    bucket_bytes: usize,
    latest: Mutex<Option<Arc<Averaging>>>,
}

#[pymethods]
impl PyAveraging {
    #[new]
    fn new(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, latest: Mutex::default() }
    }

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
