//! What each composite means, in simpler operations.

mod attention;
mod sketch;
mod sparse;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use self::attention::Attention;
use self::sketch::{Expr, Sketch};
use crate::CompareOp::{Eq, Le};
use crate::{Activation, Axes, BinaryOp, Composite, Graph, Norm, Op, Result, Shape, TensorType, UnaryOp};

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

impl Composite {
    /// A graph with the same results. Half-precision operands are widened once, and results rounded once.
    pub fn decompose(self, inputs: &[&TensorType]) -> Result<Graph> {
        let types = Op::Composite(self).infer(inputs)?;
        let sketch = Sketch::default();
        let operands: Vec<_> = inputs.iter().map(|ty| sketch.input(ty).cast(ty.dtype.widened())).collect();
        let results = self.formula(&operands).into_iter().zip(&types);
        sketch.finish(&results.map(|(result, ty)| result.cast(ty.dtype)).collect::<Vec<_>>())
    }

    fn formula<'a>(self, operands: &[Expr<'a>]) -> Vec<Expr<'a>> {
        match (self, operands) {
            (Self::Activation(activation), &[x]) => vec![activate(activation, x)],
            (Self::ActivationGrad(activation), &[grad, saved]) => vec![activation_grad(activation, grad, saved)],
            (Self::TanhGrad, &[grad, y]) => vec![grad * (1.0 - y * y)],
            (Self::Linear, &[x, weight, ref bias @ ..]) => vec![plus(linear(x, weight), bias)],
            (Self::Softmax { log }, &[x]) => {
                let shifted = x - x.max(x.last_axis());
                let powers = shifted.exp();
                if log {
                    // The greatest elements' ones would swallow the small powers of a confident row.
                    let ties = shifted.is(Eq, 0.0).cast(x.ty().dtype);
                    let excess = (powers - ties).sum(x.last_axis()) + (ties.sum(x.last_axis()) - 1.0);
                    vec![shifted - excess.unary(UnaryOp::Log1p)]
                } else {
                    vec![powers / powers.sum(x.last_axis())]
                }
            }
            (Self::SoftmaxGrad { log: false }, &[grad, y]) => vec![softmax_grad(grad, y)],
            (Self::SoftmaxGrad { log: true }, &[grad, y]) => vec![grad - y.exp() * grad.sum(y.last_axis())],
            (Self::Norm { norm, eps }, &[x, weight, ref bias @ ..]) => {
                Normalized::new(norm, eps, x).forward(weight, bias)
            }
            (Self::NormGrad { norm, eps }, &[grad, x, weight, ..]) => {
                Normalized::new(norm, eps, x).backward(grad, weight)
            }
            (Self::CrossEntropy { ignore_index }, &[logits, targets]) => cross_entropy(logits, targets, ignore_index),
            (Self::CrossEntropyGrad { ignore_index }, &[grad, logits, targets, _]) => {
                let targets = targets.unsqueeze_last();
                let chosen = targets.compare(Eq, targets.iota(&logits.shape()[1])).cast(logits.ty().dtype);
                let error = logits.then(Self::Softmax { log: false }) - chosen;
                vec![(error * grad.unsqueeze_last()).unless(targets.is(Eq, ignore_index), 0.0)]
            }
            (Self::Attention { scale, causal }, &[query, key, value, ref options @ ..]) => {
                Attention::new([query, key, value], options, scale, causal).forward()
            }
            (Self::AttentionGrad { scale, causal }, &[grad, query, key, value, _, _, ref options @ ..]) => {
                Attention::new([query, key, value], options, scale, causal).backward(grad)
            }
            (Self::Adam { decoupled_decay }, &[weight, mean, square, ref most @ .., step, grad, settings]) => {
                adam([weight, mean, square, step, grad, settings], most.first().copied(), decoupled_decay)
            }
            (Self::Sgd { nesterov }, &[weight, ref velocity @ .., grad, settings]) => {
                let [lr, momentum, dampening, decay] = settings.cast(weight.ty().dtype).unpack();
                let grad = grad + decay * weight;
                let Some(&velocity) = velocity.first() else { return vec![weight - lr * grad] };
                let velocity = momentum * velocity + (1.0 - dampening) * grad;
                vec![weight - lr * if nesterov { grad + momentum * velocity } else { velocity }, velocity]
            }
            (Self::SparseProduct { compressed }, &[addend, blocks, dense, rows, columns]) => {
                vec![sparse::product(addend, blocks, dense, [rows, columns], compressed)]
            }
            (Self::SampledProduct { compressed }, &[left, right, rows, columns]) => {
                vec![sparse::sampled(left, right, [rows, columns], compressed)]
            }
            _ => unreachable!("the shape rule has counted the operands"),
        }
    }
}

fn plus<'a>(x: Expr<'a>, optional: &[Expr<'a>]) -> Expr<'a> {
    optional.iter().fold(x, |sum, &term| sum + term)
}

fn sigmoid(x: Expr<'_>) -> Expr<'_> {
    x.then(Composite::Activation(Activation::Sigmoid))
}

fn normal_cdf(x: Expr<'_>) -> Expr<'_> {
    0.5 * (1.0 + (x * FRAC_1_SQRT_2).unary(UnaryOp::Erf))
}

/// `(1 + tanh(u)) / 2` as a sigmoid, which does not cancel for negative `x`.
fn approximate_normal_cdf(x: Expr<'_>) -> Expr<'_> {
    sigmoid(2.0 * SQRT_2_OVER_PI * (x + GELU_CUBIC * x * x * x))
}

fn activate(activation: Activation, x: Expr<'_>) -> Expr<'_> {
    match activation {
        Activation::Relu => x.unless(x.is(Le, 0.0), 0.0),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => x * normal_cdf(x),
        Activation::GeluTanh => x * approximate_normal_cdf(x),
    }
}

fn activation_grad<'a>(activation: Activation, grad: Expr<'a>, saved: Expr<'a>) -> Expr<'a> {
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

fn linear<'a>(x: Expr<'a>, weight: Expr<'a>) -> Expr<'a> {
    let (shape, last) = (x.shape(), x.ty().rank() - 1);
    let rows = x.reshape([Shape::product(&shape[..last]), shape[last].clone()]);
    rows.matmul(weight.transposed()).reshape(shape.with(last, weight.shape()[0].clone()))
}

fn softmax_grad<'a>(grad: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    y * (grad - (grad * y).sum(y.last_axis()))
}

struct Normalized<'a> {
    norm: Norm,
    /// The axes that share statistics, and those that share a weight.
    reduced: Axes,
    shared: Axes,
    mean: Expr<'a>,
    variance: Expr<'a>,
    scale: Expr<'a>,
    unit: Expr<'a>,
}

impl<'a> Normalized<'a> {
    fn new(norm: Norm, eps: f64, x: Expr<'a>) -> Self {
        let rank = x.ty().rank();
        let features = if norm == Norm::Batch { 1 } else { rank - 1 };
        let shared: Axes = (0..rank).filter(|&axis| axis != features).collect();
        let reduced = if norm == Norm::Batch { shared } else { x.last_axis() };
        let mean = match norm {
            Norm::Rms => x.number(0.0).then(Op::Broadcast(x.shape().reduced(reduced, true))),
            Norm::Layer | Norm::Batch => x.mean(reduced),
        };
        let centered = x - mean;
        let variance = (centered * centered).mean(reduced);
        let scale = 1.0 / (variance + eps).sqrt();
        Self { norm, reduced, shared, mean, variance, scale, unit: centered * scale }
    }

    fn aligned(&self, parameter: Expr<'a>) -> Expr<'a> {
        parameter.reshape(self.unit.shape().reduced(self.shared, true))
    }

    fn forward(&self, weight: Expr<'a>, bias: &[Expr<'a>]) -> Vec<Expr<'a>> {
        let y = bias.iter().fold(self.unit * self.aligned(weight), |y, &bias| y + self.aligned(bias));
        match self.norm {
            Norm::Batch => vec![y, self.mean.reshape(weight.shape()), self.variance.reshape(weight.shape())],
            Norm::Layer | Norm::Rms => vec![y, self.mean, self.scale],
        }
    }

    fn backward(&self, grad: Expr<'a>, weight: Expr<'a>) -> Vec<Expr<'a>> {
        let weighted = grad * self.aligned(weight);
        let centered = if self.norm == Norm::Rms { weighted } else { weighted - weighted.mean(self.reduced) };
        let input = self.scale * (centered - self.unit * (weighted * self.unit).mean(self.reduced));
        let per_feature = |terms: Expr<'a>| terms.sum(self.shared).reshape(weight.shape());
        vec![input, per_feature(grad * self.unit), per_feature(grad)]
    }
}

fn cross_entropy<'a>(logits: Expr<'a>, targets: Expr<'a>, ignore_index: i64) -> Vec<Expr<'a>> {
    let (ignored, classes) = (targets.is(Eq, ignore_index), Axes::one(1));
    let check = Op::CheckIndex { len: logits.shape()[1].clone(), from_end_if_negative: false };
    let columns = targets.unless(ignored, 0).then(check).unsqueeze_last();
    let top = logits.max(classes);
    let shifted = logits - top;
    let log_total = shifted.exp().sum(classes).unary(UnaryOp::Log);
    let loss = log_total - shifted.beside(Op::Gather { axis: 1 }, &[shifted, columns]);
    vec![loss.reshape(targets.shape()).unless(ignored, 0.0), (top + log_total).reshape(targets.shape())]
}

fn adam<'a>(operands: [Expr<'a>; 6], max_square: Option<Expr<'a>>, decoupled_decay: bool) -> Vec<Expr<'a>> {
    let [weight, mean, square, step, grad, settings] = operands;
    let [lr, beta1, beta2, eps, decay] = settings.unpack();
    let step = step + 1.0;
    // The coefficients are worked out in float64, since 1 - beta cancels.
    let narrow = |coefficient: Expr<'a>| coefficient.cast(weight.ty().dtype);
    let correction = |beta: Expr<'a>| 1.0 - beta.binary(BinaryOp::Pow, step.cast(beta.ty().dtype));
    let (weight, grad) = match decoupled_decay {
        true => (weight * narrow(1.0 - lr * decay), grad),
        false => (weight, grad + narrow(decay) * weight),
    };
    let mean = mean + narrow(1.0 - beta1) * (grad - mean);
    let square = narrow(beta2) * square + narrow(1.0 - beta2) * grad * grad;
    let max_square = max_square.map(|most| most.binary(BinaryOp::Max, square));
    let spread = max_square.unwrap_or(square).sqrt() / narrow(correction(beta2).sqrt()) + narrow(eps);
    let weight = weight - narrow(lr / correction(beta1)) * mean / spread;
    [weight, mean, square].into_iter().chain(max_square).chain([step]).collect()
}
