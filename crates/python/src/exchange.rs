//! Exchanging memory with NumPy, through the buffer protocol.

#![expect(unsafe_code, reason = "a buffer is a raw pointer")]

use pelton_device::Array;
use pelton_ir::{DType, Shape, Size, TensorType};
use pelton_tensor::{Tensor, anywhere, trace};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::{DTypeArg, Object, TensorArg};
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add_functions!(module: from_numpy, to_bytes, read_into);
    Ok(())
}

#[pyfunction]
fn from_numpy(array: &Object<'_>, dtype: DTypeArg, share: bool) -> Result<PyTensor> {
    // The protocol gives a 0-d array no shape, which PyO3 refuses.
    let shape: Vec<usize> = array.getattr("shape")?.extract()?;
    let buffer =
        PyUntypedBuffer::get(&if shape.is_empty() { array.call_method1("reshape", (1,))? } else { array.clone() })?;
    let (ty, width) = (TensorType::new(*dtype, shape.iter().copied().collect::<Shape>()), dtype.bytes());
    ty.check()?;
    if buffer.item_size() != width || (!shape.is_empty() && buffer.shape() != shape) {
        raise!(Value, "an array with items of {} bytes cannot be read as {ty}", buffer.item_size());
    }
    if ty.known_elements() == 0 {
        return wrap(Tensor::from_bytes(ty, &[]));
    }
    let start = buffer.buf_ptr().cast::<u8>();
    if !share {
        if !buffer.is_c_contiguous() {
            raise!(Value, "only a C-contiguous array can be copied");
        }
        // SAFETY: the buffer is contiguous, and is held while we read it.
        let bytes = unsafe { std::slice::from_raw_parts(start, buffer.len_bytes()) };
        // NumPy lets a bool hold any byte.
        let stored = if *dtype == DType::Bool { DType::U8 } else { *dtype };
        return wrap(Tensor::from_bytes(TensorType { dtype: stored, ..ty }, bytes)?.astype(*dtype));
    }
    let stride = |(&bytes, &len): (&isize, &usize)| match len {
        1 => Some(0),
        _ => usize::try_from(bytes).ok().filter(|bytes| bytes % width == 0).map(|bytes| bytes / width),
    };
    let strides: Option<Vec<_>> = buffer.strides().iter().zip(&shape).map(stride).collect();
    let Some(strides) = strides.filter(|_| start.addr() % width == 0) else {
        raise!(Value, "a reversed or unaligned array cannot be shared; allow a copy");
    };
    // SAFETY: the strides are the buffer's own and aligned, and holding the buffer keeps its memory in place.
    let shared = unsafe { pelton_cpu::share(start, &ty, &strides, Box::new(buffer)) };
    wrap(Ok(Array::ready(ty, anywhere()?.clone(), shared).into()))
}

/// The elements' own bytes, in row-major order.
#[pyfunction]
fn to_bytes<'py>(py: Python<'py>, x: TensorArg) -> Result<Object<'py>> {
    x.wait()?;
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let array = EMPTY.import(py, "numpy", "empty")?.call1((x.ty().known_bytes(), "uint8"))?;
    read_into(x, &array).map(|()| array)
}

/// Writes those bytes into a buffer of the same length.
#[pyfunction]
fn read_into(x: TensorArg, target: &Object<'_>) -> Result<()> {
    // Shared memory could be the target's own.
    let (x, buffer) = (trace::outside(|| x.on_host()?.unshared())?, PyUntypedBuffer::get(target)?);
    x.wait()?;
    if buffer.readonly() || !buffer.is_c_contiguous() {
        raise!(Value, "a tensor can be read only into a writable, C-contiguous buffer");
    }
    if buffer.len_bytes() > 0 {
        // SAFETY: the buffer is contiguous and writable, is held while we write it, and is not the tensor's memory.
        x.read_into(unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), buffer.len_bytes()) })?;
    }
    Ok(())
}

pub fn to_numpy<'py>(py: Python<'py>, x: &Tensor) -> Result<Object<'py>> {
    x.wait()?;
    let x = trace::outside(|| x.on_host()?.astype(if x.dtype() == DType::BF16 { DType::F32 } else { x.dtype() }))?;
    let (dtype, shape) = (x.dtype(), x.shape().iter().map(Size::known).collect::<pelton_ir::Result<Vec<_>>>()?);
    Ok(to_bytes(py, TensorArg(x))?.call_method1("view", (dtype.name(),))?.call_method1("reshape", (shape,))?)
}
