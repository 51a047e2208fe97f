use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pelton_ir::Size;
use pelton_onnx::{Dimension, Example, File, Model, Port, Supplied, Value, ValueType};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use super::trainable::OnnxSaved;
use super::value::from_python;
use crate::arguments::Object;
use crate::error::Result;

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

/// The values of initializers by their names, and the contents of files of external data by their locations.
#[derive(FromPyObject)]
struct Given<'py>(HashMap<String, Object<'py>>, HashMap<String, Bound<'py, PyBytes>>);

impl Given<'_> {
    fn supplied(self) -> Result<Supplied> {
        let initializers = self.0.into_iter().map(|(name, value)| Ok((name, from_python(&value)?)));
        let files = self.1.into_iter().map(|(location, bytes)| (location, bytes.as_bytes().to_vec()));
        Ok(Supplied { initializers: initializers.collect::<Result<_>>()?, files: files.collect() })
    }
}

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

#[pymethods]
impl OnnxModel {
    #[staticmethod]
    #[pyo3(signature = (path, outputs, given, /))]
    fn open(path: PathBuf, outputs: Option<Vec<String>>, given: Given<'_>) -> Result<Self> {
        Self::of(File::open(&path, given.supplied()?), outputs)
    }

    #[staticmethod]
    #[pyo3(signature = (data, folder, outputs, given, /))]
    fn from_bytes(
        data: &[u8],
        folder: Option<PathBuf>,
        outputs: Option<Vec<String>>,
        given: Given<'_>,
    ) -> Result<Self> {
        Self::of(File::from_bytes(data, folder.as_deref(), given.supplied()?), outputs)
    }

    /// The part of the same file that gives these values.
    #[pyo3(signature = (outputs, /))]
    fn giving(&self, outputs: Vec<String>) -> Result<Self> {
        Ok(Self(Arc::new(Model::new(self.1.clone(), Some(&outputs))?), self.1.clone()))
    }

    #[pyo3(signature = (name, external, /))]
    fn saved(&self, name: &str, external: Option<bool>) -> Result<OnnxSaved> {
        Ok(OnnxSaved(self.0.file().saved(name, external)?))
    }

    fn check_runnable(&self) -> Result<()> {
        Ok(self.0.check_runnable()?)
    }

    #[getter]
    fn initializers(&self) -> Vec<&str> {
        self.0.file().initializer_names().collect()
    }

    #[getter]
    fn inputs(&self) -> Vec<Description> {
        self.0.inputs().iter().map(describe).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<Description> {
        self.0.outputs().iter().map(describe).collect()
    }

    #[getter]
    fn inner_values(&self) -> Vec<(&str, &str, &str)> {
        self.0.inner_values().collect()
    }

    /// For each output, its element type and shape, where a trace can tell. `examples` has the inputs' shapes.
    #[pyo3(signature = (examples, /))]
    fn survey(&self, examples: Vec<Option<Example>>) -> Result<Vec<Option<Found>>> {
        Ok(self.0.survey(&examples)?.iter().map(|value| found(value.as_ref()?)).collect())
    }

    /// The initializers and constants that the graph uses.
    #[getter]
    fn stored(&self) -> Vec<(&str, Found)> {
        self.0.stored().filter_map(|(name, value)| Some((name, found(value)?))).collect()
    }

    /// Each reason with its node.
    #[getter]
    fn problems(&self) -> Vec<(&str, &str)> {
        self.0.problems().iter().map(|problem| (&*problem.reason, &*problem.node)).collect()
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
