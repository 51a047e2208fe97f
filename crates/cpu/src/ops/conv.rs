//! Convolution and its two adjoints. As a rule, activations go in and come out channels-last.

use std::sync::Arc;

use bytemuck::Pod;
use pelton_gemm::{Epilogue, Extras, Float};
use pelton_ir::{Convolution, DType, Result, Shape, Sliding, TensorType};
use pelton_kernels::conv::winograd::{self, Winograd};
use pelton_kernels::conv::{self, Axis, Geometry, Weights};
use pelton_runtime::memory::{OutOfMemory, unplanned};

use crate::layout::{Layout, dims_of};
use crate::packings::Role;
use crate::view::{Operand, Output, View, out_of_memory};

/// The convolution, or its transpose if `is_backward`.
pub(super) fn convolve(
    conv: &Convolution,
    is_backward: bool,
    inputs: &[Operand<'_>],
    result: &TensorType,
    epilogue: Option<Epilogue>,
) -> Result<View> {
    if !is_backward && epilogue.is_none() && is_narrowing_of_planes(conv, &inputs[0], &inputs[1], result) {
        return by_planes(conv.groups, &inputs[0], &inputs[1], result);
    }
    let (source, weight, mut target) = (channels_last(&inputs[0])?, &inputs[1], new_activation(result)?);
    let (x, y): (&Layout, &Layout) = if is_backward { (&target, &source) } else { (&source, &target) };
    let geometry = &geometry(conv, x, weight, y);
    let gains = geometry.gains_from_packing() || (weight.is_mapped() && weight.len() > 0);
    let filters = Filters { conv, is_backward, geometry, weight, gains };
    let Some(method) = Winograd::choose(geometry, is_backward).filter(|_| result.dtype == DType::F32) else {
        with_real!(result.dtype, T => {
            let kernel = if is_backward { conv::input_gradient::<T> } else { conv::forward::<T> };
            filters.sum(epilogue, |weights, extras| kernel(geometry, source.data(), weights, extras, target.data_mut()))?;
        });
        return Ok(target.finish());
    };
    let pack = |data: &[f32]| method.pack(geometry, is_backward, weights(weight, data));
    let kept = if gains { weight.packed(Role::Points { method, is_backward }, pack) } else { None };
    let packed = kept.map_or_else(|| pack(weight.data()).map(Arc::new), Ok).map_err(out_of_memory)?;
    let remainder = method.convolve((geometry, is_backward), [source.data(), &packed], epilogue, target.data_mut());
    let remainder = remainder.map_err(out_of_memory)?;
    if !remainder.is_empty() {
        // Its scratch space depends on the data, and would spoil a program's plan of memory.
        unplanned(|| {
            filters.sum(epilogue, |weights, extras| remainder.sum(source.data(), weights, extras, target.data_mut()))
        })?;
    }
    Ok(target.finish())
}

/// The weights of a direct sum.
struct Filters<'a> {
    conv: &'a Convolution,
    is_backward: bool,
    geometry: &'a Geometry,
    weight: &'a View,
    /// Whether keeping them packed saves time or memory.
    gains: bool,
}

impl Filters<'_> {
    /// Runs a kernel with them, in their packed form if that is kept.
    fn sum<T: Float + Pod>(
        &self,
        epilogue: Option<Epilogue>,
        kernel: impl FnOnce(Weights<T>, Extras<T>) -> Result<(), OutOfMemory>,
    ) -> Result<()> {
        let &Self { conv, is_backward, geometry, weight, gains } = self;
        let pack = |data: &[T]| conv::pack(geometry, is_backward, weights(weight, data));
        let packed = if gains { weight.packed(Role::Filters { conv: conv.clone(), is_backward }, pack) } else { None };
        let weights = weights(weight, if packed.is_some() { &[] } else { weight.data() });
        let extras = Extras { bias: None, packed: packed.as_ref().map(|packed| &packed[..]), epilogue };
        kernel(weights, extras).map_err(out_of_memory)
    }
}

/// Whether it is pointwise, and turning its channels-first input would cost more than turning its result later.
fn is_narrowing_of_planes(conv: &Convolution, x: &View, weight: &View, result: &TensorType) -> bool {
    let is_plain = |axis: &Sliding| (axis.stride, axis.pad_before, axis.pad_after) == (1, 0, 0);
    let is_pointwise = weight.dims[2..].iter().all(|&len| len == 1) && conv.axes.iter().all(is_plain);
    let is_channels_first = x.is_row_major() && !x.is_dense_in(Layout::channels_last(x.rank()));
    is_pointwise && is_channels_first && result.known_elements() < x.len()
}

/// As one product for each image and group. The result is channels-first.
fn by_planes(groups: usize, x: &View, weight: &View, result: &TensorType) -> Result<View> {
    let (batch, plane, outputs, inputs) =
        (x.dims[0], x.dims[2..].iter().product(), weight.dims[0] / groups, weight.dims[1]);
    let (left, right) = (weight.reshape(&[groups, outputs, inputs])?, x.reshape(&[batch, groups, inputs, plane])?);
    let ty = TensorType::new(result.dtype, [batch, groups, outputs, plane].into_iter().collect::<Shape>());
    super::matmul::matmul(&left, &right, &ty, None)?.reshape(&dims_of(&result.shape))
}

pub(super) fn weight_grad(conv: &Convolution, x: &View, y: &View, result: &TensorType) -> Result<View> {
    let (x, y) = (channels_last(x)?, channels_last(y)?);
    let mut weight = Output::of(result)?;
    let geometry = geometry(conv, &x, &weight, &y);
    match result.dtype {
        DType::F32 => winograd::weight_gradient(&geometry, x.data(), y.data(), weight.data_mut()),
        _ => conv::weight_gradient::<f64>(&geometry, x.data(), y.data(), weight.data_mut()),
    }
    .map_err(out_of_memory)?;
    Ok(weight.finish())
}

fn channels_last(view: &View) -> Result<View> {
    view.dense_in(Layout::channels_last(view.rank()))
}

fn new_activation(ty: &TensorType) -> Result<Output> {
    Output::dense(ty.dtype, dims_of(&ty.shape), Layout::channels_last(ty.rank()))
}

/// Kernels see three spatial axes, of which the leading ones may be missing.
pub(super) fn spatial_axes(slidings: &[Sliding], x: &Layout, kernel: &[usize], y: &Layout) -> [Axis; 3] {
    let mut axes = [Axis::UNIT; 3];
    for ((axis, sliding), at) in axes[3 - slidings.len()..].iter_mut().zip(slidings).zip(2..) {
        *axis = Axis {
            input: x.dims[at],
            output: y.dims[at],
            kernel: kernel[at - 2],
            stride: sliding.stride,
            dilation: sliding.dilation,
            padding: sliding.pad_before,
        };
    }
    axes
}

fn geometry(conv: &Convolution, x: &Layout, weight: &Layout, y: &Layout) -> Geometry {
    let axes = spatial_axes(&conv.axes, x, &weight.dims[2..], y);
    let (group_inputs, group_outputs) = (weight.dims[1], weight.dims[0] / conv.groups);
    Geometry { batch: x.dims[0], groups: conv.groups, group_inputs, group_outputs, axes }
}

fn weights<'a, T>(layout: &Layout, data: &'a [T]) -> Weights<'a, T> {
    let (channels, space) = layout.strides.split_at(2);
    let mut strides = [channels[0], channels[1], 0, 0, 0];
    strides[5 - space.len()..].copy_from_slice(space);
    Weights { data, strides }
}
