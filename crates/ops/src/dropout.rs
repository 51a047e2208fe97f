//! Dropout, of elements or of whole channels.

use pelton_ir::Distribution;
use pelton_tensor::random;

use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] =
    &[operation!(channel_dropout(x, probability, spatial_axes)), operation!(dropout(x, probability))];

/// Zeroes each element with the given probability, and scales the others so that the mean stays the same.
pub fn dropout(x: &Tensor, probability: Operand<'_>) -> Result<Tensor> {
    let p = match probability {
        Operand::Number(Scalar::Float(p)) => p,
        Operand::Number(Scalar::Int(p)) => p as f64,
        // The kernel takes a constant, and a trace keeps this number open. These draws use the same random bits.
        open => {
            let kept = open.into_dtype(DType::F32.promote(x.dtype())?)?.subtracted_from(1)?;
            let draws =
                random::draw(Distribution::Uniform, TensorType::new(DType::F32, x.shape().clone()), x.device())?;
            return masked(x, &draws.lt(&kept)?, kept);
        }
    };
    ensure!((0.0..=1.0).contains(&p), Value, "dropout: p must be between 0 and 1, not {p}");
    let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
    let mask =
        |value| random::draw(Distribution::Bernoulli { probability: 1.0 - p, value }, x.ty().clone(), x.device());
    // A half-precision mask would round the scale, and so shift the mean.
    if x.dtype().is_half() { x.mul(mask(1.0)?)?.mul(scale) } else { x.mul(mask(scale)?) }
}

/// Dropout with a mask that the caller has drawn, each element of which was true with the probability `kept`.
pub fn masked(x: &Tensor, is_kept: &Tensor, kept: Tensor) -> Result<Tensor> {
    x.mul(is_kept.astype(x.dtype())?)?.mul(Operand::WeakFloat(kept.unless(&kept.eq(0)?, 1)?.reciprocal()?))
}

/// Draws once for each channel, whose elements lie along the last `spatial_axes` axes.
pub fn channel_dropout(x: &Tensor, probability: Operand<'_>, spatial_axes: usize) -> Result<Tensor> {
    let channels = x.shape().reduced((x.rank().saturating_sub(spatial_axes)..x.rank()).collect(), true);
    x.mul(dropout(&x.full_beside(TensorType::new(x.dtype().widened(), channels), 1)?, probability)?)?.in_dtype_of(x)
}
