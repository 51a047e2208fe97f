use std::sync::{Arc, Mutex};

use pelton_jit::{Item, Staged};
use pelton_parallel::{Conveyor, Direction, Outcome, RoundTrips};
use pelton_runtime::sync::lock;
use pelton_tensor::autograd::Journal;
use pelton_tensor::side_thread::{self, SideThread};
use pyo3::prelude::*;

use crate::arguments::{Object, TensorArg};
use crate::autograd::same;
use crate::device::PyDevice;
use crate::error::{Raised, Result, exception, raise};
use crate::executable::{self, Integers, PyExecutable, PyMismatch, handles, plain_call};
use crate::held::Held;
use crate::tensor::PyTensor;

#[pyfunction]
pub fn wait_for(x: &PyTensor) -> Result<()> {
    Ok(x.0.get().wait()?)
}

#[pyclass(frozen, name = "Conveyor", module = "pelton._core")]
pub struct PyConveyor {
    conveyor: Conveyor<Py<PyAny>>,
    threads: Vec<SideThread>,
    /// The gradients from before the run. They are kept only if items go forward and back.
    journal: Option<Journal>,
}

#[derive(IntoPyObject)]
enum Next {
    Done((Py<PyAny>,)),
    Failed((usize, usize, Py<PyAny>)),
}

crate::methods!(
    impl PyConveyor {
        forward! {
            feed(&self, item: Py<PyAny>) -> bool => self.conveyor.feed(item);
            close(&self) => self.conveyor.close();
            stop(&self) => self.conveyor.stop();
            /// Puts back each `grad` that the stages have added to. They must have stopped.
            roll_back(&self) => self.journal.as_ref().map_or(Ok(()), Journal::roll_back)?;
        }

        /// The stages will have the modes that the calling thread has now.
        #[new]
        fn new(devices: Vec<Option<PyRef<'_, PyDevice>>>, round_trips: Option<(usize, bool)>) -> Result<Self> {
            if side_thread::must_stay_here() {
                raise!(Unsupported, "a Pipeline cannot run inside checkpoint or DataParallel; put those in its stages");
            }
            let mut threads = SideThread::several(devices.len())?;
            for (stage, (thread, device)) in threads.iter_mut().zip(devices).enumerate() {
                (thread.stage, thread.device) = (Some(stage), device.map(|device| device.0.clone()));
            }
            let round_trips = round_trips.map(|(count, alternate)| RoundTrips { count, alternate });
            let journal = round_trips.is_some().then(Journal::default);
            Ok(Self { conveyor: Conveyor::new(threads.len(), round_trips), threads, journal })
        }

        fn serve(&self, stage: usize, forward: &Object<'_>, backward: &Object<'_>) -> Result<()> {
            let Some(thread) = self.threads.get(stage) else { raise!(Index, "there is no stage {stage}") };
            crate::exit::protect_thread();
            let serve = || {
                self.conveyor.serve(stage, |direction, item| {
                    let work = if direction == Direction::Forward { forward } else { backward };
                    work.call1((item,)).map(Bound::unbind).map_err(|error| Raised::from(error).0)
                });
                Ok(())
            };
            let served = thread.clone().run(|| self.journal.as_ref().map_or_else(serve, |journal| journal.keep(serve)));
            served.unwrap_or_else(|error| self.conveyor.fail(stage, 0, error));
            Ok(())
        }

        fn next(&self, py: Python<'_>) -> Result<Option<Next>> {
            Ok(match self.conveyor.next()? {
                Outcome::Done(item) => Some(Next::Done((item,))),
                Outcome::Failed { stage, item, error } => Some(Next::Failed((stage, item, exception(py, error)))),
                Outcome::End => None,
            })
        }
    }
);

#[pyclass(frozen, name = "Staged", module = "pelton._core")]
pub struct PyStaged(Arc<Staged>);

#[pymethods]
impl PyStaged {
    #[new]
    fn new(
        executable: &PyExecutable,
        count: usize,
        tensors: Vec<Bound<'_, PyTensor>>,
        integers: Integers,
    ) -> Result<Self> {
        Ok(Self(Staged::new(executable.0.clone(), count, &plain_call(&handles(&tensors), integers, true))?.into()))
    }

    fn begin(
        &self,
        tensors: Vec<Bound<'_, PyTensor>>,
        integers: Integers,
        host: Py<PyAny>,
    ) -> Result<executable::Outcome<PyItem>> {
        let handles = handles(&tensors);
        let mut call = plain_call(&handles, integers, true);
        call.host = Held::new(host).0;
        Ok(match self.0.begin(call)? {
            Ok(item) => executable::Outcome::Started(PyItem(self.0.clone(), Mutex::new(item))),
            Err(mismatch) => executable::Outcome::Refused(PyMismatch(mismatch)),
        })
    }

    #[getter]
    fn texts(&self) -> Vec<String> {
        self.0.texts()
    }
}

/// A call on its way through the stages. Only one stage works on it at a time.
#[pyclass(frozen, name = "Item", module = "pelton._core")]
pub struct PyItem(Arc<Staged>, Mutex<Item>);

#[pymethods]
impl PyItem {
    fn forward(&self, stage: usize) -> Result<()> {
        Ok(self.0.forward(stage, &mut lock(&self.1))?)
    }

    fn results(&self) -> Result<Vec<(PyTensor, bool)>> {
        Ok(self.0.results(&lock(&self.1))?.into_iter().map(|(result, is_tracked)| (same(result), is_tracked)).collect())
    }

    fn seed(&self, grads: Vec<Option<TensorArg>>) -> Result<()> {
        let grads: Vec<_> = grads.into_iter().map(|grad| grad.map(|grad| grad.0)).collect();
        Ok(self.0.seed(&mut lock(&self.1), &grads)?)
    }

    fn backward(&self, stage: usize) -> Result<()> {
        Ok(self.0.backward(stage, &mut lock(&self.1))?)
    }
}
