//! Short names for the tensor operations that formulas are written in.

use pelton_ir::{Axes, BinaryOp, CompareOp, DType, Reduction, Result, Shape, Size, Span, TensorType, UnaryOp, ensure};
use pelton_tensor::ops::{self, Index};
use pelton_tensor::{Operand, Tensor};

macro_rules! math {
    ($($unary:ident: $u:ident),+; $($binary:ident: $b:ident),+; $($compare:ident: $c:ident),+) => {
        pub trait Elementwise {
            $(fn $unary(&self) -> Result<Tensor>;)+
            $(fn $binary<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor>;)+
            $(fn $compare<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor>;)+
        }

        impl Elementwise for Tensor {
            $(fn $unary(&self) -> Result<Tensor> {
                self.unary(UnaryOp::$u)
            })+
            $(fn $binary<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor> {
                self.binary(BinaryOp::$b, other)
            })+
            $(fn $compare<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Tensor> {
                self.compare(CompareOp::$c, other)
            })+
        }
    };
}

math! {
    abs: Abs, not: Not, floor: Floor, ceil: Ceil, round: Round, sqrt: Sqrt, exp: Exp, expm1: Expm1, log: Log,
    log1p: Log1p, sin: Sin, cos: Cos, tanh: Tanh;
    floor_div: FloorDiv, rem: Rem, pow: Pow, maximum: Max, minimum: Min, and: And, or: Or, shl: Shl, shr: Shr;
    eq: Eq, ne: Ne, lt: Lt, le: Le, gt: Gt, ge: Ge
}

pub trait Math {
    fn clamp<'a>(&self, low: impl Into<Operand<'a>>, high: impl Into<Operand<'a>>) -> Result<Tensor>;
    /// Picks each element from one of two operands, with this tensor as the condition.
    fn choose<'a>(&self, if_true: impl Into<Operand<'a>>, if_false: impl Into<Operand<'a>>) -> Result<Tensor>;
    /// `number - self`
    fn subtracted_from<'a>(&self, number: impl Into<Operand<'a>>) -> Result<Tensor>;
    fn reciprocal(&self) -> Result<Tensor>;
    /// Converts half precision to float32, and leaves other dtypes alone.
    fn widened(&self) -> Result<Tensor>;
    /// Converts integers and bools to float64, and leaves floats alone.
    fn as_real(&self) -> Result<Tensor>;
    /// Converts a result to the dtype of the input `x`, unless `x` holds no floats.
    fn in_dtype_of(&self, x: &Tensor) -> Result<Tensor>;
    /// Applies a formula of several steps in at least float32, so that half precision rounds only at the end.
    fn rounded_once(&self, formula: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor>;
    /// Rounds a result that was computed from widened operands to their common dtype, if that is half precision.
    fn rounded_for(&self, operands: &[&Tensor]) -> Result<Tensor>;
    /// `self * weight + bias`, without the steps whose operand is missing.
    fn affine(&self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor>;
    /// Appends so many axes of size 1.
    fn with_trailing_axes(&self, count: usize) -> Result<Tensor>;
    /// Reduces one axis, and drops it.
    fn fold(&self, reduction: Reduction, axis: usize) -> Result<Tensor>;
    fn unsqueeze(&self, axis: usize) -> Result<Tensor>;
    fn flat(&self) -> Result<Tensor>;
    /// Reshapes a tensor of one element to have no axes.
    fn scalar(&self) -> Result<Tensor>;
    /// Takes one position along an axis, and drops the axis.
    fn at(&self, axis: usize, position: impl Into<Size>) -> Result<Tensor>;
    fn part(&self, axis: usize, start: impl Into<Size>, len: impl Into<Size>) -> Result<Tensor>;
    /// Applies one item of a key, as in Python's `x[key]`, to the given axis.
    fn index_axis(&self, axis: usize, index: Index) -> Result<Tensor>;
    /// Slices one axis as Python does: a negative bound counts from the end, and one out of range is clamped.
    fn range(&self, axis: usize, start: Option<i64>, stop: Option<i64>) -> Result<Tensor>;
    /// A vector with axes of size 1 around it, so that it lies along `axis` of `rank`.
    fn along_axis(&self, axis: usize, rank: usize) -> Result<Tensor>;
    fn move_axis(&self, from: usize, to: usize) -> Result<Tensor>;
    /// Replaces one axis by several.
    fn split_axis(&self, axis: usize, sizes: &[Size]) -> Result<Tensor>;
    /// Repeats each position along an axis, so many times in a row.
    fn repeat_each(&self, axis: usize, times: impl Into<Size>) -> Result<Tensor>;
    /// The sizes of a tensor that must have `RANK` axes. The error calls the tensor `name`.
    fn sizes<const RANK: usize>(&self, name: &str) -> Result<[Size; RANK]>;
    fn check_rank_from(&self, least: usize, name: &str) -> Result<()>;
}

impl Math for Tensor {
    fn clamp<'a>(&self, low: impl Into<Operand<'a>>, high: impl Into<Operand<'a>>) -> Result<Tensor> {
        self.maximum(low)?.minimum(high)
    }

    fn choose<'a>(&self, if_true: impl Into<Operand<'a>>, if_false: impl Into<Operand<'a>>) -> Result<Tensor> {
        self.select(if_true.into(), if_false.into())
    }

    fn subtracted_from<'a>(&self, number: impl Into<Operand<'a>>) -> Result<Tensor> {
        ops::binary(BinaryOp::Sub, number.into(), self.into())
    }

    fn reciprocal(&self) -> Result<Tensor> {
        ops::binary(BinaryOp::Div, 1.into(), self.into())
    }

    fn widened(&self) -> Result<Tensor> {
        self.astype(self.dtype().widened())
    }

    fn as_real(&self) -> Result<Tensor> {
        self.astype(if self.dtype().is_float() { self.dtype() } else { DType::F64 })
    }

    fn in_dtype_of(&self, x: &Tensor) -> Result<Tensor> {
        self.astype(if x.dtype().is_float() { x.dtype() } else { self.dtype() })
    }

    fn rounded_once(&self, formula: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.dtype() {
            DType::F32 | DType::F64 => formula(self),
            _ => formula(&self.astype(DType::F32)?)?.in_dtype_of(self),
        }
    }

    fn rounded_for(&self, operands: &[&Tensor]) -> Result<Tensor> {
        let common = operands.iter().try_fold(DType::Bool, |dtype, x| dtype.promote(x.dtype()));
        self.astype(common.ok().filter(|dtype| dtype.is_half()).unwrap_or(self.dtype()))
    }

    fn affine(&self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
        let scaled = weight.map_or_else(|| Ok(self.clone()), |weight| self.mul(weight))?;
        if let Some(bias) = bias { scaled.add(bias) } else { Ok(scaled) }
    }

    fn with_trailing_axes(&self, count: usize) -> Result<Tensor> {
        self.reshape(self.shape().iter().chain(std::iter::repeat_n(&Size::ONE, count)).collect::<Shape>())
    }

    fn fold(&self, reduction: Reduction, axis: usize) -> Result<Tensor> {
        self.reduce(reduction, Axes::one(self.axis(axis as i64)?), false)
    }

    fn unsqueeze(&self, axis: usize) -> Result<Tensor> {
        ensure!(axis <= self.rank(), Axis, "axis {axis} is out of range for shape {}", self.shape());
        self.merge_axes(axis..axis)
    }

    fn flat(&self) -> Result<Tensor> {
        self.merge_axes(0..self.rank())
    }

    fn scalar(&self) -> Result<Tensor> {
        self.reshape(Shape::default())
    }

    fn at(&self, axis: usize, position: impl Into<Size>) -> Result<Tensor> {
        self.part(axis, position, Size::ONE)?.reshape(self.shape().reduced(Axes::one(axis), false))
    }

    fn part(&self, axis: usize, start: impl Into<Size>, len: impl Into<Size>) -> Result<Tensor> {
        self.narrow(self.axis(axis as i64)?, Span::new(start, len))
    }

    fn index_axis(&self, axis: usize, index: Index) -> Result<Tensor> {
        self.index(&[vec![Index::Range { start: None, stop: None, step: 1 }; axis], vec![index]].concat())
    }

    fn range(&self, axis: usize, start: Option<i64>, stop: Option<i64>) -> Result<Tensor> {
        self.index_axis(axis, Index::Range { start: start.map(Size::from), stop: stop.map(Size::from), step: 1 })
    }

    fn along_axis(&self, axis: usize, rank: usize) -> Result<Tensor> {
        self.reshape(
            (0..rank).map(|at| if at == axis { self.shape().element_count() } else { Size::ONE }).collect::<Shape>(),
        )
    }

    fn move_axis(&self, from: usize, to: usize) -> Result<Tensor> {
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.remove(self.axis(from as i64)?);
        order.insert(self.axis(to as i64)?, from);
        self.permute(&order)
    }

    fn split_axis(&self, axis: usize, sizes: &[Size]) -> Result<Tensor> {
        let (shape, axis) = (self.shape(), self.axis(axis as i64)?);
        self.reshape(shape[..axis].iter().chain(sizes).chain(&shape[axis + 1..]).collect::<Shape>())
    }

    fn repeat_each(&self, axis: usize, times: impl Into<Size>) -> Result<Tensor> {
        let spread = self.unsqueeze(axis + 1)?;
        spread.broadcast_to(spread.shape().with(axis + 1, times.into()))?.merge_axes(axis..axis + 2)
    }

    fn sizes<const RANK: usize>(&self, name: &str) -> Result<[Size; RANK]> {
        ensure!(self.rank() == RANK, Value, "{name} must have {RANK} dimensions, not shape {}", self.shape());
        Ok(std::array::from_fn(|axis| self.shape()[axis].clone()))
    }

    fn check_rank_from(&self, least: usize, name: &str) -> Result<()> {
        ensure!(
            self.rank() >= least,
            Value,
            "{name} must have at least {least} dimensions, not shape {}",
            self.shape()
        );
        Ok(())
    }
}

pub fn integer(value: impl Into<Size>) -> Result<Tensor> {
    Tensor::full(TensorType::scalar(DType::I64), value.into())
}

pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::full(TensorType::new(dtype, shape), 0)
}

pub fn arange(len: impl Into<Size>) -> Result<Tensor> {
    Tensor::arange(len.into())
}

pub fn stack(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    ops::concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis as i64)
}

/// A trace answers from its example, and then holds only where the answer does. If it depends on data, it is false.
pub fn is_less(a: &Size, b: &Size) -> bool {
    pelton_tensor::trace::decide(&(a - b), pelton_tensor::trace::Relation::NotNegative) == Some(false)
}

/// Counts a negative axis from the end.
pub fn axis_among(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Axis, "axis {axis} is out of range for {rank} dimensions");
    Ok(axis.rem_euclid(count) as usize)
}

/// Checks that `x`, which the operation calls `name`, has one of the shapes.
pub fn check_shape(operation: &str, name: &str, x: &Tensor, shapes: &[&[Size]]) -> Result<()> {
    let wanted = || shapes.iter().map(|&shape| Shape::from(shape).to_string()).collect::<Vec<_>>().join(" or ");
    let fits = shapes.iter().any(|shape| pelton_tensor::trace::are_equal(x.shape(), shape));
    ensure!(fits, Value, "{operation}: {name} must have shape {}, not {}", wanted(), x.shape());
    Ok(())
}
