//! The derivatives of the composites that have backward kernels. The others are differentiated by decomposition.

use pelton_ir::{Axes, Composite, Reduction, Result, error, lookup};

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
        Composite::QuantizedLinear { .. } => Reads::AllButFirst,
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
        Composite::Attention { scale, causal } => {
            let mut operands = step.inputs();
            operands.splice(3..3, [step.result(), statistic(1)]);
            (Composite::AttentionGrad { scale, causal }, operands)
        }
    })
    .ok_or_else(|| error!(Unsupported, "{} has no derivative", composite.name()))?;
    let grads = apply(&backward.into(), &[grad].into_iter().chain(&operands).collect::<Vec<&Tensor>>())?;
    step.each(|operand| Ok(grads[operand].clone()))
}
