//! Safetensors files and the files of executables. Python opens and replaces the files, and nests their tensors.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;

use pelton_formats::executable;
use pelton_formats::safetensors::{Contents, Entry, Item, Reader};
use pelton_ir::{DType, Shape, TensorType};
use pelton_onnx::{Element, unpack};
use pelton_tensor::{Tensor, trace};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::arguments::Object;
use crate::error::{Raised, Result};
use crate::exchange::sink;
use crate::tensor::{PyTensor, wrap};

/// A safetensors file whose header has been checked, or the one inside the file of an executable.
#[pyclass(frozen, name = "SafetensorsReader", module = "pelton._core")]
pub struct PyReader(Reader);

#[pymethods]
impl PyReader {
    #[new]
    #[pyo3(signature = (path, is_executable = false))]
    fn new(path: PathBuf, is_executable: bool) -> Result<Self> {
        Ok(Self(if is_executable { executable::open(&path) } else { Reader::open(&path) }?))
    }

    fn metadata(&self) -> Vec<(&String, &String)> {
        self.0.metadata.iter().collect()
    }

    /// Lists each tensor's name, with the name of its dtype and its shape.
    fn entries(&self) -> Vec<(&String, (&str, &Vec<usize>))> {
        self.0.entries.iter().map(|(name, entry)| (name, (entry.dtype_name, &entry.shape))).collect()
    }

    fn structure(&self) -> Result<Option<&str>> {
        Ok(self.0.structure()?)
    }

    /// Floats of 8 bits and fewer become float32, which holds each of their values. Complex numbers stay bytes.
    fn tensor(&self, name: &str) -> Result<PyTensor> {
        let (Entry { dtype_name, shape, .. }, stored) = (self.0.entry(name)?, self.0.tensor(name)?);
        let Some(Element::Narrow(narrow)) = Element::all().find(|element| element.numpy_name() == *dtype_name) else {
            return wrap(Ok(stored));
        };
        let ty = TensorType::new(DType::U8, shape.iter().copied().collect::<Shape>());
        wrap(trace::outside(|| match narrow.bits() {
            8 => narrow.decode(&stored.reshape(ty.shape)?),
            bits => narrow.decode(&Tensor::from_bytes(ty, &unpack(&stored.to_vec()?, bits, shape.iter().product()))?),
        }))
    }
}

/// A value of `tensors` is a tensor, or an array as its dtype's name, its shape and a function that yields its bytes.
fn contents<'py>(tensors: &Bound<'py, PyDict>, metadata: Vec<(String, String)>) -> Result<Contents<'py>> {
    let item = |value: Object<'py>| -> Result<Item<'py>> {
        if let Ok(tensor) = value.cast::<PyTensor>() {
            return Ok(Item::of(tensor.get().0.get())?);
        }
        let (dtype, shape, pieces): (String, _, Object<'py>) = value.extract()?;
        let read = move |sink: pelton_formats::source::Sink<'_>| -> Result<()> {
            pieces.call0()?.try_iter()?.try_for_each(|piece| Ok(sink(piece?.extract::<&[u8]>().map_err(PyErr::from)?)?))
        };
        Ok(Item::new(&dtype, shape, move |sink| read(sink).map_err(|Raised(error)| error))?)
    };
    let tensors = tensors.iter().map(|(name, value)| Ok((name.extract()?, item(value)?))).collect::<Result<_>>()?;
    Ok(Contents { tensors, metadata: metadata.into_iter().collect() })
}

#[pyfunction]
pub fn write_safetensors(
    file: Object<'_>,
    tensors: &Bound<'_, PyDict>,
    metadata: Vec<(String, String)>,
    checksums: bool,
) -> Result<()> {
    let (contents, write) = (contents(tensors, metadata)?, file.getattr("write")?);
    Ok(if checksums { contents.write(&mut PyFile(file)) } else { contents.write_unchecked(&mut sink(&write)) }?)
}

#[pyfunction]
pub fn write_executable(file: Object<'_>, tensors: &Bound<'_, PyDict>, metadata: Vec<(String, String)>) -> Result<()> {
    Ok(executable::write(&contents(tensors, metadata)?, &mut sink(&file.getattr("write")?))?)
}

/// A buffered Python file, whose exceptions pass through Rust unchanged. Ctrl-C ends the writing between two pieces.
struct PyFile<'py>(Object<'py>);

impl Write for PyFile<'_> {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        let written = self.0.call_method1("write", (PyBytes::new(self.0.py(), piece),));
        written.and_then(|_| self.0.py().check_signals()).map(|()| piece.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.call_method0("flush").map(drop).map_err(io::Error::other)
    }
}

impl Seek for PyFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let (offset, whence) = match to {
            SeekFrom::Start(offset) => (offset as i64, 0),
            SeekFrom::Current(offset) => (offset, 1),
            SeekFrom::End(offset) => (offset, 2),
        };
        self.0.call_method1("seek", (offset, whence)).and_then(|position| position.extract()).map_err(io::Error::other)
    }
}
