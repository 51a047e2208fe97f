//! The decompositions of the activations and of their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::CompareOp::Le;
use super::sketch::Expr;
use super::{Activation, Composite, UnaryOp};

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

pub(super) fn forward(activation: Activation, x: Expr<'_>) -> Expr<'_> {
    match activation {
        Activation::Relu => x.unless(x.is(Le, 0.0), 0.0),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => x * normal_cdf(x),
        Activation::GeluTanh => x * approximate_normal_cdf(x),
    }
}

pub(super) fn backward<'a>(activation: Activation, grad: Expr<'a>, saved: Expr<'a>) -> Expr<'a> {
    match (activation, saved) {
        (Activation::Relu, y) => grad.unless(y.is(Le, 0.0), 0.0),
        (Activation::Sigmoid, y) => grad * y * (1.0 - y),
        (Activation::Silu, x) => {
            let gate = sigmoid(x);
            grad * gate * (1.0 + x * (1.0 - gate))
        }
        (Activation::Gelu, x) => grad * (normal_cdf(x) + x * (-0.5 * x * x).exp() * (0.5 * SQRT_2_OVER_PI)),
        (Activation::GeluTanh, x) => {
            let gate = approximate_normal_cdf(x);
            grad * (gate + x * gate * (1.0 - gate) * (2.0 * SQRT_2_OVER_PI) * (1.0 + 3.0 * GELU_CUBIC * x * x))
        }
    }
}

fn sigmoid(x: Expr<'_>) -> Expr<'_> {
    x.then(Composite::Activation(Activation::Sigmoid))
}

fn normal_cdf(x: Expr<'_>) -> Expr<'_> {
    0.5 * (1.0 + (x * FRAC_1_SQRT_2).unary(UnaryOp::Erf))
}

/// Computes `(1 + tanh(u)) / 2` as a sigmoid, which does not cancel for negative `x`.
fn approximate_normal_cdf(x: Expr<'_>) -> Expr<'_> {
    sigmoid(2.0 * SQRT_2_OVER_PI * (x + GELU_CUBIC * x * x * x))
}
