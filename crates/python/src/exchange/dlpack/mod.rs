//! DLPack in both directions. Python negotiates, and this reads and writes the capsules.

mod abi;

use std::ptr::NonNull;

use pelton_cpu::{Access, Loan};
use pelton_device::{Array, Location, Owner, Value};
use pelton_ir::{DType, MOST_DIMENSIONS, Shape, Size, TensorType};
use pelton_tensor::{Lent, Tensor, interop, trace};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use self::abi::{DataType, Description, Legacy, Managed, Versioned};
use super::foreign::{Elements, carrier};
use crate::arguments::Object;
use crate::device::PyDevice;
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
    let (description, flags, owner) = opened(capsule)?;
    if !abi::HOST_DEVICES.contains(&description.device_type) {
        let kind = description.device_type;
        return Err(refusal(format!("DLPack's device type {kind} is not the host's memory; copy it to the CPU")));
    }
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

/// A tensor in the memory of a plugin's device, which DLPack knows by this type and number.
#[pyfunction]
pub fn from_dlpack_on(capsule: &Object<'_>, device: &PyDevice, place: (i32, i32)) -> Result<PyTensor> {
    let (description, _, owner) = opened(capsule)?;
    if (description.device_type, description.device_id) != place {
        return Err(refusal(format!("the DLPack capsule is not on {}, where its producer said it is", device.0)));
    }
    // SAFETY: the producer vouches for the description for as long as `owner` lives.
    let Elements { start, ty, strides } = unsafe { elements_of(&description)? };
    let strides = strides.iter().map(|&bytes| bytes as i64 / ty.dtype.bytes() as i64).collect();
    let location = Location { address: start.addr() as u64, strides };
    let buffer = interop(&device.0)?.import(&ty, location, Box::new(owner), false)?;
    wrap(Ok(Array::ready(ty, device.0.clone(), buffer).into()))
}

/// Takes over what a capsule holds, and gives its description, its flags and its owner.
fn opened(capsule: &Object<'_>) -> Result<(Description, u64, Py<PyAny>)> {
    let (contents, owner) = match (abi::take::<Versioned>(capsule), abi::take::<Legacy>(capsule)) {
        (Some(managed), _) => adopt(capsule.py(), managed)?,
        (_, Some(managed)) => adopt(capsule.py(), managed)?,
        _ => raise!(Value, "from_dlpack: expected a DLPack capsule that has not been used, not {capsule}"),
    };
    let (description, flags) =
        contents.map_err(|major| refusal(format!("DLPack {major} cannot be read, only {}", abi::MAJOR_VERSION)))?;
    Ok((description, flags, owner))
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
    let Description { data, ndim, dtype, shape, strides, byte_offset, .. } = *description;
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
    let loan =
        (copy != Some(true) && device.is_host() && !trace::is_active()).then(|| handle.lend::<Loan>()).transpose()?;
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
    let axes = loan.axes().map(|(len, stride)| (len as i64, stride as i64)).collect();
    let lent = Lending { start: loan.start(), place: (abi::CPU, 0), dtype, axes, flags, loan: Box::new(loan) };
    Ok(lent.into_capsule(x.py(), is_versioned)?)
}

/// Lends the memory of a plugin's device, which DLPack knows by this type and number, for use on `stream`.
#[pyfunction]
pub fn to_dlpack_on_device<'py>(
    x: &Bound<'py, PyTensor>,
    is_versioned: bool,
    copy: Option<bool>,
    place: (i32, i32),
    stream: Option<i64>,
) -> Result<Object<'py>> {
    let (handle, of_copy) = (&x.get().0, |x: &Tensor| trace::outside(|| <Value as Lent>::of_copy(x)));
    let device = handle.peek(|value| value.device().clone());
    let own = (copy != Some(true) && !trace::is_active()).then(|| handle.lend::<Value>()).transpose()?;
    // Consumers take no reversed axis.
    let is_forward = |own: &Value| interop(&device)?.locate(own, None).map(|at| at.strides.iter().all(|&by| by >= 0));
    let (value, flags) = match own {
        Some(own) if is_forward(&own)? => (own, 0),
        _ if copy == Some(false) => return Err(refusal("this tensor is exported only as a copy".into())),
        _ => (of_copy(&handle.get())?, abi::IS_COPIED),
    };
    let Location { address, strides } = interop(&device)?.locate(&value, stream)?;
    let axes = value.ty.shape.iter().filter_map(Size::constant).zip(strides).collect();
    let (start, dtype) = (std::ptr::without_provenance_mut(address as usize), value.ty.dtype);
    Ok(Lending { start, place, dtype, axes, flags, loan: Box::new(value) }.into_capsule(x.py(), is_versioned)?)
}

struct Lending {
    start: *mut u8,
    /// DLPack's type and number of the device.
    place: (i32, i32),
    dtype: DType,
    /// Each one's size and stride.
    axes: Vec<(i64, i64)>,
    flags: u64,
    loan: Owner,
}

impl Lending {
    fn into_capsule(self, py: Python<'_>, is_versioned: bool) -> PyResult<Object<'_>> {
        if is_versioned { export::<Versioned>(py, self) } else { export::<Legacy>(py, self) }
    }
}

/// What the consumer's pointer leads to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _shape_and_strides: Vec<i64>,
    _loan: Owner,
}

fn export<M: Managed>(py: Python<'_>, lending: Lending) -> PyResult<Object<'_>> {
    unsafe extern "C" fn delete<M>(managed: *mut M) {
        // SAFETY: it is the first field of a box from below, and is deleted once.
        drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
    }
    let Lending { start, place: (device_type, device_id), dtype, axes, flags, loan } = lending;
    let mut numbers: Vec<_> = axes.iter().map(|axis| axis.0).chain(axes.iter().map(|axis| axis.1)).collect();
    let (shape, rank) = (numbers.as_mut_ptr(), axes.len());
    let description = Description {
        data: start.cast(),
        device_type,
        device_id,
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
