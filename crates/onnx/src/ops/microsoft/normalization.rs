//! Normalizations of a sum.

use pelton_ir::Norm;
use pelton_ops::normalization::{broadcasting_layer_norm, statistics};

use super::{plus_bias, rows_at};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("EmbedLayerNormalization", 7..=9, |a| embed(a, false)).giving(3),
    op("QEmbedLayerNormalization", 18..=18, |a| embed(a, true)).giving(2),
    op("SkipLayerNormalization", 3..=5, |a| skip(a, Norm::Layer)).giving(4),
    op("SkipSimplifiedLayerNormalization", 3..=4, |a| skip(a, Norm::Rms)).giving(4),
];

fn epsilon(a: &Attributes<'_>) -> f64 {
    a.float_or("epsilon", 1e-12)
}

fn skip(a: &Attributes<'_>, norm: Norm) -> Lowering {
    let (epsilon, has_shift) = (epsilon(a), norm == Norm::Layer);
    several(move |c| {
        let (x, skipped) = (c.tensor(0)?, c.tensor(1)?);
        skipped.shape().check_broadcasts_to(x.shape())?;
        let sum = plus_bias(x, c, 3 + usize::from(has_shift))?.add(skipped)?;
        let (last, shift) = (sum.axis(-1)?, c.optional(3)?.filter(|_| has_shift));
        let y = broadcasting_layer_norm(&sum, norm, 1, &c.tensor(2)?, shift.as_ref(), epsilon)?;
        let [mean, sharpness] = match c.context.wants(1) || c.context.wants(2) {
            true => statistics(&sum, norm, Axes::one(last), epsilon.into())?,
            false => [y.clone(), y.clone()],
        };
        Ok(vec![y, mean, sharpness, sum])
    })
}

/// The quantized form has its five weights' scales after the mask, and then their zero points.
fn embed(a: &Attributes<'_>, is_quantized: bool) -> Lowering {
    let epsilon = epsilon(a);
    a.require(a.has_input(1) == a.has_input(4), "segment_ids and segment_embedding go together");
    // It is a hint for shape inference.
    a.accept("mask_index_type");
    several(move |c| {
        let (ids, dtype) = (c.tensor(0)?, c.value(if is_quantized { 8 } else { 2 })?.element()?.dtype()?);
        let [batch, len] = ids.sizes("input_ids")?;
        let real = |x: Tensor, weight: usize| match is_quantized {
            true => x.astype(DType::F32)?.sub(c.tensor(weight + 11)?.scalar()?)?.mul(c.tensor(weight + 6)?.scalar()?),
            false => x.widened(),
        };
        let rows = |weight: usize, ids: &Tensor| real(rows_at(&c.tensor(weight)?, ids)?, weight);
        let positions = c.optional(8)?.filter(|_| !is_quantized).map_or_else(|| arange(&len), Ok)?;
        let words = rows(2, &ids)?.add(rows(3, &positions)?)?;
        let sum = c.optional(1)?.map_or(Ok(words.clone()), |segments| words.add(rows(4, &segments)?))?;
        let (weight, bias) = (real(c.tensor(5)?, 5)?, real(c.tensor(6)?, 6)?);
        let y = broadcasting_layer_norm(&sum, Norm::Layer, 1, &weight, Some(&bias), epsilon)?;
        let lens = match c.optional(7)? {
            Some(mask) => mask.reshape([&batch, &len])?.eq(1)?.fold(Reduction::Sum, 1)?.astype(DType::I32)?,
            None => zeros(DType::I32, [batch])?,
        };
        Ok(vec![y.astype(dtype)?, lens, sum.astype(dtype)?])
    })
}
