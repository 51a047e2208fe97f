//! Special functions. Each works in the dtype of its argument, since a device may have no float64.
//!
//! A formula with several ranges computes all of them, and chooses. Each gets only arguments that it can take, so that
//! `detect_anomaly` finds no infinity in one that is not chosen.

mod bessel;
mod gamma;
mod gaussian;
mod series;

use std::f64::consts::PI;

use pelton_tensor::autograd::record_custom;

pub use self::bessel::{i0, i0e, i1, i1e};
pub use self::gamma::{lgamma, polygamma};
pub use self::gaussian::{erfc, erfcx, erfinv, log_ndtr, ndtr, ndtri};
use crate::elementwise::promoted;
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(entr(x)),
    operation!(erfc(x)),
    operation!(erfcx(x)),
    operation!(erfinv(x)),
    operation!(i0(x)),
    operation!(i0e(x)),
    operation!(i1(x)),
    operation!(i1e(x)),
    operation!(lgamma(x)),
    operation!(log_ndtr(x)),
    operation!(logit(x, eps)),
    operation!(ndtr(x)),
    operation!(ndtri(x)),
    operation!(polygamma(order, x)),
    operation!(sinc(x)),
    operation!(xlog1py(x, y)),
    operation!(xlogy(x, y)),
];

/// `value(x)`, whose derivative is `slope(x, value(x))`. That of an approximation would be slower and less accurate.
fn with_slope(
    x: &Tensor,
    value: impl FnOnce(&Tensor) -> Result<Tensor>,
    slope: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    x.rounded_once(|x| {
        let mut y = value(&x.detach())?;
        let (input, result) = (x.clone(), y.clone());
        record_custom(&[x], std::slice::from_mut(&mut y), move |pull| {
            let pulled = |grad: &Tensor| grad.mul(slope(&input, &pull.result(0, &result))?);
            Ok(vec![pull.grad(0).map(pulled).transpose()?])
        });
        Ok(y)
    })
}

/// `x` less the nearest integer. It is exact, which keeps a sine of `π x` accurate next to its zeros.
fn offset_from_integer(x: &Tensor) -> Result<Tensor> {
    // Adding zero makes a negative zero positive, so that the difference keeps the sign of one.
    x.sub(x.detach().round()?.add(0.0)?)
}

/// `sin(π x) / (π x)`, and 1 at zero.
pub fn sinc(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| {
        // Near zero the derivative of the quotient would cancel, so Taylor's series stands in for it.
        let is_small = x.abs()?.lt(0.3)?;
        let (near, far) = (is_small.choose(x, 0)?.mul(PI)?, x.unless(&is_small, 1)?);
        let terms = (1..=9).map(|k| f64::from(2 * k * (2 * k + 1)));
        let terms = terms.scan(1.0, |term, divisor| Some(std::mem::replace(term, -*term / divisor)));
        let taylor = series::polynomial(&near.mul(&near)?, &Vec::from_iter(terms))?;
        let sine = offset_from_integer(&far)?.mul(PI)?.sin()?;
        let is_odd = far.detach().round()?.rem(2)?.ne(0)?;
        is_small.choose(taylor, sine.unless(&is_odd, sine.neg()?)?.div(PI)?.div(far)?)
    })
}

/// `log(x / (1 - x))`. With `eps`, `x` is first limited to the range from `eps` to `1 - eps`.
pub fn logit(x: &Tensor, eps: Option<f64>) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let rest = x.subtracted_from(1)?;
        let upper = x.maximum(0.25)?.mul(2)?.sub(1)?.div(&rest)?.log1p()?;
        x.lt(0.25)?.choose(x.div(rest)?.log()?, upper)
    };
    let slope = |x: &Tensor, _: &Tensor| {
        let spread = x.mul(x.subtracted_from(1)?)?;
        spread.reciprocal()?.unless(&spread.lt(0)?, f64::NAN)
    };
    x.rounded_once(|x| {
        let Some(eps) = eps else { return with_slope(x, value, slope) };
        let high = x.number(eps)?.subtracted_from(1)?;
        with_slope(&x.unless(&x.gt(&high)?, high)?.unless(&x.lt(eps)?, eps)?, value, slope)
    })
}

/// `-x log(x)`, which is zero at zero and minus infinity below.
pub fn entr(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| x.mul(x.unless(&x.le(0)?, 1)?.log()?)?.neg()?.unless(&x.lt(0)?, f64::NEG_INFINITY);
    with_slope(x, value, |x, _| x.log()?.subtracted_from(-1))
}

/// `x log(y)`, which is zero where `x` is, unless `y` is NaN.
pub fn xlogy(x: Operand<'_>, y: Operand<'_>) -> Result<Tensor> {
    times_logarithm(x, y, Tensor::log, 0)
}

/// The same for `x log(1 + y)`.
pub fn xlog1py(x: Operand<'_>, y: Operand<'_>) -> Result<Tensor> {
    times_logarithm(x, y, Tensor::log1p, -1)
}

fn times_logarithm(x: Operand<'_>, y: Operand<'_>, log: fn(&Tensor) -> Result<Tensor>, pole: i64) -> Result<Tensor> {
    let [x, y] = promoted(x, y)?;
    x.rounded_once(|x| {
        let is_void = x.eq(0)?.and(y.le(pole)?.or(y.eq(f64::INFINITY)?)?)?;
        x.mul(log(&y.astype(x.dtype())?.unless(&is_void, pole + 1)?)?)
    })
}
