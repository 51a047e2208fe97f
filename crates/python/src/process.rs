//! The process's threads, memory and forks, and what the runtime asks of its host.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Host, ProgramLaunch, Value};
use pelton_ir::{DType, Error, Site, TensorType};
use pelton_runtime::sync::Interrupt;
use pelton_runtime::{fork, memory, pool, profile, site};
use pelton_tensor::random;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::arguments::Int;
use crate::autograd::same;
use crate::device::PyDevice;
use crate::error::{Raised, Result, raise};
use crate::tensor::PyTensor;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    pelton_runtime::sync::set_wait_hook(wait_without_gil);
    site::set_hook(|| Python::try_attach(|py| call_site(py).ok()?)?);
    module.add("PanicException", module.py().get_type::<pyo3::panic::PanicException>())?;
    pelton_tensor::anywhere().map_err(Raised)?;
    Ok(())
}

crate::forward! {
    raise_unseen() => pelton_device::raise_unseen()?;
    is_blocking() -> bool => pelton_device::is_blocking();
    largest_buffers(count: usize) -> Vec<(usize, Option<String>)> =>
        memory::largest(count).into_iter().map(|(bytes, site)| (bytes, site.as_deref().map(String::from))).collect();
    set_blocking(blocking: bool) => pelton_device::set_blocking(blocking);
    get_num_threads() -> usize => pool::threads();
    instruction_set() -> &'static str => pelton_cpu::instruction_set()?;
    instruction_sets() -> Vec<&'static str> => pelton_cpu::instruction_sets();
    reset_peak_memory() => memory::reset_peak();
    after_fork_in_child() => random::branch_in_child()?;
}

fn wait_without_gil(step: &(dyn Fn() -> bool + Sync)) -> Result<(), Interrupt> {
    crate::exit::protect_thread();
    let outcome = Python::try_attach(|py| {
        while !py.detach(step) {
            py.check_signals().map_err(|error| Arc::new(error) as Interrupt)?;
        }
        Ok(())
    });
    outcome.unwrap_or_else(|| {
        while !step() {}
        Ok(())
    })
}

/// The innermost frame outside the package. A thread that the package has started may have none.
fn call_site(py: Python<'_>) -> PyResult<Option<Site>> {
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
            let line: u32 = frame.getattr(intern!(py, "f_lineno"))?.extract()?;
            let is_start = std::path::Path::new(&*file).ends_with("threading.py");
            return Ok((!is_start).then(|| format!("{file}:{line}").into()));
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
}

#[pyfunction]
pub fn sync(device: Option<&PyDevice>, ends_step: bool) -> Result<()> {
    let devices = device.map_or_else(pelton_device::devices, |device| vec![device.0.clone()]);
    let outcome = devices.iter().try_for_each(|device| device.sync());
    if ends_step {
        profile::end_step();
    }
    Ok(outcome?)
}

/// For the tests: it panics in this call, or else in a task of the pool, within a program on the stream.
#[pyfunction]
pub fn panic(place: &str) -> Result<PyTensor> {
    struct Panicking;

    impl BoundProgram for Panicking {
        fn nanoseconds(&self) -> usize {
            usize::MAX
        }

        fn run(&self, _: &mut [Arc<dyn Buffer>], _: &dyn Host) -> pelton_ir::Result<Vec<Value>> {
            pool::for_each(8, |task| assert!(task < 7, "a panic was asked for"));
            Ok(Vec::new())
        }
    }

    assert!(place != "call", "a panic was asked for");
    let (device, results) = (pelton_tensor::host()?, &[Some(TensorType::scalar(DType::F32))]);
    let (program, host, places) = (Arc::new(Panicking), Arc::new(()), std::slice::from_ref(device));
    let run = ProgramLaunch { device, program, host, operands: Vec::new(), results, places, fallbacks: vec![None] };
    Ok(same(run.start(device.stream().ticket()?, |_| {})?.0.remove(0).into()))
}

#[pyfunction]
pub fn set_num_threads(count: Int) -> Result<()> {
    let Some(count) = usize::try_from(*count).ok().filter(|count| (1..=pool::MOST_THREADS).contains(count)) else {
        raise!(Value, "set_num_threads: the count must be from 1 to {}, not {}", pool::MOST_THREADS, *count);
    };
    pool::set_threads(count);
    Ok(())
}

#[pyfunction]
pub fn memory_stats() -> BTreeMap<&'static str, usize> {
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
pub fn empty_cache() {
    memory::empty_cache();
    pelton_device::devices().iter().for_each(|device| device.empty_cache());
}

thread_local! {
    /// Python discards what a fork's handlers raise, so a Ctrl-C during the wait is sent again after the fork.
    static WAS_INTERRUPTED: Cell<bool> = const { Cell::new(false) };
}

#[pyfunction]
pub fn before_fork(py: Python<'_>) -> Result<()> {
    random::count_fork();
    let waited = fork::close_gate();
    let is_ctrl_c = |error: &Interrupt| {
        error.downcast_ref::<PyErr>().is_some_and(|error| error.is_instance_of::<PyKeyboardInterrupt>(py))
    };
    WAS_INTERRUPTED.set(waited.as_ref().is_err_and(is_ctrl_c));
    if WAS_INTERRUPTED.get() { Ok(()) } else { Ok(waited.map_err(Error::from)?) }
}

#[pyfunction]
pub fn after_fork_in_parent(py: Python<'_>) -> PyResult<()> {
    fork::open_gate();
    if WAS_INTERRUPTED.take() {
        py.import("_thread")?.call_method0("interrupt_main")?;
    }
    Ok(())
}
