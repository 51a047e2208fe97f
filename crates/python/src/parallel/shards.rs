use std::sync::Arc;

use pelton_device::Host;
use pelton_jit::Call;
use pyo3::prelude::*;

use crate::arguments::tensors;
use crate::autograd::same;
use crate::device::{self, PyDevice};
use crate::error::{Result, call_back, exception};
use crate::executable::{Integers, Outcome, PyExecutable, PyMismatch, PyToken, handles, plain_call};
use crate::held::Held;
use crate::tensor::PyTensor;

fn nested(results: Vec<Vec<pelton_tensor::Tensor>>) -> Vec<Vec<PyTensor>> {
    results.into_iter().map(|results| results.into_iter().map(same).collect()).collect()
}

#[pyfunction]
pub fn map_shards(
    devices: Vec<PyRef<'_, PyDevice>>,
    first_changes_alone: bool,
    work: Py<PyAny>,
) -> Result<Vec<Vec<PyTensor>>> {
    let work = |shard: usize| call_back(|py| Ok(tensors(work.call1(py, (shard,))?.extract(py)?)));
    Ok(nested(pelton_parallel::map_shards(&device::handles(&devices), first_changes_alone, &work)?))
}

/// Waits for every shard's run, and gives each failure with the number of its shard.
#[pyfunction]
pub fn shard_failures(py: Python<'_>, tokens: Vec<PyRef<'_, PyToken>>) -> Result<Vec<(usize, Py<PyAny>)>> {
    tokens.iter().try_for_each(|token| token.0.wait_quietly())?;
    let failures = tokens.iter().enumerate().filter_map(|(shard, token)| Some((shard, token.0.wait().err()?)));
    Ok(failures.map(|(shard, error)| (shard, exception(py, error))).collect())
}

type Started = (Vec<Vec<PyTensor>>, Vec<PyToken>);

#[pyfunction]
pub fn execute_sharded(
    executable: &PyExecutable,
    shards: Vec<(Vec<Bound<'_, PyTensor>>, Integers, PyRef<'_, PyDevice>)>,
    host: Py<PyAny>,
) -> Result<Outcome<Started, (usize, PyMismatch)>> {
    let devices: Vec<_> = shards.iter().map(|(.., device)| device.0.clone()).collect();
    let shards: Vec<_> = shards.into_iter().map(|(tensors, integers, _)| (handles(&tensors), integers)).collect();
    let host: Arc<dyn Host + Send> = Held::new(host).0;
    let call = |at: usize| Call { host: host.clone(), ..plain_call(&shards[at].0, shards[at].1.clone(), false) };
    Ok(match pelton_parallel::execute_sharded(&executable.0, &devices, &call)? {
        Ok((results, tokens)) => Outcome::Started((nested(results), tokens.into_iter().map(PyToken).collect())),
        Err((shard, mismatch)) => Outcome::Refused((shard, PyMismatch(mismatch))),
    })
}
