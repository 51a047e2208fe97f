use std::sync::Arc;

use pelton_cpu::Exposed;
use pelton_device::{Array, Value};
use pelton_ir::{DType, TensorType};
use pelton_parallel::{Ranks, Transport};
use pelton_tensor::collective::{self, Collective};
use pelton_tensor::{Tensor, interop};
use pyo3::prelude::*;

use crate::arguments::{DTypeArg, ShapeArg, TensorArg};
use crate::autograd::same;
use crate::device::PyDevice;
use crate::error::{Result, call_back};
use crate::tensor::PyTensor;

/// A Python object with the methods of a `Transport`.
struct PyTransport(Py<PyAny>);

impl Transport for PyTransport {
    fn agree(&self, description: &str) -> pelton_ir::Result<()> {
        call_back(|py| Ok(self.0.call_method1(py, "agree", (description,)).map(drop)?))
    }

    fn abandon(&self, reason: &pelton_ir::Error) -> pelton_ir::Result<()> {
        call_back(|py| Ok(self.0.call_method1(py, "abandon", (reason.to_string(),)).map(drop)?))
    }

    fn exchange(
        &self,
        collective: Collective,
        dtype: DType,
        operand: &Exposed,
        result: &Exposed,
    ) -> pelton_ir::Result<()> {
        let (kind, root) = collective.kind_and_root();
        let [operand, result] = [operand, result].map(|memory| (memory.address(), memory.bytes()));
        call_back(|py| {
            Ok(self.0.call_method1(py, "exchange", (kind, root, dtype.name(), operand, result)).map(drop)?)
        })
    }
}

#[pyclass(frozen, name = "Ranks", module = "pelton._core")]
pub struct PyRanks(Arc<Ranks>);

#[pymethods]
impl PyRanks {
    /// Makes these ranks the group of the whole process.
    #[new]
    fn new(rank: usize, size: usize, transport: Py<PyAny>, linked: Option<&PyDevice>) -> Self {
        let linked = linked.map(|device| device.0.clone());
        let ranks = Arc::new(Ranks::new(rank, size, Arc::new(PyTransport(transport)), linked));
        collective::set_world(ranks.clone());
        Self(ranks)
    }

    fn in_turn(&self, work: Py<PyAny>) -> Result<()> {
        Ok(self.0.in_turn(move || call_back(|py| Ok(work.call0(py).map(drop)?)))?)
    }
}

/// Starts to send a tensor that has been computed, from its device to that of another rank.
#[pyfunction]
pub fn send_from_device(py: Python<'_>, x: TensorArg, rank: usize) -> Result<()> {
    let (device, buffer) = (x.device(), x.array()?.wait()?);
    Ok(py.detach(|| interop(device)?.exchange("send", rank, Some(&**buffer), None)).map(drop)?)
}

#[pyfunction]
pub fn receive_on_device(
    py: Python<'_>,
    shape: ShapeArg,
    dtype: DTypeArg,
    device: &PyDevice,
    rank: usize,
) -> Result<PyTensor> {
    let ty = shape.with_dtype(*dtype);
    ty.check()?;
    let buffer = py.detach(|| interop(&device.0)?.exchange("recv", rank, None, Some(&ty)))?;
    Ok(same(Array::ready(ty, device.0.clone(), buffer.expect("a result was asked for")).into()))
}

/// The elements of a tensor in the host's memory, for MPI to read or to fill.
#[pyclass(frozen, name = "Memory", module = "pelton._core")]
pub struct PyMemory(Exposed, TensorType);

#[pymethods]
impl PyMemory {
    #[staticmethod]
    fn of(x: TensorArg) -> Result<Self> {
        let value = x.unshared()?.to_value()?;
        Ok(Self(Exposed::of(&*value.buffer)?, value.ty))
    }

    #[staticmethod]
    fn unwritten(shape: ShapeArg, dtype: DTypeArg) -> Result<Self> {
        let ty = shape.with_dtype(*dtype);
        ty.check()?;
        Ok(Self(Exposed::unwritten(&ty)?, ty))
    }

    #[getter]
    fn span(&self) -> (usize, usize) {
        (self.0.address(), self.0.bytes())
    }

    fn tensor(&self) -> Result<PyTensor> {
        Ok(same(Tensor::from_value(Value { ty: self.1.clone(), buffer: self.0.buffer() })?))
    }
}
