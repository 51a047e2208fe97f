//! The logarithm of the gamma function, and its derivatives.
//!
//! An argument `x` below one half is reflected to `1 - x`. From there to [`LARGE`] a fitted series or a recurrence
//! serves, and beyond it Stirling's series.

use std::f64::consts::{LN_2, PI};

use super::series::{chebyshev, polynomial};
use super::{offset_from_integer, with_slope};
use crate::prelude::*;

const LARGE: i64 = 8;

/// The factorial of any higher order overflows.
const HIGHEST_ORDER: usize = 170;

/// The Bernoulli numbers B₂, B₄ and so on.
const BERNOULLI: [f64; 8] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0, -3617.0 / 510.0];

/// The positive zero of digamma, as the nearest float32 and the rest.
const DIGAMMA_ZERO: [f64; 2] = [1.4616321325302124, 1.2438149938918909e-8];

/// `lgamma(y) sqrt(y) / ((y - 1) (y - 2))`, at `y = 2 * 4^t`.
#[rustfmt::skip]
const LOG_GAMMA: &[f64] = &[
    5.771186062005942e-1, 1.814526684136475e-2, -2.051257771240749e-2, -9.3193785079951e-4, 2.711967023651e-4,
    2.898079147345e-5, -4.82039896149e-6, -6.2209068988e-7, 1.3551560737e-7, 5.0412612e-9, -4.03785099e-9,
    3.7723556e-10, 8.763474e-11, -2.810956e-11, 1.127e-13, 1.24628e-12, -1.5318e-13, -4.029e-14, 1.129e-14, 7.5e-16,
    -5.9e-16,
];

/// `digamma(y) y / (y - DIGAMMA_ZERO)`, at `y = 2 * 4^t`.
#[rustfmt::skip]
const DIGAMMA: &[f64] = &[
    1.6577906021375006, 7.24699756147763e-1, 8.648285505002706e-2, -2.1255542507631e-3, -6.9413377417825e-4,
    8.061758582817e-5, -9.4361028813e-7, -1.68810559515e-6, 4.9782021512e-7, -2.368589023e-8, -2.203205762e-8,
    4.6972504e-9, 4.5019516e-10, -2.9983673e-10, 1.532409e-11, 1.346601e-11, -2.34174e-12, -4.3318e-13, 1.6559e-13,
    5.67e-15, -9.01e-15, 5.3e-16, 4.1e-16,
];

/// The logarithm of the magnitude of the gamma function.
pub fn lgamma(x: &Tensor) -> Result<Tensor> {
    let value = |x: &Tensor| {
        let is_reflected = x.lt(0.5)?;
        let y = x.unless(&is_reflected, x.subtracted_from(1)?)?;
        let (small, large) = (y.minimum(LARGE)?, y.maximum(LARGE)?);
        let near = fitted(&small, LOG_GAMMA)?.div(small.sqrt()?)?.mul(small.sub(1)?.mul(small.sub(2)?)?)?;
        let rest = stirling(&large, |k| 1.0 / (k * (k - 1.0)))?.div(&large)?.add(0.5 * ((2.0 * PI).ln() - 1.0))?;
        let direct = y.lt(LARGE)?.choose(near, large.sub(0.5)?.mul(large.log()?.sub(1)?)?.add(rest)?)?;
        let sine = offset_from_integer(&is_reflected.choose(x, 0.5)?)?.abs()?.mul(PI)?.sin()?;
        let reflected = sine.div(PI)?.log()?.add(&direct)?.neg()?;
        is_reflected.choose(reflected, direct)?.unless(&y.eq(f64::INFINITY)?, f64::INFINITY)
    };
    with_slope(x, value, |x, _| polygamma(0, x))
}

/// Digamma, which is the derivative of [`lgamma`], differentiated `order` times.
pub fn polygamma(order: usize, x: &Tensor) -> Result<Tensor> {
    ensure!(order <= HIGHEST_ORDER, Value, "polygamma: the order must be at most {HIGHEST_ORDER}, not {order}");
    let value = |x: &Tensor| {
        let is_reflected = x.lt(0.5)?;
        let y = x.unless(&is_reflected, x.subtracted_from(1)?)?;
        let direct = if order == 0 { digamma(&y) } else { higher_derivative(order as i32, &y) }?;
        let offset = offset_from_integer(&is_reflected.choose(x, 0.5)?)?;
        let mirrored = if order.is_multiple_of(2) { direct.clone() } else { direct.neg()? };
        let result = is_reflected.choose(mirrored.sub(cotangent_derivative(order, &offset)?)?, direct)?;
        // Digamma has both signs at a pole, and only zero has a sign that tells which is meant.
        if order == 0 { result.unless(&offset.eq(0)?.and(x.ne(0)?)?, f64::NAN) } else { Ok(result) }
    };
    with_slope(x, value, move |x, _| polygamma(order + 1, x))
}

/// A table's series, for `y` from one half to [`LARGE`].
fn fitted(y: &Tensor, table: &[f64]) -> Result<Tensor> {
    chebyshev(&y.mul(0.5)?.log()?.mul(0.5 / LN_2)?, table)
}

/// The sum of `weight(k) B_k / y^(k - 2)` over the even `k` from 2.
fn stirling(y: &Tensor, weight: impl Fn(f64) -> f64) -> Result<Tensor> {
    let count = if y.dtype() == DType::F64 { BERNOULLI.len() } else { 3 };
    let terms = BERNOULLI[..count].iter().zip(1..).map(|(number, half)| number * weight(f64::from(2 * half)));
    polynomial(&y.reciprocal()?.pow(2)?, &Vec::from_iter(terms))
}

/// For `y` from one half on.
fn digamma(y: &Tensor) -> Result<Tensor> {
    let (small, large) = (y.minimum(LARGE)?, y.maximum(LARGE)?);
    let near = fitted(&small, DIGAMMA)?.mul(small.sub(DIGAMMA_ZERO[0])?.sub(DIGAMMA_ZERO[1])?)?.div(small)?;
    let rest = stirling(&large, f64::recip)?.div(&large)?.add(0.5)?.div(&large)?;
    y.lt(LARGE)?.choose(near, large.log()?.sub(rest)?)
}

/// For `y` from one half on: a multiple of the sum of `(y + k)^-(order + 1)`, whose tail is Euler and Maclaurin's.
fn higher_derivative(order: i32, y: &Tensor) -> Result<Tensor> {
    let (n, large) = (f64::from(order), y.add(LARGE)?);
    let weight = |k: f64| (1..k as i32).map(|j| (n + f64::from(j)) / f64::from(j + 1)).product();
    let tail = stirling(&large, weight)?.div(&large)?.add(0.5)?.div(&large)?.add(n.recip())?.mul(large.pow(-n)?)?;
    let sum = (0..LARGE).rev().try_fold(tail, |sum, k| sum.add(y.add(k)?.pow(n + 1.0)?.reciprocal()?))?;
    sum.mul(-(1..=order).map(|k| -f64::from(k)).product::<f64>())
}

/// `π cot(π x)`, differentiated `order` times, for `x` within one half of zero.
fn cotangent_derivative(order: usize, x: &Tensor) -> Result<Tensor> {
    // Each derivative is a polynomial in the cotangent c, whose own derivative is -π (1 + c²).
    let mut terms = vec![0.0, PI];
    for _ in 0..order {
        let slope = |power: usize| terms.get(power).map_or(0.0, |term| -PI * power as f64 * term);
        terms = (0..=terms.len()).map(|power| slope(power + 1) + slope(power.saturating_sub(1))).collect();
    }
    let cosine = x.abs()?.subtracted_from(0.5)?.mul(PI)?.sin()?;
    polynomial(&cosine.div(x.mul(PI)?.sin()?)?, &terms)
}
