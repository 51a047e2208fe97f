//! Entering and leaving a mode. Ctrl-C can come between any two lines of Python, but not into these.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::arguments::Object;

/// A subclass has `_swap`, which sets a mode and returns the former one. An instance has its `_mode`, and in `_outer`
/// the modes to go back to, by thread.
#[pyclass(frozen, subclass, name = "Scope", module = "pelton._core")]
pub struct PyScope;

fn thread(py: Python<'_>) -> PyResult<Object<'_>> {
    static IDENTITY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    IDENTITY.import(py, "_thread", "get_ident")?.call0()
}

#[pymethods]
impl PyScope {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> Bound<'py, PyTuple> {
        PyTuple::empty(py)
    }

    fn __enter__(own: &Bound<'_, Self>) -> PyResult<()> {
        let (py, outer) = (own.py(), own.getattr(intern!(own.py(), "_outer"))?);
        let stack = outer.call_method1(intern!(py, "setdefault"), (thread(py)?, PyList::empty(py)))?;
        stack.cast::<PyList>()?.append(own.call_method1(intern!(py, "_swap"), (own.getattr(intern!(py, "_mode"))?,))?)
    }

    #[pyo3(signature = (*_exception), text_signature = "($self, *exception)")]
    fn __exit__(own: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let (py, thread) = (own.py(), thread(own.py())?);
        let outer = own.getattr(intern!(py, "_outer"))?.cast_into::<PyDict>()?;
        // A generator may be closed by another thread than the one that ran it.
        let Some(stack) = outer.get_item(&thread)? else { return Ok(()) };
        own.call_method1(intern!(py, "_swap"), (stack.call_method0(intern!(py, "pop"))?,))?;
        if stack.is_empty()? { outer.del_item(thread) } else { Ok(()) }
    }
}
