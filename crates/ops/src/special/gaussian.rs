//! The tails of the error function and of the normal distribution, and their inverses.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, SQRT_2};

use pelton_ir::BinaryOp::CopySign;

use super::series::{chebyshev, chebyshev_on_ray};
use super::with_slope;
use crate::prelude::*;

/// The standard normal density at zero.
const PEAK: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;

/// `erfcx(x) (x + 1/2)`, at `t = (x - 4) / (x + 4)`.
#[rustfmt::skip]
const SCALED_TAIL: &[f64] = &[
    5.887416002687244e-1, -3.63039831015095e-3, -4.06325616180925e-2, 3.004606402061112e-2, -1.437696779013833e-2,
    5.29783168173643e-3, -1.56846364727713e-3, 3.7282471862681e-4, -6.84848251505e-5, 8.59193080015e-6,
    -3.5791823117e-7, -1.2130699721e-7, 2.78828547e-8, -1.05289348e-9, -5.8589447e-10, 9.549178e-11, 7.04436e-12,
    -3.45055e-12, 4.584e-14, 1.0727e-13, -7.36e-15, -3.33e-15, 3.8e-16, 1.1e-16,
];

/// `y sqrt(s) / (s - log 2)` where `erfc(y) = 2 exp(-s)`, at `log(s) = 3.5 t + 3.125`. That reaches the least float64.
#[rustfmt::skip]
const INVERSE_TAIL: &[f64] = &[
    9.169731584641345e-1, 1.2032544525215687e-1, -4.959950753109276e-2, 1.082708791118877e-2, -1.6767945581667e-4,
    -6.4791901191734e-4, 1.7842175442634e-4, -3.67689461458e-6, -1.024308174763e-5, 2.6991073639e-6, -5.20074691e-9,
    -1.7141161233e-7, 4.193673892e-8, 1.36787743e-9, -3.25337344e-9, 6.7853713e-10, 8.37112e-11, -7.099147e-11,
    8.82413e-12, 3.91746e-12, -1.5059e-12, -5.192e-14, 1.4129e-13, -1.943e-14, -9.93e-15, 3.45e-15, 4.3e-16, -4.1e-16,
];

/// `1 - erf(x)`.
pub fn erfc(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let tail = scaled_tail(&x.abs()?)?.mul(exp_of_square(x, -1.0)?)?;
        x.lt(0)?.choose(tail.subtracted_from(2)?, tail)
    };
    with_slope(x, value, |x, _| exp_of_square(x, -1.0)?.mul(-FRAC_2_SQRT_PI))
}

/// `exp(x²) erfc(x)`.
pub fn erfcx(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let tail = scaled_tail(&x.abs()?)?;
        x.lt(0)?.choose(exp_of_square(&x.minimum(0)?, 1.0)?.mul(2)?.sub(&tail)?, tail)
    };
    with_slope(x, value, |x, y| x.mul(y)?.mul(2)?.sub(FRAC_2_SQRT_PI))
}

/// The standard normal distribution function.
pub fn ndtr(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let tail = scaled_normal_tail(x)?.mul(exp_of_square(x, -0.5)?)?;
        x.gt(0)?.choose(tail.subtracted_from(1)?, tail)
    };
    with_slope(x, value, |x, _| exp_of_square(x, -0.5)?.mul(PEAK))
}

/// The logarithm of [`ndtr`].
pub fn log_ndtr(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let scaled = scaled_normal_tail(x)?;
        let upper = scaled.mul(exp_of_square(x, -0.5)?)?.neg()?.log1p()?;
        x.gt(0)?.choose(upper, scaled.log()?.sub(x.mul(0.5)?.mul(x)?)?)
    };
    let slope = |x: &Tensor, y: &Tensor| {
        let is_upper = x.gt(0)?;
        let upper = exp_of_square(x, -0.5)?.div(is_upper.choose(y, 0)?.exp()?)?;
        let lower = erfcx(&x.unless(&is_upper, 0)?.mul(-FRAC_1_SQRT_2)?)?.mul(0.5)?.reciprocal()?;
        is_upper.choose(upper, lower)?.mul(PEAK)
    };
    with_slope(x, value, slope)
}

/// The inverse of the error function.
pub fn erfinv(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| inverse_tail(&x.abs()?.neg()?.log1p()?.neg()?)?.binary(CopySign, x);
    with_slope(x, value, |_, y| y.mul(y)?.exp()?.div(FRAC_2_SQRT_PI))
}

/// The inverse of [`ndtr`].
pub fn ndtri(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let depth = x.minimum(x.subtracted_from(1)?)?.mul(2)?.log()?.neg()?;
        inverse_tail(&depth)?.mul(SQRT_2)?.binary(CopySign, x.sub(0.5)?)
    };
    with_slope(x, value, |_, y| y.mul(y)?.mul(0.5)?.exp()?.div(PEAK))
}

/// `exp(factor x²)` for a factor of ±1 or ±1/2. Rounding `x²` would cost as many ULPs as the exponent is large.
fn exp_of_square(x: &Tensor, factor: f64) -> Result<Tensor> {
    // Beyond 40 the result is zero or infinite. Below, the coarse part has 12 bits, so that its square is exact.
    let x = x.clamp(-40, 40)?;
    let coarse = x.detach().mul(64)?.round()?.div(64)?;
    let rest = x.sub(&coarse)?.mul(x.add(&coarse)?)?;
    coarse.mul(&coarse)?.mul(factor)?.exp()?.mul(rest.mul(factor)?.exp()?)
}

/// [`erfcx`] of what is not negative.
fn scaled_tail(x: &Tensor) -> Result<Tensor> {
    chebyshev_on_ray(x, 4.0, SCALED_TAIL)?.div(x.add(0.5)?)
}

/// `exp(x² / 2) ndtr(-|x|)`.
fn scaled_normal_tail(x: &Tensor) -> Result<Tensor> {
    scaled_tail(&x.abs()?.mul(FRAC_1_SQRT_2)?)?.mul(0.5)
}

/// The `y` for which `erfc(y) = exp(-depth)`.
fn inverse_tail(depth: &Tensor) -> Result<Tensor> {
    let s = depth.minimum(750)?.add(LN_2)?;
    chebyshev(&s.log()?.sub(3.125)?.div(3.5)?, INVERSE_TAIL)?.mul(depth)?.div(s.sqrt()?)
}
