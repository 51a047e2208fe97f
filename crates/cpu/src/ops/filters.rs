//! A convolution's weights: the method that suits them, and their packed form for each method.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use pelton_gemm::formats::Pair;
use pelton_gemm::{Float, WeightFormat};
use pelton_ir::{Convolution, DType, Result, Sliding};
use pelton_kernels::conv::winograd::Winograd;
use pelton_kernels::conv::{self, Axis, Geometry, Weights, integer};
use pelton_kernels::float16;
use pelton_runtime::memory::{OutOfMemory, Scratch};

use crate::layout::Layout;
use crate::packings::{PackedForm, Role};
use crate::view::{View, out_of_memory};

/// How a convolution is computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The direct sum, in float32 or float64.
    Floats,
    /// The direct sum, by the bfloat16 dot product.
    Pairs,
    /// The direct sum, in int32.
    Bytes,
    Winograd(Winograd),
}

impl Method {
    /// The fastest for weights of this dtype.
    pub fn of(geometry: &Geometry, is_backward: bool, dtype: DType) -> Self {
        let winograd = Winograd::choose(geometry, is_backward).filter(|_| dtype.widened() == DType::F32);
        let suits_pairs = dtype == DType::BF16 && Pair::is_faster() && !geometry.is_depthwise();
        match winograd {
            _ if dtype == DType::I8 => Self::Bytes,
            Some(method) if !suits_pairs => Self::Winograd(method),
            _ if suits_pairs => Self::Pairs,
            _ => Self::Floats,
        }
    }
}

pub(super) struct Filters<'a> {
    conv: &'a Convolution,
    pub is_backward: bool,
    pub geometry: Geometry,
    weight: &'a View,
}

impl<'a> Filters<'a> {
    pub fn new(conv: &'a Convolution, is_backward: bool, weight: &'a View, source: &[usize], target: &[usize]) -> Self {
        let (x, y) = if is_backward { (target, source) } else { (source, target) };
        Self { conv, is_backward, geometry: geometry(conv, x, &weight.dims, y), weight }
    }

    pub fn method(&self) -> Method {
        Method::of(&self.geometry, self.is_backward, self.weight.dtype)
    }

    /// Makes the packed form that its method will ask for, if that is one to keep.
    pub fn prepare(&self) {
        match self.method() {
            _ if !self.is_worth_keeping() => {}
            Method::Floats => with_real!(self.weight.dtype.widened(), T => drop(self.floats::<T>())),
            Method::Pairs => drop(self.pairs()),
            Method::Bytes => drop(self.bytes()),
            Method::Winograd(method) => drop(self.points(method)),
        }
    }

    pub fn floats<T: Float>(&self) -> Result<Arc<Scratch<T>>> {
        self.packed_wide(self.role(T::NAME), |weights| conv::pack(&self.geometry, self.is_backward, weights))
    }

    pub fn pairs(&self) -> Result<Arc<Scratch<Pair>>> {
        self.packed(self.role(Pair::NAME), |data| {
            conv::pack_narrow::<bf16, _>(&self.geometry, self.is_backward, weights(self.weight, data))
        })
    }

    pub fn bytes(&self) -> Result<Arc<integer::Packed>> {
        self.packed(self.role(DType::I8.name()), |data| {
            integer::Packed::new(&self.geometry, weights(self.weight, data))
        })
    }

    pub fn points(&self, method: Winograd) -> Result<Arc<Scratch<f32>>> {
        let role = Role::Points { method, is_backward: self.is_backward };
        self.packed_wide(role, |weights| method.pack(&self.geometry, self.is_backward, weights))
    }

    fn role(&self, format: &'static str) -> Role {
        Role::Filters { conv: self.conv.clone(), is_backward: self.is_backward, format }
    }

    /// As [`Self::packed`], but half precision is widened first.
    fn packed_wide<T: Float>(
        &self,
        role: Role,
        pack: impl Fn(Weights<T>) -> Result<Scratch<T>, OutOfMemory>,
    ) -> Result<Arc<Scratch<T>>> {
        let weight = self.weight;
        if weight.dtype.is_half() {
            self.packed(role, |halves| pack(weights(weight, cast_slice(&widened(halves, weight.dtype)?))))
        } else {
            self.packed(role, |data| pack(weights(weight, data)))
        }
    }

    /// What `pack` makes of the weights. That is kept for the next call, if it saves time or memory.
    fn packed<T: Pod, P: PackedForm>(
        &self,
        role: Role,
        pack: impl Fn(&[T]) -> Result<P, OutOfMemory>,
    ) -> Result<Arc<P>> {
        let kept = self.is_worth_keeping().then(|| self.weight.packed(role, &pack)).flatten();
        kept.map_or_else(|| pack(self.weight.data()).map(Arc::new).map_err(out_of_memory), Ok)
    }

    fn is_worth_keeping(&self) -> bool {
        // Narrow weights are regrouped before they are packed, which is slow beside their fast tiles.
        let is_narrow = matches!(self.weight.dtype, DType::I8 | DType::BF16);
        self.geometry.gains_from_packing()
            || (is_narrow || self.weight.is_replaced_by_packing()) && self.weight.len() > 0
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

/// Kernels see three spatial axes, of which the leading ones may be missing.
pub(super) fn spatial_axes(slidings: &[Sliding], x: &[usize], kernel: &[usize], y: &[usize]) -> [Axis; 3] {
    let mut axes = [Axis::UNIT; 3];
    for ((axis, sliding), at) in axes[3 - slidings.len()..].iter_mut().zip(slidings).zip(2..) {
        *axis = Axis {
            input: x[at],
            output: y[at],
            kernel: kernel[at - 2],
            stride: sliding.stride,
            dilation: sliding.dilation,
            padding: sliding.pad_before,
        };
    }
    axes
}

pub(super) fn geometry(conv: &Convolution, x: &[usize], weight: &[usize], y: &[usize]) -> Geometry {
    let axes = spatial_axes(&conv.axes, x, &weight[2..], y);
    Geometry { batch: x[0], groups: conv.groups, group_inputs: weight[1], group_outputs: weight[0] / conv.groups, axes }
}

fn weights<'a, T>(layout: &Layout, data: &'a [T]) -> Weights<'a, T> {
    let (channels, space) = layout.strides.split_at(2);
    let mut strides = [channels[0], channels[1], 0, 0, 0];
    strides[5 - space.len()..].copy_from_slice(space);
    Weights { data, strides }
}
