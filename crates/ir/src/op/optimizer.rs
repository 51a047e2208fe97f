//! The updates of the Adam and SGD optimizers: their shape rules and decompositions.

use super::BinaryOp;
use super::checks::{alike, copies};
use super::sketch::Expr;
use crate::{DType, Outputs, Result, TensorType, ensure};

/// The state keeps its types. Each part of it is like the gradient, and there are `count` settings.
pub(super) fn state_types(
    state: &[&TensorType],
    grad: &TensorType,
    settings: &TensorType,
    count: usize,
) -> Result<Outputs<TensorType>> {
    state.iter().try_for_each(|part| alike(&[part, grad]).map(drop))?;
    ensure!(*settings == TensorType::new(DType::F64, [count]), Value, "needs {count} float64 settings, not {settings}");
    Ok(copies(state))
}

pub(super) fn adam_types(
    state: &[&TensorType],
    step: &TensorType,
    grad: &TensorType,
    settings: &TensorType,
) -> Result<Outputs<TensorType>> {
    ensure!(*step == TensorType::scalar(DType::F32), Value, "the step must be one float32, not {step}");
    let mut types = state_types(state, grad, settings, 5)?;
    types.push(step.clone());
    Ok(types)
}

pub(super) fn adam<'a>(
    state: &[Expr<'a>],
    [step, grad, settings]: [Expr<'a>; 3],
    decoupled_decay: bool,
) -> Vec<Expr<'a>> {
    let (weight, mean, square, max_square) = (state[0], state[1], state[2], state.get(3));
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

pub(super) fn sgd<'a>(state: &[Expr<'a>], grad: Expr<'a>, settings: Expr<'a>, nesterov: bool) -> Vec<Expr<'a>> {
    let weight = state[0];
    let [lr, momentum, dampening, decay] = settings.cast(weight.ty().dtype).unpack();
    let grad = grad + decay * weight;
    let Some(&velocity) = state.get(1) else { return vec![weight - lr * grad] };
    let velocity = momentum * velocity + (1.0 - dampening) * grad;
    vec![weight - lr * if nesterov { grad + momentum * velocity } else { velocity }, velocity]
}
