//! Activation functions. At a kink, the gradient is the one that PyTorch gives.

use pelton_ir::{Activation, Extreme};

use crate::prelude::*;
use crate::table::Attribute::Float;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(celu(x, alpha)).onnx("Celu", &[Float("alpha", 1.0)]).aten("celu"),
    operation!(elu(x, alpha)).onnx("Elu", &[Float("alpha", 1.0)]),
    operation!(gelu(x, approximate)).aten("gelu"),
    operation!(glu(x, axis)),
    operation!(hardsigmoid(x)),
    operation!(hardswish(x)).onnx("HardSwish", &[]),
    operation!(hardtanh(x, low, high)),
    operation!(leaky_relu(x, slope)).onnx("LeakyRelu", &[Float("alpha", 0.01)]).aten("leaky_relu"),
    operation!(log_sigmoid(x)),
    operation!(mish(x)).onnx("Mish", &[]),
    operation!(ramp(x, alpha, beta)).onnx("HardSigmoid", &[Float("alpha", 0.2), Float("beta", 0.5)]),
    operation!(relu(x)).onnx("Relu", &[]).aten("relu"),
    operation!(scaled_softplus(x, beta, threshold)),
    operation!(selu(x, alpha, gamma)).onnx("Selu", &[Float("alpha", 1.673_263_2), Float("gamma", 1.050_701)]),
    operation!(shrink(x, limit, bias)).onnx("Shrink", &[Float("lambd", 0.5), Float("bias", 0.0)]),
    operation!(sigmoid(x)).onnx("Sigmoid", &[]),
    operation!(silu(x)).aten("silu"),
    operation!(softmax(x, axis, log)),
    operation!(softplus(x)).onnx("Softplus", &[]),
    operation!(softsign(x)).onnx("Softsign", &[]),
    operation!(swish(x, alpha)).onnx("Swish", &[Float("alpha", 1.0)]),
    operation!(thresholded_relu(x, alpha)).onnx("ThresholdedRelu", &[Float("alpha", 1.0)]),
];

pub fn relu(x: &Tensor) -> Result<Tensor> {
    x.activation(Activation::Relu)
}

pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    x.activation(Activation::Sigmoid)
}

pub fn silu(x: &Tensor) -> Result<Tensor> {
    x.activation(Activation::Silu)
}

pub fn gelu(x: &Tensor, approximate: &str) -> Result<Tensor> {
    x.activation(if approximate == "tanh" { Activation::GeluTanh } else { Activation::Gelu })
}

pub fn softmax(x: &Tensor, axis: i64, log: bool) -> Result<Tensor> {
    x.softmax(axis, log)
}

/// One at the first largest element along the axis, and zero elsewhere.
pub fn hardmax(x: &Tensor, axis: usize) -> Result<Tensor> {
    if x.shape()[axis] == Size::ZERO {
        return Ok(x.clone());
    }
    let positions = arange(&x.shape()[axis])?.along_axis(axis, x.rank())?;
    x.arg_reduce(Extreme::Max, axis, true)?.eq(positions)?.astype(x.dtype())
}

pub fn swish(x: &Tensor, alpha: f64) -> Result<Tensor> {
    if alpha == 1.0 { silu(x) } else { x.rounded_once(|x| x.mul(sigmoid(&x.mul(alpha)?)?)) }
}

/// The first half along the axis, times the sigmoid of the second.
pub fn glu(x: &Tensor, axis: i64) -> Result<Tensor> {
    let at = x.axis(axis)?;
    let (len, half) = (&x.shape()[at], x.shape()[at].floor_div(&2i64.into()));
    let is_even = trace::are_equal(&[&half + &half], std::slice::from_ref(len));
    ensure!(is_even, Value, "glu: axis {axis} of shape {} must have an even size", x.shape());
    x.rounded_once(|x| x.part(at, Size::ZERO, &half)?.mul(sigmoid(&x.part(at, &half, len - &half)?)?))
}

/// Clips to an interval, at whose ends the gradient is zero.
pub fn hardtanh(x: &Tensor, low: Operand<'_>, high: Operand<'_>) -> Result<Tensor> {
    if !x.requires_grad() {
        return x.clamp(low, high);
    }
    // A maximum would pass half of the gradient where its operands are equal.
    x.unless(&x.ge(high.clone())?, high)?.unless(&x.le(low.clone())?, low)
}

/// `alpha * x + beta`, clipped to the interval from 0 to 1.
pub fn ramp(x: &Tensor, alpha: f64, beta: f64) -> Result<Tensor> {
    x.rounded_once(|x| hardtanh(&x.mul(alpha)?.add(beta)?, 0.into(), 1.into()))
}

/// A ramp from -3 to 3. Adding before scaling keeps the results near -3 accurate.
pub fn hardsigmoid(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| hardtanh(x, (-3).into(), 3.into())?.add(3)?.div(6))
}

pub fn hardswish(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| x.mul(hardsigmoid(x)?))
}

/// The slope may be a tensor, which is PReLU. One that is wider than `x` does not widen the result.
pub fn leaky_relu(x: &Tensor, slope: Operand<'_>) -> Result<Tensor> {
    x.gt(0)?.choose(x, x.mul(slope)?.in_dtype_of(x)?)
}

pub fn thresholded_relu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(alpha)?.choose(x, 0)
}

/// Moves what lies beyond `limit` towards zero by `bias`, and makes the rest zero.
pub fn shrink(x: &Tensor, limit: f64, bias: f64) -> Result<Tensor> {
    let real = x.as_real()?;
    real.lt(-limit)?.choose(real.add(bias)?, real.gt(limit)?.choose(real.sub(bias)?, 0)?)?.astype(x.dtype())
}

/// `x` where it is positive, and elsewhere `alpha * (exp(x / width) - 1)`.
fn exponential_below_zero(x: &Tensor, alpha: Operand<'_>, width: Option<Operand<'_>>) -> Result<Tensor> {
    x.rounded_once(|x| {
        let is_positive = x.gt(0)?;
        // An overflow in the branch that is not chosen would put NaN into the gradient.
        let below = x.unless(&is_positive, 0)?;
        is_positive.choose(x, width.map_or(Ok(below.clone()), |width| below.div(width))?.expm1()?.mul(alpha)?)
    })
}

pub fn elu(x: &Tensor, alpha: Operand<'_>) -> Result<Tensor> {
    exponential_below_zero(x, alpha, None)
}

pub fn celu(x: &Tensor, alpha: Operand<'_>) -> Result<Tensor> {
    exponential_below_zero(x, alpha.clone(), Some(alpha))
}

pub fn selu(x: &Tensor, alpha: f64, gamma: f64) -> Result<Tensor> {
    x.rounded_once(|x| elu(x, alpha.into())?.mul(gamma))
}

/// `log(1 + exp(x))`, without overflow.
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| {
        // Unlike a maximum and an absolute value, choices keep all of the derivatives at zero.
        let is_positive = x.gt(0)?;
        is_positive.choose(x, 0)?.add(is_positive.choose(x.neg()?, x)?.exp()?.log1p()?)
    })
}

/// `softplus(beta * x) / beta`, or `x` itself where `beta * x` exceeds the threshold.
pub fn scaled_softplus(x: &Tensor, beta: Operand<'_>, threshold: Operand<'_>) -> Result<Tensor> {
    x.rounded_once(|x| {
        let scaled = x.mul(beta.clone())?;
        scaled.gt(threshold)?.choose(x, softplus(&scaled)?.div(beta)?)
    })
}

pub fn log_sigmoid(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| softplus(&x.neg()?)?.subtracted_from(0))
}

pub fn mish(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| x.mul(softplus(x)?.tanh()?))
}

pub fn softsign(x: &Tensor) -> Result<Tensor> {
    x.rounded_once(|x| x.div(x.abs()?.add(1)?))
}
