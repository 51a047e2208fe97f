use std::collections::HashMap;
use std::sync::Arc;

use pelton_onnx::{Model, Options, Session, Stop};
use pelton_tensor::placement::Report;
use pyo3::prelude::*;

use super::model::OnnxModel;
use super::value::{all_to_python, feed};
use crate::arguments::Object;
use crate::device::{PyDevice, handles};
use crate::error::Result;

#[pyclass(frozen, module = "pelton._core")]
#[derive(Default)]
pub struct OnnxStop(Stop);

#[pymethods]
impl OnnxStop {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn is_set(&self) -> bool {
        self.0.is_set()
    }

    #[setter]
    fn set_is_set(&self, is_set: bool) {
        self.0.set(is_set);
    }
}

#[pyclass(frozen, module = "pelton._core")]
pub struct OnnxSession(Session, Arc<Model>);

crate::methods!(
    impl OnnxSession {
        forward! {
            #[getter]
            compilations(&self) -> usize => self.0.compilations();
            #[getter]
            placement(&self) -> Report => self.0.placement()?;
            #[getter]
            obstacle(&self) -> Option<String> => self.0.obstacle();
            text(&self, optimized: bool) -> Option<String> => self.0.text(optimized)?;
        }

        #[new]
        fn new(
            model: &OnnxModel,
            compiles: bool,
            threads: Option<usize>,
            devices: Vec<PyRef<'_, PyDevice>>,
            allows_bfloat16: bool,
        ) -> Result<Self> {
            let most_threads = threads.unwrap_or(usize::MAX);
            let options = Options { compiles, most_threads, devices: handles(&devices), allows_bfloat16 };
            Ok(Self(Session::new(model.0.clone(), options)?, model.0.clone()))
        }

        fn run<'py>(
            &self,
            py: Python<'py>,
            given: HashMap<usize, Object<'py>>,
            stop: &OnnxStop,
            on_device: bool,
        ) -> Result<Vec<Object<'py>>> {
            all_to_python(py, &self.0.run(feed(&self.1, given)?, &stop.0, on_device)?)
        }
    }
);
