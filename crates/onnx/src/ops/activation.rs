//! Activation functions.

use pelton_ir::{Activation, Extreme};

use super::arithmetic::clipped;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Celu", 1..=1, |a| with(a.float_or("alpha", 1.0), celu)),
    op("Elu", 1..=1, |a| with(a.float_or("alpha", 1.0), elu)),
    op("GeGLU", 2..=2, |a| gated(gelu_form(a), |x, form| x.activation(form))),
    op("Gelu", 1..=1, |a| exactly(gelu_form(a))),
    op("HardSigmoid", 1..=1, |a| with((a.float_or("alpha", 0.2), a.float_or("beta", 0.5)), hard_sigmoid)),
    op("HardSwish", 1..=1, |_| with((), |x, ()| hard_swish(x))),
    op("Hardmax", 1..=1, |a| along_axis(a, hardmax)),
    op("LeakyRelu", 1..=1, |a| with(a.float_or("alpha", 0.01), leaky_relu)),
    op("LogSoftmax", 1..=1, |a| along_axis(a, |x, axis| x.softmax(axis as i64, true))),
    op("Mish", 1..=1, |_| with((), |x, ()| x.mul(softplus(x)?.tanh()?))),
    op("PRelu", 2..=2, parametric_relu),
    op("Relu", 1..=1, |_| exactly(Activation::Relu)),
    op("Selu", 1..=1, |a| {
        with((a.float_or("alpha", 1.673_263_2), a.float_or("gamma", 1.050_701)), |x, (alpha, gamma)| {
            elu(x, alpha)?.mul(gamma)
        })
    }),
    op("Shrink", 1..=1, |a| with((a.float_or("lambd", 0.5), a.float_or("bias", 0.0)), shrink)),
    op("Sigmoid", 1..=1, |_| exactly(Activation::Sigmoid)),
    op("Softmax", 1..=1, |a| along_axis(a, |x, axis| x.softmax(axis as i64, false))),
    op("Softplus", 1..=1, |_| with((), |x, ()| softplus(x))),
    op("Softsign", 1..=1, |_| with((), |x, ()| softsign(x))),
    op("SwiGLU", 2..=2, |a| gated(a.float_or("alpha", 1.0), swish)),
    op("Swish", 1..=1, |a| with(a.float_or("alpha", 1.0), swish)),
    op("ThresholdedRelu", 1..=1, |a| with(a.float_or("alpha", 1.0), thresholded_relu)),
];

/// An activation that another operator names in an attribute.
#[derive(Clone, Copy)]
pub struct Function {
    formula: fn(&Tensor, f64, f64) -> Result<Tensor>,
    alpha: f64,
    beta: f64,
}

/// Each with the defaults of the parameters that it takes.
#[expect(clippy::type_complexity, reason = "it is a table")]
const FUNCTIONS: [(&str, fn(&Tensor, f64, f64) -> Result<Tensor>, &[f64]); 14] = [
    ("relu", |x, _, _| x.activation(Activation::Relu), &[]),
    ("tanh", |x, _, _| x.tanh(), &[]),
    ("sigmoid", |x, _, _| x.activation(Activation::Sigmoid), &[]),
    ("affine", |x, alpha, beta| affine(x, (alpha, beta)), &[1.0, 0.0]),
    ("leakyrelu", |x, alpha, _| leaky_relu(x, alpha), &[0.01]),
    ("thresholdedrelu", |x, alpha, _| thresholded_relu(x, alpha), &[1.0]),
    ("scaledtanh", |x, alpha, beta| scaled_tanh(x, (alpha, beta)), &[1.0, 1.0]),
    ("hardsigmoid", |x, alpha, beta| hard_sigmoid(x, (alpha, beta)), &[0.2, 0.5]),
    ("elu", |x, alpha, _| elu(x, alpha), &[1.0]),
    ("softsign", |x, _, _| softsign(x), &[]),
    ("softplus", |x, _, _| softplus(x), &[]),
    ("selu", |x, alpha, gamma| elu(x, alpha)?.mul(gamma), &[1.673_263_2, 1.050_701]),
    ("hardswish", |x, _, _| hard_swish(x), &[]),
    (
        "clip",
        |x, low, high| clipped(x, [Some(x.number(low)?), Some(x.number(high)?)]),
        &[f64::NEG_INFINITY, f64::INFINITY],
    ),
];

impl Function {
    /// `alpha` and `beta` are asked only if it takes such a parameter.
    pub fn named(
        a: &Attributes<'_>,
        name: &str,
        alpha: impl FnOnce() -> Option<f64>,
        beta: impl FnOnce() -> Option<f64>,
    ) -> Self {
        let found = FUNCTIONS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name));
        a.support(found.is_some(), format_args!("the activation {name:?}"));
        let &(_, formula, defaults) = found.unwrap_or(&FUNCTIONS[0]);
        let alpha = defaults.first().map_or(0.0, |&default| alpha().unwrap_or(default));
        Self { formula, alpha, beta: defaults.get(1).map_or(0.0, |&default| beta().unwrap_or(default)) }
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        (self.formula)(x, self.alpha, self.beta)
    }
}

fn exactly(activation: Activation) -> Lowering {
    one(move |c| c.tensor(0)?.activation(activation))
}

pub fn with<P: Copy + Send + Sync + 'static>(parameters: P, formula: fn(&Tensor, P) -> Result<Tensor>) -> Lowering {
    one(move |c| c.tensor(0).and_then(|x| formula(&x, parameters)?.astype(x.dtype())))
}

fn gated<P: Copy + Send + Sync + 'static>(parameters: P, formula: fn(&Tensor, P) -> Result<Tensor>) -> Lowering {
    one(move |c| {
        let (gate, x) = (c.tensor(0)?, c.tensor(1)?);
        ensure!(
            trace::are_equal(gate.shape(), x.shape()),
            Value,
            "the shapes {} and {} differ",
            gate.shape(),
            x.shape()
        );
        formula(&gate, parameters)?.mul(x)
    })
}

fn gelu_form(a: &Attributes<'_>) -> Activation {
    a.choice("approximate", &[("none", Activation::Gelu), ("tanh", Activation::GeluTanh)])
}

pub fn affine(x: &Tensor, (alpha, beta): (f64, f64)) -> Result<Tensor> {
    x.mul(alpha)?.add(beta)
}

pub fn scaled_tanh(x: &Tensor, (alpha, beta): (f64, f64)) -> Result<Tensor> {
    x.mul(beta)?.tanh()?.mul(alpha)
}

fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    let is_positive = x.gt(0)?;
    is_positive.choose(x, x.unless(&is_positive, 0)?.expm1()?.mul(alpha)?)
}

fn celu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    let is_positive = x.gt(0)?;
    is_positive.choose(x, x.unless(&is_positive, 0)?.div(alpha)?.expm1()?.mul(alpha)?)
}

/// At its two corners the gradient is zero, as in PyTorch.
fn hard_sigmoid(x: &Tensor, (alpha, beta): (f64, f64)) -> Result<Tensor> {
    let line = affine(x, (alpha, beta))?;
    if line.requires_grad() { line.unless(&line.le(0)?, 0)?.unless(&line.ge(1)?, 1) } else { line.clamp(0, 1) }
}

fn hard_swish(x: &Tensor) -> Result<Tensor> {
    x.mul(hard_sigmoid(x, (1.0 / 6.0, 0.5))?)
}

fn leaky_relu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(0)?.choose(x, x.mul(alpha)?)
}

fn thresholded_relu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    x.gt(alpha)?.choose(x, 0)
}

/// Choices, unlike a maximum and an absolute value, leave it all its derivatives at zero.
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    let is_positive = x.gt(0)?;
    is_positive.choose(x, 0)?.add(is_positive.choose(x.neg()?, x)?.exp()?.log1p()?)
}

fn softsign(x: &Tensor) -> Result<Tensor> {
    x.div(x.abs()?.add(1)?)
}

pub fn swish(x: &Tensor, alpha: f64) -> Result<Tensor> {
    if alpha == 1.0 { x.activation(Activation::Silu) } else { x.mul(x.mul(alpha)?.activation(Activation::Sigmoid)?) }
}

fn shrink(x: &Tensor, (limit, bias): (f64, f64)) -> Result<Tensor> {
    let x = if x.dtype().is_float() { x.clone() } else { x.astype(DType::F64)? };
    x.lt(-limit)?.choose(x.add(bias)?, x.gt(limit)?.choose(x.sub(bias)?, 0)?)
}

fn parametric_relu(a: &Attributes<'_>) -> Lowering {
    a.support(a.opset >= 7, "PRelu before opset 7");
    one(|c| c.tensor(0).and_then(|x| x.gt(0)?.choose(&x, x.mul(c.tensor(1)?)?)))
}

/// Before opset 13, all axes from the given one count as one.
fn along_axis(a: &Attributes<'_>, function: fn(&Tensor, usize) -> Result<Tensor>) -> Lowering {
    let flattens = a.opset < 13;
    let axis = a.int_or("axis", if flattens { 1 } else { -1 });
    one(move |c| {
        let x = c.tensor(0)?;
        let axis = x.axis(axis)?;
        function(&if flattens { x.merge_axes(axis..x.rank())? } else { x.clone() }, axis)?.reshape(x.shape().clone())
    })
}

fn hardmax(x: &Tensor, axis: usize) -> Result<Tensor> {
    let positions = arange(&x.shape()[axis])?.along_axis(axis, x.rank())?;
    if x.shape()[axis] == Size::ZERO {
        Ok(x.clone())
    } else {
        x.arg_reduce(Extreme::Max, axis, true)?.eq(positions)?.astype(x.dtype())
    }
}
