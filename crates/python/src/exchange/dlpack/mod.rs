//! DLPack in both directions. Python negotiates, and this reads and writes the capsules.

mod abi;

use std::ptr::NonNull;

use pelton_cpu::{Access, Loan};
use pelton_ir::{DType, MOST_DIMENSIONS, Shape, TensorType};
use pelton_tensor::{Tensor, trace};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use self::abi::{DataType, Description, Legacy, Managed, Versioned};
use super::foreign::{Elements, carrier};
use crate::arguments::Object;
use crate::error::{Raised, Result, raise};
use crate::tensor::{PyTensor, wrap};

/// The protocol's error for whatever cannot be exchanged.
fn refusal(reason: String) -> Raised {
    PyBufferError::new_err(reason).into()
}

/// With `frozen`, the caller promises that nobody writes the memory while a tensor views it.
#[pyfunction]
#[pyo3(signature = (capsule, copy = None, frozen = false))]
pub fn from_dlpack(capsule: &Object<'_>, copy: Option<bool>, frozen: bool) -> Result<PyTensor> {
    let (contents, owner) = match (abi::take::<Versioned>(capsule), abi::take::<Legacy>(capsule)) {
        (Some(managed), _) => adopt(capsule.py(), managed)?,
        (_, Some(managed)) => adopt(capsule.py(), managed)?,
        _ => raise!(Value, "from_dlpack: expected a DLPack capsule that has not been used, not {capsule}"),
    };
    let (description, flags) =
        contents.map_err(|major| refusal(format!("DLPack {major} cannot be read, only {}", abi::MAJOR_VERSION)))?;
    // SAFETY: the producer vouches for the description for as long as `owner` lives.
    let mut elements = unsafe { elements_of(&description)? };
    let dtype = elements.ty.dtype;
    if elements.ty.known_elements() == 0 {
        return wrap(Tensor::from_bytes(elements.ty, &[]));
    }
    let access = match flags & abi::READ_ONLY {
        _ if frozen && copy != Some(true) => Access::Frozen,
        0 => Access::Writable,
        _ => Access::ReadOnly,
    };
    if copy == Some(true) {
        elements.ty.dtype = carrier(dtype);
    }
    // SAFETY: as above.
    let imported = trace::outside(|| unsafe {
        Ok::<_, pelton_ir::Error>(match elements.share(access, Box::new(owner))? {
            Ok(shared) if copy == Some(true) => Some(shared.unshared()?.astype(dtype)?),
            Ok(shared) => Some(shared),
            Err(_) if copy == Some(false) => None,
            Err(_owner) => Some(elements.gather()?.astype(dtype)?),
        })
    })?;
    wrap(Ok(imported.ok_or_else(|| refusal("a reversed or unaligned array cannot be shared; allow a copy".into()))?))
}

type Contents = std::result::Result<(Description, u64), u32>;

/// The owner is a capsule again, so that a thread without the GIL can drop it, and leave the deleter to one that has it.
fn adopt<M: Managed>(py: Python<'_>, managed: NonNull<M>) -> PyResult<(Contents, Py<PyAny>)> {
    // SAFETY: it has just been taken over.
    unsafe { Ok((managed.as_ref().contents(), abi::into_capsule(py, managed)?.unbind())) }
}

/// # Safety
/// The shape and the strides must be readable.
unsafe fn elements_of(description: &Description) -> Result<Elements> {
    let Description { data, device_type, ndim, dtype, shape, strides, byte_offset, .. } = *description;
    if !abi::HOST_DEVICES.contains(&device_type) {
        return Err(refusal(format!(
            "DLPack's device type {device_type} is not the host's memory; copy it to the CPU"
        )));
    }
    let Some(dtype) = DType::ALL.into_iter().find(|&own| DataType::from(own) == dtype) else {
        return Err(refusal(format!(
            "a tensor holds bools, integers or real floats of 16 bits or more, not {dtype:?}"
        )));
    };
    let malformed = |what: &str| refusal(format!("the DLPack capsule has {what}"));
    let rank = usize::try_from(ndim).ok().filter(|&rank| rank <= MOST_DIMENSIONS && (rank == 0 || !shape.is_null()));
    let rank = rank.ok_or_else(|| malformed(&format!("no shape of up to {MOST_DIMENSIONS} dimensions")))?;
    // SAFETY: as the caller promises.
    let read = |numbers: *mut i64| (0..rank).map(move |axis| unsafe { numbers.add(axis).read() });
    let dims: Option<Vec<_>> = read(shape).map(|size| usize::try_from(size).ok()).collect();
    let dims = dims.ok_or_else(|| malformed("a negative size"))?;
    let ty = TensorType::new(dtype, dims.iter().copied().collect::<Shape>());
    ty.check()?;
    let in_bytes = |stride: i64| isize::try_from(stride).ok()?.checked_mul(dtype.bytes() as isize);
    let strides: Option<Vec<_>> = match strides.is_null() {
        _ if ty.known_elements() == 0 => Some(vec![0; rank]),
        _ if data.is_null() => return Err(malformed("elements but no memory")),
        true => (0..rank).map(|axis| in_bytes(dims[axis + 1..].iter().product::<usize>() as i64)).collect(),
        false => read(strides).zip(&dims).map(|(stride, &len)| in_bytes(if len == 1 { 0 } else { stride })).collect(),
    };
    let strides = strides.ok_or_else(|| malformed("a stride that no memory could have"))?;
    Ok(Elements { start: data.cast::<u8>().wrapping_add(byte_offset as usize), ty, strides })
}

#[pyfunction]
pub fn to_dlpack<'py>(x: &Bound<'py, PyTensor>, is_versioned: bool, copy: Option<bool>) -> Result<Object<'py>> {
    let handle = &x.get().0;
    let (dtype, device) = handle.peek(|value| (value.dtype(), value.device().clone()));
    let loan = (copy != Some(true) && device.is_host() && !trace::is_active()).then(|| handle.lend()).transpose()?;
    let (loan, flags) = match loan {
        // JAX, which still asks for the old capsule, refuses gaps.
        Some(loan) if loan.is_writable() && (is_versioned || copy.is_some() || loan.is_dense()) => (loan, 0),
        Some(loan) if is_versioned => (loan, abi::READ_ONLY),
        Some(_) if copy == Some(false) => {
            return Err(refusal("read-only memory can be shared only by DLPack 1".into()));
        }
        None if copy == Some(false) => return Err(refusal(format!("a tensor on {device} is exported only as a copy"))),
        _ => (Loan::of_copy(&*trace::outside(|| handle.get().to_value())?.buffer)?, abi::IS_COPIED),
    };
    let export = if is_versioned { export::<Versioned> } else { export::<Legacy> };
    Ok(export(x.py(), loan, dtype, flags)?)
}

/// What the consumer's pointer leads to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _shape_and_strides: Vec<i64>,
    _loan: Loan,
}

fn export<M: Managed>(py: Python<'_>, loan: Loan, dtype: DType, flags: u64) -> PyResult<Object<'_>> {
    unsafe extern "C" fn delete<M>(managed: *mut M) {
        // SAFETY: it is the first field of a box from below, and is deleted once.
        drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
    }
    let (sizes, strides) = (loan.axes().map(|(len, _)| len), loan.axes().map(|(_, stride)| stride));
    let mut numbers: Vec<_> = sizes.chain(strides).map(|number| number as i64).collect();
    let (shape, rank) = (numbers.as_mut_ptr(), numbers.len() / 2);
    let description = Description {
        data: loan.start().cast(),
        device_type: abi::CPU,
        device_id: 0,
        ndim: rank as i32,
        dtype: dtype.into(),
        shape,
        strides: shape.wrapping_add(rank),
        byte_offset: 0,
    };
    let managed = M::new(description, flags, Some(delete::<M>));
    let exported = Box::new(Exported { managed, _shape_and_strides: numbers, _loan: loan });
    // SAFETY: the box lives until its deleter is called.
    unsafe { abi::into_capsule(py, NonNull::from(Box::leak(exported)).cast::<M>()) }
}
