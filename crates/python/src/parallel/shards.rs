use std::sync::Arc;

use pelton_device::Host;
use pelton_jit::Call;
use pyo3::prelude::*;

use crate::arguments::tensors;
use crate::autograd::same;
use crate::device::{self, PyDevice};
use crate::error::{Raised, Result, call_back};
use crate::executable::{Integers, PyExecutable, PyMismatch, PyToken, handles, plain_call};
use crate::held::Held;
use crate::tensor::PyTensor;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyShardedToken>()?;
    crate::add_functions!(module: map_shards, execute_sharded);
    Ok(())
}

fn nested(results: Vec<Vec<pelton_tensor::Tensor>>) -> Vec<Vec<PyTensor>> {
    results.into_iter().map(|results| results.into_iter().map(same).collect()).collect()
}

#[pyfunction]
fn map_shards(
    devices: Vec<PyRef<'_, PyDevice>>,
    first_changes_alone: bool,
    work: Py<PyAny>,
) -> Result<Vec<Vec<PyTensor>>> {
    let work = |shard: usize| call_back(|py| Ok(tensors(work.call1(py, (shard,))?.extract(py)?)));
    Ok(nested(pelton_parallel::map_shards(&device::handles(&devices), first_changes_alone, &work)?))
}

#[pyclass(frozen, name = "ShardedToken", module = "pelton._core")]
struct PyShardedToken(pelton_parallel::ShardedToken);

#[pymethods]
impl PyShardedToken {
    #[getter]
    fn tokens(&self) -> Vec<PyToken> {
        self.0.0.iter().cloned().map(PyToken).collect()
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn wait(&self, py: Python<'_>) -> Result<Vec<(usize, Py<PyAny>)>> {
        let exception = |(shard, error)| (shard, PyErr::from(Raised(error)).into_value(py).into_any());
        Ok(self.0.wait()?.into_iter().map(exception).collect())
    }
}

#[derive(IntoPyObject)]
enum Outcome {
    Started((Vec<Vec<PyTensor>>, PyShardedToken)),
    Refused((usize, PyMismatch)),
}

#[pyfunction]
fn execute_sharded(
    executable: &PyExecutable,
    shards: Vec<(Vec<Bound<'_, PyTensor>>, Integers, PyRef<'_, PyDevice>)>,
    host: Py<PyAny>,
) -> Result<Outcome> {
    let devices: Vec<_> = shards.iter().map(|(.., device)| device.0.clone()).collect();
    let shards: Vec<_> = shards.into_iter().map(|(tensors, integers, _)| (handles(&tensors), integers)).collect();
    let host: Arc<dyn Host + Send> = Held::new(host).0;
    let call = |at: usize| Call { host: host.clone(), ..plain_call(&shards[at].0, shards[at].1.clone(), false) };
    Ok(match pelton_parallel::execute_sharded(&executable.0, &devices, &call)? {
        Ok((results, token)) => Outcome::Started((nested(results), PyShardedToken(token))),
        Err((shard, mismatch)) => Outcome::Refused((shard, PyMismatch(mismatch))),
    })
}
