//! The block formats of GGUF, apart from those that index a lattice.

use std::sync::Arc;

use pelton_ir::{Decoding, Scheme};
use pelton_ops::quantization::QuantizedMatrix;

use super::packing::bit_fields;
use super::prelude::*;
use crate::value::Dequantized;

pub const OPERATORS: &[Operator] = &[op("DequantizePacked", 1..=1, dequantize)];

/// What the codes of the non-linear formats stand for.
const NON_LINEAR: [f32; 16] =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];
/// Twice the numbers of E2M1, whose scales are halved to match.
const DOUBLED_FLOAT4: [f32; 16] =
    [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 0.0, -1.0, -2.0, -3.0, -4.0, -6.0, -8.0, -12.0];

/// The elements and the bytes of a block, the bits that hold its codes in memory, and the way to read it.
type Format = (i64, i64, usize, fn(&Blocks) -> Result<Parts>);

// Codes from -1 to 2 are negated, along with their scale, so that they fit in two signed bits.
const FORMATS: &[(&str, Format)] = &[
    ("gguf:q1_0", (128, 18, 2, |b| signed(b.fields(2..18, 1, 1)?.mul(2)?.sub(1)?, b.half(0)?))),
    ("gguf:q2_0", (64, 18, 2, |b| signed(b.fields(2..18, 2, 1)?.subtracted_from(1)?, b.half(0)?.neg()?))),
    ("gguf:q4_0", (32, 18, 4, |b| signed(b.fields(2..18, 4, 16)?.sub(8)?, b.half(0)?))),
    ("gguf:q4_1", (32, 20, 4, |b| shifted(b.fields(4..20, 4, 16)?, b.half(0)?, b.half(2)?))),
    ("gguf:q5_0", (32, 22, 8, |b| signed(b.five_bits(2)?.sub(16)?, b.half(0)?))),
    ("gguf:q5_1", (32, 24, 8, |b| shifted(b.five_bits(4)?, b.half(0)?, b.half(2)?))),
    ("gguf:q8_0", (32, 34, 8, |b| signed(b.signed(2..34)?, b.half(0)?))),
    ("gguf:q8_1", (32, 36, 8, |b| signed(b.signed(4..36)?, b.half(0)?))),
    ("gguf:q2_k", (256, 84, 2, q2_k)),
    ("gguf:q3_k", (256, 110, 4, q3_k)),
    ("gguf:q4_k", (256, 144, 4, |b| with_six_bit_scales(b, b.fields(16..144, 4, 32)?))),
    (
        "gguf:q5_k",
        (256, 176, 8, |b| with_six_bit_scales(b, joined(b.fields(48..176, 4, 32)?, b.fields(16..48, 1, 32)?)?)),
    ),
    ("gguf:q6_k", (256, 210, 8, q6_k)),
    ("gguf:q8_k", (256, 292, 8, |b| signed(b.signed(4..260)?, b.float(0, 8, 23)?))),
    ("gguf:iq4_nl", (32, 18, 4, |b| coded(&NON_LINEAR, b.fields(2..18, 4, 16)?, b.half(0)?))),
    ("gguf:iq4_xs", (256, 136, 4, iq4_xs)),
    ("gguf:tq1_0", (256, 54, 2, tq1_0)),
    ("gguf:tq2_0", (256, 66, 2, |b| signed(b.fields(0..64, 2, 32)?.subtracted_from(1)?, b.half(64)?.neg()?))),
    ("gguf:mxfp4", (32, 17, 4, mxfp4)),
    ("gguf:nvfp4", (64, 36, 4, nvfp4)),
];

fn dequantize(a: &Attributes<'_>) -> Lowering {
    let (format @ (elements, bytes, ..), dtype) =
        (a.choice("format", FORMATS), a.dtype("output_dtype").unwrap_or(DType::F32));
    let lens = a.required("shape", |a, name| a.counts(name, 0));
    a.require(a.has("format") && dtype.is_float() && !lens.is_empty(), "it needs a format, a shape and a float dtype");
    let shape: Shape = lens.iter().copied().collect();
    one(move |c| {
        let (x, count) = (c.tensor(0)?, shape.element_count().floor_div(&elements.into()));
        let fits = lens[lens.len() - 1] as i64 % elements == 0 && x.shape().may_equal(&[&count * bytes]);
        ensure!(
            fits,
            Value,
            "{} is not the blocks of shape {shape}, each {elements} elements in {bytes} bytes",
            x.ty()
        );
        let (blocks, ty) = (Blocks(x.reshape([count, bytes.into()])?), TensorType::new(dtype, shape.clone()));
        Ok(Value::Dequantized(Arc::new(Packed { blocks, format, ty })))
    })
}

struct Packed {
    blocks: Blocks,
    format: Format,
    ty: TensorType,
}

impl Dequantized for Packed {
    fn ty(&self) -> &TensorType {
        &self.ty
    }

    fn tensor(&self) -> Result<Tensor> {
        let Parts { codes, scales, decoding, third } = self.format.3(&self.blocks)?;
        let numbers = match (decoding, third) {
            (Decoding::Table, Some(table)) => scale(table.take(&codes, 0)?, scales)?,
            (_, Some(offsets)) => by_parts(scale(codes, scales)?, offsets, |x, offsets| x.add(offsets))?,
            (_, None) => scale(codes, scales)?,
        };
        numbers.reshape(self.ty.shape.clone())?.astype(self.ty.dtype)
    }

    fn matrix(&self, axis: usize) -> Result<Option<QuantizedMatrix>> {
        let ((elements, _, bits, read), shape) = (self.format, &self.ty.shape);
        if axis == 0 || self.ty.dtype == DType::F64 || self.blocks.0.is_traced() || shape.contains(&Size::ZERO) {
            return Ok(None);
        }
        let (Parts { codes, scales, decoding, third }, inputs) = (read(&self.blocks)?, shape[1].known()?);
        let block = elements as usize / scales.shape()[1].known()?;
        let by_block = |x: Tensor| x.reshape(shape.with(1, (inputs / block).into()));
        let center = if decoding == Decoding::Centered { 1i64 << (bits - 1) } else { 0 };
        let codes = codes.astype(DType::U8)?.add(center)?.reshape(shape.clone())?;
        let third = third.map(|third| if decoding == Decoding::Offsets { by_block(third) } else { Ok(third) });
        let scheme = Scheme { bits, block, inputs, decoding };
        QuantizedMatrix::from_codes(scheme, &codes, by_block(scales)?, third.transpose()?).map(Some)
    }
}

/// What blocks hold, with a row for each block. Each scale, and each offset, goes with an equal part of the codes.
struct Parts {
    codes: Tensor,
    scales: Tensor,
    decoding: Decoding,
    /// The offsets or the table.
    third: Option<Tensor>,
}

fn signed(codes: Tensor, scales: Tensor) -> Result<Parts> {
    Ok(Parts { codes, scales, decoding: Decoding::Centered, third: None })
}

fn shifted(codes: Tensor, scales: Tensor, offsets: Tensor) -> Result<Parts> {
    Ok(Parts { codes, scales, decoding: Decoding::Offsets, third: Some(offsets) })
}

fn coded(table: &[f32; 16], codes: Tensor, scales: Tensor) -> Result<Parts> {
    Ok(Parts { codes, scales, decoding: Decoding::Table, third: Some(Tensor::from_slice(table, [16usize])?) })
}

type Bytes = std::ops::Range<usize>;

/// A row of bytes for each block.
struct Blocks(Tensor);

impl Blocks {
    fn bytes(&self, range: Bytes) -> Result<Tensor> {
        self.0.part(1, range.start, range.len())
    }

    fn signed(&self, range: Bytes) -> Result<Tensor> {
        self.bytes(range)?.astype(DType::I8)
    }

    fn fields(&self, range: Bytes, bits: i64, run: usize) -> Result<Tensor> {
        bit_fields(&self.bytes(range)?, bits, run)?.astype(DType::I16)
    }

    /// The high bits, and then the low four.
    fn five_bits(&self, at: usize) -> Result<Tensor> {
        joined(self.fields(at + 4..at + 20, 4, 16)?, self.fields(at..at + 4, 1, 1)?)
    }

    fn half(&self, at: usize) -> Result<Tensor> {
        self.float(at, 5, 10)
    }

    /// A little-endian IEEE number with so many bits in its exponent and its fraction.
    fn float(&self, at: usize, exponent_bits: i64, fraction_bits: i64) -> Result<Tensor> {
        let (len, top) = ((1 + exponent_bits + fraction_bits) as usize / 8, (1i64 << exponent_bits) - 1);
        let digits = self.bytes(at..at + len)?.astype(DType::I64)?.shl(arange(len)?.mul(8)?)?;
        let word = digits.reduce(Reduction::Sum, Axes::one(1), true)?;
        let (exponent, fraction) = (word.shr(fraction_bits)?.and(top)?, word.and((1i64 << fraction_bits) - 1)?);
        let unit = |code: i64| 2f64.powi((code.max(1) - top / 2 - fraction_bits) as i32) as f32;
        let units: Vec<_> = (0..top).map(unit).chain([f32::INFINITY]).collect();
        let magnitude =
            look_up(&units, exponent.clone())?.mul(fraction.add(exponent.minimum(1)?.shl(fraction_bits)?)?)?;
        let magnitude = magnitude.unless(&exponent.eq(top)?.and(fraction.ne(0)?)?, f64::NAN)?;
        magnitude.unless(&word.shr(exponent_bits + fraction_bits)?.ne(0)?, magnitude.neg()?)
    }
}

fn look_up(numbers: &[f32], codes: Tensor) -> Result<Tensor> {
    Tensor::from_slice(numbers, [numbers.len()])?.take(&codes, 0)
}

fn joined(low_four: Tensor, high: Tensor) -> Result<Tensor> {
    low_four.or(high.shl(4)?)
}

/// Applies `combine` to equal parts of each block, with a number for each part.
fn by_parts(x: Tensor, numbers: Tensor, combine: fn(&Tensor, Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let parts = &numbers.shape()[1];
    let split = x.astype(DType::F32)?.split_axis(1, &[parts.clone(), x.shape()[1].floor_div(parts)])?;
    combine(&split, numbers.unsqueeze(2)?)?.merge_axes(1..3)
}

fn scale(codes: Tensor, factors: Tensor) -> Result<Tensor> {
    by_parts(codes, factors, |x, factors| x.mul(factors))
}

fn q2_k(b: &Blocks) -> Result<Parts> {
    let pairs = b.bytes(0..16)?;
    shifted(b.fields(16..80, 2, 32)?, scale(pairs.and(15)?, b.half(80)?)?, scale(pairs.shr(4)?, b.half(82)?.neg()?)?)
}

fn q3_k(b: &Blocks) -> Result<Parts> {
    let codes = b.fields(32..96, 2, 32)?.add(b.fields(0..32, 1, 32)?.mul(4)?)?.sub(4)?;
    let factors = joined(b.fields(96..104, 4, 8)?, b.fields(104..108, 2, 4)?)?.sub(32)?;
    signed(codes, scale(factors, b.half(108)?)?)
}

/// Eight scales and eight minima. The last four of each have their high bits on top of the first four.
fn with_six_bit_scales(b: &Blocks, codes: Tensor) -> Result<Parts> {
    let eight = |at: usize, low_four: Tensor, unit: usize| {
        let first = b.bytes(at..at + 4)?;
        scale(concat(&[first.and(63)?, joined(low_four, first.shr(6)?)?], 1)?, b.half(unit)?)
    };
    let shared = b.bytes(12..16)?;
    shifted(codes, eight(4, shared.and(15)?, 0)?, eight(8, shared.shr(4)?, 2)?.neg()?)
}

fn q6_k(b: &Blocks) -> Result<Parts> {
    let codes = joined(b.fields(0..128, 4, 64)?, b.fields(128..192, 2, 32)?)?.sub(32)?;
    signed(codes, scale(b.signed(192..208)?, b.half(208)?)?)
}

fn iq4_xs(b: &Blocks) -> Result<Parts> {
    let factors = joined(b.fields(4..8, 4, 1)?, b.fields(2..4, 2, 1)?)?.sub(32)?;
    coded(&NON_LINEAR, b.fields(8..136, 4, 16)?, scale(factors, b.half(0)?)?)
}

/// Each byte is a fraction of 256, whose leading ternary digits are the codes.
fn tq1_0(b: &Blocks) -> Result<Parts> {
    let digits = |(range, count): (Bytes, usize)| {
        let shifted =
            b.bytes(range)?.astype(DType::I64)?.unsqueeze(1)?.mul(integer(3i64)?.pow(arange(count)?)?.unsqueeze(1)?)?;
        shifted.and(255)?.mul(3)?.shr(8)?.sub(1)?.merge_axes(1..3)
    };
    let parts = [(0..32, 5), (32..48, 5), (48..52, 4)].into_iter().map(digits).collect::<Result<Vec<_>>>()?;
    signed(concat(&parts, 1)?, b.half(52)?)
}

fn mxfp4(b: &Blocks) -> Result<Parts> {
    let powers: Vec<_> = (-128..128).map(|exponent| 2f64.powi(exponent) as f32).collect();
    coded(&DOUBLED_FLOAT4, b.fields(1..17, 4, 16)?, look_up(&powers, b.bytes(0..1)?)?)
}

/// The scales are E4M3 without a sign, and what would be a NaN is zero.
fn nvfp4(b: &Blocks) -> Result<Parts> {
    let codes = b.bytes(0..4)?;
    let factors = crate::value::Narrow::E4M3Fn.decode(&codes.and(127)?)?.unless(&codes.eq(255)?, 480)?;
    coded(&DOUBLED_FLOAT4, b.fields(4..36, 4, 8)?, factors.unless(&codes.eq(127)?, 0)?.div(2)?)
}
