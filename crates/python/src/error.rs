//! Errors in both directions. A Python exception that passes through Rust comes out unchanged.

use std::sync::Arc;

use pelton_ir::{Error, ErrorKind};
use pyo3::prelude::*;

pub type Result<T, E = Raised> = std::result::Result<T, E>;

/// An error of the engine or a Python exception. It converts from and to both.
pub struct Raised(pub Error);

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(Error::from(Arc::new(error) as Arc<dyn std::error::Error + Send + Sync>))
    }
}

impl From<Raised> for PyErr {
    fn from(Raised(error): Raised) -> Self {
        error.mark_seen();
        Python::attach(|py| {
            if let Some(original) = error.host().and_then(|host| host.downcast_ref::<Self>()) {
                return original.clone_ref(py);
            }
            let class = match error.kind() {
                ErrorKind::Value => "InvalidValueError",
                ErrorKind::DType => "DTypeError",
                ErrorKind::Index => "OutOfRangeError",
                ErrorKind::Axis => "AxisError",
                ErrorKind::Overflow => "IntegerOverflowError",
                ErrorKind::ZeroDivision => "DivisionByZeroError",
                ErrorKind::Memory => "OutOfMemoryError",
                ErrorKind::Unsupported => "UnsupportedError",
                ErrorKind::Runtime => "ExecutionError",
            };
            let exception =
                py.import("pelton.errors").and_then(|errors| errors.call_method1(class, (error.to_string(),)));
            exception.map_or_else(|failure| failure, Self::from_value)
        })
    }
}

/// Gives the exception for an error as an object, which Python code may raise later.
pub fn exception(py: Python<'_>, error: Error) -> Py<PyAny> {
    PyErr::from(Raised(error)).into_value(py).into_any()
}

/// Returns an error of the named kind.
macro_rules! raise {
    ($($error:tt)+) => {
        return Err($crate::error::Raised(pelton_ir::error!($($error)+)).into())
    };
}
pub(crate) use raise;

/// Runs Python code on behalf of the engine.
pub fn call_back<T>(code: impl FnOnce(Python<'_>) -> Result<T>) -> pelton_ir::Result<T> {
    crate::exit::protect_thread();
    let _own_lines = pelton_runtime::site::leave();
    let outcome = Python::try_attach(code).ok_or_else(|| pelton_ir::error!(Runtime, "Python is exiting"))?;
    outcome.map_err(|raised| raised.0)
}
