//! Launches matrix products and linear layers: chooses the right factor's format, and finds its packed form.

use std::sync::Arc;

use bytemuck::Pod;
use half::{bf16, f16};
use pelton_gemm::formats::Pair;
use pelton_gemm::integer::{self, Factor};
use pelton_gemm::{self as gemm, BatchAxis, Epilogue, Extras, Lhs, Matrix, PackedWeight, Term, WeightFormat};
use pelton_ir::{DType, Error, ErrorKind, Result, Shape, TensorType};
use pelton_runtime::memory::OutOfMemory;
use smallvec::SmallVec;

use super::cast;
use super::pairs::{self, Paired};
use crate::layout::Layout;
use crate::packings::Role;
use crate::view::{Operand, Output, View, out_of_memory};

/// The shape and strides of a matrix, without its elements.
type Outline = Matrix<'static, ()>;

/// Evaluates the body with `$format` as the [`WeightFormat`] of a right factor that has a floating-point dtype.
macro_rules! with_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        match_dtype!($dtype, $format => $body; F16 => f16, BF16 => bf16, F32 => f32, F64 => f64)
    };
}

/// Writes sums of this dtype: float32 for half-precision factors, and int32 for an integer product of bytes. Only the
/// latter can have a bias. Without `out`, only the epilogue sees the sums.
pub(super) fn matmul(
    [a, b]: [&View; 2],
    bias: Option<&View>,
    dtype: DType,
    epilogue: Option<Epilogue>,
    out: Option<&mut Output>,
) -> Result<()> {
    if dtype.is_float() {
        return multiply_floats(a, b, None, epilogue, out);
    }
    let (left, batch) = arrange(a, b);
    match out {
        Some(out) if out.len() == 0 => Ok(()),
        Some(out) if dtype == a.dtype => {
            // Wrapping arithmetic gives the same bits with or without a sign.
            with_bits!(dtype, T => {
                let (a, b) = (left.over::<T>(a.data()), outline(b).over(b.data()));
                gemm::multiply_with(a, b, &batch, out.data_mut(), |sum, x, y| sum.wrapping_add(x.wrapping_mul(y)));
            });
            Ok(())
        }
        out => {
            let packed = packed_bytes(b);
            let a = Factor { bytes: left.over(a.data()), is_signed: a.dtype == DType::I8 };
            let b = bytes(b, if packed.is_some() { &[] } else { b.data() });
            let bias = bias.map(View::row_major).transpose()?;
            let extras = Extras { bias: bias.as_ref().map(View::data), packed: packed.as_deref(), epilogue };
            integer::multiply([a, b], &batch, extras, out.map(Output::data_mut)).map_err(failure)
        }
    }
}

/// As [`matmul`]. `inputs` are `x`, the weight, and perhaps a bias.
pub(super) fn linear(
    inputs: &[Operand<'_>],
    dtype: DType,
    epilogue: Option<Epilogue>,
    out: Option<&mut Output>,
) -> Result<()> {
    let (leading, features) = inputs[0].dims.split_at(inputs[0].rank() - 1);
    let x = inputs[0].reshape(&[leading.iter().product(), features[0]])?;
    let bias = inputs.get(2).map(|bias| cast::converted(bias, dtype)?.row_major()).transpose()?;
    multiply_floats(&x, &transposed(&inputs[1]), bias.as_ref(), epilogue, out)
}

/// A linear layer's weight as the right factor of a product.
pub(super) fn transposed(weight: &View) -> View {
    weight.viewed(weight.permuted([1, 0].into_iter()))
}

/// Makes the packed forms of `b` that its products with a row-major left factor of the type `a` will ask for.
pub(super) fn pack_weight(a: &TensorType, b: &View) {
    /// Where the number of rows is not fixed, these stand for a single row, a small batch and a large one.
    const TYPICAL_ROWS: [usize; 3] = [1, 16, 128];
    let (fixed_rows, k) = (Shape::product(&a.shape[..a.rank() - 1]).known().ok(), outline(b).rows);
    for rows in TYPICAL_ROWS.map(|rows| fixed_rows.unwrap_or(rows)) {
        let left = |cols| outline(&Layout::row_major([rows, cols].into_iter().collect()));
        if matches!(b.dtype, DType::U8 | DType::I8) {
            packed_bytes(b);
        } else if pairs::suit(a.dtype, rows, b) {
            packed_pairs(left(k.div_ceil(2)), b);
        } else if is_rounded(a.dtype, b) {
            packed_rounded(b);
        } else if b.dtype.is_float() && !is_better_widened(rows, b) {
            with_format!(b.dtype, F => packed_floats::<F>(left(k), b));
        }
    }
}

/// A right factor in half precision stays as it is, and the kernel converts it block by block or in registers.
fn multiply_floats(
    a: &View,
    b: &View,
    bias: Option<&View>,
    epilogue: Option<Epilogue>,
    out: Option<&mut Output>,
) -> Result<()> {
    let (left, batch) = arrange(a, b);
    if out.as_ref().is_some_and(|out| out.len() == 0) {
        Ok(())
    } else if pairs::suit(a.dtype, left.rows, b) {
        let (a, axis) = (Paired::new(a, a.rank() - 1)?, b.rank() - 2);
        let (left, batch) = arrange(&a.layout, b);
        let packed = match packed_pairs(left, b) {
            None if is_one_matrix(b) => pairs::packed_for_now(left.rows, b, outline(b))?.map(Arc::new),
            kept => kept,
        };
        if let Some(packed) = packed {
            let right = outline(&pairs::halved(b, axis)).over::<Pair>(&[]);
            return launch(left.over(a.data()), (right, Some(packed)), &batch, bias, epilogue, out);
        }
        let b = Paired::new(&cast::converted(b, DType::BF16)?, axis)?;
        let (right, batch) = (outline(&b.layout).over(b.data()), arrange(&a.layout, &b.layout).1);
        launch(left.over(a.data()), (right, None), &batch, bias, epilogue, out)
    } else if is_rounded(a.dtype, b) {
        let Some(packed) = packed_rounded(b) else {
            return multiply_floats(a, &cast::converted(b, DType::BF16)?, bias, epilogue, out);
        };
        let a = cast::converted(a, DType::F32)?;
        let (left, batch) = arrange(&a, b);
        launch(left.over(a.data()), (outline(b).over::<bf16>(&[]), Some(packed)), &batch, bias, epilogue, out)
    } else if a.dtype.is_half() {
        multiply_floats(&cast::converted(a, DType::F32)?, b, bias, epilogue, out)
    } else if is_better_widened(left.rows, b) {
        multiply_floats(a, &cast::converted(b, DType::F32)?, bias, epilogue, out)
    } else {
        with_format!(b.dtype, F => {
            let packed = packed_floats::<F>(left, b);
            let right = outline(b).over::<F>(if packed.is_some() { &[] } else { b.data() });
            launch(left.over(a.data()), (right, packed), &batch, bias, epilogue, out)
        })
    }
}

/// Whether `b` is a float32 matrix that counts as rounded to bfloat16, since the left factor has that dtype.
fn is_rounded(left: DType, b: &View) -> bool {
    (left, b.dtype) == (DType::BF16, DType::F32)
}

/// Whether `b` is a few vectors in half precision against many rows. Widening it then costs next to nothing, and
/// allows the methods for thin products, which need both factors in one type.
fn is_better_widened(rows: usize, b: &View) -> bool {
    b.dtype.is_half() && rows > 4 && b.dims[b.rank() - 2..].iter().any(|&len| len <= 4)
}

fn launch<F: WeightFormat>(
    a: Matrix<Lhs<F>>,
    (b, packed): (Matrix<F>, Option<Arc<PackedWeight>>),
    batch: &[BatchAxis],
    bias: Option<&View>,
    epilogue: Option<Epilogue>,
    out: Option<&mut Output>,
) -> Result<()> {
    let kernel = F::Decoded::kernel();
    let packed = packed.as_ref().map(|packed| packed.panels(kernel, [b.rows, b.cols])).transpose().map_err(failure)?;
    let extras = Extras { bias: bias.map(View::data), packed, epilogue };
    kernel.multiply(a, b, batch, extras, out.map(Output::data_mut)).map_err(out_of_memory)
}

fn packed_floats<F: WeightFormat>(a: Outline, b: &View) -> Option<Arc<PackedWeight>> {
    let (kernel, right) = (F::Decoded::kernel(), outline(b));
    packed::<F, F>(a, b, right, || b.data(), |data| PackedWeight::of::<F>(kernel, right.over(data)))
}

/// A float32 matrix in bfloat16, for the float32 tiles. Keeping it gains in any case, since each product would round it.
fn packed_rounded(b: &View) -> Option<Arc<PackedWeight>> {
    let right = outline(b);
    let pack = |data: &[f32]| {
        let number = |row, col| bf16::from_f32(right.over(data).get(row, col));
        PackedWeight::from_fn(f32::kernel(), [right.rows, right.cols], number)
    };
    (b.len() > 0).then(|| b.packed(Role::Factor(<bf16 as WeightFormat>::NAME), pack))?
}

/// A `b` whose pairs do not lie in place gains from packing in any case, since each product would copy it.
fn packed_pairs(a: Outline, b: &View) -> Option<Arc<PackedWeight>> {
    let (axis, pack) = (b.rank() - 2, |data: &[bf16]| Pair::pack(Pair::kernel(), outline(b).over(data)));
    let right = outline(&pairs::halved(b, axis));
    if b.dtype == DType::F32 {
        b.packed(Role::Factor(Pair::NAME), |data| Pair::pack_rounded(Pair::kernel(), outline(b).over(data)))
    } else if pairs::lie_in_place(b, axis) {
        packed::<Pair, _>(a, b, right, || bytemuck::cast_slice(b.data::<bf16>()), pack)
    } else {
        (is_one_matrix(b) && right.cols > 4).then(|| b.packed(Role::Factor(Pair::NAME), pack))?
    }
}

/// The packed form of `b`, if one is kept. `right` and `data` are `b` as the kernel would read it in place.
///
/// A weight that its packed form replaces is packed for any product on tiles, and all products read that form once it
/// exists. Any other weight is then held twice, and so is packed only where that is faster.
fn packed<'a, F: WeightFormat, T: Pod>(
    a: Outline,
    b: &View,
    right: Outline,
    data: impl FnOnce() -> &'a [F],
    pack: impl FnOnce(&[T]) -> Result<PackedWeight, OutOfMemory>,
) -> Option<Arc<PackedWeight>> {
    let (kernel, role) = (F::Decoded::kernel(), Role::Factor(F::NAME));
    let gains = match b.is_replaced_by_packing() {
        _ if !is_one_matrix(b) => false,
        true => {
            kernel.suits_packing(a, right.over::<F>(&[])) || (right.cols >= kernel.panel_cols() && b.is_packed(&role))
        }
        false => kernel.gains_from_packing(a, right.over(data())),
    };
    gains.then(|| b.packed(role, pack))?
}

/// Integer kernels read only packed factors, so keeping the packed form always gains.
fn packed_bytes(b: &View) -> Option<Arc<integer::Packed>> {
    is_one_matrix(b).then(|| b.packed(Role::Factor(b.dtype.name()), |data| integer::pack(bytes(b, data))))?
}

fn bytes<'a>(view: &View, data: &'a [u8]) -> Factor<'a> {
    Factor { bytes: outline(view).over(data), is_signed: view.dtype == DType::I8 }
}

/// Whether the factor has elements, and is the same for every item of the batch.
fn is_one_matrix(b: &Layout) -> bool {
    b.len() > 0 && (2..b.rank()).all(|back| axis(b, back).1 == 0)
}

/// The left factor of each product, and the axes of the batch. Products that share `b`, and whose rows follow one
/// another evenly, become one taller product.
fn arrange(a: &Layout, b: &Layout) -> (Outline, SmallVec<[BatchAxis; 3]>) {
    let batch_axis = |back| {
        let [(a_len, a_stride), (b_len, b_stride)] = [axis(a, back), axis(b, back)];
        BatchAxis { size: if a_len == 1 { b_len } else { a_len }, a_stride, b_stride }
    };
    let mut batch: SmallVec<_> = (2..a.rank().max(b.rank())).rev().map(batch_axis).filter(|it| it.size != 1).collect();
    let mut left = outline(a);
    while let Some(&BatchAxis { size, a_stride, b_stride: 0 }) = batch.last()
        && (left.rows == 1 || a_stride == left.rows * left.row_stride)
    {
        (left.rows, left.row_stride) = (left.rows * size, if left.rows == 1 { a_stride } else { left.row_stride });
        batch.pop();
    }
    (left, batch)
}

/// The last two axes. One of size 1 counts as contiguous, which lets the driver choose among all its methods.
fn outline(layout: &Layout) -> Outline {
    let [(rows, row_stride), (cols, col_stride)] = [layout.rank() - 2, layout.rank() - 1]
        .map(|axis| (layout.dims[axis], if layout.dims[axis] == 1 { 1 } else { layout.strides[axis] }));
    Matrix { data: &[], rows, cols, row_stride, col_stride }
}

/// The size and stride of the axis that lies `back` before the last. Where it is broadcast, the stride is zero.
fn axis(layout: &Layout, back: usize) -> (usize, usize) {
    layout.axes().nth_back(back).filter(|&(len, _)| len != 1).unwrap_or((1, 0))
}

fn failure(error: gemm::Error) -> Error {
    match error {
        gemm::Error::OutOfMemory(error) => out_of_memory(error),
        gemm::Error::Mismatch { .. } => Error::new(ErrorKind::Runtime, error.to_string()),
    }
}
