//! Runs the QDQ form in integers. There, a float operator stands between DequantizeLinear and QuantizeLinear nodes.
//!
//! DequantizeLinear hands on its bytes. A product or a convolution of such values hands on its int32 sums, an operator
//! that only selects elements hands on bytes again, and QuantizeLinear takes either. Any other reader gets floats.

use std::sync::Arc;

use super::dequantize;
use super::integer_conv::IntegerConv;
use super::moving::FIRST;
use super::prelude::*;
use super::quantized::{Quantized, product as integer_product, quantize};
use crate::value::{Dequantized, ScaledBytes, ScaledSums};

/// The largest magnitude of a product of two bytes, each less its zero point.
const LARGEST_TERM: usize = 255 * 255;
/// With more terms, their sum may not fit in int32.
const MOST_TERMS: usize = i32::MAX as usize / LARGEST_TERM;

/// `x @ weight`, or with the weight transposed, if both factors are dequantized bytes. A batch of right factors,
/// as in attention, stays in floats, since packing each one takes longer than the integers save.
pub fn product(x: &Value, weight: &Value, is_transposed: bool) -> Result<Option<Value>> {
    let (Some(left), Some(right)) = (x.scaled_bytes(None)?, weight.scaled_bytes(Some(usize::from(!is_transposed)))?)
    else {
        return Ok(None);
    };
    let [.., _, terms] = &left.integers.shape()[..] else { return Ok(None) };
    if right.integers.rank() != 2 || !terms.surely_at_most(&MOST_TERMS.into()) {
        return Ok(None);
    }
    let columns = if is_transposed { right.integers.transposed()? } else { right.integers };
    let sums = integer_product(
        &Quantized::new(&left.integers.into(), left.zero)?,
        &Quantized::new(&columns.into(), right.zero)?,
    )?;
    Ok(Some(scaled(sums.tensor()?, left.scale.mul(right.scale)?)))
}

/// The node's convolution, if its input and its weight are dequantized bytes.
pub fn conv(conv: &IntegerConv, c: &Call<'_>) -> Result<Option<Value>> {
    let (Some(x), Some(weight)) = (c.value(0)?.scaled_bytes(None)?, c.value(1)?.scaled_bytes(Some(0))?) else {
        return Ok(None);
    };
    let (rank, filters) = (weight.integers.rank(), weight.integers.shape().clone());
    let Some(terms @ ..=MOST_TERMS) = filters.get(1..).and_then(|filter| Shape::product(filter).known().ok()) else {
        return Ok(None);
    };
    let (scale, bias) = (x.scale.mul(&weight.scale)?, c.optional(2)?);
    if let Some(given) = bias.as_ref().map(Tensor::shape) {
        ensure!(given.may_equal(&filters[..1]), Value, "the bias {given} does not suit {} channels", filters[0]);
    }
    let room = i32::MAX as usize - terms * LARGEST_TERM;
    let steps = bias.as_ref().map(|bias| in_steps(bias, &scale, room)).transpose()?.flatten().map(Value::from);
    let (x, weight) =
        (Quantized::new(&x.integers.into(), x.zero)?, Quantized::new(&weight.integers.into(), weight.zero)?);
    let sums = scaled(conv.sums(&x, &weight, steps.as_ref())?.tensor()?, scale.along_axis(1, rank)?);
    match bias.filter(|_| steps.is_none()) {
        Some(bias) => Ok(Some(sums.tensor()?.add(bias.along_axis(1, rank)?)?.into())),
        None => Ok(Some(sums)),
    }
}

fn scaled(sums: Tensor, scale: Tensor) -> Value {
    let ty = TensorType::new(DType::F32, sums.shape().clone());
    Value::Dequantized(Arc::new(ScaledSums { sums, scale, ty }))
}

/// The bias as int32 multiples of the sums' scale, if it is known to be that, and to be at most `most` of them.
/// Quantizers store it so.
fn in_steps(bias: &Tensor, scale: &Tensor, most: usize) -> Result<Option<Tensor>> {
    /// The bias, its own scale and the sums' scale have each been rounded to float32.
    const ROUNDING: f64 = 2.0 * f32::EPSILON as f64;
    let (Some(numbers), Some(scales)) = (known(bias)?, known(scale)?) else { return Ok(None) };
    let count = |(number, scale): (&f64, &f64)| {
        let (exact, whole) = (number / scale, (number / scale).round());
        ((exact - whole).abs() <= ROUNDING * whole.abs() && whole.abs() <= most as f64).then_some(whole as i32)
    };
    let counts = numbers.iter().zip(scales.iter().cycle()).map(count).collect::<Option<Vec<_>>>();
    counts.map(|counts| Tensor::from_slice(&counts, bias.shape().clone())).transpose()
}

/// Its numbers, unless they are known only when a program runs, or are being trained.
fn known(x: &Tensor) -> Result<Option<Vec<f64>>> {
    (!x.is_traced() && !x.requires_grad()).then(|| x.to_vec()).transpose()
}

/// The one number of a scale, if that is known and keeps all bytes apart and in their order.
fn ordinary(scale: &Tensor) -> Result<Option<f64>> {
    let range = f64::from(f32::MIN_POSITIVE)..f64::from(f32::MAX) / 256.0;
    Ok(known(scale)?.and_then(|numbers| numbers.first().copied()).filter(|scale| range.contains(scale)))
}

/// What QuantizeLinear gives, if it can go from integers to integers.
pub fn requantized(x: &dyn Dequantized, scale: &Tensor, zero: Option<Tensor>, dtype: DType) -> Result<Option<Value>> {
    if zero.iter().chain([scale]).any(|parameter| parameter.shape().element_count() != Size::ONE) {
        return Ok(None);
    }
    let (scale, zero) = (scale.scalar()?.astype(DType::F32)?, zero.map(|zero| zero.scalar()).transpose()?);
    if let Some(ScaledSums { sums, scale: own, .. }) = x.sums() {
        return quantize(&sums.astype(DType::F32)?.mul(own.div(scale)?)?, zero.as_ref(), dtype).map(Some);
    }
    let Some(bytes) = x.bytes(None)?.filter(|bytes| bytes.integers.dtype() == dtype) else { return Ok(None) };
    let unit = |scale, zero: &Option<Tensor>| -> Result<_> {
        Ok(ordinary(scale)?.zip(zero.as_ref().map_or(Ok(Some(vec![0.0])), known)?))
    };
    let is_same =
        unit(&scale, &zero)?.is_some_and(|wanted| Some(wanted) == unit(&bytes.scale, &bytes.zero).ok().flatten());
    Ok(is_same.then(|| bytes.integers.into()))
}

/// Applies [`selecting`] to the operators that only select, whatever their attributes.
pub fn on_bytes(operator: &str, lowering: Lowering) -> Lowering {
    match operator {
        "GlobalMaxPool" | "MaxPool" => selecting(true, lowering),
        "DepthToSpace" | "Expand" | "Flatten" | "Gather" | "Reshape" | "Slice" | "SpaceToDepth" | "Split"
        | "Squeeze" | "Tile" | "Transpose" | "Unsqueeze" => selecting(false, lowering),
        _ => lowering,
    }
}

/// Lets an operator that only selects among the elements of its first input select dequantized bytes as they are.
/// If it `compares` them to choose, their scale must keep their order.
pub fn selecting(compares: bool, lowering: Lowering) -> Lowering {
    values(move |c| {
        let Some(bytes) = c.value(0)?.scaled_bytes(None)? else { return lowering(c) };
        if compares && ordinary(&bytes.scale)?.is_none() {
            return lowering(c);
        }
        let dequantized = |result: Value| match result {
            Value::Tensor(integers) if integers.dtype() == bytes.integers.dtype() => {
                dequantize::later(ScaledBytes { integers, ..bytes.clone() })
            }
            positions => positions,
        };
        Ok(lowering(&c.with_changed(FIRST, |_| Ok(bytes.integers.clone()))?)?.into_iter().map(dequantized).collect())
    })
}
