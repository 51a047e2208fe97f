//! Sums of series.
//!
//! Each table of Chebyshev coefficients in this family is the interpolant of the function that its comment names, at 64
//! Chebyshev points and with 30 digits, up to its last term above 1e-16 of the first.

use crate::prelude::*;

/// The sum of `coefficients[k] * x^k`.
pub(super) fn polynomial(x: &Tensor, coefficients: &[f64]) -> Result<Tensor> {
    let (&last, rest) = coefficients.split_last().expect("a polynomial has a term");
    rest.iter().rev().try_fold(x.number(last)?, |sum, &coefficient| sum.mul(x)?.add(coefficient))
}

/// The sum of `coefficients[k] * T_k(t)` for `t` from -1 to 1, by Clenshaw's rule. Float32 needs fewer of the terms.
pub(super) fn chebyshev(t: &Tensor, coefficients: &[f64]) -> Result<Tensor> {
    let negligible = if t.dtype() == DType::F64 { 0.0 } else { 1e-8 * coefficients[0] };
    let last = coefficients.iter().rposition(|term| term.abs() > negligible).expect("the first term counts");
    let (twice, mut sum, mut former) = (t.add(t)?, t.number(coefficients[last])?, t.number(0)?);
    for &coefficient in coefficients[1..last].iter().rev() {
        (sum, former) = (twice.mul(&sum)?.sub(former)?.add(coefficient)?, sum);
    }
    t.mul(sum)?.sub(former)?.add(coefficients[0])
}

/// The same at `t = (x - middle) / (x + middle)`, for `x` from zero to infinity.
pub(super) fn chebyshev_on_ray(x: &Tensor, middle: f64, coefficients: &[f64]) -> Result<Tensor> {
    chebyshev(&x.number(2.0 * middle)?.div(x.add(middle)?)?.subtracted_from(1)?, coefficients)
}
