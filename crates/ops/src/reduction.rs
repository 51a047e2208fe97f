//! Reductions and running totals that take more than one primitive.

use super::elementwise::{is_finite, log_add_exp};
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(log_sum_exp(x, axes, keep_dims)),
    operation!(running_log_sum_exp(x, axis)).onnx("LogCumSumExp", &[crate::table::Attribute::Int("axis", 0)]),
    operation!(standard_deviation(x, axes, keep_dims, correction)),
    operation!(variance(x, axes, keep_dims, correction)),
    operation!(vector_norm(x, axes, keep_dims, order)),
];

/// The least and the greatest value of a dtype, which a maximum and a minimum start from.
pub fn limits(dtype: DType) -> [Scalar; 2] {
    match dtype {
        DType::Bool => [false.into(), true.into()],
        _ if dtype.is_float() => [f64::NEG_INFINITY.into(), f64::INFINITY.into()],
        _ => [*dtype.integer_range().start(), *dtype.integer_range().end()].map(Scalar::Int),
    }
}

/// A power of values that are not negative. Its gradient at zero is zero and not infinite, as a norm's is in PyTorch.
pub fn power_flat_at_zero(x: &Tensor, exponent: f64) -> Result<Tensor> {
    if !x.requires_grad() {
        return x.pow(exponent);
    }
    let is_zero = x.eq(0)?;
    x.unless(&is_zero, 1)?.pow(exponent)?.unless(&is_zero, 0f64.powf(exponent))
}

/// The square root, whose gradient at zero is zero.
pub fn root(x: &Tensor) -> Result<Tensor> {
    power_flat_at_zero(x, 0.5)
}

/// The sum of squared deviations from the mean, over their number less `correction`. NaN if that is not positive.
pub fn variance(x: &Tensor, axes: Axes, keep_dims: bool, correction: f64) -> Result<Tensor> {
    x.rounded_once(|x| {
        // Measured from one of its own elements, a constant has no variance at all, however its mean would round.
        let x = x.sub(axes.iter().try_fold(x.detach(), |first, axis| first.range(axis, None, Some(1)))?)?;
        let deviations = x.sub(x.mean(axes, true)?)?;
        let squares = deviations.mul(&deviations)?.reduce(Reduction::Sum, axes, keep_dims)?;
        let count = axes.iter().fold(Size::ONE, |count, axis| count * &x.shape()[axis]);
        match count.constant().map(|count| count as f64 - correction) {
            Some(freedom) => squares.div(if freedom > 0.0 { freedom } else { f64::NAN }),
            None => {
                let freedom = x.number(count)?.sub(correction)?;
                squares.div(freedom.gt(0)?.choose(&freedom, f64::NAN)?)
            }
        }
    })
}

pub fn standard_deviation(x: &Tensor, axes: Axes, keep_dims: bool, correction: f64) -> Result<Tensor> {
    x.rounded_once(|x| root(&variance(x, axes, keep_dims, correction)?))
}

/// The maximum, which is `least` where there are no elements.
fn maximum_from(x: &Tensor, axes: Axes, keep_dims: bool, least: f64) -> Result<Tensor> {
    let mut may_be_empty = axes.iter().filter(|&axis| x.shape()[axis].constant().is_none_or(|len| len == 0));
    let padded = may_be_empty.try_fold(x.clone(), |x, axis| x.pad_axis(axis, Size::ZERO, Size::ONE, least.into()))?;
    padded.reduce(Reduction::Max, axes, keep_dims)
}

/// `log(sum(exp(x)))`, without overflow on the way.
pub fn log_sum_exp(x: &Tensor, axes: Axes, keep_dims: bool) -> Result<Tensor> {
    x.rounded_once(|x| {
        let peak = maximum_from(&x.detach(), axes, true, f64::NEG_INFINITY)?;
        let peak = is_finite(&peak)?.choose(&peak, 0)?;
        let total = x.sub(&peak)?.exp()?.reduce(Reduction::Sum, axes, keep_dims)?;
        total.log()?.add(peak.reshape(total.shape().clone())?)
    })
}

pub fn running_log_sum_exp(x: &Tensor, axis: i64) -> Result<Tensor> {
    let axis = x.axis(axis)?;
    let terms = x.move_axis(axis, 0)?;
    let step = |total: &[Tensor], term: &[Tensor]| Ok(vec![log_add_exp((&total[0]).into(), (&term[0]).into())?; 2]);
    let nothing = Tensor::full(TensorType::new(terms.dtype(), &terms.shape()[1..]), f64::NEG_INFINITY)?;
    pelton_tensor::control::scan(&[terms], vec![nothing], &step)?[1].move_axis(0, axis)
}

/// `sum(abs(x) ** order) ** (1 / order)`. Order 0 counts what is not zero, and the infinite orders give the extremes.
pub fn vector_norm(x: &Tensor, axes: Axes, keep_dims: bool, order: f64) -> Result<Tensor> {
    let sum = |terms: Tensor| terms.reduce(Reduction::Sum, axes, keep_dims);
    x.rounded_once(|x| match order {
        0.0 => sum(x.ne(0)?)?.astype(x.dtype()),
        1.0 => sum(x.abs()?),
        2.0 => root(&sum(x.mul(x)?)?),
        f64::INFINITY => maximum_from(&x.abs()?, axes, keep_dims, 0.0),
        f64::NEG_INFINITY => x.abs()?.reduce(Reduction::Min, axes, keep_dims),
        _ => power_flat_at_zero(&sum(power_flat_at_zero(&x.abs()?, order)?)?, 1.0 / order),
    })
}
