//! Arithmetic with promotion.

use pelton_ir::{BinaryOp, CompareOp, DType, Kind, Op, Result, Scalar, UnaryOp, ensure};

use super::Operand;
use crate::Tensor;
use crate::dispatch::apply_one;

pub fn binary(op: BinaryOp, a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    let dtype = binary_dtype(op, &a, &b)?;
    if let (Operand::Tensor(a), Operand::Tensor(b)) = (&a, &b)
        && [a.dtype(), b.dtype()] == [dtype; 2]
    {
        return apply_one(&Op::Binary(op), &[a, b]);
    }
    if would_round(op, dtype, &a) || would_round(op, dtype, &b) {
        let [a, b] = [a, b].map(|operand| operand.into_dtype(DType::F32));
        return apply_one(&Op::Binary(op), &[&*a?, &*b?])?.astype(dtype);
    }
    let a = a.into_dtype(dtype).map_err(|error| error.within(op.name()))?;
    if let (BinaryOp::Pow, Operand::Number(exponent)) = (op, &b)
        && let Some(power) = simple_power(&a, exponent)
    {
        return power;
    }
    let b = b.into_dtype(dtype).map_err(|error| error.within(op.name()))?;
    apply_one(&Op::Binary(op), &[&a, &b])
}

#[inline]
fn binary_dtype(op: BinaryOp, a: &Operand<'_>, b: &Operand<'_>) -> Result<DType> {
    let dtype = a.common_dtype(b).map_err(|error| error.within(op.name()))?;
    Ok(if dtype.is_float() || op.accepts(Kind::Integer) { dtype } else { DType::F32 })
}

/// Whether arithmetic in half precision might spoil this number, as float16 does 1e-5 and 70000. It is then done in float32.
#[inline]
fn would_round(op: BinaryOp, dtype: DType, operand: &Operand<'_>) -> bool {
    use BinaryOp::*;
    /// With bfloat16's 8 bits, and in float16's normal range.
    fn fits_both_halves(number: f64) -> bool {
        number.to_bits() << 19 == 0 && (number == 0.0 || (1.0 / 16384.0..65536.0).contains(&number.abs()))
    }

    dtype.is_half()
        && matches!(op, Add | Sub | Mul | Div | FloorDiv | Rem | Pow | Hypot | Atan2)
        && match *operand {
            Operand::Tensor(_) | Operand::Number(Scalar::Bool(_)) => false,
            Operand::Number(Scalar::Int(number)) => !fits_both_halves(number as f64),
            Operand::Number(Scalar::Float(number)) => !fits_both_halves(number),
            Operand::Number(Scalar::Size(_)) | Operand::WeakFloat(_) => true,
        }
}

/// The usual exponents, many times faster than the general function.
fn simple_power(x: &Tensor, exponent: &Scalar) -> Option<Result<Tensor>> {
    let exponent = match *exponent {
        Scalar::Int(exponent) if x.dtype().is_float() => exponent as f64,
        Scalar::Float(exponent) => exponent,
        _ => return None,
    };
    let reciprocal = |x: Tensor| binary(BinaryOp::Div, 1.into(), x.into());
    Some(match exponent {
        2.0 => x.mul(x),
        0.5 => x.unary(UnaryOp::Sqrt),
        -1.0 => reciprocal(x.clone()),
        // These round twice, which half precision cannot afford.
        3.0 if !x.dtype().is_half() => x.mul(x).and_then(|square| square.mul(x)),
        -0.5 if !x.dtype().is_half() => x.unary(UnaryOp::Sqrt).and_then(reciprocal),
        _ => return None,
    })
}

/// Checks `x op= other`, and gives `other` in the dtype of `x` if that is the dtype of the operation.
pub(crate) fn promoted_in_place(op: BinaryOp, x: &Tensor, other: Operand<'_>) -> Result<Option<Tensor>> {
    let dtype = binary_dtype(op, &x.into(), &other)?;
    ensure!(
        dtype.kind() == x.dtype().kind(),
        DType,
        "{}: cannot store a result of {dtype} in a tensor of {}; make a new tensor instead",
        op.name(),
        x.dtype()
    );
    if let Operand::Tensor(other) = &other {
        other.shape().check_broadcasts_to(x.shape()).map_err(|error| error.within(op.name()))?;
    }
    let is_direct = dtype == x.dtype() && op != BinaryOp::Pow && !would_round(op, dtype, &other);
    is_direct.then(|| Ok(other.into_dtype(dtype)?.into_owned())).transpose()
}

pub fn compare(op: CompareOp, a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    let mut dtype = a.common_dtype(&b).map_err(|error| error.within(op.name()))?;
    // An integer can be compared with a number that its dtype cannot hold, or that float32 would blur.
    if let (Operand::Tensor(x), Operand::Number(number)) | (Operand::Number(number), Operand::Tensor(x)) = (&a, &b)
        && x.dtype().is_integer()
        && (dtype.is_float() || number.check_fits(dtype).is_err())
    {
        dtype = DType::F64;
    }
    apply_one(&Op::Compare(op), &[&*a.into_dtype(dtype)?, &*b.into_dtype(dtype)?])
}

impl Tensor {
    /// A function of real numbers takes integers as float32.
    pub fn unary(&self, op: UnaryOp) -> Result<Self> {
        if op.accepts(Kind::Integer) { self.then(&Op::Unary(op)) } else { self.as_float()?.then(&Op::Unary(op)) }
    }

    #[inline]
    pub fn binary<'a>(&self, op: BinaryOp, other: impl Into<Operand<'a>>) -> Result<Self> {
        binary(op, self.into(), other.into())
    }

    pub fn compare<'a>(&self, op: CompareOp, other: impl Into<Operand<'a>>) -> Result<Self> {
        compare(op, self.into(), other.into())
    }

    pub fn neg(&self) -> Result<Self> {
        self.unary(UnaryOp::Neg)
    }

    pub fn add<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        self.binary(BinaryOp::Add, other)
    }

    pub fn sub<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        self.binary(BinaryOp::Sub, other)
    }

    pub fn mul<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        self.binary(BinaryOp::Mul, other)
    }

    pub fn div<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        self.binary(BinaryOp::Div, other)
    }

    /// With this tensor as the condition.
    pub fn select(&self, if_true: Operand<'_>, if_false: Operand<'_>) -> Result<Self> {
        let dtype = if_true.common_dtype(&if_false).map_err(|error| error.within("where"))?;
        apply_one(
            &Op::Select,
            &[&self.astype(DType::Bool)?, &*if_true.into_dtype(dtype)?, &*if_false.into_dtype(dtype)?],
        )
    }

    /// This tensor, but `other` where the condition holds.
    pub fn unless<'a>(&self, condition: &Self, other: impl Into<Operand<'a>>) -> Result<Self> {
        condition.select(other.into(), self.into())
    }

    #[inline]
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype { Ok(self.clone()) } else { self.then(&Op::Cast(dtype)) }
    }

    #[inline]
    pub(crate) fn as_float(&self) -> Result<Self> {
        self.astype(if self.dtype().is_float() { self.dtype() } else { DType::F32 })
    }
}
