//! The operations behind the array namespace.

use pelton_ir::{Axes, BinaryOp, Combine, CompareOp, DType, Distribution, Extreme, Op, Reduction, UnaryOp};
use pelton_tensor::ops;
use pelton_tensor::{Tensor, random};
use pyo3::prelude::*;

use crate::arguments::{
    DTypeArg, Flag, Int, Ints, NumberArg, Object, ShapeArg, SizeArg, TensorArg, operand, operands, tensors,
};
use crate::device::PyDevice;
use crate::dtype::PyDType;
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap, wrap_view};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add_functions!(module:
        full, arange, uniform, normal, integers, manual_seed, get_rng_state, set_rng_state,
        unary, binary, update, select, astype, copy, promote,
        permute_dims, broadcast_to, concat, take, take_along_axis, put_along_axis, check_indices, require, flat_nonzero,
        reduce, arg_reduce, scan, argsort, searchsorted, matmul,
    );
    Ok(())
}

fn named<T: Copy>(all: &[T], name_of: impl Fn(T) -> &'static str, name: &str) -> Result<T> {
    match all.iter().find(|&&op| name_of(op) == name) {
        Some(&op) => Ok(op),
        None => raise!(Value, "there is no operation {name:?}"),
    }
}

#[pyfunction]
#[pyo3(signature = (shape, value, dtype, device = None))]
fn full(shape: ShapeArg, value: NumberArg, dtype: DTypeArg, device: Option<&PyDevice>) -> Result<PyTensor> {
    wrap(Tensor::made_on(PyDevice::or_anywhere(device)?, &Op::Full { value: value.0, ty: shape.with_dtype(*dtype) }))
}

#[pyfunction]
fn arange(count: SizeArg) -> Result<PyTensor> {
    wrap(Tensor::arange(count.0))
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, device = None))]
fn uniform(shape: ShapeArg, dtype: DTypeArg, device: Option<&PyDevice>) -> Result<PyTensor> {
    wrap(random::draw(Distribution::Uniform, shape.with_dtype(*dtype), PyDevice::or_anywhere(device)?))
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, device = None))]
fn normal(shape: ShapeArg, dtype: DTypeArg, device: Option<&PyDevice>) -> Result<PyTensor> {
    wrap(random::draw(Distribution::Normal, shape.with_dtype(*dtype), PyDevice::or_anywhere(device)?))
}

#[pyfunction]
fn integers(shape: ShapeArg, low: Int, high: Int, device: &PyDevice) -> Result<PyTensor> {
    wrap(random::draw(Distribution::Integer { low: *low, high: *high }, shape.with_dtype(DType::I64), &device.0))
}

#[pyfunction]
fn manual_seed(seed: u64) -> Result<()> {
    Ok(random::seed(seed)?)
}

#[pyfunction]
fn get_rng_state() -> Result<PyTensor> {
    wrap(random::state())
}

#[pyfunction]
fn set_rng_state(state: TensorArg) -> Result<()> {
    Ok(random::set_state(&state)?)
}

#[pyfunction]
fn unary(name: &str, x: TensorArg) -> Result<PyTensor> {
    wrap(x.unary(named(UnaryOp::ALL, UnaryOp::name, name)?))
}

#[pyfunction]
fn binary(name: &str, a: &Object<'_>, b: &Object<'_>) -> Result<PyTensor> {
    let (a, b) = operands(a, b)?;
    wrap(match CompareOp::ALL.iter().find(|op| op.name() == name) {
        Some(&op) => ops::compare(op, a, b),
        None => ops::binary(named(BinaryOp::ALL, BinaryOp::name, name)?, a, b),
    })
}

#[pyfunction]
fn update(name: &str, x: &PyTensor, other: &Object<'_>) -> Result<()> {
    Ok(x.0.update_binary(named(BinaryOp::ALL, BinaryOp::name, name)?, x.source(other)?)?)
}

#[pyfunction(name = "where")]
fn select(condition: TensorArg, if_true: &Object<'_>, if_false: &Object<'_>) -> Result<PyTensor> {
    let (if_true, if_false) = operands(if_true, if_false)?;
    wrap(condition.select(if_true, if_false))
}

#[pyfunction]
fn astype(x: TensorArg, dtype: DTypeArg) -> Result<PyTensor> {
    wrap(x.astype(*dtype).and_then(|converted| converted.unshared()))
}

#[pyfunction]
fn copy(x: TensorArg) -> Result<PyTensor> {
    wrap(x.copy())
}

#[pyfunction]
fn promote(py: Python<'_>, a: DTypeArg, b: DTypeArg) -> Result<Py<PyDType>> {
    Ok(PyDType::of(py, a.promote(*b)?)?)
}

#[pyfunction]
fn permute_dims(x: &PyTensor, order: Ints) -> Result<PyTensor> {
    let order = x.0.peek(|x| order.iter().map(|&axis| x.axis(axis)).collect::<pelton_ir::Result<Vec<_>>>())?;
    wrap_view(x.0.permute(&order))
}

#[pyfunction]
fn broadcast_to(x: &PyTensor, shape: ShapeArg) -> Result<PyTensor> {
    wrap_view(x.0.broadcast_to(&shape.0))
}

#[pyfunction]
fn concat(parts: Vec<TensorArg>, axis: Int) -> Result<PyTensor> {
    wrap(ops::concat(&tensors(parts), *axis))
}

#[pyfunction]
fn take(x: TensorArg, indices: TensorArg, axis: Int) -> Result<PyTensor> {
    wrap(x.take(&indices, x.axis(*axis)?))
}

#[pyfunction]
fn take_along_axis(x: TensorArg, indices: TensorArg, axis: Int) -> Result<PyTensor> {
    wrap(x.take_along_axis(&indices, x.axis(*axis)?))
}

#[pyfunction]
fn put_along_axis(x: TensorArg, indices: TensorArg, values: &Object<'_>, axis: Int, add: bool) -> Result<PyTensor> {
    let combine = if add { Combine::Add } else { Combine::Replace };
    wrap(x.put_along_axis(&indices, operand(values, Some(x.dtype()))?, x.axis(*axis)?, combine))
}

#[pyfunction]
fn check_indices(indices: TensorArg, size: SizeArg) -> Result<PyTensor> {
    wrap(indices.check_indices(size.0, false))
}

#[pyfunction]
fn require(x: TensorArg, condition: TensorArg, message: &str) -> Result<PyTensor> {
    wrap(x.require(&condition, message))
}

#[pyfunction]
fn flat_nonzero(x: TensorArg) -> Result<PyTensor> {
    wrap(x.flat_nonzero())
}

fn reduction(name: &str) -> Result<Reduction> {
    Ok(match name {
        "sum" => Reduction::Sum,
        "prod" => Reduction::Prod,
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        _ => raise!(Value, "there is no reduction {name:?}"),
    })
}

#[pyfunction]
fn reduce(name: &str, x: TensorArg, axes: Option<Ints>, keepdims: Flag) -> Result<PyTensor> {
    let axes =
        axes.map_or_else(|| Ok(Axes::all(x.rank())), |axes| x.axes(&axes)).map_err(|error| error.within(name))?;
    wrap(if name == "mean" { x.mean(axes, *keepdims) } else { x.reduce(reduction(name)?, axes, *keepdims) })
}

#[pyfunction]
fn arg_reduce(name: &str, x: TensorArg, axis: Int, keepdims: Flag) -> Result<PyTensor> {
    let extreme = if reduction(name)? == Reduction::Max { Extreme::Max } else { Extreme::Min };
    wrap(x.arg_reduce(extreme, x.axis(*axis)?, *keepdims))
}

#[pyfunction]
fn scan(name: &str, x: TensorArg, axis: Int) -> Result<PyTensor> {
    wrap(x.scan(reduction(name)?, x.axis(*axis)?))
}

#[pyfunction]
fn argsort(x: TensorArg, axis: Int, descending: Flag) -> Result<PyTensor> {
    wrap(x.argsort(x.axis(*axis)?, *descending))
}

#[pyfunction]
fn searchsorted(ordered: TensorArg, values: &Object<'_>, right: bool) -> Result<PyTensor> {
    wrap(ordered.search_sorted(operand(values, Some(ordered.dtype()))?, right))
}

#[pyfunction]
fn matmul(a: TensorArg, b: TensorArg) -> Result<PyTensor> {
    wrap(a.matmul(&b))
}
