//! Weights that are quantized in blocks: their scheme, their shape rules, and the decomposition that unpacks them.

use super::attribute::{Attributes, Field};
use super::checks::{has_dtype, same_float};
use super::sketch::Expr;
use super::{BinaryOp, Decoding, Op, Span, UnaryOp, Window, product};
use crate::{DType, Result, Shape, Size, TensorType, bail, encode_structs, ensure};

/// How a matrix `(outputs, inputs)` is stored. Each row is cut into blocks, of which the last may be padded.
///
/// The matrix is two or three operands: the uint8 codes `(outputs, blocks, block * bits / 8)`, the float scales
/// `(outputs, blocks)`, and what the [`Decoding`] needs. Codes lie end to end, from the lowest bit of each byte up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scheme {
    pub bits: usize,
    pub block: usize,
    pub inputs: usize,
    pub decoding: Decoding,
}

encode_structs! { Scheme { bits, block, inputs, decoding } }

impl Field for Scheme {
    fn describe(&self, _: &'static str, out: &mut Attributes) {
        self.bits.describe("bits", out);
        self.block.describe("block", out);
        self.inputs.describe("inputs", out);
        self.decoding.describe("decoding", out);
    }
}

impl Scheme {
    /// How many operands the matrix is.
    pub fn parts(self) -> usize {
        2 + usize::from(self.decoding != Decoding::Centered)
    }

    /// Checks the operands of a matrix, and gives its type, which has the dtype of its scales.
    pub fn matrix_type(self, parts: &[&TensorType]) -> Result<TensorType> {
        let Self { bits, block, inputs, decoding } = self;
        ensure!(matches!(bits, 2 | 4 | 8), Value, "codes have 2, 4 or 8 bits, not {bits}");
        ensure!(
            (1..1 << 32).contains(&block) && inputs < 1 << 32 && (block * bits).is_multiple_of(8),
            Value,
            "rows of {inputs} codes of {bits} bits cannot be cut into blocks of {block} that fill whole bytes"
        );
        let ([codes, scales, rest @ ..], true) = (parts, parts.len() == self.parts()) else {
            bail!(Value, "the quantized matrix needs {} operands, not {}", self.parts(), parts.len());
        };
        let (outputs, blocks) = (codes.shape.first().cloned().unwrap_or(Size::ONE), inputs.div_ceil(block));
        let fits = |role: &str, given: &TensorType, dtype: DType, shape: &[Size]| {
            let shape = Shape::from(shape);
            ensure!(given.shape.may_equal(&shape), Value, "{role} must have shape {shape}, not {}", given.shape);
            has_dtype(role, given, dtype)
        };
        let (dtype, by_block) = (same_float(&[scales])?, [outputs.clone(), blocks.into()]);
        fits("the codes", codes, DType::U8, &[outputs.clone(), blocks.into(), (block * bits / 8).into()])?;
        fits("the scales", scales, dtype, &by_block)?;
        let packed = [outputs.clone(), (blocks * bits).div_ceil(8).into()];
        match decoding {
            Decoding::Centered => {}
            Decoding::ZeroPoints => fits("the zero points", rest[0], DType::U8, &packed)?,
            Decoding::Offsets => fits("the offsets", rest[0], dtype.widened(), &by_block)?,
            Decoding::Table => fits("the table", rest[0], dtype.widened(), &[(1usize << bits).into()])?,
        }
        Ok(TensorType::new(dtype, [outputs, inputs.into()]))
    }

    /// The operands after `x` are the matrix, and then perhaps a bias.
    pub(super) fn product_type(
        self,
        x: &TensorType,
        operands: &[&TensorType],
        [transposed, rounds]: [bool; 2],
    ) -> Result<TensorType> {
        let (parts, bias) = operands.split_at(self.parts().min(operands.len()));
        let mut matrix = self.matrix_type(parts)?;
        let are_narrow = [x.dtype, matrix.dtype].iter().all(|dtype| dtype.widened() == DType::F32);
        ensure!(are_narrow && bias.len() <= 1, DType, "needs floats of at most 32 bits, not {x} and {matrix}");
        let can_round = !transposed && matches!(self.decoding, Decoding::Centered | Decoding::ZeroPoints);
        ensure!(can_round || !rounds, Value, "only a product with plain integer codes can round its input");
        if transposed {
            matrix.shape.swap(0, 1);
        }
        product::linear(x, &TensorType::new(x.dtype, matrix.shape), bias)
    }

    /// The matrix's numbers, in at least float32.
    pub(super) fn dequantized<'a>(self, parts: &[Expr<'a>]) -> Expr<'a> {
        let dtype = parts[1].ty().dtype.widened();
        let (codes, scales) = (fields(parts[0], self.bits), parts[1].cast(dtype).unsqueeze_last());
        let numbers = match self.decoding {
            Decoding::Centered => (codes.cast(dtype) - f64::from(1 << (self.bits - 1))) * scales,
            Decoding::ZeroPoints => {
                let zero_points = first(fields(parts[2], self.bits), self.inputs.div_ceil(self.block));
                (codes.cast(dtype) - zero_points.cast(dtype).unsqueeze_last()) * scales
            }
            Decoding::Offsets => codes.cast(dtype) * scales + parts[2].unsqueeze_last(),
            Decoding::Table => {
                let positions = codes.cast(DType::I64).reshape([codes.shape().element_count()]);
                codes.beside(Op::Gather { axis: 0 }, &[parts[2], positions]).reshape(codes.shape()) * scales
            }
        };
        first(numbers.reshape(numbers.shape().merged(1..3)), self.inputs)
    }

    pub(super) fn product<'a>(self, x: Expr<'a>, operands: &[Expr<'a>], [transposed, rounds]: [bool; 2]) -> Expr<'a> {
        let (parts, bias) = operands.split_at(self.parts());
        let (matrix, wide) = (self.dequantized(parts), x.cast(DType::F32));
        let bias: Vec<_> = bias.iter().map(|bias| bias.cast(DType::F32)).collect();
        let left = if rounds { self.rounded(wide) } else { wide };
        product::decompose_linear(left, if transposed { matrix.transposed() } else { matrix }, &bias).cast(x.ty().dtype)
    }

    /// Rounds each block of the last axis to 255 levels, from minus to plus its largest magnitude.
    fn rounded(self, x: Expr<'_>) -> Expr<'_> {
        let (shape, last, blocks) = (x.shape(), x.ty().rank() - 1, self.inputs.div_ceil(self.block));
        let padding = TensorType::new(DType::F32, shape.with(last, (blocks * self.block - self.inputs).into()));
        let padded =
            x.beside(Op::Concat { axis: last }, &[x, x.beside(Op::Full { value: 0.into(), ty: padding }, &[])]);
        let cut = padded.reshape([Shape::product(&shape[..last]) * blocks as i64, self.block.into()]);
        let largest = cut.unary(UnaryOp::Abs).max(cut.last_axis());
        let inverse = (127.0 / largest).binary(BinaryOp::Min, largest.number(f64::from(f32::MAX)));
        let levels = (cut * inverse).unary(UnaryOp::Round);
        first((levels * (largest / 127.0)).reshape(padded.shape()), self.inputs)
    }
}

/// The type of a conversion between numbers and bytes, in either direction.
pub(super) fn byte_conversion(
    [from, to]: [DType; 2],
    x: &TensorType,
    scale: &TensorType,
    zero: &TensorType,
) -> Result<TensorType> {
    ensure!(
        matches!((from, to), (DType::U8 | DType::I8 | DType::I32, DType::F32) | (_, DType::U8 | DType::I8)),
        DType,
        "needs uint8 or int8"
    );
    has_dtype("the input", x, from)?;
    has_dtype("the scale", scale, DType::F32)?;
    has_dtype("the zero point", zero, DType::F32)?;
    Ok(TensorType::new(to, x.shape.broadcast(&scale.shape)?.broadcast(&zero.shape)?))
}

pub(super) fn looked_up(bytes: &TensorType, table: &TensorType) -> Result<TensorType> {
    ensure!([bytes, table].iter().all(|ty| matches!(ty.dtype, DType::U8 | DType::I8)), DType, "needs uint8 or int8");
    ensure!(table.shape[..] == [256usize.into()], Value, "the table must have 256 elements, not shape {}", table.shape);
    Ok(TensorType::new(table.dtype, bytes.shape.clone()))
}

pub(super) fn look_up<'a>(bytes: Expr<'a>, table: Expr<'a>) -> Expr<'a> {
    let positions = bytes.cast(DType::U8).cast(DType::I64).reshape([bytes.shape().element_count()]);
    bytes.beside(Op::Gather { axis: 0 }, &[table, positions]).reshape(bytes.shape())
}

/// Cuts each byte along the last axis into codes.
fn fields(bytes: Expr<'_>, bits: usize) -> Expr<'_> {
    if bits == 8 {
        return bytes;
    }
    let positions = bytes.iota(&(8 / bits).into());
    let shifts = (positions * positions.number(bits as i64)).cast(DType::U8);
    let codes =
        bytes.unsqueeze_last().binary(BinaryOp::Shr, shifts).binary(BinaryOp::And, bytes.number((1 << bits) - 1));
    let rank = bytes.ty().rank();
    codes.reshape(codes.shape().merged(rank - 1..rank + 1))
}

/// The beginning of the last axis.
fn first(x: Expr<'_>, len: usize) -> Expr<'_> {
    x.then(Op::Slice(Window::along(&x.shape(), x.ty().rank() - 1, Span::new(Size::ZERO, len))))
}
