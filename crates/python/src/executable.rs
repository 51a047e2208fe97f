//! Calling an executable, and being called back by it.

use std::sync::Arc;

use pelton_device::{Host, Token, Value};
use pelton_ir::{Error, Symbol, TensorType, ensure};
use pelton_jit::{Call, Executable, Mismatch};
use pelton_runtime::profile::{self, Category, Details};
use pelton_tensor::placement::Report;
use pelton_tensor::{Handle, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::tensors;
use crate::autograd::same;
use crate::device::PyDevice;
use crate::dtype::PyDType;
use crate::error::{Result, call_back, exception};
use crate::held::{self, Held};
use crate::tensor::PyTensor;

/// The end of one run of an executable.
#[pyclass(frozen, name = "Token", module = "pelton")]
pub struct PyToken(pub Token);

#[pymethods]
impl PyToken {
    /// Whether the run has ended, well or not.
    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Returns when the run has ended, and raises its error if it had one.
    fn wait(&self) -> Result<()> {
        Ok(self.0.wait()?)
    }
}

/// Why an executable does not suit a call.
#[pyclass(frozen, name = "Mismatch", module = "pelton._core")]
pub struct PyMismatch(pub Mismatch);

#[pymethods]
impl PyMismatch {
    #[getter]
    fn position(&self) -> Option<usize> {
        self.0.position
    }

    /// Makes the exception whose message is `subject`, such as the name of a tensor, and then the reason.
    fn error(&self, py: Python<'_>, subject: &str) -> Py<PyAny> {
        exception(py, Error::new(self.0.kind, format!("{subject}{}", self.0.reason)))
    }
}

/// The object is a function of a callback's number, its arguments, and the shapes and dtypes of its results.
impl Host for Held {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> pelton_ir::Result<Vec<Value>> {
        ensure!(!crate::exit::is_exiting(), Runtime, "a host callback cannot run while Python is exiting");
        let _span = profile::span(Category::Callback, || Details::named("host_callback"));
        let answers = call_back(|py| {
            let describe = |ty: &TensorType| {
                let sizes = ty.shape.iter().map(|size| size.known()).collect::<pelton_ir::Result<Vec<_>>>()?;
                Ok((PyTuple::new(py, sizes)?, PyDType::of(py, ty.dtype)?))
            };
            let arguments = arguments.into_iter().map(|value| Ok(same(Tensor::from_value(value)?)));
            let (arguments, results): (Result<Vec<_>>, Result<Vec<_>>) =
                (arguments.collect(), results.iter().map(describe).collect());
            Ok(tensors(self.0.call1(py, (function, arguments?, results?))?.extract(py)?))
        })?;
        let types = answers.iter().map(|answer| answer.ty());
        ensure!(types.eq(results), Value, "a host callback must give {results:?}, not {answers:?}");
        answers.iter().map(|answer| answer.unshared()?.to_value()).collect()
    }
}

#[pyclass(frozen, weakref, name = "Executable", module = "pelton._core")]
pub struct PyExecutable(pub Arc<Executable>);

/// Python gets the value of either variant as it is, and tells the two apart by its type.
#[derive(IntoPyObject)]
pub enum Outcome<T, Reason = PyMismatch> {
    Started(T),
    Refused(Reason),
}

pub type Integers = Vec<(String, i64)>;

pub fn handles(tensors: &[Bound<'_, PyTensor>]) -> Vec<Handle> {
    tensors.iter().map(|tensor| tensor.get().0.clone()).collect()
}

pub fn plain_call(handles: &[Handle], integers: Integers, follows_tape: bool) -> Call<'_> {
    let integers = integers.into_iter().map(|(name, value)| (Symbol::new(&name), value)).collect();
    Call { integers, follows_tape, ..Call::new(handles) }
}

crate::methods!(
    impl PyExecutable {
        forward! {
            check(&self, tensors: Vec<Bound<'_, PyTensor>>, integers: Integers) -> Option<PyMismatch> =>
                self.0.check(&plain_call(&handles(&tensors), integers, true))?.err().map(PyMismatch);
            /// The bases that a trace must share for a call with these tensors, and that this one did not.
            shared_bases(&self, tensors: Vec<Bound<'_, PyTensor>>) -> Vec<PyTensor> =>
                self.0.boundary.shared_bases(&handles(&tensors)).into_iter().map(PyTensor).collect();
            text(&self, optimized: bool) -> String => self.0.text(optimized)?;
            #[getter]
            device(&self) -> PyDevice => PyDevice::of(self.0.device())?;
            #[getter]
            placement(&self) -> Report => self.0.placement()?;
            #[getter]
            has_collectives(&self) -> bool => self.0.has_collectives();
            #[getter]
            marked_stages(&self) -> usize => self.0.marked_stages();
            #[getter]
            has_backward(&self) -> bool => self.0.has_backward();
            #[getter]
            fingerprint(&self) -> String => self.0.fingerprint()?;
            /// For each position, whether a call reads the gradient there.
            #[getter]
            reads_grad(&self) -> Vec<bool> =>
                self.0.interface().ports.iter().map(|port| port.has_grad == Some(true)).collect();
            #[getter]
            result_count(&self) -> usize => self.0.interface().fallbacks.len();
            to_bytes(&self) -> Vec<u8> => self.0.to_bytes()?;
            #[staticmethod]
            from_bytes(data: &[u8]) -> Self => Self(Executable::from_bytes(data)?.into());
        }

        /// How `requires_grad` or the hooks of these tensors differ from those that were traced.
        fn check_tape(&self, tensors: Vec<Bound<'_, PyTensor>>) -> Option<PyMismatch> {
            let handles = handles(&tensors);
            let values: Vec<_> = handles.iter().map(Handle::get).collect();
            self.0.boundary.check_tape(&handles, &values).err().map(PyMismatch)
        }

        fn call(
            &self,
            tensors: Vec<Bound<'_, PyTensor>>,
            integers: Integers,
            follows_tape: bool,
            host: Option<Py<PyAny>>,
            rerun: Option<Py<PyAny>>,
            device: Option<&PyDevice>,
        ) -> Result<Outcome<(Vec<PyTensor>, PyToken)>> {
            crate::exit::protect_thread();
            let handles = handles(&tensors);
            let mut call = plain_call(&handles, integers, follows_tape);
            call.device = device.map(|device| &device.0);
            let mut kept = Vec::new();
            if let Some((host, weak)) = host.map(Held::new) {
                call.host = host;
                // A relay for collectives would hide that a queued run shares it.
                kept.extend((!self.0.has_collectives()).then_some(weak));
            }
            if let Some((rerun, weak)) = rerun.map(Held::new) {
                call.rerun = Some(Box::new(move || call_back(|py| Ok(self::tensors(rerun.0.call0(py)?.extract(py)?)))));
                kept.push(weak);
            }
            let integers = call.integers.clone();
            Ok(match self.0.call(call)? {
                Ok((results, token)) => {
                    kept.into_iter().for_each(|weak| held::note(&results, weak));
                    let results = self.0.boundary.link_views(results, &handles, &integers);
                    Outcome::Started((results.into_iter().map(PyTensor).collect(), PyToken(token)))
                }
                Err(mismatch) => Outcome::Refused(PyMismatch(mismatch)),
            })
        }
    }
);
