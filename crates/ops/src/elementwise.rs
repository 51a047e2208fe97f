//! Functions of each element that take more than one primitive.

use pelton_ir::{BinaryOp, CompareOp, UnaryOp};

use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(clip(x, low, high)),
    operation!(fmod(a, b)),
    operation!(is_close(a, b, relative, absolute, equal_nan)),
    operation!(log_add_exp(a, b)),
    operation!(round_to(x, decimals)),
    operation!(truncated_power(base, exponent)),
    operation!(truncated_quotient(a, b)),
];

/// Both operands as tensors of the dtype that an operation between them has.
pub fn promoted(a: Operand<'_>, b: Operand<'_>) -> Result<[Tensor; 2]> {
    let dtype = a.common_dtype(&b)?;
    Ok([a.into_dtype(dtype)?.into_owned(), b.into_dtype(dtype)?.into_owned()])
}

pub fn is_finite(x: &Tensor) -> Result<Tensor> {
    x.detach().abs()?.lt(f64::INFINITY)
}

/// Limits values to a range. As in PyTorch, a value on a limit gets no gradient, or half if the limit is a tensor.
pub fn clip(x: &Tensor, low: Option<Operand<'_>>, high: Option<Operand<'_>>) -> Result<Tensor> {
    let limited = |x: Tensor, limit: Option<Operand<'_>>, extreme, within, sign: i128| match limit {
        None => Ok(x),
        // A limit beyond the range of an integer dtype limits nothing, and could not be converted to that dtype.
        Some(Operand::Number(limit @ Scalar::Int(value)))
            if value.signum() == sign && limit.check_fits(x.dtype()).is_err() =>
        {
            Ok(x)
        }
        Some(limit) if matches!(limit, Operand::Tensor(_)) || !x.requires_grad() => x.binary(extreme, limit),
        Some(limit) => x.compare(within, limit.clone())?.choose(&x, x.detach().binary(extreme, limit)?),
    };
    limited(limited(x.clone(), low, BinaryOp::Max, CompareOp::Gt, -1)?, high, BinaryOp::Min, CompareOp::Lt, 1)
}

/// `a / b`, rounded towards zero.
pub fn truncated_quotient(a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    let [a, b] = promoted(a, b)?;
    if a.dtype().is_float() {
        return a.div(b)?.unary(UnaryOp::Trunc);
    }
    let floor = a.floor_div(&b)?;
    floor.add(floor.lt(0)?.and(a.rem(b)?.ne(0)?)?.astype(floor.dtype())?)
}

/// The remainder of [`truncated_quotient`], which has the sign of `a`.
pub fn fmod(a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    let [a, b] = promoted(a, b)?;
    if !a.dtype().is_float() {
        return a.sub(truncated_quotient((&a).into(), (&b).into())?.mul(b)?);
    }
    // An absolute value of `a` would have no gradient at zero.
    let sign = a.number(1)?.binary(BinaryOp::CopySign, a.detach())?;
    a.mul(&sign)?.rem(b.abs()?)?.mul(sign)
}

/// A power of integers. A negative exponent gives a fraction, which is cut to zero unless the base is 1 or -1.
pub fn truncated_power(base: Operand<'_>, exponent: Operand<'_>) -> Result<Tensor> {
    let [base, exponent] = promoted(base, exponent)?;
    base.pow(exponent.abs()?)?.unless(&exponent.lt(0)?.and(base.abs()?.ne(1)?)?, 0)
}

/// `log(exp(a) + exp(b))`, without overflow on the way.
pub fn log_add_exp(a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    let [a, b] = promoted(a, b)?;
    a.rounded_once(|a| {
        // Unlike a maximum and a minimum, choices keep the higher derivatives right where the two are equal.
        let b = b.astype(a.dtype())?;
        let is_larger = a.gt(&b)?;
        let (high, low) = (is_larger.choose(a, &b)?, is_larger.choose(&b, a)?);
        let are_one_infinity = is_finite(&high)?.not()?.and(high.eq(&low)?)?;
        high.add(low.sub(&high)?.exp()?.log1p()?)?.unless(&are_one_infinity, high)
    })
}

/// Whether `abs(a - b) <= absolute + relative * abs(b)`. An infinity is close only to itself.
pub fn is_close(
    a: Operand<'_>,
    b: Operand<'_>,
    relative: Operand<'_>,
    absolute: Operand<'_>,
    equal_nan: bool,
) -> Result<Tensor> {
    let [a, b] = promoted(a, b)?.map(|x| x.detach().as_real()?.widened());
    let (a, b) = (a?, b?);
    let is_near = a.sub(&b)?.abs()?.le(b.abs()?.mul(relative)?.add(absolute)?)?.and(is_finite(&b)?)?;
    let is_close = a.eq(&b)?.or(is_near)?;
    if equal_nan { is_close.or(a.ne(&a)?.and(b.ne(&b)?)?) } else { Ok(is_close) }
}

/// Rounds floats to so many decimal places, and halves to even.
pub fn round_to(x: &Tensor, decimals: i64) -> Result<Tensor> {
    let (wide, scale) = (x.astype(DType::F64)?, 10f64.powf(decimals.unsigned_abs().min(308) as f64));
    if decimals < 0 {
        return wide.div(scale)?.round()?.mul(scale)?.astype(x.dtype());
    }
    let scaled = wide.mul(scale)?;
    is_finite(&scaled)?.choose(scaled.round()?.div(scale)?, wide)?.astype(x.dtype())
}
