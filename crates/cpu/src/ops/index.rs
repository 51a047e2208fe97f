//! Gathers, scatters, and the check of their indices.

use std::borrow::Cow;

use pelton_ir::{Combine, DType, Op, Result, TensorType, bail};
use pelton_kernels::grid::Axis;
use pelton_kernels::index::{self as kernels, Scatter};
use pelton_kernels::number::Number;
use pelton_kernels::reduce::Element;

use crate::layout::{Dims, Layout, dims_of};
use crate::map::Map;
use crate::view::{Operand, Output, View};

/// A scatter moves its operand into the indices' memory order if it updates one element in so many, or more.
const WORTH_REORDERING: usize = 16;

pub(super) fn check_index(map: Map<'_>, len: usize, from_end_if_negative: bool) -> Result<View> {
    check(&map.inputs[0], len, from_end_if_negative)?;
    map.slices(|indices: &[i64], out: &mut [i64]| {
        out.iter_mut().zip(indices).for_each(|(out, &index)| *out = if index < 0 { index + len as i64 } else { index });
    })
}

pub(crate) fn check(indices: &View, len: usize, from_end_if_negative: bool) -> Result<()> {
    let allowed = if from_end_if_negative { -(len as i64) } else { 0 }..len as i64;
    let outside = if indices.is_dense() {
        kernels::first_outside(indices.data(), allowed)
    } else {
        kernels::first_outside(indices.distinct().dense_in(indices.memory_order().into_iter())?.data(), allowed)
    };
    match outside {
        Some(index) => bail!(Index, "index {index} is out of range for size {len}"),
        None => Ok(()),
    }
}

/// The memory order of the indices if each position of `dims` has its own.
fn order_of_full(indices: &View, dims: &[usize]) -> Option<Dims> {
    (*indices.dims == *dims && !indices.repeats_elements()).then(|| indices.memory_order())
}

/// The dims of `x`, with the indexed axes as one.
fn merged_dims(x: &Layout, indices: &View, axis: usize) -> Dims {
    let axes = Op::indexed_axes(axis, x.rank(), indices.rank());
    let len = x.dims[axes.clone()].iter().product();
    x.dims[..axis].iter().chain([&len]).chain(&x.dims[axes.end..]).copied().collect()
}

/// A layout with one indexed axis, and the checked indices for it. Where strides cannot merge the axes, that axis steps
/// through all the memory that they span.
fn along_one_axis<'a>(x: &Layout, indices: &'a View, axis: usize) -> Result<(Layout, Cow<'a, View>)> {
    let mut dims = merged_dims(x, indices, axis);
    if let Some(layout) = if x.rank() == indices.rank() { Some(x.clone()) } else { x.reshaped(&dims) } {
        return Ok((layout, Cow::Borrowed(indices)));
    }
    let axes = Op::indexed_axes(axis, x.rank(), indices.rank());
    let mut inner: Vec<_> =
        axes.clone().rev().map(|at| (x.dims[at], x.strides[at])).filter(|&(len, _)| len > 1).collect();
    let unit = inner.iter().fold(0, |unit, &(_, stride)| greatest_common_divisor(unit, stride)).max(1);
    inner.iter_mut().for_each(|(_, stride)| *stride /= unit);
    let steps_to = |mut position: usize| {
        let along = |&(len, stride): &(usize, usize)| {
            let steps = position % len * stride;
            position /= len;
            steps
        };
        inner.iter().map(along).sum::<usize>()
    };
    let (given, count) = (indices.row_major()?, dims[axis]);
    let mut steps = Output::row_major(DType::I64, given.dims.clone())?;
    for (steps, &index) in steps.data_mut::<i64>().iter_mut().zip(given.data::<i64>()) {
        *steps = steps_to(if index < 0 { index + count as i64 } else { index } as usize) as i64;
    }
    dims[axis] = steps_to(count.saturating_sub(1)) + 1;
    let strides = x.strides[..axis].iter().chain([&unit]).chain(&x.strides[axes.end..]).copied().collect();
    Ok((Layout { dims, strides, offset: x.offset }, Cow::Owned(steps.finish())))
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

pub(super) fn gather(source: &View, indices: &View, axis: usize, result: &TensorType) -> Result<View> {
    check(indices, merged_dims(source, indices, axis)[axis], true)?;
    let (x, indices) = &along_one_axis(source, indices, axis)?;
    let dims = dims_of(&result.shape);
    let order = order_of_full(indices, &dims).unwrap_or_else(|| {
        // Merged axes lie where the outermost of them does.
        let mut outline = x.clone();
        let strides = &source.strides[Op::indexed_axes(axis, source.rank(), indices.rank())];
        outline.strides[axis] = strides.iter().copied().max().unwrap_or(0);
        outline.memory_order()
    });
    let (mut x_strides, index_strides) = (x.broadcast_to(&dims).strides, indices.broadcast_to(&dims).strides);
    let indexed = Axis { len: x.dims[axis], strides: [std::mem::take(&mut x_strides[axis])] };
    let grid = order.iter().map(|&at| Axis { len: dims[at], strides: [x_strides[at], index_strides[at]] }).collect();
    let mut output = Output::dense(source.dtype, dims, order.into_iter())?;
    with_bits!(source.dtype, T => kernels::gather::<T>(source.data(), indexed, indices.data(), &grid, output.data_mut()));
    Ok(output.finish())
}

pub(super) fn scatter(x: Operand<'_>, indices: &View, updates: &View, axis: usize, combine: Combine) -> Result<View> {
    let mut dims = merged_dims(&x, indices, axis);
    check(indices, dims[axis], true)?;
    dims[axis] = indices.dims[axis];
    // So the gradient of max pooling stays channels-last, wherever its zeros came from.
    let order = order_of_full(indices, &dims).filter(|_| x.rank() == dims.len()).filter(|order| {
        x.repeats_elements() || (indices.len() >= x.len() / WORTH_REORDERING && !x.is_dense_in(order.iter().copied()))
    });
    let mut output = order.map_or_else(|| x.into_output(), |order| x.copied_in(order.into_iter()))?;
    let (operands, space) = ([indices, updates], (&dims[..], axis));
    match combine {
        Combine::Replace => with_bits!(x.dtype, T => scatter_into(&mut output, operands, space, |_, update: T| update)),
        Combine::Add if x.dtype == DType::Bool => scatter_into(&mut output, operands, space, u8::larger),
        Combine::Add => with_wrapping!(x.dtype, T => scatter_into(&mut output, operands, space, T::plus)),
    }?;
    Ok(output.finish())
}

/// Runs the kernel of a scatter along `axis`. The indices and the updates broadcast to `dims`.
fn scatter_into<T: Element>(
    output: &mut Output,
    [indices, updates]: [&View; 2],
    (dims, axis): (&[usize], usize),
    combine: impl Fn(T, T) -> T + Sync,
) -> Result<()> {
    let (target, indices) = &along_one_axis(output, indices, axis)?;
    let mut strides = [target.strides.clone(), indices.broadcast_to(dims).strides, updates.broadcast_to(dims).strides];
    let indexed = Axis { len: target.dims[axis], strides: [std::mem::take(&mut strides[0][axis])] };
    let walk = |at: usize| Axis { len: dims[at], strides: strides.each_ref().map(|strides| strides[at]) };
    let across = target.memory_order().into_iter().filter(|&at| at != axis).map(walk).collect();
    let scatter = Scatter { indices: indices.data(), updates: updates.data(), indexed, along: walk(axis), across };
    // SAFETY: an output is dense, so its positions have elements of their own.
    unsafe { scatter.apply(output.data_mut(), combine) };
    Ok(())
}

/// The result is laid out like the bytes.
pub(super) fn look_up(bytes: &View, table: &View) -> Result<View> {
    let (order, table) = (bytes.memory_order(), table.row_major()?);
    let mut out = Output::dense(table.dtype, bytes.dims.clone(), order.iter().copied())?;
    let entries = table.data().try_into().expect("the shape rule has counted the entries");
    pelton_kernels::look_up::look_up(bytes.dense_in(order.iter().copied())?.data(), entries, out.data_mut());
    Ok(out.finish())
}
