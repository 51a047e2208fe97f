//! Symbolic sizes for Python. `pelton._tracing.numbers` wraps them so that they behave like integers.

use pelton_ir::{DType, Size};
use pelton_tensor::Tensor;
use pelton_tensor::trace::{self, Relation};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyType};
use pyo3::{IntoPyObjectExt, intern};

use crate::arguments::{Object, SizeArg, TensorArg};
use crate::dtype::PyDType;
use crate::error::{Result, raise};

const NUMBERS: &str = "pelton._tracing.numbers";

crate::forward! {
    /// Whether the size is zero, or else whether it is at least zero. The trace is then good only where that is so.
    size_holds(size: SizeArg, is_zero: bool) -> bool =>
        trace::holds(&size, if is_zero { Relation::Zero } else { Relation::NotNegative })?;
    specialize(size: SizeArg) -> i64 => trace::specialize(&size)?;
    outgrown_sizes() -> u64 => pelton_ir::outgrown_sizes();
}

/// A size that is not a constant.
#[pyclass(frozen, module = "pelton._core")]
pub struct Expression(Size);

#[pymethods]
impl Expression {
    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

fn int_class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, NUMBERS, "TracedInt")
}

#[inline]
pub fn to_python<'py>(py: Python<'py>, size: &Size) -> Result<Object<'py>> {
    Ok(match size.constant() {
        Some(value) => value.into_bound_py_any(py),
        None => int_class(py)?.call1((Expression(size.clone()),)),
    }?)
}

#[inline]
pub fn size_of(object: &Object<'_>) -> Result<Option<Size>> {
    if object.is_instance_of::<PyInt>() || !object.get_type().is_subclass(int_class(object.py())?)? {
        return Ok(None);
    }
    trace::check_active("a symbolic size")?;
    let expression = object.getattr(intern!(object.py(), "_expression"))?;
    Ok(Some(match expression.cast::<Expression>() {
        Ok(expression) => expression.get().0.clone(),
        // An integer that only Python's arithmetic keeps open gives its present value.
        Err(_) => expression.extract::<i64>()?.into(),
    }))
}

pub fn is_float(object: &Object<'_>) -> Result<bool> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(object.get_type().is(CLASS.import(object.py(), NUMBERS, "TracedFloat")?))
}

/// An integer that changes from call to call, such as a count of steps.
#[inline]
pub fn is_count(object: &Object<'_>) -> Result<bool> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(trace::is_active() && object.get_type().is(CLASS.import(object.py(), NUMBERS, "HostInt")?))
}

/// A float that changes from call to call, such as a learning rate, or a count that is to act as one.
pub fn float_as_tensor(object: &Object<'_>, dtype: DType) -> Result<Option<Tensor>> {
    let convert =
        || Ok(object.call_method1("as_tensor", (PyDType::of(object.py(), dtype)?,))?.extract::<TensorArg>()?.0);
    (is_float(object)? || is_count(object)?).then(convert).transpose()
}

#[pyfunction]
pub fn combine_sizes<'py>(py: Python<'py>, name: &str, a: SizeArg, b: SizeArg) -> Result<Object<'py>> {
    let size = match name {
        "add" => &a.0 + &b.0,
        "subtract" => &a.0 - &b.0,
        "multiply" => &a.0 * &b.0,
        "floor_divide" if b.0 == Size::ZERO => raise!(ZeroDivision, "division of the size {} by zero", a.0),
        "floor_divide" => a.floor_div(&b),
        "minimum" => a.minimum(&b),
        "maximum" => a.maximum(&b),
        _ => raise!(Value, "there is no operation {name:?} on sizes"),
    };
    if !size.is_valid() {
        raise!(Value, "{name}: the result of {} and {} is too large for a symbolic size", a.0, b.0);
    }
    to_python(py, &size)
}
