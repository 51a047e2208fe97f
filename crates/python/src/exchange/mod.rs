//! Exchanging memory with other libraries. This file takes and fills NumPy's arrays.

#![expect(unsafe_code, reason = "a buffer is a raw pointer")]

pub mod buffer;
pub mod device;
pub mod dlpack;
mod foreign;

use pelton_cpu::{Access, Loan};
use pelton_ir::{DType, Shape, Size, TensorType};
use pelton_tensor::{Tensor, trace};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;

use self::foreign::{Elements, from_any_bytes};
use crate::arguments::{DTypeArg, Object, TensorArg};
use crate::error::{Raised, Result, raise};
use crate::tensor::{PyTensor, wrap};

#[pyfunction]
pub fn from_numpy(array: &Object<'_>, dtype: DTypeArg, share: bool) -> Result<PyTensor> {
    from_buffer(array, dtype, share.then_some(Access::Writable))
}

/// A tensor in an array's memory, for one run of a session. The run may write any of its results there.
#[pyfunction]
pub fn donate_numpy(array: &Object<'_>, dtype: DTypeArg) -> Result<PyTensor> {
    from_buffer(array, dtype, Some(Access::Donated))
}

/// Without `access`, the elements are copied.
fn from_buffer(array: &Object<'_>, dtype: DTypeArg, access: Option<Access>) -> Result<PyTensor> {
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
    let Some(access) = access else {
        if !buffer.is_c_contiguous() {
            raise!(Value, "only a C-contiguous array can be copied");
        }
        // SAFETY: the buffer is contiguous, and is held while we read it.
        let bytes = unsafe { std::slice::from_raw_parts(start, buffer.len_bytes()) };
        return wrap(from_any_bytes(ty, bytes));
    };
    let access = if buffer.readonly() { Access::ReadOnly } else { access };
    let elements = Elements { start, strides: buffer.strides()[..shape.len()].to_vec(), ty };
    // SAFETY: the strides are the buffer's own, and holding the buffer keeps its memory in place.
    match unsafe { elements.share(access, Box::new(buffer))? } {
        Ok(shared) => wrap(Ok(shared)),
        Err(_) => raise!(Value, "a reversed or unaligned array cannot be shared; allow a copy"),
    }
}

/// If the elements lie in row-major order in another library's memory: their address, and whether they may be written.
#[pyfunction]
pub fn shared_memory(x: TensorArg) -> Result<Option<(usize, bool)>> {
    let buffer = x.to_value()?.buffer;
    let loan = (buffer.is_shared() && buffer.is_row_major()).then(|| Loan::in_place(&*buffer, &[])).flatten();
    Ok(loan.map(|loan| (loan.start().expose_provenance(), loan.is_writable())))
}

/// The elements' own bytes, in row-major order.
#[pyfunction]
pub fn to_bytes<'py>(py: Python<'py>, x: TensorArg) -> Result<Object<'py>> {
    x.wait()?;
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let array = EMPTY.import(py, "numpy", "empty")?.call1((x.ty().known_bytes(), "uint8"))?;
    read_into(x, &array).map(|()| array)
}

/// Writes those bytes into a buffer of the same length.
#[pyfunction]
pub fn read_into(x: TensorArg, target: &Object<'_>) -> Result<()> {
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

/// Hands each piece to a Python function, such as a file's `write`. Ctrl-C ends the writing between two pieces.
pub fn sink(write: &Object<'_>) -> impl FnMut(&[u8]) -> pelton_ir::Result<()> {
    move |piece| {
        let written = write.call1((PyBytes::new(write.py(), piece),));
        written.and_then(|_| write.py().check_signals()).map_err(|error| Raised::from(error).0)
    }
}

pub fn to_numpy<'py>(py: Python<'py>, x: &Tensor) -> Result<Object<'py>> {
    x.wait()?;
    let x = trace::outside(|| x.on_host()?.astype(if x.dtype() == DType::BF16 { DType::F32 } else { x.dtype() }))?;
    let (dtype, shape) = (x.dtype(), x.shape().iter().map(Size::known).collect::<pelton_ir::Result<Vec<_>>>()?);
    Ok(to_bytes(py, TensorArg(x))?.call_method1("view", (dtype.name(),))?.call_method1("reshape", (shape,))?)
}
