//! Short names for the tensor operations that formulas are written in.

use pelton_ir::{Axes, BinaryOp, CompareOp, DType, Reduction, Result, Shape, Size, Span, UnaryOp, ensure};

use super::{Index, Operand, binary};
use crate::Tensor;

macro_rules! elementwise {
    ($($unary:ident: $u:ident),+; $($binary:ident: $b:ident),+; $($compare:ident: $c:ident),+) => {
        impl Tensor {
            $(pub fn $unary(&self) -> Result<Tensor> {
                self.unary(UnaryOp::$u)
            })+
            $(pub fn $binary<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor> {
                self.binary(BinaryOp::$b, other)
            })+
            $(pub fn $compare<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor> {
                self.compare(CompareOp::$c, other)
            })+
        }
    };
}

elementwise! {
    abs: Abs, not: Not, floor: Floor, ceil: Ceil, round: Round, sqrt: Sqrt, exp: Exp, expm1: Expm1, log: Log,
    log1p: Log1p, sin: Sin, cos: Cos, tanh: Tanh;
    floor_div: FloorDiv, rem: Rem, pow: Pow, maximum: Max, minimum: Min, and: And, or: Or, shl: Shl, shr: Shr;
    eq: Eq, ne: Ne, lt: Lt, le: Le, gt: Gt, ge: Ge
}

impl Tensor {
    pub fn clamp<'a>(&self, low: impl Into<Operand<'a>>, high: impl Into<Operand<'a>>) -> Result<Tensor> {
        self.maximum(low)?.minimum(high)
    }

    /// Picks each element from one of two operands, with this tensor as the condition.
    pub fn choose<'a>(&self, if_true: impl Into<Operand<'a>>, if_false: impl Into<Operand<'a>>) -> Result<Tensor> {
        self.select(if_true.into(), if_false.into())
    }

    /// `number - self`
    pub fn subtracted_from<'a>(&self, number: impl Into<Operand<'a>>) -> Result<Tensor> {
        binary(BinaryOp::Sub, number.into(), self.into())
    }

    pub fn reciprocal(&self) -> Result<Tensor> {
        binary(BinaryOp::Div, 1.into(), self.into())
    }

    /// Converts half precision to float32, and leaves other dtypes alone.
    pub fn widened(&self) -> Result<Tensor> {
        self.astype(self.dtype().widened())
    }

    /// Converts integers and bools to float64, and leaves floats alone.
    pub fn as_real(&self) -> Result<Tensor> {
        self.astype(if self.dtype().is_float() { self.dtype() } else { DType::F64 })
    }

    /// Converts a result to the dtype of the input `x`, unless `x` holds no floats.
    pub fn in_dtype_of(&self, x: &Tensor) -> Result<Tensor> {
        self.astype(if x.dtype().is_float() { x.dtype() } else { self.dtype() })
    }

    /// Applies a formula of several steps in at least float32, so that half precision rounds only at the end.
    pub fn rounded_once(&self, formula: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.dtype() {
            DType::F32 | DType::F64 => formula(self),
            _ => formula(&self.astype(DType::F32)?)?.in_dtype_of(self),
        }
    }

    /// Rounds a result that was computed from widened operands to their common dtype, if that is half precision.
    pub fn rounded_for(&self, operands: &[&Tensor]) -> Result<Tensor> {
        let common = operands.iter().try_fold(DType::Bool, |dtype, x| dtype.promote(x.dtype()));
        self.astype(common.ok().filter(|dtype| dtype.is_half()).unwrap_or(self.dtype()))
    }

    /// `self * weight + bias`, without the steps whose operand is missing.
    pub fn affine(&self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
        let scaled = weight.map_or_else(|| Ok(self.clone()), |weight| self.mul(weight))?;
        if let Some(bias) = bias { scaled.add(bias) } else { Ok(scaled) }
    }

    /// Appends so many axes of size 1.
    pub fn with_trailing_axes(&self, count: usize) -> Result<Tensor> {
        self.reshape(self.shape().iter().chain(std::iter::repeat_n(&Size::ONE, count)).collect::<Shape>())
    }

    /// Reduces one axis, and drops it.
    pub fn fold(&self, reduction: Reduction, axis: usize) -> Result<Tensor> {
        self.reduce(reduction, Axes::one(self.axis(axis as i64)?), false)
    }

    pub fn unsqueeze(&self, axis: usize) -> Result<Tensor> {
        ensure!(axis <= self.rank(), Axis, "axis {axis} is out of range for shape {}", self.shape());
        self.merge_axes(axis..axis)
    }

    pub fn flat(&self) -> Result<Tensor> {
        self.merge_axes(0..self.rank())
    }

    /// Reshapes a tensor of one element to have no axes.
    pub fn scalar(&self) -> Result<Tensor> {
        self.reshape(Shape::default())
    }

    /// Takes one position along an axis, and drops the axis.
    pub fn at(&self, axis: usize, position: impl Into<Size>) -> Result<Tensor> {
        self.part(axis, position, Size::ONE)?.reshape(self.shape().reduced(Axes::one(axis), false))
    }

    pub fn part(&self, axis: usize, start: impl Into<Size>, len: impl Into<Size>) -> Result<Tensor> {
        self.narrow(self.axis(axis as i64)?, Span::new(start, len))
    }

    /// Applies one item of a key, as in Python's `x[key]`, to the given axis.
    pub fn index_axis(&self, axis: usize, index: Index) -> Result<Tensor> {
        self.index(&[vec![Index::Range { start: None, stop: None, step: 1 }; axis], vec![index]].concat())
    }

    /// Slices one axis as Python does: a negative bound counts from the end, and one out of range is clamped.
    pub fn range(&self, axis: usize, start: Option<i64>, stop: Option<i64>) -> Result<Tensor> {
        self.index_axis(axis, Index::Range { start: start.map(Size::from), stop: stop.map(Size::from), step: 1 })
    }

    /// A vector with axes of size 1 around it, so that it lies along `axis` of `rank`.
    pub fn along_axis(&self, axis: usize, rank: usize) -> Result<Tensor> {
        self.reshape(
            (0..rank).map(|at| if at == axis { self.shape().element_count() } else { Size::ONE }).collect::<Shape>(),
        )
    }

    pub fn move_axis(&self, from: usize, to: usize) -> Result<Tensor> {
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.remove(self.axis(from as i64)?);
        order.insert(self.axis(to as i64)?, from);
        self.permute(&order)
    }

    /// Replaces one axis by several.
    pub fn split_axis(&self, axis: usize, sizes: &[Size]) -> Result<Tensor> {
        let (shape, axis) = (self.shape(), self.axis(axis as i64)?);
        self.reshape(shape[..axis].iter().chain(sizes).chain(&shape[axis + 1..]).collect::<Shape>())
    }

    /// Repeats each position along an axis, so many times in a row.
    pub fn repeat_each(&self, axis: usize, times: impl Into<Size>) -> Result<Tensor> {
        let spread = self.unsqueeze(axis + 1)?;
        spread.broadcast_to(spread.shape().with(axis + 1, times.into()))?.merge_axes(axis..axis + 2)
    }

    /// The sizes of a tensor that must have `RANK` axes. The error calls the tensor `name`.
    pub fn sizes<const RANK: usize>(&self, name: &str) -> Result<[Size; RANK]> {
        ensure!(self.rank() == RANK, Value, "{name} must have {RANK} dimensions, not shape {}", self.shape());
        Ok(std::array::from_fn(|axis| self.shape()[axis].clone()))
    }

    pub fn check_rank_from(&self, least: usize, name: &str) -> Result<()> {
        ensure!(
            self.rank() >= least,
            Value,
            "{name} must have at least {least} dimensions, not shape {}",
            self.shape()
        );
        Ok(())
    }
}
