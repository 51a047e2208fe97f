//! The process's threads, memory and forks, and what the runtime asks of its host.

use std::collections::BTreeMap;
use std::sync::Arc;

use pelton_ir::{CallSite, Error};
use pelton_runtime::sync::Interrupt;
use pelton_runtime::{fork, memory, pool};
use pelton_tensor::random;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::arguments::Int;
use crate::device::PyDevice;
use crate::error::{Raised, Result, raise};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    pelton_runtime::sync::set_wait_hook(wait_without_gil);
    pelton_device::set_call_site_hook(|| Python::attach(|py| call_site(py).ok()));
    pelton_tensor::anywhere().map_err(Raised)?;
    crate::add_functions!(module:
        sync, set_blocking, set_num_threads, get_num_threads, instruction_set, instruction_sets,
        memory_stats, reset_peak_memory, empty_cache, before_fork, after_fork_in_parent, after_fork_in_child,
    );
    Ok(())
}

fn wait_without_gil(step: &(dyn Fn() -> bool + Sync)) -> Result<(), Interrupt> {
    Python::attach(|py| {
        while !py.detach(step) {
            py.check_signals().map_err(|error| Arc::new(error) as Interrupt)?;
        }
        Ok(())
    })
}

/// The innermost frame outside the package.
fn call_site(py: Python<'_>) -> PyResult<CallSite> {
    static GET_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static PACKAGE: PyOnceLock<String> = PyOnceLock::new();
    let package = PACKAGE.get_or_try_init(py, || {
        let file: String = py.import("pelton")?.getattr("__file__")?.str()?.to_string_lossy().into();
        PyResult::Ok(file[..file.rfind(std::path::is_separator).map_or(0, |at| at + 1)].to_owned())
    })?;
    let mut frame = GET_FRAME.import(py, "sys", "_getframe")?.call0()?;
    loop {
        let file =
            frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?.cast_into::<PyString>()?;
        let file = file.to_string_lossy();
        if !file.starts_with(package) {
            return Ok(CallSite { file: file.into(), line: frame.getattr(intern!(py, "f_lineno"))?.extract()? });
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
}

#[pyfunction]
fn sync(device: Option<&PyDevice>) -> Result<()> {
    let devices = device.map_or_else(pelton_device::devices, |device| vec![device.0.clone()]);
    Ok(devices.iter().try_for_each(|device| device.sync())?)
}

#[pyfunction]
fn set_blocking(blocking: bool) {
    pelton_device::set_blocking(blocking);
}

#[pyfunction]
fn set_num_threads(count: Int) -> Result<()> {
    let Some(count) = usize::try_from(*count).ok().filter(|count| (1..=pool::MOST_THREADS).contains(count)) else {
        raise!(Value, "set_num_threads: the count must be from 1 to {}, not {}", pool::MOST_THREADS, *count);
    };
    pool::set_threads(count);
    Ok(())
}

#[pyfunction]
fn get_num_threads() -> usize {
    pool::threads()
}

#[pyfunction]
fn instruction_set() -> Result<&'static str> {
    Ok(pelton_cpu::instruction_set()?)
}

#[pyfunction]
fn instruction_sets() -> Vec<&'static str> {
    pelton_cpu::instruction_sets()
}

#[pyfunction]
fn memory_stats() -> BTreeMap<&'static str, usize> {
    let memory::Stats { live_bytes, peak_bytes, cached_bytes, allocations } = memory::stats();
    [
        ("live_bytes", live_bytes),
        ("peak_bytes", peak_bytes),
        ("cached_bytes", cached_bytes),
        ("allocations", allocations),
    ]
    .into()
}

#[pyfunction]
fn reset_peak_memory() {
    memory::reset_peak();
}

#[pyfunction]
fn empty_cache() {
    memory::empty_cache();
    pelton_device::devices().iter().for_each(|device| device.empty_cache());
}

#[pyfunction]
fn before_fork() -> Result<()> {
    random::count_fork();
    Ok(fork::close_gate().map_err(Error::from)?)
}

#[pyfunction]
fn after_fork_in_parent() {
    fork::open_gate();
}

#[pyfunction]
fn after_fork_in_child() -> Result<()> {
    Ok(random::branch_in_child()?)
}
