//! Weights of a few bits, with a scale for each block.

use pelton_ir::{Decoding, Scheme};
use pelton_ops::quantization::{QuantizedMatrix, dequantize};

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

/// Files give these operands flat or with axes. One of the wrong size is left for the matrix to refuse.
fn shaped<const RANK: usize>(x: Tensor, lens: [i64; RANK]) -> Result<Tensor> {
    let shape = Shape::from(lens);
    if x.shape().element_count().may_equal(&shape.element_count()) { x.reshape(shape) } else { Ok(x) }
}

fn product(a: &Attributes<'_>) -> Lowering {
    /// The `accuracy_level` at which a file lets its input be rounded to int8.
    const INT8: i64 = 4;
    let ([depth, width, block], bits) = (dimensions(a), bits(a));
    a.require(block * bits % 8 == 0, "a block must fill whole bytes");
    a.refuse_flag("weight_prepacked");
    let may_round = a.int_or("accuracy_level", 0) == INT8;
    one(move |c| {
        let (x, packed, blocks) = (c.tensor(0)?, c.tensor(1)?, (depth + block - 1) / block);
        if packed.shape().contains(&Size::ZERO) {
            return plus_bias(zeros(x.dtype(), x.shape().with(x.axis(-1)?, width.into()))?, c, 5);
        }
        let (codes, scales) =
            (shaped(packed, [width, blocks, block * bits / 8])?, shaped(c.tensor(2)?, [width, blocks])?);
        check_shape("MatMulNBits", "B", &codes, &[&Shape::from([width, blocks, block * bits / 8])])?;
        let (decoding, third) = match c.optional(3)? {
            Some(zero) if zero.dtype().is_float() => {
                let zero = shaped(zero, [width, blocks])?;
                check_shape("MatMulNBits", "the zero points", &zero, &[scales.shape()])?;
                (Decoding::Offsets, Some(zero.widened()?.mul(scales.widened()?)?.neg()?))
            }
            Some(zero) => (Decoding::ZeroPoints, Some(shaped(zero, [width, (blocks * bits + 7) / 8])?)),
            None => (Decoding::Centered, None),
        };
        let scheme = Scheme { bits: bits as usize, block: block as usize, inputs: depth as usize, decoding };
        let matrix = QuantizedMatrix::new(scheme, [codes, scales].into_iter().chain(third).collect())?;
        let bias = c.optional(5)?.map(|bias| bias.flat()).transpose()?;
        match c.optional(4)? {
            Some(groups) => x.linear(&regrouped(matrix, &groups)?, bias.as_ref()),
            None => matrix.multiply(&x, bias.as_ref(), false, may_round),
        }
    })
}

/// The floats of a matrix in which `groups` says, for each input, which block's scale and zero point it takes.
fn regrouped(QuantizedMatrix { scheme, parts }: QuantizedMatrix, groups: &Tensor) -> Result<Tensor> {
    let (bits, groups) = (scheme.bits as i64, groups.part(0, Size::ZERO, scheme.inputs)?);
    let codes =
        bit_fields(&parts[0], bits, 1)?.merge_axes(1..3)?.part(1, Size::ZERO, scheme.inputs)?.astype(DType::F32)?;
    let scales = parts[1].widened()?.take(&groups, 1)?;
    match scheme.decoding {
        Decoding::ZeroPoints => codes.sub(bit_fields(&parts[2], bits, 1)?.take(&groups, 1)?)?.mul(scales),
        Decoding::Offsets => codes.mul(scales)?.add(parts[2].take(&groups, 1)?),
        Decoding::Centered | Decoding::Table => codes.sub(1i64 << (bits - 1))?.mul(scales),
    }
}

fn coded_product(a: &Attributes<'_>) -> Lowering {
    let ([depth, width, block], is_transposed) = (dimensions(a), a.flag_or("transB", true));
    let kind = a.required("quant_type", Attributes::int);
    a.support(matches!(kind, 0 | 1), format_args!("the quant_type {kind}"));
    a.require(block % 2 == 0, "a block must fill whole bytes");
    // It only chooses between kernels.
    a.accept("training_mode");
    let signed = [1.0, -1.0].into_iter().flat_map(|sign| FLOAT4.map(|twelfths| sign * twelfths / 12.0));
    let numbers: Vec<_> = if kind == 0 { signed.collect() } else { NORMAL4.into() };
    one(move |c| {
        // Blocks run on from one row into the next. Unless they end with each row, the matrix is read as a single row.
        let [rows, len] = if depth % block == 0 { [width, depth] } else { [1, width.saturating_mul(depth)] };
        let block = block.min(len.saturating_add(len % 2));
        let (x, bytes, blocks) = (c.tensor(0)?, c.tensor(1)?.flat()?, (len - 1) / block + 1);
        let least = Size::from((rows * len - 1) / 2 + 1);
        ensure!(!bytes.shape()[0].surely_less(&least), Value, "B must have {least} bytes, not {}", bytes.shape()[0]);
        // The high half of a byte comes first.
        let codes = bytes.shl(4)?.or(bytes.shr(4)?)?.part(0, Size::ZERO, least.clone())?;
        let codes = codes.pad_axis(0, Size::ZERO, Size::from(rows * blocks * block / 2) - least, 0.into())?;
        let (codes, scales) = (codes.reshape([rows, blocks, block / 2])?, shaped(c.tensor(2)?, [rows, blocks])?);
        let table = Tensor::from_slice(&numbers, [numbers.len()])?.astype(scales.dtype().widened())?;
        let scheme = Scheme { bits: 4, block: block as usize, inputs: len as usize, decoding: Decoding::Table };
        let matrix = QuantizedMatrix::new(scheme, vec![codes, scales, table])?;
        if len == depth {
            return matrix.multiply(&x, None, !is_transposed, false);
        }
        let weight = dequantize(matrix)?.reshape([width, depth])?;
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
