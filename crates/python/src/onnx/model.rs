//! An imported ONNX model, and the models for training that are made from it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use pelton_ir::Size;
use pelton_onnx::artifacts::{self, Loss, Recipe, Statistic};
use pelton_onnx::{Dialect, Dimension, Example, File, Model, Port, QuantizedLayer, Ranges, Supplied, Value, ValueType};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use super::trainable::OnnxSaved;
use super::value::{from_python, to_python};
use crate::arguments::{DTypeArg, Object, TensorArg};
use crate::error::{Raised, Result, raise};

#[pyclass(frozen, module = "pelton._core")]
pub struct OnnxModel(pub Arc<Model>, Arc<File>);

#[derive(IntoPyObject)]
enum PyDimension {
    Fixed(i64),
    Named(Option<String>),
}

/// The name, the type as ONNX writes it, the declared shape, and whether there is a default.
type Description = (String, String, Option<Vec<PyDimension>>, bool);

fn describe(port: &Port) -> Description {
    let dimension = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => PyDimension::Fixed(*len),
        Dimension::Named(name) => PyDimension::Named(Some(name.clone())),
        Dimension::Unknown => PyDimension::Named(None),
    };
    let shape = ValueType::dimensions(&port.ty).map(|dimensions| dimensions.iter().map(dimension).collect());
    (port.name.clone(), port.ty.to_string(), shape, port.has_default)
}

/// This has initializers by name, files of external data by location, and whether the file is an eval model.
#[derive(FromPyObject)]
struct Given<'py>(HashMap<String, Object<'py>>, HashMap<String, Bound<'py, PyBytes>>, bool);

impl Given<'_> {
    fn supplied(self) -> Result<Supplied> {
        let initializers = self.0.into_iter().map(|(name, value)| Ok((name, from_python(&value)?)));
        let files = self.1.into_iter().map(|(location, bytes)| (location, bytes.as_bytes().to_vec()));
        let dialect = if self.2 { Dialect::Evaluation } else { Dialect::Standard };
        Ok(Supplied { initializers: initializers.collect::<Result<_>>()?, files: files.collect(), dialect })
    }
}

/// A quantized layer's name, its node's name, its outputs, its inputs and its dtype.
type Layer = (String, String, usize, usize, &'static str);

/// The element type as NumPy names it, and the shape, in which a size that depends on data is None.
type Found = (String, Vec<PyDimension>);

fn found(value: &Value) -> Option<Found> {
    let dimension = |size: &Size| match size.constant() {
        Some(len) => PyDimension::Fixed(len),
        None => PyDimension::Named(Some(size.to_string()).filter(|text| !text.contains('#'))),
    };
    Some((value.element().ok()?.to_string(), value.shape().ok()?.iter().map(dimension).collect()))
}

impl OnnxModel {
    fn of(file: pelton_ir::Result<File>, outputs: Option<Vec<String>>) -> Result<Self> {
        let file = Arc::new(file?);
        Ok(Self(Arc::new(Model::new(file.clone(), outputs.as_deref())?), file))
    }
}

crate::methods!(
    impl OnnxModel {
        forward! {
            #[staticmethod]
            open(path: PathBuf, outputs: Option<Vec<String>>, given: Given<'_>) -> Self =>
                Self::of(File::open(&path, given.supplied()?), outputs)?;
            /// The part of the same file that gives these values.
            giving(&self, outputs: Vec<String>) -> Self =>
                Self(Arc::new(Model::new(self.1.clone(), Some(&outputs))?), self.1.clone());
            reimported(&self, given: Given<'_>) -> Self => Self::of(self.1.reimported(given.supplied()?), None)?;
            optimizer_model(&self, is_adamw: bool, dtype: DTypeArg) -> OnnxSaved =>
                OnnxSaved(artifacts::optimizer_model(&self.1, is_adamw, *dtype)?);
            #[getter]
            node_settings(&self) -> Vec<(&str, HashMap<&str, f64>)> => self.1.node_settings().collect();
            saved(&self, name: &str, external: Option<bool>) -> OnnxSaved =>
                OnnxSaved(self.0.file().saved(name, external)?);
            check_runnable(&self) => self.0.check_runnable()?;
            values_to_calibrate(&self) -> Vec<String> => self.1.values_to_calibrate()?;
            #[getter]
            initializers(&self) -> Vec<&str> => self.0.file().initializer_names().collect();
            #[getter]
            inputs(&self) -> Vec<Description> => self.0.inputs().iter().map(describe).collect();
            #[getter]
            outputs(&self) -> Vec<Description> => self.0.outputs().iter().map(describe).collect();
            #[getter]
            inner_values(&self) -> Vec<(&str, &str, &str)> => self.0.inner_values().collect();
            #[getter]
            operators(&self) -> BTreeSet<&str> => self.0.operators();
            #[getter]
            caches(&self) -> Vec<(&str, &str)> => self.0.caches();
            /// For each output, its element type and shape, where a trace can tell. `examples` has the inputs' shapes.
            survey(&self, examples: Vec<Option<Example>>) -> Vec<Option<Found>> =>
                self.0.survey(&examples)?.iter().map(|value| found(value.as_ref()?)).collect();
            /// The initializers and constants that the graph uses.
            #[getter]
            stored(&self) -> Vec<(&str, Found)> =>
                self.0.stored().filter_map(|(name, value)| Some((name, found(value)?))).collect();
            /// Lists each reason that the model cannot run, with the node that it concerns.
            #[getter]
            problems(&self) -> Vec<(&str, &str)> =>
                self.0.problems().iter().map(|problem| (&*problem.reason, &*problem.node)).collect();
        }

        #[staticmethod]
        fn from_bytes(
            data: &[u8],
            folder: Option<PathBuf>,
            outputs: Option<Vec<String>>,
            given: Given<'_>,
        ) -> Result<Self> {
            Self::of(File::from_bytes(data, folder.as_deref(), given.supplied()?), outputs)
        }

        /// `loss` is the name of a member of Python's `LossType`.
        fn training_and_eval_models(
            &self,
            parameters: HashSet<String>,
            loss: Option<&str>,
            operands: Vec<String>,
            additional_outputs: Vec<String>,
        ) -> Result<Vec<Self>> {
            let loss = match loss {
                None => None,
                Some("MSELoss") => Some(Loss::Squared),
                Some("CrossEntropyLoss") => Some(Loss::CrossEntropy),
                Some("BCEWithLogitsLoss") => Some(Loss::BinaryCrossEntropy),
                Some("L1Loss") => Some(Loss::Absolute),
                Some(name) => raise!(Value, "there is no loss {name:?}"),
            };
            let files = Recipe { parameters, loss, operands, additional_outputs }.models(&self.1)?;
            files.into_iter().map(|file| Self::of(Ok(file), None)).collect()
        }

        fn forward_model(&self, inputs: Vec<String>, outputs: Vec<String>) -> Result<(Self, Vec<Statistic>)> {
            let (file, statistics) = artifacts::forward_model(&self.1, &inputs, &outputs)?;
            Ok((Self::of(Ok(file), None)?, statistics))
        }

        fn inference_model(&self, outputs: Vec<String>, parameters: HashMap<String, TensorArg>) -> Result<Self> {
            let parameters = parameters.into_iter().map(|(name, value)| (name, value.0)).collect();
            Self::of(artifacts::inference_model(&self.1, &outputs, &parameters), None)
        }

        /// `progress` is called with the name of each weight, and the share of the work that is done.
        fn quantized(&self, bits: usize, block: usize, ranges: Option<Ranges>, progress: &Object<'_>) -> Result<Self> {
            let report = |name: &str, done: f64| progress.call1((name, done)).map(drop).map_err(|it| Raised::from(it).0);
            Self::of(self.1.quantized(bits, block, ranges.as_ref(), &report), None)
        }

        fn quantized_layers(&self) -> Result<Vec<Layer>> {
            let describe = |it: QuantizedLayer| (it.name, it.node, it.outputs, it.inputs, it.dtype.name());
            Ok(self.0.quantized_layers()?.into_iter().map(describe).collect())
        }

        fn with_branches(
            &self,
            layers: Vec<String>,
            rank: usize,
            outputs: Option<Vec<String>>,
        ) -> Result<(Self, Vec<[String; 2]>)> {
            let (file, added) = self.0.with_branches(&layers, rank)?;
            Ok((Self::of(Ok(file), outputs)?, added))
        }

        /// Lists the initializers in the file's order. Only those that are `wanted` have a value, and the others None.
        fn stored_initializers<'py>(
            &self,
            py: Python<'py>,
            wanted: HashSet<String>,
        ) -> Result<Vec<(&str, Object<'py>)>> {
            let entry = |(name, value): (_, &pelton_ir::Result<Value>)| {
                Ok((name, to_python(py, &if wanted.contains::<str>(name) { value.clone()? } else { Value::Absent })?))
            };
            self.1.stored_initializers().map(entry).collect()
        }

        #[getter]
        fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
            let (about, entries) = (self.0.file().metadata(), PyDict::new(py));
            macro_rules! copy {
                ($($field:ident),+) => { $(entries.set_item(stringify!($field), about.$field)?;)+ };
            }
            copy!(ir_version, opsets, producer_name, producer_version, domain, version, description);
            copy!(graph_name, graph_description, custom);
            Ok(entries)
        }
    }
);
