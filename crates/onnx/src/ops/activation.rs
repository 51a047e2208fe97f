//! The activation functions whose attributes need reading. The others are in `composed.rs`.

use std::sync::Arc;

use pelton_ops::activation::*;
use pelton_ops::elementwise::clip;
use pelton_ops::recurrent::Function;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("GeGLU", 2..=2, |a| gated(approximation(a), gelu)),
    op("Gelu", 1..=1, |a| with(approximation(a), gelu)),
    op("Hardmax", 1..=1, |a| along_axis(a, hardmax)),
    op("LogSoftmax", 1..=1, |a| along_axis(a, |x, axis| softmax(x, axis as i64, true))),
    op("PRelu", 2..=2, parametric_relu),
    op("Softmax", 1..=1, |a| along_axis(a, |x, axis| softmax(x, axis as i64, false))),
    op("SwiGLU", 2..=2, |a| gated(a.float_or("alpha", 1.0), swish)),
];

/// The activations that an attribute can name, each with the defaults of the parameters that it takes.
#[expect(clippy::type_complexity, reason = "it is a table")]
const FUNCTIONS: [(&str, fn(&Tensor, f64, f64) -> Result<Tensor>, &[f64]); 14] = [
    ("relu", |x, _, _| relu(x), &[]),
    ("tanh", |x, _, _| x.tanh(), &[]),
    ("sigmoid", |x, _, _| sigmoid(x), &[]),
    ("affine", |x, alpha, beta| affine(x, (alpha, beta)), &[1.0, 0.0]),
    ("leakyrelu", |x, alpha, _| leaky_relu(x, alpha.into()), &[0.01]),
    ("thresholdedrelu", |x, alpha, _| thresholded_relu(x, alpha), &[1.0]),
    ("scaledtanh", |x, alpha, beta| scaled_tanh(x, (alpha, beta)), &[1.0, 1.0]),
    ("hardsigmoid", ramp, &[0.2, 0.5]),
    ("elu", |x, alpha, _| elu(x, alpha.into()), &[1.0]),
    ("softsign", |x, _, _| softsign(x), &[]),
    ("softplus", |x, _, _| softplus(x), &[]),
    ("selu", selu, &[1.673_263_2, 1.050_701]),
    ("hardswish", |x, _, _| hardswish(x), &[]),
    ("clip", |x, low, high| clip(x, Some(low.into()), Some(high.into())), &[f64::NEG_INFINITY, f64::INFINITY]),
];

/// The activation that an attribute of another operator names.
///
/// `alpha` and `beta` are called only if the activation takes such a parameter, since they may use up a list.
pub fn named(
    a: &Attributes<'_>,
    name: &str,
    alpha: impl FnOnce() -> Option<f64>,
    beta: impl FnOnce() -> Option<f64>,
) -> Function {
    let found = FUNCTIONS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name));
    a.support(found.is_some(), format_args!("the activation {name:?}"));
    let &(_, formula, defaults) = found.unwrap_or(&FUNCTIONS[0]);
    let alpha = defaults.first().map_or(0.0, |&default| alpha().unwrap_or(default));
    let beta = defaults.get(1).map_or(0.0, |&default| beta().unwrap_or(default));
    Arc::new(move |x| formula(x, alpha, beta))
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

fn approximation(a: &Attributes<'_>) -> &'static str {
    a.choice("approximate", &[("none", "none"), ("tanh", "tanh")])
}

pub fn affine(x: &Tensor, (alpha, beta): (f64, f64)) -> Result<Tensor> {
    x.mul(alpha)?.add(beta)
}

pub fn scaled_tanh(x: &Tensor, (alpha, beta): (f64, f64)) -> Result<Tensor> {
    x.mul(beta)?.tanh()?.mul(alpha)
}

fn parametric_relu(a: &Attributes<'_>) -> Lowering {
    a.support(a.opset >= 7, "PRelu before opset 7");
    one(|c| leaky_relu(&c.tensor(0)?, c.tensor(1)?.into()))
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
