//! Matrices that are quantized in blocks: making one, multiplying by it, and looking up its rows.

mod search;

use pelton_ir::{Composite, Decoding, Scheme};
use pelton_tensor::mode;

pub use self::search::{check_format, quantize};
use crate::prelude::*;
use crate::table::{Argument, Parameter};

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(dequantize(matrix)),
    operation!(quantized_embedding(matrix, indices)),
    operation!(quantized_linear(x, matrix, bias, transposed)),
    operation!(quantized_parts(weight, bits, block)),
];

/// A matrix `(outputs, inputs)` as the tensors that its [`Scheme`] describes.
#[derive(Clone)]
pub struct QuantizedMatrix {
    pub scheme: Scheme,
    pub parts: Vec<Tensor>,
}

/// A front end gives the inputs, the bits, the codes, the scales and the zero points.
impl Parameter for QuantizedMatrix {
    fn read(argument: &dyn Argument) -> Result<Self> {
        let (mut counts, mut parts) = (Vec::new(), Vec::new());
        argument.for_each(&mut |item| match counts.len() {
            ..2 => usize::read(item).map(|count| counts.push(count)),
            _ => item.tensor().map(|part| parts.push(part)),
        })?;
        let (&[inputs, bits @ 1..=8], [codes, ..]) = (&counts[..], &parts[..]) else {
            bail!(Value, "expected the inputs, the bits and the tensors of a quantized matrix");
        };
        let block = codes.sizes::<3>("the codes")?[2].known()?.saturating_mul(8) / bits;
        Self::new(Scheme { bits, block, inputs, decoding: Decoding::ZeroPoints }, parts)
    }
}

impl QuantizedMatrix {
    pub fn new(scheme: Scheme, parts: Vec<Tensor>) -> Result<Self> {
        scheme.matrix_type(&parts.iter().map(Tensor::ty).collect::<Vec<_>>())?;
        Ok(Self { scheme, parts })
    }

    /// Packs unsigned codes `(outputs, inputs)` that have a byte each. Zero points come in the same way.
    pub fn from_codes(scheme: Scheme, codes: &Tensor, scales: Tensor, third: Option<Tensor>) -> Result<Self> {
        let Scheme { bits, block, inputs, decoding } = scheme;
        let codes = packed(codes, bits, inputs.next_multiple_of(block))?;
        let codes = codes.split_axis(1, &[inputs.div_ceil(block).into(), (block * bits / 8).into()])?;
        let third = third.map(|part| match decoding {
            Decoding::ZeroPoints => packed(&part, bits, inputs.div_ceil(block).next_multiple_of(8 / bits)),
            _ => Ok(part),
        });
        let parts = [Ok(codes), Ok(scales)].into_iter().chain(third);
        // The kernels read rows without gaps, and a copy here is made once where the matrix is a constant.
        Self::new(scheme, parts.map(|part| part?.copy()).collect::<Result<_>>()?)
    }

    /// The dtype of the scales.
    pub fn dtype(&self) -> DType {
        self.parts[1].dtype()
    }

    /// `x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`, in the dtype of `x`. If it `may_round`, blocks of
    /// `x` are first rounded to 8 bits wherever that is faster, and gradients pass straight through that rounding.
    pub fn multiply(&self, x: &Tensor, bias: Option<&Tensor>, transposed: bool, may_round: bool) -> Result<Tensor> {
        if [x.dtype(), self.dtype()].contains(&DType::F64) {
            let matrix = dequantize(self.clone())?;
            return x.linear(&if transposed { matrix.transposed()? } else { matrix }, bias);
        }
        let Self { scheme, parts } = self;
        // Scales that train are differentiated through the decomposition, whose rounding would stop the gradient of `x`.
        let trains = mode::is_grad_enabled() && parts.iter().any(Tensor::requires_grad);
        let has_integers = matches!(scheme.decoding, Decoding::Centered | Decoding::ZeroPoints);
        let rounds = may_round && has_integers && !transposed && !trains;
        let bias = bias.map(|bias| bias.astype(x.dtype())).transpose()?;
        let operands: Vec<_> = [x].into_iter().chain(parts).chain(&bias).collect();
        Ok(Tensor::composite(Composite::QuantizedLinear { scheme: *scheme, transposed, rounds }, &operands)?.remove(0))
    }
}

/// Pads each row of codes to `len`, and lays them end to end.
fn packed(codes: &Tensor, bits: usize, len: usize) -> Result<Tensor> {
    let padded = codes.pad_axis(1, Size::ZERO, Size::from(len) - &codes.shape()[1], 0.into())?;
    let by_byte = padded.split_axis(1, &[(len * bits / 8).into(), (8 / bits).into()])?;
    (1..8 / bits).try_fold(by_byte.at(2, 0usize)?, |bytes, at| bytes.or(by_byte.at(2, at)?.shl((at * bits) as i64)?))
}

pub fn dequantize(matrix: QuantizedMatrix) -> Result<Tensor> {
    let parts: Vec<_> = matrix.parts.iter().collect();
    Ok(Tensor::composite(Composite::Dequantize { scheme: matrix.scheme }, &parts)?.remove(0))
}

/// The dtype of the result is the one that a float matrix would give, under autocast too.
pub fn quantized_linear(
    x: &Tensor,
    matrix: QuantizedMatrix,
    bias: Option<&Tensor>,
    transposed: bool,
) -> Result<Tensor> {
    let promoted = x.dtype().promote(matrix.dtype())?;
    let dtype = mode::autocast().filter(|_| promoted != DType::F64).unwrap_or(promoted);
    matrix.multiply(&x.astype(promoted)?, bias, transposed, false)?.astype(dtype)
}

/// Only the rows that are looked up are unpacked.
pub fn quantized_embedding(matrix: QuantizedMatrix, indices: &Tensor) -> Result<Tensor> {
    let flat = indices.flat()?;
    let rows = |part: &Tensor| {
        crate::linear::embedding(&part.merge_axes(1..part.rank())?, &flat, None, false)?
            .split_axis(1, &part.shape()[1..])
    };
    let parts = matrix.parts.iter().map(rows).collect::<Result<_>>()?;
    dequantize(QuantizedMatrix { parts, ..matrix })?.split_axis(0, indices.shape())
}

/// The codes, the scales and the zero points that [`quantize`] finds.
fn quantized_parts(weight: &Tensor, bits: usize, block: usize) -> Result<Vec<Tensor>> {
    Ok(quantize(weight, bits, block)?.parts)
}
