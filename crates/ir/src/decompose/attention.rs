//! Attention, with its whole matrix of scores.

use super::sketch::Expr;
use super::softmax_grad;
use crate::CompareOp::{Eq, Lt};
use crate::{AttentionOptions, DType, Distribution, Dropout, Mask, Op, TensorType, UnaryOp};

pub(super) struct Attention<'a> {
    operands: [Expr<'a>; 3],
    scale: f64,
    options: AttentionOptions<Expr<'a>>,
    weights: Expr<'a>,
    log_sum_exp: Expr<'a>,
}

impl<'a> Attention<'a> {
    pub fn new(operands @ [query, key, _]: [Expr<'a>; 3], options: &[Expr<'a>], scale: f64, causal: bool) -> Self {
        let options = AttentionOptions::parse(options.iter().copied(), |option| option.ty().dtype);
        let mut scores =
            options.masks.iter().fold(query.matmul(key.transposed()) * scale, |scores, mask| match *mask {
                Mask::Added(addend) => scores + addend,
                Mask::Selecting { visible, fill } => visible.select(scores, fill),
            });
        if causal {
            let future = query.iota(&query.shape()[2]).unsqueeze_last().compare(Lt, key.iota(&key.shape()[2]));
            scores = scores.unless(future, f64::NEG_INFINITY);
        }
        let top = scores.max(scores.last_axis());
        let blind = top.is(Eq, f64::NEG_INFINITY);
        let powers = (scores - top.unless(blind, 0.0)).exp();
        let total = powers.sum(scores.last_axis()).unless(blind, 1.0);
        Self { operands, scale, options, weights: powers / total, log_sum_exp: top + total.unary(UnaryOp::Log) }
    }

    pub fn forward(&self) -> Vec<Expr<'a>> {
        let ([query, _, value], drop) = (self.operands, self.dropout());
        vec![drop(self.weights).matmul(value), self.log_sum_exp.reshape(&query.shape()[..3])]
    }

    pub fn backward(&self, grad: Expr<'a>) -> Vec<Expr<'a>> {
        let ([query, key, value], drop) = (self.operands, self.dropout());
        let of_masked = softmax_grad(drop(grad.matmul(value.transposed())), self.weights) * self.scale;
        let of_products = self.options.masks.iter().fold(of_masked, |grads, mask| match *mask {
            Mask::Added(_) => grads,
            Mask::Selecting { visible, .. } => visible.select(grads, grads.number(0.0)),
        });
        let of_value = drop(self.weights).transposed().matmul(grad);
        vec![of_products.matmul(key), of_products.transposed().matmul(query), of_value]
    }

    /// Gives a function that drops the same elements of any matrix of scores.
    fn dropout(&self) -> impl Fn(Expr<'a>) -> Expr<'a> {
        let factors = self.options.dropout.map(|Dropout { state, kept }| {
            let ty = TensorType::new(DType::F32, self.weights.shape());
            let draws = state.then(Op::Random { distribution: Distribution::Uniform, ty }).cast(kept.ty().dtype);
            draws.compare(Lt, kept).select(1.0 / kept, kept.number(0.0))
        });
        move |x| factors.map_or(x, |factors| x * factors)
    }
}
