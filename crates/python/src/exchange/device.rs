//! Tensors at addresses in a device's memory, which is how ONNX Runtime's values and bindings name them.

use pelton_device::{Array, Location, Value};
use pelton_tensor::{Tensor, interop};
use pyo3::prelude::*;

use crate::arguments::{DTypeArg, ShapeArg, TensorArg};
use crate::autograd::same;
use crate::device::PyDevice;
use crate::error::{Result, raise};
use crate::tensor::PyTensor;

fn value_of(x: &Tensor) -> pelton_ir::Result<Value> {
    Ok(Value { ty: x.ty().clone(), buffer: x.array()?.wait()?.clone() })
}

/// Row-major elements that the caller, or else `owner`, keeps alive. One run of a session may write over donated ones.
#[pyfunction]
pub fn from_device_address(
    address: u64,
    shape: ShapeArg,
    dtype: DTypeArg,
    device: &PyDevice,
    owner: Py<PyAny>,
    is_donated: bool,
) -> Result<PyTensor> {
    let ty = shape.with_dtype(*dtype);
    ty.check()?;
    let stride = |axis: usize| Ok(pelton_ir::Shape::product(&ty.shape[axis + 1..]).known()? as i64);
    let strides = (0..ty.rank()).map(stride).collect::<pelton_ir::Result<_>>()?;
    let buffer = interop(&device.0)?.import(&ty, Location { address, strides }, Box::new(owner), is_donated)?;
    Ok(same(Array::ready(ty, device.0.clone(), buffer).into()))
}

/// Where the first element lies, and the strides in elements.
#[pyfunction]
pub fn device_address(x: TensorArg) -> Result<(u64, Vec<i64>)> {
    let Location { address, strides } = interop(x.device())?.locate(&value_of(&x)?, None)?;
    Ok((address, strides))
}

/// Makes the tensor one whose memory others may write.
#[pyfunction]
pub fn lend_on_device(x: &PyTensor) -> Result<()> {
    Ok(x.0.lend::<Value>().map(drop)?)
}

/// Writes a tensor into one of its type that is at a device's address.
#[pyfunction]
pub fn write_on_device(py: Python<'_>, x: TensorArg, target: TensorArg) -> Result<()> {
    if x.ty() != target.ty() {
        raise!(Value, "{} cannot be written into {}", x.ty(), target.ty());
    }
    let (device, source, target) = (target.device(), value_of(&x.to_device(target.device())?)?, value_of(&target)?);
    Ok(py.detach(|| interop(device)?.write(&*source.buffer, &*target.buffer))?)
}
