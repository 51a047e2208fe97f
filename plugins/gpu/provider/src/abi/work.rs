//! Buffers, programs and runs.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::time::Duration;

use pelton_abi::{
    PELTON_OK, PeltonBuffer, PeltonDevice, PeltonGraph, PeltonInstance, PeltonProgram, PeltonRun, PeltonStatus,
    PeltonType,
};
use pelton_gpu_generator::wgsl;
use pelton_ir::{DType, Graph, bail, ensure};

use super::foreign::{Handle, Text, items, items_mut, quietly};
use crate::program::{Program, row_major};
use crate::routine::HostArray;

pub unsafe extern "C" fn upload(
    device: *mut PeltonDevice,
    ty: *const PeltonType,
    elements: *const c_void,
    buffer: *mut *mut PeltonBuffer,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, and the rest is valid during the call.
    let (context, ty, buffer, why) = unsafe { (Handle::value(device), &*ty, &mut *buffer, Text::at(why)) };
    // SAFETY: the type counts both.
    let (dims, elements) = unsafe { (items(ty.dims, ty.rank), items(elements.cast(), ty.bytes)) };
    why.report(|| {
        // The interface numbers the dtypes in this order.
        let Some(&dtype) = DType::ALL.get(ty.dtype as usize) else {
            bail!(Unsupported, "this release of pelton-gpu does not know the dtype numbered {}", ty.dtype);
        };
        let dims: Vec<_> = dims.iter().map(|&len| len as usize).collect();
        context.upload(dtype, &dims, elements).map(|tensor| *buffer = Handle::of(tensor))
    })
}

pub unsafe extern "C" fn download(
    device: *mut PeltonDevice,
    buffer: *mut PeltonBuffer,
    elements: *mut c_void,
    bytes: usize,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    let (context, tensor, elements, why) =
        unsafe { (Handle::value(device), Handle::value(buffer), items_mut(elements.cast(), bytes), Text::at(why)) };
    why.report(|| context.read(&row_major(context, tensor)?, elements))
}

pub unsafe extern "C" fn release_buffer(_: *mut PeltonDevice, buffer: *mut PeltonBuffer) {
    // SAFETY: this is the last use of a live handle.
    unsafe { Handle::release(buffer) }
}

pub unsafe extern "C" fn empty_cache(device: *mut PeltonDevice) {
    // SAFETY: the handle is live.
    let context = unsafe { Handle::value(device) };
    // A device that fails here fails every later call too.
    quietly(|| _ = context.empty_cache());
}

/// # Safety
/// The graph is valid while the slice lives.
unsafe fn encoded<'a>(graph: *const PeltonGraph) -> &'a [u8] {
    // SAFETY: as the caller promises.
    unsafe { items((*graph).encoded, (*graph).encoded_bytes) }
}

pub unsafe extern "C" fn supports(_: *mut PeltonInstance, _: *mut PeltonDevice, graph: *const PeltonGraph) -> bool {
    // SAFETY: it is valid during the call.
    let encoded = unsafe { encoded(graph) };
    quietly(|| Graph::from_bytes(encoded).is_ok_and(|graph| wgsl::supports(&graph)))
}

pub unsafe extern "C" fn compile(
    instance: *mut PeltonInstance,
    device: *mut PeltonDevice,
    graph: *const PeltonGraph,
    program: *mut *mut PeltonProgram,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    let (options, context, encoded, program, why) =
        unsafe { (Handle::value(instance), Handle::value(device), encoded(graph), &mut *program, Text::at(why)) };
    why.report(|| {
        *program = Handle::of(Program::new(context, &Graph::from_bytes(encoded)?, options.lower(context.limits))?);
        Ok(())
    })
}

pub unsafe extern "C" fn release_program(program: *mut PeltonProgram) {
    // SAFETY: this is the last use of a live handle.
    unsafe { Handle::release(program) }
}

pub unsafe extern "C" fn run(program: *mut PeltonProgram, run: *mut PeltonRun, why: *mut c_char) -> PeltonStatus {
    // SAFETY: the handle is live, and the rest is valid during the call.
    let (program, run, why) = unsafe { (Handle::value(program), &mut *run, Text::at(why)) };
    let (call_host, host, host_status) = (run.call_host, run.host, Cell::new(PELTON_OK));
    let callback = |function: usize, arguments: &[HostArray], results: &mut [HostArray]| {
        let arguments: Vec<_> = arguments.iter().map(|array| array.as_ptr().cast()).collect();
        let results: Vec<_> = results.iter_mut().map(|array| array.as_mut_ptr().cast()).collect();
        // SAFETY: the arrays have the sizes of the node's inputs and outputs, and this is the thread of the run.
        host_status.set(unsafe { call_host(host, function as i64, arguments.as_ptr(), results.as_ptr()) });
        ensure!(host_status.get() == PELTON_OK, Runtime, "a host callback failed");
        Ok(())
    };
    let status = why.report(|| {
        // SAFETY: there is a live handle for each input.
        let inputs: Vec<_> =
            unsafe { items(run.inputs, program.input_count()).iter().map(|&input| Handle::value(input)).collect() };
        let outputs = program.run(&inputs, &callback)?;
        // SAFETY: there is room for each output.
        let handles = unsafe { items_mut(run.outputs, outputs.len()) };
        handles.iter_mut().zip(outputs).for_each(|(handle, output)| *handle = Handle::of(output));
        run.ticket = program.context.batches.ticket();
        Ok(())
    });
    if host_status.get() == PELTON_OK { status } else { host_status.get() }
}

pub unsafe extern "C" fn wait(
    device: *mut PeltonDevice,
    ticket: u64,
    nanoseconds: u64,
    is_done: *mut bool,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, and the rest is valid during the call.
    let (context, is_done, why) = unsafe { (Handle::value(device), &mut *is_done, Text::at(why)) };
    why.report(|| context.batches.wait(ticket, Some(Duration::from_nanos(nanoseconds))).map(|done| *is_done = done))
}
