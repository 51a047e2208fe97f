//! `pelton._core`: thin glue, and the only crate that knows Python. Its interface is python/pelton/_core.pyi.

#![deny(unsafe_code)]

mod arguments;
mod array;
mod autograd;
mod debug;
mod device;
mod dtype;
mod error;
mod exchange;
mod executable;
mod exit;
mod formats;
mod guards;
mod held;
mod identity;
mod nn;
mod onnx;
mod ops;
mod parallel;
mod plugin;
mod primitive;
mod process;
mod scope;
mod sparse;
mod symbolic;
mod tensor;
mod trace;

use pelton_runtime::memory::SmallCache;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: SmallCache = SmallCache;

// Inline operations rely on the GIL to keep them apart from a fork.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("COMMIT", env!("PELTON_COMMIT"))?;
    module.add_class::<tensor::PyTensor>()?;
    module.add_class::<scope::PyScope>()?;
    process::register(module)?;
    exit::register(module)?;
    debug::register(module)?;
    dtype::register(module)?;
    device::register(module)?;
    plugin::register(module)?;
    exchange::register(module)?;
    array::register(module)?;
    ops::register(module)?;
    primitive::register(module)?;
    nn::register(module)?;
    sparse::register(module)?;
    symbolic::register(module)?;
    trace::register(module)?;
    guards::register(module)?;
    executable::register(module)?;
    formats::register(module)?;
    parallel::register(module)?;
    onnx::register(module)?;
    autograd::register(module)?;
    // PyO3 lists every name there, and the stub would have to repeat the list.
    module.delattr("__all__")
}

macro_rules! add_functions {
    ($module:ident: $($function:ident),+ $(,)?) => {
        $($module.add_function(wrap_pyfunction!($function, $module)?)?;)+
    };
}
use add_functions;
