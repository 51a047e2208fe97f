//! The `DType` class.

use pelton_ir::DType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let by_name = DType::ALL.into_iter().map(|dtype| Ok((dtype.name(), PyDType::of(module.py(), dtype)?)));
    module.add("DTYPES", by_name.collect::<PyResult<Vec<_>>>()?.into_py_dict(module.py())?)
}

/// The type of a tensor's elements, such as `pt.float32`.
#[pyclass(frozen, name = "DType", module = "pelton")]
pub struct PyDType(pub DType);

impl PyDType {
    pub fn of(py: Python<'_>, dtype: DType) -> PyResult<Py<Self>> {
        static ALL: PyOnceLock<Vec<Py<PyDType>>> = PyOnceLock::new();
        let all = ALL.get_or_try_init(py, || DType::ALL.into_iter().map(|dtype| Py::new(py, Self(dtype))).collect())?;
        Ok(all[dtype as usize].clone_ref(py))
    }
}

#[pymethods]
impl PyDType {
    /// Such as `float32`.
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    /// The bytes of one element.
    #[getter]
    fn itemsize(&self) -> usize {
        self.0.bytes()
    }

    /// True for the four float types.
    #[getter]
    fn is_floating_point(&self) -> bool {
        self.0.is_float()
    }

    /// True for the floats, and for the integers that can be negative.
    #[getter]
    fn is_signed(&self) -> bool {
        self.0.is_float() || (self.0.is_integer() && !self.0.is_unsigned())
    }

    /// False: there are no complex dtypes.
    #[getter]
    fn is_complex(&self) -> bool {
        false
    }

    fn __str__(&self) -> &'static str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("pelton.{}", self.0)
    }

    /// To pickle, a string names a global of the class's module.
    fn __reduce__(&self) -> &'static str {
        self.0.name()
    }
}
