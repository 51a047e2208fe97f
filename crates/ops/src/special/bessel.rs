//! The modified Bessel functions of the first kind, of orders 0 and 1.

use pelton_ir::UnaryOp::Sign;

use super::series::chebyshev_on_ray;
use super::with_slope;
use crate::prelude::*;

const MIDDLE: f64 = 8.0;

/// `i0e(x) sqrt(x + 1)`, at `t = (x - MIDDLE) / (x + MIDDLE)`.
#[rustfmt::skip]
const ORDER_0: &[f64] = &[
    5.3405156742662e-1, -2.2033006265850483e-1, 1.333055618567964e-1, -7.133822990817447e-2, 3.211169465803519e-2,
    -1.084022888852657e-2, 1.55376509083091e-3, 1.20070935623923e-3, -1.2640211790613e-3, 6.9881706165139e-4,
    -2.6827880749965e-4, 7.343719223173e-5, -1.532557432502e-5, 4.73943490334e-6, -3.06421223435e-6, 1.70003373838e-6,
    -6.5060090369e-7, 2.0337787734e-7, -8.337298814e-8, 4.546040367e-8, -2.10667935e-8, 7.78697707e-9, -3.11075564e-9,
    1.58017216e-9, -7.4806877e-10, 2.949143e-10, -1.2366791e-10, 6.209343e-11, -2.868143e-11, 1.15246e-11, -5.16118e-12,
    2.59023e-12, -1.13993e-12, 4.6891e-13, -2.2693e-13, 1.103e-13, -4.587e-14, 2.031e-14, -1.034e-14, 4.61e-15,
    -1.9e-15, 9.5e-16, -4.6e-16, 1.9e-16, -8.8e-17,
];

/// `i1e(x) (x + 1)^(3/2) / x`, at the same `t`.
#[rustfmt::skip]
const ORDER_1: &[f64] = &[
    4.728951502290695e-1, -8.740559641946942e-2, 3.69794885183119e-3, 2.274662006884516e-2, -2.185214427542594e-2,
    1.304076859859757e-2, -5.46418618079699e-3, 1.38241020269183e-3, 5.611636508978e-5, -2.5838753083245e-4,
    1.3629044542036e-4, -3.588684955789e-5, 1.71346813776e-6, 1.71568601691e-6, 6.558144743e-8, -4.8814600719e-7,
    1.8706084609e-7, -8.59658483e-9, -5.9341482e-9, -5.92367475e-9, 4.55648167e-9, -7.2395859e-10, -9.340837e-11,
    -1.3846085e-10, 1.2368391e-10, -2.065571e-11, -1.4553e-12, -5.59664e-12, 3.79489e-12, -3.5221e-13, 2.917e-14,
    -2.7537e-13, 1.0715e-13, 3.48e-15, 9.69e-15, -1.254e-14, 1.54e-15, 2.3e-16, 9.6e-16, -3.7e-16, -5.5e-17, -4.6e-17,
    5.1e-17,
];

pub fn i0(x: &Tensor) -> Result<Tensor> {
    with_slope(x, |x| unscaled(x, i0e), |x, _| i1(x))
}

pub fn i1(x: &Tensor) -> Result<Tensor> {
    with_slope(x, |x| unscaled(x, i1e), |x, y| i0(x)?.sub(quotient(y, x)?))
}

/// `exp(-|x|) i0(x)`.
pub fn i0e(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let size = x.abs()?;
        chebyshev_on_ray(&size, MIDDLE, ORDER_0)?.div(size.add(1)?.sqrt()?)
    };
    with_slope(x, value, |x, y| i1e(x)?.sub(x.unary(Sign)?.mul(y)?))
}

/// `exp(-|x|) i1(x)`.
pub fn i1e(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        // The factor x / (|x| + 1) is 1 long before it is infinity over infinity.
        let (size, bounded) = (x.abs()?, x.clamp(-1e20, 1e20)?);
        let factor = bounded.div(bounded.abs()?.add(1)?)?;
        chebyshev_on_ray(&size, MIDDLE, ORDER_1)?.mul(factor)?.div(size.add(1)?.sqrt()?)
    };
    with_slope(x, value, |x, y| i0e(x)?.sub(quotient(y, x)?)?.sub(x.unary(Sign)?.mul(y)?))
}

/// `exp(|x|) scaled(x)`, which overflows only where the result does.
fn unscaled(x: &Tensor, scaled: fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = x.clamp(-1000, 1000)?;
    let root = x.abs()?.mul(0.5)?.exp()?;
    scaled(&x)?.mul(&root)?.mul(root)
}

/// `y / x` for a function `y` of order 1, which tends to one half at zero.
fn quotient(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    let is_zero = x.abs()?.lt(1e-30)?;
    y.div(x.unless(&is_zero, 1)?)?.unless(&is_zero, 0.5)
}
