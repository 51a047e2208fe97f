//! Launches products with weights that are quantized in blocks.

use std::sync::Arc;

use pelton_gemm::quantized::{self, BLOCK_STEP, Kernel, Mode, Part, Weight};
use pelton_gemm::{Epilogue, Extras, Matrix, finish_rows};
use pelton_ir::{Composite, DType, Decoding, Result, Scheme, TensorType};
use pelton_runtime::memory::Scratch;

use super::cast;
use crate::map;
use crate::packings::Role;
use crate::view::{Operand, Output, View, out_of_memory};

/// With more rows, packing each panel as it is needed takes too little of the time to repay a second copy.
const MOST_ROWS_TO_PACK: usize = 64;

fn has_kernel(Scheme { bits, block, inputs, decoding }: Scheme) -> bool {
    block.is_multiple_of(BLOCK_STEP) && inputs > 0 && (decoding != Decoding::Table || bits == 4)
}

/// `operands` are `x`, the parts of the matrix, and perhaps a bias. The sums are float32.
pub(super) fn linear(
    scheme: Scheme,
    [transposed, rounds]: [bool; 2],
    operands: &[Operand<'_>],
    result: &TensorType,
    epilogue: Option<Epilogue>,
) -> Result<View> {
    let (x, (parts, bias)) = (&operands[0], operands[1..].split_at(scheme.parts()));
    let (leading, features) = x.dims.split_at(x.rank() - 1);
    let (rows, depth, mut out) = (leading.iter().product(), features[0], Output::of(result)?);
    if !has_kernel(scheme) || depth == 0 {
        let sums = super::decomposed(&Composite::QuantizedLinear { scheme, transposed, rounds }, operands)?;
        cast::converted(&sums[0], DType::F32).map(|sums| map::copy(&sums, &out.place()))?;
        let cols = out.dims[out.rank() - 1].max(1);
        finish_rows(Extras::<_, ()> { epilogue, ..Extras::default() }, out.data_mut::<f32>(), cols);
        return Ok(out.finish());
    }
    let floats = |view: &View| cast::converted(view, DType::F32)?.row_major();
    let (x, bias) = (floats(x)?, bias.first().map(|bias| floats(bias)).transpose()?);
    let source = |at: usize| Source::of(&parts[at], rows <= MOST_ROWS_TO_PACK);
    let (codes, scales, shifts, table) = (source(0)?, source(1)?, &mut None, &mut [0.0; 16]);
    let decoding = match scheme.decoding {
        Decoding::Centered => quantized::Decoding::Centered,
        Decoding::ZeroPoints => quantized::Decoding::ZeroPoints(shifts.insert(source(2)?).part()),
        Decoding::Offsets => quantized::Decoding::Offsets(shifts.insert(source(2)?).part()),
        Decoding::Table => {
            table.copy_from_slice(parts[2].row_major()?.data());
            quantized::Decoding::Table(table)
        }
    };
    let Scheme { bits, block, inputs, .. } = scheme;
    let (outputs, codes, scales) = (parts[0].dims[0], codes.part(), scales.part());
    let weight = Weight { outputs, inputs, bits, block, codes, scales, decoding };
    let mode = if transposed { Mode::Transposed } else { [Mode::Exact, Mode::Rounded][usize::from(rounds)] };
    let (x, bias) = (Matrix::row_major(x.data(), rows, depth, depth), bias.as_ref().map(View::data));
    Kernel::fastest().multiply(mode, x, &weight, bias, epilogue, out.data_mut()).map_err(out_of_memory)?;
    Ok(out.finish())
}

/// Makes the packed form of one part of a known weight, for products of so many rows or, if None, of any number.
pub(crate) fn pack_part(part: &View, rows: Option<usize>) {
    packed(part, rows.is_none_or(|rows| rows <= MOST_ROWS_TO_PACK));
}

/// The packed form, if one is kept. One that takes the place of a mapped part costs nothing, and so is always kept.
fn packed(part: &View, gains: bool) -> Option<Arc<Scratch<f32>>> {
    let is_wanted =
        (gains || part.is_replaced_by_packing()) && part.rank() > 1 && part.len() > 0 && part.is_row_major();
    let pack = |bytes: &[u8]| Kernel::fastest().pack(bytes, part.dims[0]);
    let role = is_wanted.then_some(Role::Factor("quantized"))?;
    match part.dtype {
        DType::F16 => part.packed(role, |data: &[half::f16]| pack(bytemuck::cast_slice(&widened(data)))),
        DType::BF16 => part.packed(role, |data: &[half::bf16]| pack(bytemuck::cast_slice(&widened(data)))),
        DType::F32 => part.packed(role, |data: &[f32]| pack(bytemuck::cast_slice(data))),
        _ => part.packed(role, pack),
    }
}

fn widened<T: Copy + Into<f32>>(numbers: &[T]) -> Vec<f32> {
    numbers.iter().map(|&number| number.into()).collect()
}

/// The memory from which the kernel reads one part.
enum Source {
    Packed(Arc<Scratch<f32>>),
    Rows(View),
}

impl Source {
    fn of(part: &View, gains_from_packing: bool) -> Result<Self> {
        let rows = || cast::converted(part, part.dtype.widened())?.row_major().map(Self::Rows);
        packed(part, gains_from_packing).map_or_else(rows, |packed| Ok(Self::Packed(packed)))
    }

    fn part(&self) -> Part<'_> {
        match self {
            Self::Packed(words) => Part::Packed(words),
            Self::Rows(view) if view.dtype == DType::U8 => Part::Rows(view.data()),
            Self::Rows(view) => Part::Rows(bytemuck::cast_slice(view.data::<f32>())),
        }
    }
}
