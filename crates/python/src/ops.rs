//! `_core.ops`: an attribute for each row of the table of composed operations.

use pelton_ir::{Result, Size};
use pelton_ops::table::{Argument, Operation, Results};
use pelton_tensor::{Operand, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;

use crate::arguments::{Flag, Int, Object, Real, SizeArg, TensorArg, operand};
use crate::error::{self, Raised, raise};
use crate::tensor::{PyTensor, wrap};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let ops = PyModule::new(module.py(), "pelton._core.ops")?;
    for operation in pelton_ops::operations() {
        ops.setattr(operation.name, PyOperation(operation))?;
    }

    module.add("ops", ops)
}

#[pyclass(name = "Operation", module = "pelton._core", frozen)]
pub struct PyOperation(&'static Operation);

impl PyOperation {
    fn results(&self, objects: &Bound<'_, PyTuple>) -> Result<Results> {
        let objects: SmallVec<[Object<'_>; 6]> = objects.iter().collect();
        let arguments: SmallVec<[_; 6]> = objects.iter().map(|object| PyArgument { object, all: &objects }).collect();
        self.0.call(&arguments.iter().map(|argument| argument as &dyn Argument).collect::<SmallVec<[_; 6]>>())
    }
}

/// A formula may give back an input as it is, whose memory another library could go on to change.
fn own(result: Tensor) -> error::Result<PyTensor> {
    wrap(result.unshared())
}

#[pymethods]
impl PyOperation {
    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> error::Result<PyTensor> {
        match self.results(arguments)?.into_iter().next() {
            Some(Some(first)) => own(first),
            _ => raise!(Runtime, "{} has no first result", self.0.name),
        }
    }

    #[pyo3(signature = (*arguments))]
    fn several(&self, arguments: &Bound<'_, PyTuple>) -> error::Result<Vec<Option<PyTensor>>> {
        self.results(arguments)?.into_iter().map(|result| result.map(own).transpose()).collect()
    }

    #[getter]
    fn aten(&self) -> Option<&'static str> {
        self.0.aten
    }
}

struct PyArgument<'a, 'py> {
    object: &'a Object<'py>,
    /// All the arguments of the call. A list or an open float takes the precision of the first tensor among them.
    all: &'a [Object<'py>],
}

impl<'a, 'py> PyArgument<'a, 'py> {
    fn extract<T: FromPyObject<'a, 'py, Error: Into<Raised>>>(&self) -> Result<T> {
        self.object.extract::<T>().map_err(|error| error.into().0)
    }
}

/// Declares methods that each read the argument through a type of the module `arguments`, and so give its errors.
macro_rules! extracted {
    ($($method:ident: $argument:ident -> $inner:ty,)+) => {
        $(fn $method(&self) -> Result<$inner> {
            Ok(self.extract::<$argument>()?.0)
        })+
    };
}

impl Argument for PyArgument<'_, '_> {
    fn is_none(&self) -> bool {
        self.object.is_none()
    }

    fn operand(&self) -> Result<Operand<'static>> {
        let first = self.all.iter().find_map(|object| object.cast::<PyTensor>().ok());
        let beside = first.map(|first| first.get().0.peek(Tensor::dtype));
        operand(self.object, beside).map_err(|raised| raised.0)
    }

    extracted! {
        tensor: TensorArg -> Tensor,
        real: Real -> f64,
        int: Int -> i64,
        flag: Flag -> bool,
        size: SizeArg -> Size,
    }

    fn text(&self) -> Result<String> {
        self.extract()
    }

    fn for_each(&self, visit: &mut dyn FnMut(&dyn Argument) -> Result<()>) -> Result<()> {
        if !self.object.is_instance_of::<PyTuple>() && !self.object.is_instance_of::<PyList>() {
            return visit(self);
        }
        self.extract::<Vec<Object<'_>>>()?.iter().try_for_each(|object| visit(&PyArgument { object, ..*self }))
    }
}
