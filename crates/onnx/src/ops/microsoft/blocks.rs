//! Weights of a few bits, with a scale for each block.

use super::plus_bias;
use crate::ops::packing::bit_fields;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("GatherBlockQuantized", 3..=4, gather),
    op("MatMulBnb4", 3..=3, coded_product),
    op("MatMulNBits", 3..=6, product),
];

/// What the codes of bitsandbytes' FP4 stand for, in twelfths. The fourth bit is the sign.
const FLOAT4: [f64; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
/// Those of NF4: quantiles of the normal distribution.
const NORMAL4: [f64; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

fn bits(a: &Attributes<'_>) -> i64 {
    let bits = a.int_or("bits", 4);
    a.support(matches!(bits, 2 | 4 | 8), format_args!("a width of {bits} bits"));
    bits.clamp(2, 8)
}

/// The inputs and outputs of a product, and the length of a block.
fn dimensions(a: &Attributes<'_>) -> [i64; 3] {
    ["K", "N", "block_size"].map(|name| a.required(name, Attributes::count).max(1) as i64)
}

/// The first `len` codes along the last axis.
fn unpacked(bytes: &Tensor, bits: i64, len: impl Into<Size>) -> Result<Tensor> {
    bit_fields(bytes, bits, 1)?.part(bytes.axis(-1)?, Size::ZERO, len)
}

fn product(a: &Attributes<'_>) -> Lowering {
    let ([depth, width, block], bits) = (dimensions(a), bits(a));
    a.require(block * bits % 8 == 0, "a block must fill whole bytes");
    a.refuse_flag("weight_prepacked");
    // It allows less accuracy than the input has, and never asks for more.
    a.accept("accuracy_level");
    one(move |c| {
        let (x, packed, blocks) = (c.tensor(0)?, c.tensor(1)?, (depth + block - 1) / block);
        if packed.shape().contains(&Size::ZERO) {
            return plus_bias(zeros(x.dtype(), x.shape().with(x.axis(-1)?, width.into()))?, c, 5);
        }
        let mut codes = bit_fields(&packed.reshape([width, blocks, block * bits / 8])?, bits, 1)?;
        let groups = c.optional(4)?.map(|groups| groups.part(0, Size::ZERO, depth)).transpose()?;
        if groups.is_some() {
            codes = codes.merge_axes(1..3)?.part(1, Size::ZERO, depth)?.unsqueeze(2)?;
        }
        let spread = |by_block: Tensor| {
            let by_block = by_block.reshape([width, blocks, 1])?.astype(DType::F32)?;
            groups.as_ref().map_or(Ok(by_block.clone()), |groups| by_block.take(groups, 1))
        };
        let zero = match c.optional(3)? {
            Some(zero) if zero.dtype().is_float() => spread(zero)?,
            Some(zero) => spread(unpacked(&zero.reshape([width, (blocks * bits + 7) / 8])?, bits, blocks)?)?,
            None => integer(1i64 << (bits - 1))?,
        };
        let weight = codes.astype(DType::F32)?.sub(zero)?.mul(spread(c.tensor(2)?)?)?;
        let weight = weight.merge_axes(1..3)?.part(1, Size::ZERO, depth)?;
        plus_bias(x.linear(&weight, None)?, c, 5)
    })
}

fn coded_product(a: &Attributes<'_>) -> Lowering {
    let ([depth, width, block], is_transposed) = (dimensions(a), a.flag_or("transB", true));
    let kind = a.required("quant_type", Attributes::int);
    a.support(matches!(kind, 0 | 1), format_args!("the quant_type {kind}"));
    // It only chooses between kernels.
    a.accept("training_mode");
    let signed = [1.0, -1.0].into_iter().flat_map(|sign| FLOAT4.map(|twelfths| sign * twelfths / 12.0));
    let numbers: Vec<_> = if kind == 0 { signed.collect() } else { NORMAL4.into() };
    one(move |c| {
        let (x, scales, count) = (c.tensor(0)?, c.tensor(2)?.flat()?, depth * width);
        // The high half of a byte comes first.
        let codes = bit_fields(&c.tensor(1)?.flat()?.unsqueeze(1)?, 4, 1)?.flip(1)?.flat()?;
        let numbers = Tensor::from_slice(&numbers, [numbers.len()])?.astype(DType::F32)?;
        let first = |all: Tensor| all.part(0, Size::ZERO, count);
        let weight = numbers.take(&first(codes)?, 0)?.mul(first(scales.repeat_each(0, block.min(count))?)?)?;
        let weight = weight.reshape([width, depth])?;
        x.matmul(&if is_transposed { weight.transposed()? } else { weight })?.astype(x.dtype())
    })
}

/// Only the rows that are looked up are unpacked.
fn gather(a: &Attributes<'_>) -> Lowering {
    let (bits, block) = (bits(a), a.int_or("block_size", 128));
    let (gather_axis, block_axis) = (a.int_or("gather_axis", 0), a.int_or("quantize_axis", 1));
    a.require((0..1 << 31).contains(&block), format_args!("the attribute \"block_size\" cannot be {block}"));
    one(move |c| {
        let (data, indices, scales) = (c.value(0)?, c.tensor(1)?, c.tensor(2)?);
        let (is_packed, rank) = (data.element()? == Element::Plain(DType::U8), data.shape()?.len());
        let (axis, block_axis) = (axis_among(gather_axis, rank)?, axis_among(block_axis, rank)?);
        ensure!(scales.rank() == rank, Value, "scales of shape {} do not suit the data", scales.shape());
        let (len, flat) = (data.shape()?[axis].clone(), indices.flat()?);
        let is_outside = flat.lt(-&len)?.or(flat.ge(len.clone())?)?;
        let places = flat.unless(&is_outside, 0)?.check_indices(len.clone(), true)?;
        let rows = |table: &Value, places: &Tensor| {
            let rows = table.map_tensors(&mut |x| {
                if x.shape().get(axis) == Some(&Size::ONE) { Ok(x) } else { x.take(places, axis) }
            })?;
            if is_packed && rows.element()? == data.element()? {
                bit_fields(&rows.tensor()?, bits, 1)
            } else {
                rows.numbers()
            }
        };
        let codes = rows(data, &places)?.astype(DType::F32)?;
        let codes = codes.broadcast_to(codes.shape().with(axis, flat.shape()[0].clone()))?;
        let block_of = |places: &Tensor| if block == 0 { places.mul(0) } else { places.floor_div(block) };
        let spread = |by_block: &Value| match block_axis == axis {
            true => rows(by_block, &block_of(&places)?),
            false => rows(by_block, &places)?.take(&block_of(&arange(&codes.shape()[block_axis])?)?, block_axis),
        };
        let zero = c.get(3).map_or_else(|| integer(i64::from(is_packed) << (bits - 1)), spread)?;
        let y = codes.sub(zero)?.mul(spread(c.value(2)?)?)?.unless(&is_outside.along_axis(axis, rank)?, 0)?;
        y.split_axis(axis, indices.shape())?.astype(scales.dtype())
    })
}
