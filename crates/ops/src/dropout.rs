//! Dropout.

use pelton_ir::Distribution;
use pelton_tensor::random;

use crate::prelude::*;

/// Zeroes each element with the given probability, which a trace may keep open, and scales the rest to keep the mean.
pub fn dropout(x: &Tensor, probability: Operand<'_>) -> Result<Tensor> {
    if let Operand::Number(Scalar::Float(fixed)) = probability {
        return x.dropout(fixed);
    }
    let kept = probability.into_dtype(x.dtype().widened())?.subtracted_from(1)?;
    let draws = random::draw(Distribution::Uniform, TensorType::new(DType::F32, x.shape().clone()), x.device())?;
    x.mul(draws.lt(&kept)?.choose(kept.reciprocal()?, 0)?)?.astype(x.dtype())
}
