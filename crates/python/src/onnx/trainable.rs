use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use pelton_onnx::{Current, Model, Phase, Saved, Trainable, Value, Weight, fixed_value};
use pelton_tensor::Tensor;
use pyo3::prelude::*;

use super::model::OnnxModel;
use super::value::{all_to_python, feed};
use crate::arguments::{Object, TensorArg};
use crate::autograd::same;
use crate::error::Result;
use crate::exchange::sink;
use crate::tensor::PyTensor;

#[pyclass(frozen, module = "pelton._core")]
pub struct OnnxTrainable(Trainable, Arc<Model>);

/// The tensors of the weights, and by position the factors of adapters and the weights to build into a trace.
#[derive(FromPyObject)]
struct State<'py>(Vec<Bound<'py, PyTensor>>, HashMap<usize, (TensorArg, TensorArg)>, HashSet<usize>);

impl State<'_> {
    fn current(self) -> Vec<Current> {
        let Self(tensors, mut adapters, fixed) = self;
        let current = |(position, tensor): (usize, &Bound<'_, PyTensor>)| Current {
            handle: tensor.get().0.clone(),
            adapter: adapters.remove(&position).map(|(left, right)| [left.0, right.0]),
            is_fixed: fixed.contains(&position),
        };
        tensors.iter().enumerate().map(current).collect()
    }
}

/// The name, the stored value, the role, the names of its nodes, `Weight::has_outputs_first` and
/// `Weight::module_name`.
type Description = (String, PyTensor, &'static str, Vec<String>, Option<bool>, Option<String>);

#[pymethods]
impl OnnxTrainable {
    #[new]
    fn new(model: &OnnxModel) -> Result<Self> {
        Ok(Self(Trainable::new(model.0.clone())?, model.0.clone()))
    }

    fn weights(&self) -> Vec<Description> {
        let describe = |Weight { name, value, role, nodes, has_outputs_first, module_name, .. }: &Weight| {
            (name.clone(), same(value.clone()), role.name(), nodes.clone(), *has_outputs_first, module_name.clone())
        };
        self.0.weights().iter().map(describe).collect()
    }

    /// The same weights, with one branch in place of each If whose condition is the input `name`.
    fn assuming(&self, name: &str, holds: bool) -> Result<Self> {
        Ok(Self(self.0.assuming(name, holds)?, self.1.clone()))
    }

    fn are_read(&self) -> Vec<bool> {
        self.0.are_read()
    }

    /// Narrow types come out as their numbers. The output at the position `headless` is the input of its head.
    #[pyo3(signature = (given, state, training, own_dropout, headless=None))]
    fn forward<'py>(
        &self,
        py: Python<'py>,
        given: HashMap<usize, Object<'py>>,
        state: State<'py>,
        training: bool,
        own_dropout: bool,
        headless: Option<usize>,
    ) -> Result<Vec<Object<'py>>> {
        let trains = if own_dropout { Phase::TrainingWithOwnDropout } else { Phase::Training };
        let phase = if training { trains } else { Phase::Evaluation };
        let (feed, current) = (feed(&self.1, given)?, state.current());
        let outputs = match headless {
            Some(output) => self.0.forward_to_head(output, feed, &current, phase)?,
            None => self.0.forward(feed, &current, phase)?,
        };
        let decoded =
            |value: Value| if let Value::Codes(..) = value { value.numbers().map(Value::Tensor) } else { Ok(value) };
        all_to_python(py, &outputs.into_iter().map(decoded).collect::<pelton_ir::Result<Vec<_>>>()?)
    }

    fn head(&self, output: usize, rows: TensorArg, state: State<'_>) -> Result<PyTensor> {
        Ok(same(self.0.head(output, rows.0.into(), &state.current(), Phase::Evaluation)?.tensor()?))
    }

    fn saved(&self, state: State<'_>, name: &str, external: Option<bool>) -> Result<OnnxSaved> {
        Ok(OnnxSaved(self.0.saved(&state.current(), name, external)?))
    }

    /// For each tensor that a trace can build in, bytes that stay the same for as long as its value does.
    #[staticmethod]
    fn summaries(tensors: Vec<Bound<'_, PyTensor>>) -> Result<Vec<Option<Vec<u8>>>> {
        let summary = |value: Tensor| {
            let mut bytes = vec![value.dtype() as u8; 1 + value.ty().known_bytes()];
            value.read_into(&mut bytes[1..]).map(|()| bytes)
        };
        let summaries = tensors.iter().map(|tensor| fixed_value(&tensor.get().0).map(summary).transpose());
        Ok(summaries.collect::<pelton_ir::Result<_>>()?)
    }
}

/// A model's bytes, ready to be written.
#[pyclass(frozen, module = "pelton._core")]
pub struct OnnxSaved(pub Saved);

crate::methods!(
    impl OnnxSaved {
        forward! {
            #[getter]
            data_name(&self) -> Option<&str> => self.0.data_name();
            #[getter]
            size(&self) -> usize => self.0.size();
            write_model(&self, write: &Object<'_>) => self.0.write_model(&mut sink(write))?;
            write_data(&self, write: &Object<'_>) => self.0.write_data(&mut sink(write))?;
        }
    }
);
