//! Softmax and the cross-entropy loss that is built on it: their shape rules and decompositions.

use super::CompareOp::Eq;
use super::checks::{has_dtype, match_results, same_float};
use super::sketch::Expr;
use super::{Composite, Op, UnaryOp};
use crate::{Axes, DType, Outputs, Result, TensorType, ensure};

pub(super) fn forward(x: Expr<'_>, log: bool) -> Expr<'_> {
    let shifted = x - x.max(x.last_axis());
    let powers = shifted.exp();
    if !log {
        return powers / powers.sum(x.last_axis());
    }
    // The greatest elements have the power 1, which would swallow the small powers of a confident row in one sum.
    let ties = shifted.is(Eq, 0.0).cast(x.ty().dtype);
    let excess = (powers - ties).sum(x.last_axis()) + (ties.sum(x.last_axis()) - 1.0);
    shifted - excess.unary(UnaryOp::Log1p)
}

pub(super) fn backward<'a>(grad: Expr<'a>, y: Expr<'a>, log: bool) -> Expr<'a> {
    if log { grad - y.exp() * grad.sum(y.last_axis()) } else { y * (grad - (grad * y).sum(y.last_axis())) }
}

pub(super) fn loss_types(logits: &TensorType, targets: &TensorType) -> Result<Outputs<TensorType>> {
    has_dtype("the targets", targets, DType::I64)?;
    ensure!(
        logits.rank() == 2 && targets.shape.may_equal(&logits.shape[..1]),
        Value,
        "logits (rows, classes) need targets (rows,), but the shapes are {} and {}",
        logits.shape,
        targets.shape
    );
    let dtype = same_float(&[logits])?;
    Ok([dtype, dtype.widened()].into_iter().map(|dtype| TensorType::new(dtype, &logits.shape[..1])).collect())
}

pub(super) fn loss_grad_type(
    grad: &TensorType,
    logits: &TensorType,
    targets: &TensorType,
    log_sum_exp: &TensorType,
) -> Result<TensorType> {
    match_results(&loss_types(logits, targets)?, [grad, log_sum_exp]).map(|()| logits.clone())
}

pub(super) fn loss<'a>(logits: Expr<'a>, targets: Expr<'a>, ignore_index: i64) -> Vec<Expr<'a>> {
    let (ignored, classes) = (targets.is(Eq, ignore_index), Axes::one(1));
    let check = Op::CheckIndex { len: logits.shape()[1].clone(), from_end_if_negative: false };
    let columns = targets.unless(ignored, 0).then(check).unsqueeze_last();
    let top = logits.max(classes);
    let shifted = logits - top;
    let log_total = shifted.exp().sum(classes).unary(UnaryOp::Log);
    let loss = log_total - shifted.beside(Op::Gather { axis: 1 }, &[shifted, columns]);
    vec![loss.reshape(targets.shape()).unless(ignored, 0.0), (top + log_total).reshape(targets.shape())]
}

pub(super) fn loss_grad<'a>(grad: Expr<'a>, logits: Expr<'a>, targets: Expr<'a>, ignore_index: i64) -> Expr<'a> {
    let targets = targets.unsqueeze_last();
    let chosen = targets.compare(Eq, targets.iota(&logits.shape()[1])).cast(logits.ty().dtype);
    let error = logits.then(Composite::Softmax { log: false }) - chosen;
    (error * grad.unsqueeze_last()).unless(targets.is(Eq, ignore_index), 0.0)
}
