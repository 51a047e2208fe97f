//! From Python objects to the arguments of tensor operations.

use pelton_ir::{DType, Scalar, Shape, Size, TensorType, error};
use pelton_tensor::ops::Index;
use pelton_tensor::{Operand, Tensor, trace};
use pyo3::exceptions::{PyException, PyOverflowError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyRange, PySlice, PyTuple, PyType};
use pyo3::{Borrowed, intern};
use smallvec::SmallVec;

use crate::dtype::PyDType;
use crate::error::{Raised, Result, raise};
use crate::symbolic;
use crate::tensor::PyTensor;

pub type Object<'py> = Bound<'py, PyAny>;

/// What a function of `pelton._messages` says of an object.
fn described(object: &Object<'_>, function: &str) -> String {
    let describe = || object.py().import("pelton._messages")?.call_method1(function, (object,))?.extract();
    describe().unwrap_or_else(|_: PyErr| "object".into())
}

fn type_name(object: &Object<'_>) -> String {
    described(object, "type_name")
}

fn not_a_tensor(object: &Object<'_>) -> String {
    described(object, "not_a_tensor")
}

fn is_numpy(object: &Object<'_>, class: &'static PyOnceLock<Py<PyType>>, name: &str) -> Result<bool> {
    Ok(object.is_instance(class.import(object.py(), "numpy", name)?)?)
}

static NUMPY_SCALAR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
static NUMPY_ARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();

pub fn as_array(object: &Object<'_>, dtype: Option<DType>) -> Result<Tensor> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let dtype = dtype.map(|dtype| PyDType::of(py, dtype)).transpose()?;
    Ok(AS_ARRAY.import(py, "pelton._array.creation", "as_operand")?.call1((object, dtype))?.extract::<TensorArg>()?.0)
}

/// A Python or NumPy number.
fn number(object: &Object<'_>) -> Result<Option<Scalar>> {
    Ok(if let Ok(float) = object.cast::<PyFloat>() {
        Some(float.value().into())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Some(flag.is_true().into())
    } else if object.is_instance_of::<PyInt>() {
        let exact = object.extract::<i64>().map(i128::from).or_else(|_| object.extract());
        Some(exact.map(Scalar::Int).or_else(|_| object.extract().map(Scalar::Float))?)
    } else if let Some(size) = symbolic::size_of(object)? {
        Some(size.into())
    } else if is_numpy(object, &NUMPY_SCALAR, "generic")? {
        let item = object.call_method0(intern!(object.py(), "item"))?;
        if is_numpy(&item, &NUMPY_SCALAR, "generic")? { None } else { number(&item)? }
    } else {
        None
    })
}

/// None for what is no operand, so that an operator can give way to the other side.
///
/// A list has no dtype of its own, so its floats keep the precision of a float64 tensor `beside` it.
#[inline]
pub fn try_operand(object: &Object<'_>, beside: Option<DType>) -> Result<Option<Operand<'static>>> {
    if let Ok(tensor) = object.cast::<PyTensor>() {
        return Ok(Some(tensor.get().0.get().into()));
    }
    // Beside floats a count can stay open, where reading it as a number would fix it.
    let is_open = beside.is_some_and(DType::is_float) && symbolic::is_count(object)?;
    if !is_open && let Some(number) = number(object)? {
        return Ok(Some(number.into()));
    }
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return Ok(Some(as_array(object, beside.filter(|&dtype| dtype == DType::F64))?.into()));
    }
    if is_numpy(object, &NUMPY_ARRAY, "ndarray")? {
        return Ok(Some(as_array(object, None)?.into()));
    }
    // PyTorch would decline too, and Python's message would then name two classes called Tensor.
    if is_torch_tensor(object)? {
        return Err(no_operand(object));
    }
    let dtype = beside.filter(|dtype| dtype.is_float()).map_or(DType::F32, DType::widened);
    Ok(symbolic::float_as_tensor(object, dtype)?.map(Operand::WeakFloat))
}

pub fn operand(object: &Object<'_>, beside: Option<DType>) -> Result<Operand<'static>> {
    try_operand(object, beside)?.ok_or_else(|| no_operand(object))
}

fn no_operand(object: &Object<'_>) -> Raised {
    error!(DType, "expected a tensor, an array or a number, not {}", not_a_tensor(object)).into()
}

fn is_torch_tensor(object: &Object<'_>) -> Result<bool> {
    Ok(object.get_type().hasattr(intern!(object.py(), "__torch_function__"))?)
}

/// Two operands, each beside the other.
pub fn operands(a: &Object<'_>, b: &Object<'_>) -> Result<(Operand<'static>, Operand<'static>)> {
    let dtype = |object: &Object<'_>| object.cast::<PyTensor>().ok().map(|tensor| tensor.get().0.peek(Tensor::dtype));
    Ok((operand(a, dtype(b))?, operand(b, dtype(a))?))
}

/// Declares a type that Python's objects convert to.
macro_rules! argument {
    ($(#[$doc:meta])* $name:ident($inner:ty), |$object:ident| $convert:expr) => {
        $(#[$doc])*
        pub struct $name(pub $inner);

        impl FromPyObject<'_, '_> for $name {
            type Error = Raised;

            #[inline]
            fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
                let $object: &Object<'_> = &object;
                $convert.map(Self)
            }
        }

        impl std::ops::Deref for $name {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.0
            }
        }
    };
}

argument!(
    /// A tensor's present value, or anything that converts to one.
    TensorArg(Tensor),
    |object| operand(object, None).and_then(|operand| Ok(operand.into_tensor()?))
);
argument!(NumberArg(Scalar), |object| number_arg(object));
argument!(DTypeArg(DType), |object| dtype(object));
argument!(Flag(bool), |object| flag(object));
argument!(Real(f64), |object| real(object));
argument!(Int(i64), |object| int(object));
argument!(
    /// An integer that is not negative.
    Count(usize),
    |object| count(object)
);
argument!(
    /// One integer, or a sequence of them.
    Ints(SmallVec<[i64; 6]>),
    |object| one_or_many(object, int)
);
argument!(
    /// An integer that a trace may keep symbolic.
    SizeArg(Size),
    |object| size(object)
);
argument!(ShapeArg(Shape), |object| shape(object));

impl ShapeArg {
    pub fn with_dtype(self, dtype: DType) -> TensorType {
        TensorType::new(dtype, self.0)
    }
}

pub fn tensors(arguments: Vec<TensorArg>) -> Vec<Tensor> {
    arguments.into_iter().map(|argument| argument.0).collect()
}

fn number_arg(object: &Object<'_>) -> Result<Scalar> {
    match number(object)? {
        Some(number) => Ok(number),
        None if symbolic::is_float(object)? => Ok(object.extract::<f64>()?.into()),
        None => raise!(DType, "expected a real number, not {}", type_name(object)),
    }
}

fn dtype(object: &Object<'_>) -> Result<DType> {
    match object.cast::<PyDType>() {
        Ok(dtype) => Ok(dtype.get().0),
        Err(_) => raise!(DType, "expected a dtype such as pelton.float32, not {object:?}"),
    }
}

fn flag(object: &Object<'_>) -> Result<bool> {
    match number(object)? {
        Some(Scalar::Bool(_) | Scalar::Int(_)) => Ok(object.is_truthy()?),
        _ => raise!(DType, "expected True or False, not {object:?}"),
    }
}

fn real(object: &Object<'_>) -> Result<f64> {
    match object.hasattr(intern!(object.py(), "__float__"))? {
        true => Ok(object.extract()?),
        false => raise!(DType, "expected a real number, not {}", type_name(object)),
    }
}

fn int(object: &Object<'_>) -> Result<i64> {
    match object.extract() {
        Ok(value) => Ok(value),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            raise!(Value, "the integer {object} is too large")
        }
        // Our own objects' errors say more, and a tensor's may be a late one.
        Err(error) if object.is_instance_of::<PyTensor>() || symbolic::size_of(object)?.is_some() => Err(error.into()),
        Err(error) if is_interrupt(&error, object.py()) => Err(error.into()),
        Err(_) => raise!(DType, "expected an integer, not {}", type_name(object)),
    }
}

/// Whether it is Ctrl-C or the like, which says nothing of the object that was being converted, and must reach the caller.
fn is_interrupt(error: &PyErr, py: Python<'_>) -> bool {
    !error.is_instance_of::<PyException>(py)
}

fn count(object: &Object<'_>) -> Result<usize> {
    match usize::try_from(int(object)?) {
        Ok(count) => Ok(count),
        Err(_) => raise!(Value, "expected a size, stride or count, which cannot be negative, but got {object}"),
    }
}

fn size(object: &Object<'_>) -> Result<Size> {
    symbolic::size_of(object)?.map_or_else(|| int(object).map(Size::from), Ok)
}

pub fn shape(object: &Object<'_>) -> Result<Shape> {
    one_or_many(object, size)
}

fn one_or_many<T, All: FromIterator<T>>(object: &Object<'_>, one: fn(&Object<'_>) -> Result<T>) -> Result<All> {
    const MOST: usize = 4 * pelton_ir::MOST_DIMENSIONS;
    if let Ok(tuple) = object.cast::<PyTuple>() {
        return tuple.iter_borrowed().map(|item| one(&item)).collect();
    }
    match (!object.is_instance_of::<PyInt>()).then(|| object.len()) {
        Some(Ok(len)) if len > MOST => raise!(Value, "{len} sizes or axes are more than a tensor can have"),
        Some(Ok(_)) => object.try_iter()?.map(|item| one(&item?)).collect(),
        Some(Err(error)) if is_interrupt(&error, object.py()) => Err(error.into()),
        _ => Ok([one(object)?].into_iter().collect()),
    }
}

/// What stands between the brackets.
pub fn key(object: &Object<'_>) -> Result<SmallVec<[Index; 4]>> {
    match object.cast::<PyTuple>() {
        Ok(items) => items.iter_borrowed().map(|item| index(&item)).collect(),
        Err(_) => Ok([index(object)?].into_iter().collect()),
    }
}

fn index(item: &Object<'_>) -> Result<Index> {
    let py = item.py();
    if item.is_instance_of::<PySlice>() {
        let [start, stop, step] = [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")].map(|name| {
            let bound = item.getattr(name)?;
            (!bound.is_none()).then(|| clamped(&bound)).transpose()
        });
        let step = step?.map_or(Ok(1), |step| trace::specialize(&step))?;
        return Ok(Index::Range { start: start?, stop: stop?, step });
    }
    if item.is_exact_instance_of::<PyInt>() {
        return Ok(Index::At(clamped(item)?));
    }
    if item.is_none() || item.is(py.Ellipsis()) {
        return Ok(if item.is_none() { Index::NewAxis } else { Index::Ellipsis });
    }
    let is_sequence = item.is_instance_of::<PyList>() || item.is_instance_of::<PyTuple>();
    if is_sequence || item.is_instance_of::<PyRange>() {
        let picks = as_array(&py.get_type::<PyList>().call1((item,))?, None)?;
        return Ok(Index::Tensor(if picks.ty().known_elements() == 0 { picks.astype(DType::I64)? } else { picks }));
    }
    // An integer in a PyTorch tensor is an index, as any object with `__index__` is.
    let is_foreign_integer = is_torch_tensor(item)? && item.extract::<i64>().is_ok();
    match if is_foreign_integer { None } else { try_operand(item, None)? } {
        Some(Operand::Number(Scalar::Int(_) | Scalar::Size(_))) | None if item.hasattr("__index__")? => {
            Ok(Index::At(clamped(item)?))
        }
        Some(picks) => Ok(Index::Tensor(picks.into_tensor()?)),
        None => raise!(Index, "an index is an integer, a slice, None, ... or a tensor, not {}", not_a_tensor(item)),
    }
}

/// Slices take integers of any size. No tensor is as long as this limit.
fn clamped(object: &Object<'_>) -> Result<Size> {
    const LIMIT: i64 = 1 << 62;
    if let Some(size) = symbolic::size_of(object)? {
        return Ok(size);
    }
    match object.extract::<i64>() {
        Ok(value) => Ok(value.clamp(-LIMIT, LIMIT).into()),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Ok(if object.gt(0)? { LIMIT } else { -LIMIT }.into())
        }
        Err(error) if is_interrupt(&error, object.py()) => Err(error.into()),
        Err(_) => size(object),
    }
}
