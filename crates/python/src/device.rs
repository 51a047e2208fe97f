//! The `Device` class, and what moves work and tensors between devices.

use std::sync::Arc;

use pelton_device::DeviceHandle;
use pelton_tensor::placement::{self, Fallback, Report};
use pelton_tensor::{anywhere, host};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::arguments::TensorArg;
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

crate::forward! {
    host_devices(at_least: usize) -> Vec<PyDevice> =>
        pelton_cpu::host_devices(at_least)?.into_iter().map(PyDevice).collect();
    /// A tensor without a device of its own is on the host, and goes wherever it is used.
    has_device(x: &PyTensor) -> bool => x.0.peek(|value| !value.device().is_anywhere());
    set_fallback(fallback: Option<&PyFallback>) -> Option<PyFallback> =>
        placement::set_fallback(fallback.map(|fallback| fallback.0.clone())).map(PyFallback);
    to_device(x: TensorArg, device: &PyDevice) -> PyTensor => wrap(x.to_instance(&device.0))?;
    is_on(x: &PyTensor, device: &PyDevice) -> bool => x.0.peek(|value| value.is_on(&device.0));
}

/// Where a tensor's elements are, such as `Device("cpu")` or `Device("gpu:1")`. Naming one loads its provider.
#[pyclass(frozen, eq, hash, name = "Device", module = "pelton")]
#[derive(PartialEq, Eq, Hash)]
pub struct PyDevice(pub DeviceHandle);

impl PyDevice {
    pub fn of(device: &DeviceHandle) -> Result<Self> {
        Ok(Self(if device.is_anywhere() { host()? } else { device }.clone()))
    }

    /// For `None`, this gives the twin of the host on which a tensor has no device of its own.
    pub fn or_anywhere(device: Option<&Self>) -> pelton_ir::Result<&DeviceHandle> {
        Ok(device.map_or(anywhere()?, |device| &device.0))
    }

    fn parts(&self) -> (&str, &str) {
        self.0.name().rsplit_once(':').unwrap_or_default()
    }
}

#[pymethods]
impl PyDevice {
    #[new]
    fn new(name: &Bound<'_, PyAny>) -> Result<Self> {
        static FIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if let Ok(device) = name.cast::<Self>() {
            return Ok(Self(device.get().0.clone()));
        }
        let Ok(text) = name.extract::<String>() else { raise!(DType, "a device is a Device or a name, not {name:?}") };
        match text.as_str() {
            "cpu" | "cpu:0" => Self::of(host()?),
            _ => Self::new(&FIND.import(name.py(), "pelton.providers._registry", "find_device")?.call1((name,))?),
        }
    }

    /// The name of its provider.
    #[getter]
    fn r#type(&self) -> &str {
        self.parts().0
    }

    /// Its place among its provider's devices.
    #[getter]
    fn index(&self) -> usize {
        self.parts().1.parse().unwrap_or_default()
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

pub fn handles(devices: &[PyRef<'_, PyDevice>]) -> Vec<DeviceHandle> {
    devices.iter().map(|device| device.0.clone()).collect()
}

#[pyclass(frozen, name = "Fallback", module = "pelton._core")]
pub struct PyFallback(Arc<Fallback>);

#[pymethods]
impl PyFallback {
    #[new]
    fn new(devices: Vec<PyRef<'_, PyDevice>>) -> Self {
        Self(Fallback::new(handles(&devices)))
    }

    #[getter]
    fn report(&self) -> Report {
        self.0.report()
    }
}
