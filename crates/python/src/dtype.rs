//! The `DType` and `Device` classes.

use pelton_device::DeviceHandle;
use pelton_ir::DType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyType};

use crate::error::{Result, raise};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyDType>()?;
    module.add_class::<PyDevice>()?;
    let by_name = DType::ALL.into_iter().map(|dtype| Ok((dtype.name(), PyDType::of(module.py(), dtype)?)));
    module.add("DTYPES", by_name.collect::<PyResult<Vec<_>>>()?.into_py_dict(module.py())?)
}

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
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn itemsize(&self) -> usize {
        self.0.bytes()
    }

    #[getter]
    fn is_floating_point(&self) -> bool {
        self.0.is_float()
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

#[pyclass(frozen, eq, hash, name = "Device", module = "pelton")]
#[derive(PartialEq, Eq, Hash)]
pub struct PyDevice(pub DeviceHandle);

#[pymethods]
impl PyDevice {
    #[new]
    fn new(name: &Bound<'_, PyAny>) -> Result<Self> {
        if let Ok(device) = name.cast::<Self>() {
            return Ok(Self(device.get().0.clone()));
        }
        let Ok(name) = name.extract::<String>() else { raise!(DType, "a device is a Device or a name, not {name:?}") };
        let (full_name, devices) =
            (if name.contains(':') { name.clone() } else { format!("{name}:0") }, pelton_device::devices());
        if let Some(device) = devices.iter().find(|device| device.name() == full_name) {
            return Ok(Self(device.clone()));
        }
        let known: Vec<_> = devices.iter().map(DeviceHandle::name).collect();
        raise!(Runtime, "there is no device {name:?}; the devices are: {}", known.join(", "))
    }

    fn __str__(&self) -> &str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("Device('{}')", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (&str,)) {
        (py.get_type::<Self>(), (self.0.name(),))
    }
}
