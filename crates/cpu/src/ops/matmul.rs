//! Matrix products and linear layers.

use bytemuck::{Pod, cast_slice};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use pelton_gemm::integer::{self, Factor};
use pelton_gemm::{self as gemm, BatchAxis, Epilogue, Extras, Float, Matrix, Pair};
use pelton_ir::{DType, Result, TensorType};
use pelton_kernels::float16;
use pelton_runtime::memory::{OutOfMemory, Scratch};
use smallvec::SmallVec;

use super::cast;
use crate::packings::Role;
use crate::view::{Operand, Output, View, out_of_memory};

/// Also the product of 8-bit integers, whose result is wider, and that of [`Pair`]s, whose result is float32.
pub(super) fn matmul(a: &View, b: &View, result: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    let mut out = Output::of(result)?;
    let mut batch: SmallVec<[_; 3]> = (2..out.rank())
        .rev()
        .map(|back| BatchAxis {
            size: out.dims[out.rank() - 1 - back],
            a_stride: step(a, back),
            b_stride: step(b, back),
        })
        .filter(|axis| axis.size != 1)
        .collect();
    // Products that share `b`, and whose rows follow one another evenly, are one taller product.
    let (mut rows, mut row_stride) = (a.dims[a.rank() - 2], step(a, 1));
    while let Some(&BatchAxis { size, a_stride, b_stride: 0 }) = batch.last()
        && (rows == 1 || a_stride == rows * row_stride)
    {
        (rows, row_stride) = (rows * size, if rows == 1 { a_stride } else { row_stride });
        batch.pop();
    }
    if (a.dtype, result.dtype) == (DType::U32, DType::F32) {
        let a = Matrix { rows, row_stride, ..matrix::<Pair>(a) };
        multiply(a, (b, false), &batch, Extras { epilogue, ..Extras::default() }, &mut out)?;
    } else if result.dtype.is_float() {
        with_real!(result.dtype, T => {
            let a = Matrix { rows, row_stride, ..matrix::<T>(a) };
            multiply(a, (b, false), &batch, Extras { epilogue, ..Extras::default() }, &mut out)?;
        });
    } else if result.dtype != a.dtype {
        let left = Factor { bytes: Matrix { rows, row_stride, ..matrix(a) }, is_signed: a.dtype == DType::I8 };
        multiply_bytes(left, b, &batch, epilogue, &mut out)?;
    } else {
        // Wrapping arithmetic gives the same bits with or without a sign.
        with_bits!(result.dtype, T => {
            let a = Matrix { rows, row_stride, ..matrix::<T>(a) };
            gemm::multiply_with(a, matrix(b), &batch, out.data_mut(), |sum, x, y| sum.wrapping_add(x.wrapping_mul(y)));
        });
    }
    Ok(out.finish())
}

/// `inputs` are `x`, the weight, and perhaps a bias.
pub(super) fn linear(inputs: &[Operand<'_>], result: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    let linear = if inputs[0].dtype == DType::U32 { linear_of::<Pair> } else { linear_of::<f32> };
    linear(inputs, result, epilogue)
}

fn linear_of<T: Float>(inputs: &[Operand<'_>], result: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    let (leading, features) = inputs[0].dims.split_at(inputs[0].rank() - 1);
    let x = inputs[0].reshape(&[leading.iter().product(), features[0]])?;
    let bias = inputs.get(2).map(|bias| bias.row_major()).transpose()?;
    let mut out = Output::of(result)?;
    let extras = Extras { bias: bias.as_ref().map(View::data), packed: None, epilogue };
    multiply::<T>(matrix(&x), (&inputs[1], true), &[], extras, &mut out)?;
    Ok(out.finish())
}

/// Uses the right factor's packed form, where that gains something. It always does for a matrix in half precision
/// beside float32, which would otherwise be widened for each product.
fn multiply<T: Float>(
    a: Matrix<T>,
    (factor, is_transposed): (&View, bool),
    batch: &[BatchAxis],
    extras: Extras<T>,
    out: &mut Output,
) -> Result<()> {
    let outline = if is_transposed { outline(factor).transposed() } else { outline(factor) };
    if factor.dtype.is_half() {
        // With rows of its own, the outline lets the kernel choose only among the methods that read a packed form.
        let b = Matrix { row_stride: outline.cols, col_stride: 1, ..outline };
        let pack = |data: &[u16]| gemm::pack(Matrix { data: cast_slice(&widened(data, factor.dtype)?), ..outline });
        return match gemm::suits_packing(a, b).then(|| factor.packed(Role::Factor { is_transposed }, pack)).flatten() {
            Some(packed) => gemm::multiply(a, b, batch, Extras { packed: Some(&packed), ..extras }, out.data_mut())
                .map_err(out_of_memory),
            None => multiply(a, (&cast::converted(factor, DType::F32)?, is_transposed), batch, extras, out),
        };
    }
    let gains = match factor.is_mapped() {
        _ if out.len() == 0 || batch.iter().any(|axis| axis.b_stride != 0) => false,
        true => gemm::suits_packing(a, outline),
        false => gemm::gains_from_packing(a, Matrix { data: factor.data(), ..outline }),
    };
    let pack = |data: &[T]| gemm::pack(Matrix { data, ..outline });
    let packed = if gains { factor.packed(Role::Factor { is_transposed }, pack) } else { None };
    let b = if packed.is_some() { outline } else { Matrix { data: factor.data(), ..outline } };
    let extras = Extras { packed: packed.as_ref().map(|packed| &packed[..]), ..extras };
    gemm::multiply(a, b, batch, extras, out.data_mut()).map_err(out_of_memory)
}

fn widened(halves: &[u16], dtype: DType) -> Result<Scratch<f32>, OutOfMemory> {
    let mut wide = Scratch::new(halves.len())?;
    match dtype {
        DType::F16 => float16::widen(cast_slice(halves), &mut wide),
        _ => cast_slice::<_, bf16>(halves).convert_to_f32_slice(&mut wide),
    }
    Ok(wide)
}

fn multiply_bytes(
    a: Factor,
    b: &View,
    batch: &[BatchAxis],
    epilogue: Option<Epilogue>,
    out: &mut Output,
) -> Result<()> {
    let is_signed = b.dtype == DType::I8;
    let pack = |data: &[u8]| integer::pack(Factor { bytes: Matrix { data, ..outline(b) }, is_signed });
    let gains = out.len() > 0 && b.len() > 0 && batch.iter().all(|axis| axis.b_stride == 0);
    let packed = if gains { b.packed(Role::Factor { is_transposed: false }, pack) } else { None };
    let b = Factor { bytes: if packed.is_some() { outline(b) } else { matrix(b) }, is_signed };
    let packed = packed.as_ref().map(|packed| &packed[..]);
    integer::multiply([a, b], batch, packed, epilogue, out.data_mut()).map_err(out_of_memory)
}

fn matrix<T: Pod>(view: &View) -> Matrix<'_, T> {
    Matrix { data: view.data(), ..outline(view) }
}

/// The last two axes, without their elements. One of size 1 counts as contiguous, which lets the kernel choose among
/// all its methods.
fn outline<'a, T>(view: &View) -> Matrix<'a, T> {
    let [(rows, row_stride), (cols, col_stride)] = [view.rank() - 2, view.rank() - 1]
        .map(|axis| (view.dims[axis], if view.dims[axis] == 1 { 1 } else { view.strides[axis] }));
    Matrix { data: &[], rows, cols, row_stride, col_stride }
}

/// The stride of the axis that lies `back` before the last, or zero where the view is broadcast along it.
fn step(view: &View, back: usize) -> usize {
    view.axes().nth_back(back).map_or(0, |(len, stride)| if len == 1 { 0 } else { stride })
}
