//! Plugins' libraries and instances. Finding and sharing them is `pelton.providers`' business.

use std::path::PathBuf;
use std::sync::Arc;

use pelton_ir::Error;
use pelton_providers::plugin::{self, Datum, Instance, Library, Options};
use pelton_runtime::fork::Pass;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyString};

use crate::arguments::Object;
use crate::device::PyDevice;
use crate::error::{Result, raise};

/// A plugin may take long. Other threads go on meanwhile, but a fork waits.
fn slowly<T: Send>(py: Python<'_>, work: impl FnOnce() -> pelton_ir::Result<T> + Send) -> Result<T> {
    let pass = if pelton_device::is_in_callback() { Pass::nested() } else { Pass::acquire().map_err(Error::from)? };
    Ok(py.detach(move || (work(), drop(pass)).0)?)
}

#[pyclass(frozen, name = "Library", module = "pelton._core")]
pub struct PyLibrary(Arc<Library>);

crate::methods!(
    impl PyLibrary {
        forward! {
            #[getter]
            version(&self) -> (u32, u32, u32) => self.0.version().into();
            #[getter]
            priority(&self) -> i32 => self.0.priority();
            start(&self, py: Python<'_>) => slowly(py, || self.0.start())?;
            check(&self) => self.0.check()?;
            describe_device(&self, py: Python<'_>, index: usize) -> String =>
                slowly(py, || self.0.describe_device(index))?;
            sharing_key(&self, py: Python<'_>, options: Options) -> Option<String> =>
                slowly(py, || self.0.sharing_key(&options))?;
        }

        #[new]
        fn new(py: Python<'_>, path: PathBuf, entry: &str) -> Result<Self> {
            slowly(py, || plugin::open(&path, entry)).map(Self)
        }
    }
);

#[pyclass(frozen, name = "Instance", module = "pelton._core")]
pub struct PyInstance(Instance, Vec<pelton_device::DeviceHandle>);

#[pymethods]
impl PyInstance {
    #[new]
    fn new(py: Python<'_>, library: &PyLibrary, name: &str, options: Options) -> Result<Self> {
        let instance = slowly(py, || Instance::new(&library.0, name, &options))?;
        let devices = instance.register_devices();
        Ok(Self(instance, devices))
    }

    #[getter]
    fn devices(&self) -> Vec<PyDevice> {
        self.1.iter().cloned().map(PyDevice).collect()
    }

    #[getter]
    fn function_names(&self) -> Result<Vec<String>> {
        Ok(self.0.function_names()?)
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        arguments: Vec<Object<'py>>,
    ) -> Result<Vec<(Option<String>, Object<'py>)>> {
        let arguments = arguments.iter().map(|argument| datum(name, argument)).collect::<Result<Vec<_>>>()?;
        let answer = slowly(py, || self.0.call(name, &arguments))?;
        answer.into_iter().map(|(name, datum)| Ok((name, object(py, datum)?))).collect()
    }
}

fn datum(function: &str, object: &Object<'_>) -> Result<Datum> {
    Ok(if object.is_none() {
        Datum::None
    } else if object.is_instance_of::<PyInt>() {
        let Ok(integer) = object.extract() else { raise!(Overflow, "{function}: {object} does not fit in int64") };
        Datum::Integer(integer)
    } else if object.is_instance_of::<PyFloat>() {
        Datum::Real(object.extract()?)
    } else if object.is_instance_of::<PyString>() {
        Datum::Text(object.extract()?)
    } else {
        raise!(DType, "{function}: a plugin's function takes None, int, float and str, not {object:?}")
    })
}

fn object(py: Python<'_>, datum: Datum) -> PyResult<Object<'_>> {
    match datum {
        Datum::None => py.None().into_bound_py_any(py),
        Datum::Integer(integer) => integer.into_bound_py_any(py),
        Datum::Real(real) => real.into_bound_py_any(py),
        Datum::Text(text) => text.into_bound_py_any(py),
    }
}

#[pyfunction]
pub fn close_plugins() -> Result<()> {
    Ok(plugin::shut_down()?)
}
