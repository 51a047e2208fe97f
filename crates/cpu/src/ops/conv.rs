//! Convolution and its two adjoints. As a rule, activations go in and come out channels-last.

use std::sync::Arc;

use bytemuck::cast_slice;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use pelton_gemm::{Epilogue, Extras, Float};
use pelton_ir::{Convolution, DType, Result, Shape, Sliding, TensorType};
use pelton_kernels::conv::winograd::{self, Winograd};
use pelton_kernels::conv::{self, Axis, Geometry, Weights};
use pelton_kernels::float16;
use pelton_runtime::memory::{OutOfMemory, Scratch, unplanned};

use super::cast;
use crate::layout::{Dims, Layout, dims_of};
use crate::packings::Role;
use crate::view::{Operand, Output, View, out_of_memory};

/// Computes the convolution, or its transpose if `is_backward`. The result of half-precision operands is float32.
pub(super) fn convolve(
    conv: &Convolution,
    is_backward: bool,
    inputs: &[Operand<'_>],
    result: &TensorType,
    epilogue: Option<Epilogue>,
) -> Result<View> {
    let (source, weight) = (&cast::converted(&inputs[0], result.dtype)?, &inputs[1]);
    if !is_backward && epilogue.is_none() && is_narrowing_of_planes(conv, source, weight, result) {
        return by_planes(conv.groups, source, weight, result);
    }
    let (source, mut target) = (channels_last(source)?, new_activation(result)?);
    let filters = Filters::new(conv, is_backward, weight, &source, &target);
    let geometry = &filters.geometry;
    let Some(method) = filters.winograd() else {
        with_real!(result.dtype, T => {
            let (source, target) = (source.data::<T>(), target.data_mut());
            filters.sum(epilogue, |weights, extras| {
                conv::convolve(geometry, is_backward, source, weights, extras, target)
            })?;
        });
        return Ok(target.finish());
    };
    let packed = match filters.kept_points(method) {
        Some(packed) => packed,
        None => {
            let weight = cast::converted(weight, DType::F32)?;
            Arc::new(method.pack(geometry, is_backward, weights(&weight, weight.data())).map_err(out_of_memory)?)
        }
    };
    let remainder = method.convolve((geometry, is_backward), [source.data(), &packed], epilogue, target.data_mut());
    let remainder = remainder.map_err(out_of_memory)?;
    if !remainder.is_empty() {
        // The remainder's scratch space depends on the data, and would spoil a program's plan of memory.
        unplanned(|| {
            filters.sum(epilogue, |weights, extras| remainder.sum(source.data(), weights, extras, target.data_mut()))
        })?;
    }
    Ok(target.finish())
}

/// Makes the packed form of the filters that [`convolve`] will ask for, given the sizes of its source and its target.
pub(super) fn pack_filters(conv: &Convolution, is_backward: bool, weight: &View, source: Dims, target: Dims) {
    let filters = Filters::new(conv, is_backward, weight, &Layout::row_major(source), &Layout::row_major(target));
    match filters.winograd() {
        Some(method) => drop(filters.kept_points(method)),
        None => with_real!(weight.dtype.widened(), T => drop(filters.kept_direct::<T>())),
    }
}

/// The weights of one convolution, and their packed forms.
struct Filters<'a> {
    conv: &'a Convolution,
    is_backward: bool,
    geometry: Geometry,
    weight: &'a View,
}

impl<'a> Filters<'a> {
    fn new(conv: &'a Convolution, is_backward: bool, weight: &'a View, source: &Layout, target: &Layout) -> Self {
        let (x, y) = if is_backward { (target, source) } else { (source, target) };
        Self { conv, is_backward, geometry: geometry(conv, x, weight, y), weight }
    }

    fn winograd(&self) -> Option<Winograd> {
        Winograd::choose(&self.geometry, self.is_backward).filter(|_| self.weight.dtype.widened() == DType::F32)
    }

    /// Runs a kernel of the direct sum with the weights, in their packed form if that is kept.
    fn sum<T: Float>(
        &self,
        epilogue: Option<Epilogue>,
        kernel: impl FnOnce(Weights<T>, Extras<T>) -> Result<(), OutOfMemory>,
    ) -> Result<()> {
        let outcome = if let Some(packed) = self.kept_direct::<T>() {
            kernel(weights(self.weight, &[]), Extras { bias: None, packed: Some(&packed), epilogue })
        } else {
            let weight = cast::converted(self.weight, self.weight.dtype.widened())?;
            kernel(weights(&weight, weight.data()), Extras { bias: None, packed: None, epilogue })
        };
        outcome.map_err(out_of_memory)
    }

    fn kept_direct<T: Float>(&self) -> Option<Arc<Scratch<T>>> {
        let role = Role::Filters { conv: self.conv.clone(), is_backward: self.is_backward };
        self.kept(role, |weights| conv::pack(&self.geometry, self.is_backward, weights))
    }

    fn kept_points(&self, method: Winograd) -> Option<Arc<Scratch<f32>>> {
        let role = Role::Points { method, is_backward: self.is_backward };
        self.kept(role, |weights| method.pack(&self.geometry, self.is_backward, weights))
    }

    /// What `pack` makes of the weights, if keeping that saves time or memory. Half precision is widened first.
    fn kept<T: Float>(
        &self,
        role: Role,
        pack: impl FnOnce(Weights<T>) -> Result<Scratch<T>, OutOfMemory>,
    ) -> Option<Arc<Scratch<T>>> {
        let weight = self.weight;
        if !(self.geometry.gains_from_packing() || weight.is_replaced_by_packing() && weight.len() > 0) {
            None
        } else if weight.dtype.is_half() {
            weight.packed(role, |halves| pack(weights(weight, cast_slice(&widened(halves, weight.dtype)?))))
        } else {
            weight.packed(role, |data| pack(weights(weight, data)))
        }
    }
}

fn widened(halves: &[u16], dtype: DType) -> Result<Scratch<f32>, OutOfMemory> {
    let mut wide = Scratch::new(halves.len())?;
    match dtype {
        DType::F16 => float16::widen(cast_slice(halves), &mut wide),
        _ => cast_slice::<_, bf16>(halves).convert_to_f32_slice(&mut wide),
    }
    Ok(wide)
}

/// Whether the convolution is pointwise, and making its channels-first input channels-last would cost more than doing
/// that to its result later.
fn is_narrowing_of_planes(conv: &Convolution, x: &View, weight: &View, result: &TensorType) -> bool {
    let is_plain = |axis: &Sliding| (axis.stride, axis.pad_before, axis.pad_after) == (1, 0, 0);
    let is_pointwise = weight.dims[2..].iter().all(|&len| len == 1) && conv.axes.iter().all(is_plain);
    let is_channels_first = x.is_row_major() && !x.is_dense_in(Layout::channels_last(x.rank()));
    is_pointwise && is_channels_first && result.known_elements() < x.len()
}

/// Computes a pointwise convolution as one matrix product for each image and group. The result is channels-first.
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
