//! The primitives. Everything else in Pelton is composed of these.
//!
//! Operands of one operation share a dtype unless its description says otherwise: promotion happens above.

mod attention;
mod composite;
mod elementwise;
mod fused;
mod infer;
mod sparse;
mod window;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::attention::{AttentionOptions, Dropout, Mask};
pub use self::composite::{Activation, Composite, Norm};
pub use self::elementwise::{BinaryOp, CompareOp, UnaryOp};
pub use self::fused::{Fused, FusedStep};
pub use self::sparse::Compressed;
pub use self::window::{Convolution, Pooling, Sliding, Span, Window};
use crate::{Axes, Bindings, DType, Literal, Scalar, Shape, Size, TensorType};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extreme {
    Max,
    Min,
}

/// What an update does to the element that it lands on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Combine {
    Replace,
    Add,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distribution {
    /// Floats in `[0, 1)`.
    Uniform,
    /// Floats with mean 0 and variance 1.
    Normal,
    /// Floats that are `value` with the given probability, and otherwise 0.
    Bernoulli { probability: f64, value: f64 },
    /// int64 in `low..high`.
    Integer { low: i64, high: i64 },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    /// `()`: one value everywhere.
    Full {
        value: Scalar,
        ty: TensorType,
    },
    /// `()`: values that are part of a graph.
    Constant(Literal),
    /// `()`: the int64 numbers `0..len`.
    Iota {
        len: Size,
    },
    /// `(state)`: a pure function of the uint64 pair (key, offset) and each element's row-major position.
    Random {
        distribution: Distribution,
        ty: TensorType,
    },

    /// `(x)`
    Unary(UnaryOp),
    /// `(a, b)`, which broadcast.
    Binary(BinaryOp),
    /// `(a, b)`, which broadcast. Gives bool.
    Compare(CompareOp),
    /// `(condition: bool, if_true, if_false)`, which broadcast.
    Select,
    /// `(x)`: integers wrap, floats round to nearest, and a float becomes an integer by truncation, saturating.
    Cast(DType),
    /// `(x)`: the same values in row-major memory of their own.
    Copy,
    /// `(x, others...)`: `x`, unless one of the others has failed. In a graph it is a barrier: it is not computed
    /// before the others, and what follows from it is not merged with what follows from `x`.
    After,
    /// `(x, condition: bool)`: `x`, if the condition holds everywhere. Otherwise it fails with this message.
    Require(Arc<str>),

    /// `(x)`: the elements in row-major order, in another shape.
    Reshape(Shape),
    /// `(x)`: axis `i` of the result is axis `order[i]` of `x`.
    Permute(SmallVec<[usize; 4]>),
    /// `(x)`
    Broadcast(Shape),
    /// `(x)`
    Slice(Window),
    /// `(x, update)`: `x` with the update, which broadcasts, put into the window.
    SliceUpdate {
        window: Window,
        combine: Combine,
    },
    /// `(parts...)`
    Concat {
        axis: usize,
    },

    /// `(x)`: NaN wins every reduction. On bool, `Sum` and `Max` are "any", and `Prod` and `Min` are "all".
    Reduce {
        reduction: Reduction,
        axes: Axes,
        keep_dims: bool,
    },
    /// `(x)`: the int64 position of the first extreme or NaN. The axis stays, with size 1.
    ArgReduce {
        extreme: Extreme,
        axis: usize,
    },
    /// `(x)`: the running reduction, each element included.
    Scan {
        reduction: Reduction,
        axis: usize,
    },
    /// `(x)`: the int64 positions that sort stably, also when descending. NaN is the largest.
    ArgSort {
        axis: usize,
        descending: bool,
    },
    /// `(sorted, values)`: the int64 place of each value in a 1-d tensor, before or after its equals.
    SearchSorted {
        after_equals: bool,
    },
    /// `(mask: bool)`: the int64 row-major positions of the true elements, of which there must be `count`.
    Nonzero {
        count: Size,
    },

    /// `(indices: int64)`: the same indices in `0..len`. Fails on one out of range.
    CheckIndex {
        len: Size,
        from_end_if_negative: bool,
    },
    /// `(x, indices: int64)`: NumPy's `take_along_axis`. They broadcast along the other axes. A negative index counts
    /// from the end; one out of range fails. If the ranks differ, the [`Op::indexed_axes`] of `x` count as one.
    Gather {
        axis: usize,
    },
    /// `(x, indices: int64, updates)`: `x` with updates put where `Gather` would read, in order along the axis.
    /// Along the other axes the indices broadcast to `x`; the updates broadcast to what `Gather` would give.
    Scatter {
        axis: usize,
        combine: Combine,
    },

    /// `(a, b)`: products of the last two axes. The other axes broadcast.
    MatMul,
    /// `(a: uint8 or int8, b: uint8 or int8)`: as `MatMul`, but the products are summed in int32, which wraps.
    IntegerMatMul,
    /// `(x: (batch, in, space...), weight: (out, in / groups, kernel...))`: cross-correlation.
    Conv(Convolution),
    /// `(y: (batch, out, space...), weight)`: the adjoint of `Conv` in `x`, whose spatial sizes are `space`.
    ConvTranspose {
        conv: Convolution,
        space: Shape,
    },
    /// `(x, y)`: the adjoint of `Conv` in its weight, whose spatial sizes are `kernel`.
    ConvWeightGrad {
        conv: Convolution,
        kernel: Shape,
    },
    /// `(x: (batch, channels, space...))` gives the maxima and their int64 row-major positions in `space`.
    /// The first maximum or the last NaN of a window wins; a window of padding alone gives the lowest value at 0.
    MaxPool(Pooling),

    Composite(Composite),
    /// `(operands...)`: made by a provider's passes, never by a trace.
    Fused(Arc<Fused>),
}

impl Op {
    /// The name that errors and graph text use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Full { .. } => "full",
            Self::Constant(_) => "constant",
            Self::Iota { .. } => "arange",
            Self::Random { .. } => "random",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "where",
            Self::Cast(_) => "astype",
            Self::Copy => "copy",
            Self::After => "after",
            Self::Require(_) => "require",
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute_dims",
            Self::Broadcast(_) => "broadcast_to",
            Self::Slice(_) => "slice",
            Self::SliceUpdate { .. } => "assign",
            Self::Concat { .. } => "concat",
            Self::Reduce { reduction: Reduction::Sum, .. } => "sum",
            Self::Reduce { reduction: Reduction::Prod, .. } => "prod",
            Self::Reduce { reduction: Reduction::Max, .. } => "max",
            Self::Reduce { reduction: Reduction::Min, .. } => "min",
            Self::ArgReduce { extreme: Extreme::Max, .. } => "argmax",
            Self::ArgReduce { extreme: Extreme::Min, .. } => "argmin",
            Self::Scan { .. } => "cumulate",
            Self::ArgSort { .. } => "argsort",
            Self::SearchSorted { .. } => "searchsorted",
            Self::Nonzero { .. } => "nonzero",
            Self::CheckIndex { .. } => "index",
            Self::Gather { .. } => "take",
            Self::Scatter { .. } => "scatter",
            Self::MatMul => "matmul",
            Self::IntegerMatMul => "integer_matmul",
            Self::Conv(_) => "conv",
            Self::ConvTranspose { .. } => "conv_transpose",
            Self::ConvWeightGrad { .. } => "conv_weight_grad",
            Self::MaxPool(_) => "max_pool",
            Self::Composite(composite) => composite.name(),
            Self::Fused(_) => "fused",
        }
    }

    /// The axes of its operand in which a gather or scatter finds row-major positions: as many as make the ranks equal.
    #[inline]
    pub fn indexed_axes(axis: usize, rank: usize, rank_of_indices: usize) -> std::ops::Range<usize> {
        axis..axis + rank + 1 - rank_of_indices
    }

    /// Whether the values of the operands, and not only their types, can make it fail.
    #[inline]
    pub fn can_fail_on_values(&self, result: DType) -> bool {
        match self {
            Self::Binary(BinaryOp::FloorDiv | BinaryOp::Rem | BinaryOp::Pow) => result.is_integer(),
            Self::Nonzero { .. } | Self::CheckIndex { .. } | Self::Gather { .. } | Self::Scatter { .. } => true,
            Self::Require(_) | Self::Composite(Composite::CrossEntropy { .. }) => true,
            Self::Composite(Composite::SparseProduct { .. } | Composite::SampledProduct { .. }) => true,
            _ => false,
        }
    }

    /// Whether the result only looks at its operand in another way.
    #[inline]
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Permute(_) | Self::Broadcast(_) | Self::Slice(_) | Self::After)
    }

    /// Whether each element of the result comes from those at its own position in the broadcast operands.
    pub fn is_elementwise(&self) -> bool {
        use Composite::{Activation, ActivationGrad, TanhGrad};
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select | Self::Cast(_))
            || matches!(self, Self::Composite(Activation(_) | ActivationGrad(_) | TanhGrad))
    }

    /// A rough count of the arithmetic, where it is far more than the number of elements read and written.
    #[inline]
    pub fn multiply_adds(&self, inputs: &[&TensorType], output: &TensorType) -> usize {
        let size = |size: &Size| size.constant().unwrap_or(1) as usize;
        let per_filter = |weight: &TensorType| weight.shape[1..].iter().map(size).product::<usize>();
        let (results, each) = match self {
            Self::MatMul | Self::IntegerMatMul | Self::Composite(Composite::Linear) => {
                (output, inputs[0].shape.last().map_or(1, size))
            }
            Self::Conv(_) => (output, per_filter(inputs[1])),
            Self::ConvTranspose { .. } => (inputs[0], per_filter(inputs[1])),
            Self::ConvWeightGrad { .. } => (inputs[1], per_filter(output)),
            Self::Composite(Composite::Attention { .. }) => (inputs[0], 2 * size(&inputs[1].shape[2])),
            Self::Composite(Composite::AttentionGrad { .. }) => (inputs[0], 5 * size(&inputs[2].shape[2])),
            Self::Composite(Composite::SparseProduct { .. }) => (inputs[1], size(&output.shape[2])),
            Self::Composite(Composite::SampledProduct { .. }) => (output, size(&inputs[0].shape[2])),
            Self::Fused(fused) => return fused.multiply_adds(inputs),
            _ => return 0,
        };
        results.known_elements().saturating_mul(each)
    }

    /// The same operation with bound symbols replaced in its attributes.
    #[must_use]
    pub fn bind(&self, bindings: &Bindings) -> Self {
        self.map_sizes(&mut |size| size.bind(bindings))
    }

    /// The first size among its attributes that is not a number.
    pub fn symbolic_size(&self) -> Option<Size> {
        let mut first = None;
        self.map_sizes(&mut |size| {
            if size.constant().is_none() {
                first.get_or_insert_with(|| size.clone());
            }
            Size::ZERO
        });
        first
    }

    fn map_sizes(&self, f: &mut dyn FnMut(&Size) -> Size) -> Self {
        let mut op = self.clone();
        let mut replace = |size: &mut Size| *size = f(size);
        match &mut op {
            Self::Full { value, ty } => {
                ty.shape.iter_mut().for_each(replace);
                if let Scalar::Size(size) = value {
                    *value = f(size).into();
                }
            }
            Self::Iota { len: size } | Self::Nonzero { count: size } | Self::CheckIndex { len: size, .. } => {
                replace(size);
            }
            Self::Random { ty: TensorType { shape, .. }, .. }
            | Self::Reshape(shape)
            | Self::Broadcast(shape)
            | Self::ConvTranspose { space: shape, .. }
            | Self::ConvWeightGrad { kernel: shape, .. } => shape.iter_mut().for_each(replace),
            Self::Slice(window) | Self::SliceUpdate { window, .. } => {
                window.iter_mut().flat_map(|span| [&mut span.start, &mut span.len]).for_each(replace);
            }
            _ => {}
        }
        op
    }
}

impl From<Composite> for Op {
    fn from(composite: Composite) -> Self {
        Self::Composite(composite)
    }
}
