//! The derivatives of the composites that have backward kernels. The others are differentiated by decomposition.

use pelton_ir::{AttentionOptions, Axes, Composite, Reduction, Result, Size, error, lookup, sharers};

use super::{Backward, Cotangents, Reads};
use crate::Tensor;
use crate::dispatch::{apply, apply_one};
use crate::ops::SparseMatrix;

/// What the composite's rule reads, or `None` if it has no rule of its own.
pub(super) fn reads(composite: &Composite) -> Option<Reads> {
    lookup!(*composite, {
        Composite::Activation(activation) if activation.derives_from_output() => Reads::Results,
        Composite::Activation(_) | Composite::SparseProduct { .. } => Reads::Inputs,
        Composite::Linear => Reads::OtherFactor,
        Composite::QuantizedLinear { .. } | Composite::Rotary { .. } => Reads::AllButFirst,
        Composite::Softmax { .. } => Reads::Results,
        Composite::Norm { .. } | Composite::CrossEntropy { .. } => Reads::InputsAndStatistics,
        Composite::Attention { .. } => Reads::Everything,
    })
}

pub(super) fn pull(composite: &Composite, step: &Backward<'_>) -> Result<Cotangents> {
    let (grad, input, statistic) = (step.grad, |input| step.input(input), |output| step.side_result(output));
    let (backward, operands) = lookup!(*composite, {
        Composite::Linear => {
            return step.each(|operand| match operand {
                0 => grad.matmul(&input(1)),
                1 => grad.as_rows()?.transposed()?.matmul(&input(0).as_rows()?),
                _ => grad.reduce(Reduction::Sum, Axes::all(grad.rank() - 1), false),
            });
        }
        Composite::QuantizedLinear { scheme, transposed, .. } => {
            let parts: Vec<_> = (1..=scheme.parts()).map(input).collect();
            let backward = Composite::QuantizedLinear { scheme, transposed: !transposed, rounds: false }.into();
            return step.each(|operand| match operand {
                0 => apply_one(&backward, &[grad].into_iter().chain(&parts).collect::<Vec<_>>()),
                _ => grad.reduce(Reduction::Sum, Axes::all(grad.rank() - 1), false),
            });
        }
        Composite::SparseProduct { compressed } => {
            let (dense, rows, columns) = (input(2), input(3), input(4));
            let grid = [grad.shape()[0].clone(), dense.shape()[0].clone()];
            let matrix = SparseMatrix { blocks: input(1), rows, columns, compressed, grid };
            let sampled = Composite::SampledProduct { compressed }.into();
            return step.each(|operand| match operand {
                0 => Ok(grad.clone()),
                1 => apply_one(&sampled, &[grad, &dense, &matrix.rows, &matrix.columns]),
                _ => matrix.transposed()?.times_blocks(grad),
            });
        }
        Composite::Activation(activation) => {
            let saved = if activation.derives_from_output() { step.result() } else { input(0) };
            (Composite::ActivationGrad(activation), vec![saved])
        }
        Composite::Softmax { log } => (Composite::SoftmaxGrad { log }, vec![step.result()]),
        Composite::Norm { norm, eps } => {
            (Composite::NormGrad { norm, eps }, vec![input(0), input(1), statistic(1), statistic(2)])
        }
        Composite::CrossEntropy { ignore_index } => {
            (Composite::CrossEntropyGrad { ignore_index }, vec![input(0), input(1), statistic(1)])
        }
        Composite::Rotary { .. } => return step.each(|_| apply_one(&composite.clone().into(), &[grad, &input(1), &input(2).neg()?])),
        Composite::Attention { scale, causal } => return pull_attention(Composite::AttentionGrad { scale, causal }, step),
    })
    .ok_or_else(|| error!(Unsupported, "{} has no derivative", composite.name()))?;
    let grads = apply(&backward.into(), &[grad].into_iter().chain(&operands).collect::<Vec<&Tensor>>())?;
    step.each(|operand| Ok(grads[operand].clone()))
}

/// The backward kernel reads all keys and values, and needs them for each head. So those that a band hides from all
/// queries are zeroed first, and shared ones are repeated.
fn pull_attention(backward: Composite, step: &Backward<'_>) -> Result<Cotangents> {
    let mut operands = step.inputs();
    let band = AttentionOptions::parse(&operands[3..], |option| option.dtype()).band;
    if let Some([first, end]) = band.filter(|_| operands[0].shape()[2] != Size::ZERO) {
        let extreme = |bound: &Tensor, reduction| bound.with_rank(4)?.reduce(reduction, Axes::one(2), true);
        let keys = Tensor::arange(operands[1].shape()[2].clone())?.along_axis(2, 4)?;
        let is_unseen = keys.lt(extreme(first, Reduction::Min)?)?.or(keys.ge(extreme(end, Reduction::Max)?)?)?;
        for shared in &mut operands[1..3] {
            *shared = shared.unless(&is_unseen, 0)?;
        }
    }
    let (key_heads, sharers) = (operands[1].shape()[1].clone(), sharers(operands[0].shape(), operands[1].shape()));
    for shared in &mut operands[1..3] {
        *shared = sharers.map_or(Ok(shared.clone()), |sharers| shared.repeat_each(1, sharers))?;
    }
    operands.splice(3..3, [step.result(), step.side_result(1)]);
    let grads = apply(&backward.into(), &[step.grad].into_iter().chain(&operands).collect::<Vec<&Tensor>>())?;
    step.each(|operand| match sharers.filter(|_| operand > 0) {
        Some(sharers) => grads[operand].split_axis(1, &[key_heads.clone(), sharers.into()])?.reduce(
            Reduction::Sum,
            Axes::one(2),
            false,
        ),
        None => Ok(grads[operand].clone()),
    })
}
