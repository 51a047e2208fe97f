//! Gathers, scatters, and the check of their indices.

use pelton_ir::{Combine, DType, Result, TensorType, bail};
use pelton_kernels::grid::Axis;
use pelton_kernels::index::{self as kernels, Scatter};
use pelton_kernels::number::Number;
use pelton_kernels::reduce::Element;

use crate::layout::{Dims, dims_of};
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

pub(super) fn gather(x: &View, indices: &View, axis: usize, result: &TensorType) -> Result<View> {
    check(indices, x.dims[axis], true)?;
    let dims = dims_of(&result.shape);
    let order = order_of_full(indices, &dims).unwrap_or_else(|| x.memory_order());
    let (mut x_strides, index_strides) = (x.broadcast_to(&dims).strides, indices.broadcast_to(&dims).strides);
    let indexed = Axis { len: x.dims[axis], strides: [std::mem::take(&mut x_strides[axis])] };
    let grid = order.iter().map(|&at| Axis { len: dims[at], strides: [x_strides[at], index_strides[at]] }).collect();
    let mut output = Output::dense(x.dtype, dims, order.into_iter())?;
    with_bits!(x.dtype, T => kernels::gather::<T>(x.data(), indexed, indices.data(), &grid, output.data_mut()));
    Ok(output.finish())
}

pub(super) fn scatter(x: Operand<'_>, indices: &View, updates: &View, axis: usize, combine: Combine) -> Result<View> {
    check(indices, x.dims[axis], true)?;
    let mut dims = x.dims.clone();
    dims[axis] = indices.dims[axis];
    // So the gradient of max pooling stays channels-last, wherever its zeros came from.
    let order = order_of_full(indices, &dims).filter(|order| {
        x.repeats_elements() || (indices.len() >= x.len() / WORTH_REORDERING && !x.is_dense_in(order.iter().copied()))
    });
    let mut output = order.map_or_else(|| x.into_output(), |order| x.copied_in(order.into_iter()))?;
    let launch = Launch { output: &mut output, indices, updates, axis, dims: &dims };
    match combine {
        Combine::Replace => with_bits!(x.dtype, T => launch.run(|_, update: T| update)),
        Combine::Add if x.dtype == DType::Bool => launch.run(u8::larger),
        Combine::Add => with_wrapping!(x.dtype, T => launch.run(T::plus)),
    }
    Ok(output.finish())
}

struct Launch<'a> {
    output: &'a mut Output,
    indices: &'a View,
    updates: &'a View,
    axis: usize,
    /// What the indices and the updates broadcast to.
    dims: &'a [usize],
}

impl Launch<'_> {
    fn run<T: Element>(self, combine: impl Fn(T, T) -> T + Sync) {
        let Self { output, indices, updates, axis, dims } = self;
        let mut strides =
            [output.strides.clone(), indices.broadcast_to(dims).strides, updates.broadcast_to(dims).strides];
        let indexed = Axis { len: output.dims[axis], strides: [std::mem::take(&mut strides[0][axis])] };
        let walk = |at: usize| Axis { len: dims[at], strides: strides.each_ref().map(|strides| strides[at]) };
        let across = output.memory_order().into_iter().filter(|&at| at != axis).map(walk).collect();
        let scatter = Scatter { indices: indices.data(), updates: updates.data(), indexed, along: walk(axis), across };
        // SAFETY: an output is dense, so its positions have elements of their own.
        unsafe { scatter.apply(output.data_mut(), combine) }
    }
}
