//! Routes matrix products and convolutions to their launch code. The sums of half-precision factors are float32.

use pelton_gemm::{Epilogue, Requantizer};
use pelton_ir::{Composite, DType, Op, Result, TensorType, ensure};
use pelton_kernels::conv::Target;
use pelton_runtime::DisjointSlice;

use super::filters::Filters;
use super::{conv, matmul, quantized};
use crate::layout::Dims;
use crate::view::{Operand, Output, View};

/// Computes the sums, which have the type `ty`. The epilogue is shown each block of them when it is complete.
pub(super) fn sums(op: &Op, factors: &[Operand<'_>], ty: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    if let Some((conv, is_backward)) = op.as_convolution() {
        conv::Call { conv, is_backward, inputs: factors, sums: ty }.stored(epilogue)
    } else if let &Op::Composite(Composite::QuantizedLinear { scheme, transposed, rounds }) = op {
        quantized::linear(scheme, [transposed, rounds], factors, ty, epilogue)
    } else {
        let mut out = Output::of(ty)?;
        matrix_product(op, factors, ty.dtype, epilogue, Some(&mut out))?;
        Ok(out.finish())
    }
}

/// As [`sums`], when only the epilogue needs them. Most kernels then never write them to memory.
pub(super) fn transient_sums(op: &Op, factors: &[Operand<'_>], ty: &TensorType, epilogue: Epilogue) -> Result<()> {
    if let Some((conv, is_backward)) = op.as_convolution() {
        conv::Call { conv, is_backward, inputs: factors, sums: ty }.run(Some(epilogue), Target::Transient)
    } else if matches!(op, Op::Composite(Composite::QuantizedLinear { .. })) {
        sums(op, factors, ty, Some(epilogue)).map(drop)
    } else {
        matrix_product(op, factors, ty.dtype, Some(epilogue), None)
    }
}

fn matrix_product(
    op: &Op,
    factors: &[Operand<'_>],
    dtype: DType,
    epilogue: Option<Epilogue>,
    out: Option<&mut Output>,
) -> Result<()> {
    if matches!(op, Op::Composite(Composite::Linear)) {
        return matmul::linear(factors, dtype, epilogue, out);
    }
    ensure!(matches!(op, Op::MatMul | Op::IntegerMatMul), Unsupported, "{} is not a product", op.name());
    matmul::matmul([&factors[0], &factors[1]], factors.get(2).map(|bias| &**bias), dtype, epilogue, out)
}

/// Writes a product's int32 sums as bytes, which are dense in the order in which the kernel writes.
pub(super) fn requantized(
    op: &Op,
    factors: &[Operand<'_>],
    ty: &TensorType,
    requantizer: Requantizer,
    out: &mut [u8],
) -> Result<()> {
    if let Some((conv, is_backward)) = op.as_convolution() {
        return conv::Call { conv, is_backward, inputs: factors, sums: ty }.run(None, Target::Bytes(requantizer, out));
    }
    assert_eq!((ty.dtype, ty.known_elements()), (DType::I32, out.len()));
    let out = DisjointSlice::new(out);
    // SAFETY: the sums are int32, and their patches lie within `out` and do not overlap.
    transient_sums(op, factors, ty, &|patch| unsafe { requantizer.run(&patch, out.as_ptr()) })
}

/// Makes the packed forms of `weight` that [`sums`] will ask for, given the type of its other factor. `example` has
/// the sizes of that factor and of the sums in one call, if they are known.
pub(crate) fn pack_weight(op: &Op, x: &TensorType, weight: &View, example: Option<(Dims, Dims)>) {
    if let Some((conv, is_backward)) = op.as_convolution() {
        example
            .into_iter()
            .for_each(|(source, target)| Filters::new(conv, is_backward, weight, &source, &target).prepare());
    } else if matches!(op, Op::Composite(Composite::Linear)) {
        matmul::pack_weight(x, &matmul::transposed(weight));
    } else {
        matmul::pack_weight(x, weight);
    }
}
