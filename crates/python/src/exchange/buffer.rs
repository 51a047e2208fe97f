//! A tensor as a read-only buffer, for `memoryview` and `numpy.asarray`.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pelton_cpu::Loan;
use pelton_ir::DType;
use pelton_tensor::{Tensor, trace};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Result;
use crate::tensor::PyTensor;

thread_local! {
    /// NumPy swallows whatever a request raises, even Ctrl-C, and goes on to `__array__`, which raises it again.
    static INTERRUPTION: Cell<Option<pelton_ir::Error>> = const { Cell::new(None) };
}

#[pyfunction]
pub fn raise_swallowed() -> Result<()> {
    Ok(INTERRUPTION.take().map_or(Ok(()), Err)?)
}

/// What a view points into.
struct Exported {
    loan: Loan,
    shape: Vec<isize>,
    strides: Vec<isize>,
}

/// # Safety
/// `view` must be writable, and is to be given to [`release`] if this succeeds.
pub unsafe fn fill(owner: Bound<'_, PyTensor>, view: *mut ffi::Py_buffer, flags: c_int) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { view.write(ffi::Py_buffer::new()) };
    INTERRUPTION.set(None);
    let (x, asks) = (owner.get().0.get(), |flag: c_int| flags & flag == flag);
    let refuse = |reason: &'static str| Err(PyBufferError::new_err(reason).into());
    let Some(format) = format_of(x.dtype()) else { return refuse("a buffer cannot hold bfloat16; use DLPack") };
    if asks(ffi::PyBUF_WRITABLE) {
        return refuse("a tensor's buffer is read-only; use numpy() for a copy, or DLPack to share");
    }
    let by_rows = !asks(ffi::PyBUF_STRIDES) || asks(ffi::PyBUF_C_CONTIGUOUS) || asks(ffi::PyBUF_ANY_CONTIGUOUS);
    if asks(ffi::PyBUF_F_CONTIGUOUS) && x.rank() > 1 {
        return refuse("a tensor gives no buffer in Fortran's order");
    }
    let loan = lend(&x, by_rows || asks(ffi::PyBUF_F_CONTIGUOUS))
        .inspect_err(|error| INTERRUPTION.set(error.host().map(|_| error.clone())))?;
    let width = x.dtype().bytes();
    let (shape, strides) = loan.axes().map(|(len, stride)| (len as isize, (stride * width) as isize)).unzip();
    let exported = Box::leak(Box::new(Exported { loan, shape, strides }));
    // SAFETY: it was initialized above.
    let view = unsafe { &mut *view };
    view.buf = exported.loan.start().cast();
    view.obj = owner.into_ptr();
    view.len = x.ty().known_bytes() as isize;
    view.itemsize = width as isize;
    view.readonly = 1;
    view.ndim = if asks(ffi::PyBUF_ND) { x.rank() as c_int } else { 1 };
    view.format = if asks(ffi::PyBUF_FORMAT) { format.as_ptr().cast_mut() } else { null_mut() };
    view.shape = if asks(ffi::PyBUF_ND) && x.rank() > 0 { exported.shape.as_mut_ptr() } else { null_mut() };
    view.strides = if asks(ffi::PyBUF_STRIDES) && x.rank() > 0 { exported.strides.as_mut_ptr() } else { null_mut() };
    view.internal = std::ptr::from_mut(exported).cast();
    Ok(())
}

/// # Safety
/// `view` must come from [`fill`], and is released once.
pub unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: as the caller promises.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Exported>()) });
}

fn lend(x: &Tensor, is_row_major: bool) -> pelton_ir::Result<Loan> {
    x.wait()?;
    trace::outside(|| {
        let mut buffer = x.to_value()?.buffer;
        if is_row_major {
            buffer = pelton_cpu::Exposed::of(&*buffer)?.buffer();
        }
        Loan::for_reading(&*buffer)
    })
}

/// The `struct` module's code. NumPy tells `long` from `long long` of the same width, and prefers the former.
fn format_of(dtype: DType) -> Option<&'static CStr> {
    let is_long_wide = size_of::<std::ffi::c_long>() == 8;
    Some(match dtype {
        DType::Bool => c"?",
        DType::I8 => c"b",
        DType::I16 => c"h",
        DType::I32 => c"i",
        DType::I64 if is_long_wide => c"l",
        DType::I64 => c"q",
        DType::U8 => c"B",
        DType::U16 => c"H",
        DType::U32 => c"I",
        DType::U64 if is_long_wide => c"L",
        DType::U64 => c"Q",
        DType::F16 => c"e",
        DType::F32 => c"f",
        DType::F64 => c"d",
        DType::BF16 => return None,
    })
}
