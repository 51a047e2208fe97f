//! Buffers, and their ways to and from the host, other devices, other libraries and other ranks.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use pelton_abi::{PeltonBuffer, PeltonDevice, PeltonExchange, PeltonMemory, PeltonStatus, PeltonType};
use pelton_ir::{DType, Result, error};
use pelton_planner::Layout;

use super::foreign::{self, Text, handle, items, items_mut, quietly, read_text, value};
use crate::Backend;
use crate::context::Tensor;

pub fn buffer_of<B: Backend>(tensor: Tensor<B>) -> *mut PeltonBuffer {
    handle::<B, _>((tensor, None))
}

/// # Safety
/// The type is valid.
unsafe fn read_type(ty: *const PeltonType) -> Result<(DType, Vec<usize>)> {
    // SAFETY: as the caller promises.
    let (number, dims) = unsafe { ((*ty).dtype, items((*ty).dims, (*ty).rank)) };
    // The interface numbers the dtypes in this order.
    let dtype = DType::ALL
        .get(number as usize)
        .ok_or_else(|| error!(Unsupported, "this release does not know the dtype numbered {number}"));
    Ok((*dtype?, dims.iter().map(|&len| len as usize).collect()))
}

pub unsafe extern "C" fn upload<B: Backend>(
    device: *mut PeltonDevice,
    ty: *const PeltonType,
    elements: *const c_void,
    buffer: *mut *mut PeltonBuffer,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, the rest is valid during the call, and the type counts the elements' bytes.
    unsafe {
        Text::at(why).report(|| {
            let (context, (dtype, dims)) = (value::<B, _>(device), read_type(ty)?);
            let tensor = context.unwritten(dtype, &dims)?;
            context.write(&tensor, items(elements.cast(), (*ty).bytes)).map(|()| *buffer = buffer_of(tensor))
        })
    }
}

pub unsafe extern "C" fn download<B: Backend>(
    device: *mut PeltonDevice,
    buffer: *mut PeltonBuffer,
    elements: *mut c_void,
    bytes: usize,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    unsafe {
        Text::at(why).report(|| value::<B, _>(device).read(&value::<B, _>(buffer).0, items_mut(elements.cast(), bytes)))
    }
}

pub unsafe extern "C" fn release<B: Backend>(_: *mut PeltonDevice, buffer: *mut PeltonBuffer) {
    // SAFETY: this is the last use of a live handle.
    unsafe { foreign::release::<B, _>(buffer) }
}

pub unsafe extern "C" fn empty_cache<B: Backend>(device: *mut PeltonDevice) {
    // SAFETY: the handle is live.
    let context = unsafe { value::<B, _>(device) };
    // A device that fails here fails every later call too.
    quietly(|| _ = context.pool.empty());
}

pub unsafe extern "C" fn copy<B: Backend>(
    from: *mut PeltonDevice,
    source: *mut PeltonBuffer,
    to: *mut PeltonDevice,
    target: *mut *mut PeltonBuffer,
    tickets: *mut u64,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    unsafe {
        Text::at(why).report(|| {
            let (from, (source, _), to) = (value::<B, _>(from), value::<B, _>(source), value::<B, _>(to));
            if (*target).is_null() {
                let copy = to.unwritten(source.dtype, &source.layout.dims)?;
                to.copy(&copy, from, source).map(|()| *target = buffer_of(copy))?;
            } else {
                to.copy(&value::<B, _>(*target).0, from, source)?;
            }
            tickets.cast::<[u64; 2]>().write([from, to].map(|it| it.backend().ticket()));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn export_memory<B: Backend>(
    device: *mut PeltonDevice,
    buffer: *mut PeltonBuffer,
    stream: i64,
    memory: *mut PeltonMemory,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, the rest is valid during the call, and there is room for each axis's stride.
    unsafe {
        Text::at(why).report(|| {
            let (context, (tensor, _), memory) = (value::<B, _>(device), value::<B, _>(buffer), &mut *memory);
            memory.address = context.backend().address(tensor.place(), (stream != -1).then_some(stream))?;
            memory.is_private = Arc::strong_count(&tensor.block) == 1;
            items_mut(memory.strides, tensor.layout.rank()).copy_from_slice(&tensor.layout.strides);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn import_memory<B: Backend>(
    device: *mut PeltonDevice,
    ty: *const PeltonType,
    memory: *const PeltonMemory,
    buffer: *mut *mut PeltonBuffer,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, the rest is valid during the call, and each axis has a stride.
    unsafe {
        Text::at(why).report(|| {
            let ((dtype, dims), memory) = (read_type(ty)?, &*memory);
            let layout = Layout { strides: items(memory.strides, dims.len()).to_vec(), dims, offset: 0 };
            value::<B, _>(device).borrow(memory.address, dtype, layout).map(|tensor| *buffer = buffer_of(tensor))
        })
    }
}

pub unsafe extern "C" fn exchange<B: Backend>(
    device: *mut PeltonDevice,
    step: *mut PeltonExchange,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    unsafe {
        Text::at(why).report(|| {
            let (context, step) = (value::<B, _>(device), &mut *step);
            let operand = (!step.operand.is_null()).then(|| &value::<B, _>(step.operand).0);
            let result_type = (!step.result_type.is_null()).then(|| read_type(step.result_type)).transpose()?;
            let result = result_type.map(|(dtype, dims)| context.unwritten(dtype, &dims)).transpose()?;
            context.exchange(&read_text(step.kind), step.rank, operand, result.as_ref())?;
            (step.result, step.ticket) = (result.map_or(std::ptr::null_mut(), buffer_of), context.backend().ticket());
            Ok(())
        })
    }
}
