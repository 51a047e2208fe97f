//! Programs and runs.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::Arc;
use std::time::Duration;

use pelton_abi::{
    PELTON_DONATED, PELTON_KEPT, PELTON_OK, PeltonBuffer, PeltonDevice, PeltonGraph, PeltonInstance, PeltonProgram,
    PeltonRun, PeltonStatus,
};
use pelton_ir::{Graph, ensure};
use pelton_planner::Access;

use super::buffers::buffer_of;
use super::foreign::{Text, handle, items, items_mut, quietly, release, value};
use crate::Backend;
use crate::program::Program;
use crate::routine::{self, HostArray, Outcome};

/// # Safety
/// The graph is valid while the slice lives.
unsafe fn encoded<'a>(graph: *const PeltonGraph) -> &'a [u8] {
    // SAFETY: as the caller promises.
    unsafe { items((*graph).encoded, (*graph).encoded_bytes) }
}

pub unsafe extern "C" fn supports<B: Backend>(
    _: *mut PeltonInstance,
    _: *mut PeltonDevice,
    graph: *const PeltonGraph,
) -> bool {
    // SAFETY: it is valid during the call.
    let encoded = unsafe { encoded(graph) };
    quietly(|| Graph::from_bytes(encoded).is_ok_and(|graph| B::supports(&graph)))
}

pub unsafe extern "C" fn compile<B: Backend>(
    instance: *mut PeltonInstance,
    device: *mut PeltonDevice,
    graph: *const PeltonGraph,
    program: *mut *mut PeltonProgram,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    let (options, context, size, encoded, program, why) = unsafe {
        (value::<B, _>(instance), value::<B, _>(device), (*graph).size, encoded(graph), &mut *program, Text::at(why))
    };
    why.report(|| {
        // The fields that a run needs were added together with the graph's last.
        ensure!(
            size >= size_of::<PeltonGraph>(),
            Runtime,
            "this provider needs a newer Pelton; pip install --upgrade pelton"
        );
        let compiled = Program::new(context, &Graph::from_bytes(encoded)?, Arc::clone(options))?;
        *program = handle::<B, _>((compiled, Arc::clone(context)));
        Ok(())
    })
}

pub unsafe extern "C" fn release_program<B: Backend>(program: *mut PeltonProgram) {
    // SAFETY: this is the last use of a live handle.
    unsafe { release::<B, _>(program) }
}

pub unsafe extern "C" fn run<B: Backend>(
    program: *mut PeltonProgram,
    run: *mut PeltonRun,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, and the rest is valid during the call.
    let ((program, context), run, why) = unsafe { (value::<B, _>(program), &mut *run, Text::at(why)) };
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
        let count = program.can_be_replaced.len();
        let access = |&access| match access {
            PELTON_KEPT => Access::Kept,
            PELTON_DONATED => Access::Donated,
            _ => Access::Shared,
        };
        // SAFETY: there is a live handle and an access for each input, and a value for each symbol.
        let (inputs, symbols): (Vec<_>, _) = unsafe {
            let tensors = items(run.inputs, count).iter().map(|&input| &value::<B, _>(input).0);
            (
                tensors.zip(items(run.accesses, count).iter().map(access)).collect(),
                items(run.symbols, program.symbols.len()),
            )
        };
        let Outcome { outputs, flag } = program.run(context, &inputs, symbols, &callback)?;
        // SAFETY: there is room for each output.
        let handles = unsafe { items_mut(run.outputs, outputs.len()) };
        handles.iter_mut().zip(outputs).for_each(|(handle, output)| *handle = buffer_of(output));
        run.flag = flag.map_or(std::ptr::null_mut(), |(record, checks)| handle::<B, _>((record, Some(checks))));
        run.ticket = context.backend().ticket();
        Ok(())
    });
    if host_status.get() == PELTON_OK { status } else { host_status.get() }
}

pub unsafe extern "C" fn judge<B: Backend>(
    device: *mut PeltonDevice,
    flag: *mut PeltonBuffer,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handles are live, and the rest is valid during the call.
    let (context, (record, checks), why) = unsafe { (value::<B, _>(device), value::<B, _>(flag), Text::at(why)) };
    why.report(|| checks.iter().try_for_each(|checks| routine::judge(context, record, checks)))
}

pub unsafe extern "C" fn wait<B: Backend>(
    device: *mut PeltonDevice,
    ticket: u64,
    nanoseconds: u64,
    is_done: *mut bool,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: the handle is live, and the rest is valid during the call.
    let (context, is_done, why) = unsafe { (value::<B, _>(device), &mut *is_done, Text::at(why)) };
    why.report(|| context.backend().wait(ticket, Some(Duration::from_nanos(nanoseconds))).map(|done| *is_done = done))
}
