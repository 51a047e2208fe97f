//! The safetensors reader is Python, so this embeds the `python3` on the path, which must be able to import Pelton.

#![no_main]

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

const COUNTER_COUNT: usize = 1 << 16;

/// libFuzzer takes the bytes of this section for coverage. The Python side counts the steps between its lines here.
#[used]
#[unsafe(link_section = "__libfuzzer_extra_counters")]
static mut COUNTERS: [u8; COUNTER_COUNT] = [0; COUNTER_COUNT];

static HARNESS: OnceLock<Py<PyAny>> = OnceLock::new();

fn harness(py: Python<'_>) -> PyResult<Py<PyAny>> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz_targets/safetensors_harness.py");
    let class = py.import("runpy")?.call_method1("run_path", (path,))?.get_item("Harness")?;
    Ok(class.call1(((&raw mut COUNTERS).expose_provenance(), COUNTER_COUNT))?.unbind())
}

fn start() {
    HARNESS.get_or_init(|| Python::attach(harness).expect("Pelton is installed for the python3 on the path"));
}

libfuzzer_sys::fuzz_target!(init: start(), |bytes: &[u8]| {
    Python::attach(|py| {
        if let Err(error) = HARNESS.wait().call1(py, (PyBytes::new(py, bytes),)) {
            error.display(py);
            panic!("the reader raised an exception that it does not promise");
        }
    });
});
