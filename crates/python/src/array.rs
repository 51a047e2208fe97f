//! The operations behind the array namespace.

use pelton_ir::{Axes, BinaryOp, Combine, CompareOp, DType, Distribution, Extreme, Op, Reduction, TensorType, UnaryOp};
use pelton_tensor::ops;
use pelton_tensor::{Tensor, random, trace};
use pyo3::prelude::*;

use crate::arguments::{
    DTypeArg, Flag, Int, Ints, NumberArg, Object, ShapeArg, SizeArg, TensorArg, operand, operands, tensors,
};
use crate::default_float;
use crate::device::PyDevice;
use crate::dtype::PyDType;
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap, wrap_view};

crate::forward! {
    manual_seed(seed: u64) => random::seed(seed)?;
    set_rng_state(state: TensorArg) => random::set_state(&state)?;
    update(name: &str, x: &PyTensor, other: &Object<'_>) =>
        x.0.update_binary(named(BinaryOp::ALL, BinaryOp::name, name)?, x.source(other)?)?;
    promote(py: Python<'_>, a: DTypeArg, b: DTypeArg) -> Py<PyDType> => PyDType::of(py, a.promote(*b)?)?;
    broadcast_to(x: &PyTensor, shape: ShapeArg) -> PyTensor => wrap_view(x.0.broadcast_to(&shape.0))?;
}

crate::tensor_functions! {
    #[pyo3(signature = (shape, value, dtype, device = None))]
    full(shape: ShapeArg, value: NumberArg, dtype: DTypeArg, device: Option<&PyDevice>) =>
        Tensor::made_on(PyDevice::or_anywhere(device)?, &Op::Full { value: value.0, ty: shape.with_dtype(*dtype) });
    arange(count: SizeArg) => Tensor::arange(count.0);
    #[pyo3(signature = (shape, dtype, device = None, stream = None))]
    uniform(shape: ShapeArg, dtype: DTypeArg, device: Option<&PyDevice>, stream: Option<&PyTensor>) =>
        draw(Distribution::Uniform, shape.with_dtype(*dtype), device, stream);
    #[pyo3(signature = (shape, dtype, device = None, stream = None))]
    normal(shape: ShapeArg, dtype: DTypeArg, device: Option<&PyDevice>, stream: Option<&PyTensor>) =>
        draw(Distribution::Normal, shape.with_dtype(*dtype), device, stream);
    integers(shape: ShapeArg, low: Int, high: Int, device: &PyDevice, stream: Option<&PyTensor>) =>
        draw(Distribution::Integer { low: *low, high: *high }, shape.with_dtype(DType::I64), Some(device), stream);
    get_rng_state() => random::state();
    unary(name: &str, x: TensorArg) => default_float::unary(named(UnaryOp::ALL, UnaryOp::name, name)?, &x);
    astype(x: TensorArg, dtype: DTypeArg) => x.astype(*dtype).and_then(|converted| converted.unshared());
    copy(x: TensorArg) => x.copy();
    concat(parts: Vec<TensorArg>, axis: Int) => ops::concat(&tensors(parts), *axis);
    take(x: TensorArg, indices: TensorArg, axis: Int) => x.take(&indices, x.axis(*axis)?);
    take_along_axis(x: TensorArg, indices: TensorArg, axis: Int) => x.take_along_axis(&indices, x.axis(*axis)?);
    check_indices(indices: TensorArg, size: SizeArg) => indices.check_indices(size.0, false);
    require(x: TensorArg, condition: TensorArg, message: &str) => x.require(&condition, message);
    arg_reduce(name: &str, x: TensorArg, axis: Int, keepdims: Flag) =>
        x.arg_reduce(named(Extreme::ALL, Extreme::name, name)?, x.axis(*axis)?, *keepdims);
    scan(name: &str, x: TensorArg, axis: Int) => x.scan(reduction(name)?, x.axis(*axis)?);
    argsort(x: TensorArg, axis: Int, descending: Flag) => x.argsort(x.axis(*axis)?, *descending);
    searchsorted(ordered: TensorArg, values: &Object<'_>, right: bool) =>
        ordered.search_sorted(operand(values, Some(ordered.dtype()))?, right);
    matmul(a: TensorArg, b: TensorArg) => a.matmul(&b);
}

/// `stream` is the state of a generator, or else the process's stream is used.
fn draw(
    distribution: Distribution,
    ty: TensorType,
    device: Option<&PyDevice>,
    stream: Option<&PyTensor>,
) -> pelton_ir::Result<Tensor> {
    let stream = if let Some(state) = stream { &state.0 } else { random::stream()? };
    random::draw_from(stream, distribution, ty, PyDevice::or_anywhere(device)?)
}

fn named<T: Copy>(all: &[T], name_of: impl Fn(T) -> &'static str, name: &str) -> Result<T> {
    match all.iter().find(|&&op| name_of(op) == name) {
        Some(&op) => Ok(op),
        None => raise!(Value, "there is no operation {name:?}"),
    }
}

/// Stacks the samples of a batch, or gives None unless they have one type, are on the host and are not on the tape.
#[pyfunction]
pub fn stack_samples(samples: Vec<TensorArg>) -> Result<Option<PyTensor>> {
    let samples = tensors(samples);
    let is_plain = |x: &Tensor| x.ty() == samples[0].ty() && x.device().is_host() && !x.requires_grad();
    if samples.is_empty() || trace::is_active() || !samples.iter().all(is_plain) {
        return Ok(None);
    }
    let (dtype, shape) = (samples[0].dtype(), samples[0].shape().spliced(0..0, &[samples.len().into()]));
    if shape.len() > 1 {
        return wrap(ops::concat(&samples, 0)?.reshape(shape)).map(Some);
    }
    // Reading a label is several times quicker than giving it an axis to be joined along.
    let mut bytes = vec![0; samples.len() * dtype.bytes()];
    samples.iter().zip(bytes.chunks_mut(dtype.bytes())).try_for_each(|(label, own)| label.read_into(own))?;
    wrap(Tensor::from_bytes(TensorType::new(dtype, shape), &bytes)).map(Some)
}

#[pyfunction]
pub fn binary(name: &str, a: &Object<'_>, b: &Object<'_>) -> Result<PyTensor> {
    let (a, b) = operands(a, b)?;
    wrap(match CompareOp::ALL.iter().find(|op| op.name() == name) {
        Some(&op) => ops::compare(op, a, b),
        None => default_float::binary(named(BinaryOp::ALL, BinaryOp::name, name)?, a, b),
    })
}

#[pyfunction(name = "where")]
pub fn select(condition: TensorArg, if_true: &Object<'_>, if_false: &Object<'_>) -> Result<PyTensor> {
    let (if_true, if_false) = operands(if_true, if_false)?;
    wrap(condition.select(default_float::leading(if_true, &if_false, false)?, if_false))
}

#[pyfunction]
pub fn permute_dims(x: &PyTensor, order: Ints) -> Result<PyTensor> {
    let order = x.0.peek(|x| order.iter().map(|&axis| x.axis(axis)).collect::<pelton_ir::Result<Vec<_>>>())?;
    wrap_view(x.0.permute(&order))
}

#[pyfunction]
pub fn put_along_axis(x: TensorArg, indices: TensorArg, values: &Object<'_>, axis: Int, add: bool) -> Result<PyTensor> {
    let combine = if add { Combine::Add } else { Combine::Replace };
    wrap(x.put_along_axis(&indices, operand(values, Some(x.dtype()))?, x.axis(*axis)?, combine))
}

fn reduction(name: &str) -> Result<Reduction> {
    named(Reduction::ALL, Reduction::name, name)
}

#[pyfunction]
pub fn reduce(name: &str, x: TensorArg, axes: Option<Ints>, keepdims: Flag) -> Result<PyTensor> {
    let axes =
        axes.map_or_else(|| Ok(Axes::all(x.rank())), |axes| x.axes(&axes)).map_err(|error| error.within(name))?;
    wrap(if name == "mean" { x.mean(axes, *keepdims) } else { x.reduce(reduction(name)?, axes, *keepdims) })
}
