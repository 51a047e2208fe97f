//! Operators from integers to integers, which mean the float operator on the numbers that those stand for.

use super::standard;
use crate::ops::dequantize::dequantize_linear;
use crate::ops::prelude::*;
use crate::ops::quantized::{quantize, quantize_linear, to_levels};

pub const OPERATORS: &[Operator] = &[
    op("DequantizeLinear", 2..=3, dequantize_linear),
    op("FakeQuant", 3..=3, fake_quantization).giving(2),
    op("QLinearAdd", 7..=8, |a| elementwise(a, "Add", 2)),
    op("QLinearAveragePool", 4..=5, |a| pool(a, "AveragePool")),
    op("QLinearConcat", 5..=ANY, join),
    op("QLinearGlobalAveragePool", 5..=5, |a| pool(a, "GlobalAveragePool")),
    op("QLinearLeakyRelu", 4..=5, |a| elementwise(a, "LeakyRelu", 1)),
    op("QLinearMul", 7..=8, |a| elementwise(a, "Mul", 2)),
    op("QLinearSigmoid", 4..=5, |a| elementwise(a, "Sigmoid", 1)),
    op("QLinearSoftmax", 5..=5, softmax),
    op("QLinearWhere", 9..=9, |_| one(|c| stored(&c.tensor(0)?.choose(real(c, 1)?, real(c, 4)?)?, c, 7, 1))),
    op("QuantizeLinear", 2..=3, quantize_linear),
];

/// An input, which its scale and its zero point follow, as floats.
fn real(c: &Call<'_>, input: usize) -> Result<Tensor> {
    let x = c.value(input)?.levels()?;
    c.optional(input + 2)?.map_or(Ok(x.clone()), |zero| x.sub(zero.scalar()?))?.mul(c.tensor(input + 1)?.scalar()?)
}

/// As integers of the dtype of the input `like`. The zero point follows the scale.
fn stored(y: &Tensor, c: &Call<'_>, scale: usize, like: usize) -> Result<Value> {
    let zero = c.optional(scale + 1)?.map(|zero| zero.scalar()).transpose()?;
    quantize(&y.div(c.tensor(scale)?.scalar()?)?, zero.as_ref(), c.tensor(like)?.dtype())
}

/// A quantization and its dequantization in one, for quantization-aware training. It also gives where it did not clip.
fn fake_quantization(a: &Attributes<'_>) -> Lowering {
    let range = [a.int_or("quant_min", 0), a.int_or("quant_max", 255)];
    several(move |c| {
        let (x, scale, zero) = (c.tensor(0)?, c.tensor(1)?.scalar()?, c.tensor(2)?.detach().scalar()?);
        let scaled = x.div(&scale)?;
        let steps = to_levels(&scaled, Some(&zero), range, |levels| Ok(levels.clone().into()))?.tensor()?.sub(zero)?;
        Ok(vec![steps.mul(scale)?, steps.eq(scaled.round()?)?])
    })
}

fn elementwise(a: &Attributes<'_>, name: &str, operands: usize) -> Lowering {
    let function = standard(name, a);
    one(move |c| {
        let inputs = (0..operands).map(|at| Ok(Some(real(c, 3 * at)?.into()))).collect::<Result<_>>()?;
        stored(&function(c, inputs)?, c, 3 * operands, 0)
    })
}

fn pool(a: &Attributes<'_>, name: &str) -> Lowering {
    let (pool, has_channels_last) = (standard(name, a), a.flag("channels_last"));
    one(move |c| {
        let x = real(c, 0)?;
        let channels = if has_channels_last { x.axis(-1)? } else { 1 };
        stored(&pool(c, vec![Some(x.move_axis(channels, 1)?.into())])?.move_axis(1, channels)?, c, 3, 0)
    })
}

fn join(a: &Attributes<'_>) -> Lowering {
    let axis = a.required("axis", Attributes::int);
    a.require(a.input_count() % 3 == 2, "each part needs a scale and a zero point");
    one(move |c| {
        let parts = (2..c.inputs.len()).step_by(3).map(|input| real(c, input)).collect::<Result<Vec<_>>>()?;
        stored(&concat(&parts, axis)?, c, 0, 1)
    })
}

fn softmax(a: &Attributes<'_>) -> Lowering {
    let (axis, flattens) = (a.int_or("axis", -1), a.required("opset", Attributes::int) < 13);
    one(move |c| {
        let x = real(c, 0)?;
        let axis = x.axis(axis)?;
        let rows = if flattens { x.merge_axes(axis..x.rank())? } else { x.clone() };
        stored(&rows.softmax(axis as i64, false)?.reshape(x.shape().clone())?, c, 3, 0)
    })
}
