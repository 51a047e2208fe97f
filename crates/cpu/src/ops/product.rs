//! Routes matrix products and convolutions to their launch code. The sums of half-precision factors are float32.

use pelton_gemm::Epilogue;
use pelton_ir::{Composite, Convolution, Op, Result, TensorType, ensure};

use super::{conv, matmul, quantized};
use crate::layout::Dims;
use crate::view::{Operand, View};

/// Computes the sums, which have the type `ty`. The epilogue is shown each block of them when it is complete.
pub(super) fn sums(op: &Op, factors: &[Operand<'_>], ty: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    if let Some((conv, is_backward)) = as_convolution(op) {
        conv::convolve(conv, is_backward, factors, ty, epilogue)
    } else if matches!(op, Op::Composite(Composite::Linear)) {
        matmul::linear(factors, ty, epilogue)
    } else if let &Op::Composite(Composite::QuantizedLinear { scheme, transposed, rounds }) = op {
        quantized::linear(scheme, [transposed, rounds], factors, ty, epilogue)
    } else {
        ensure!(matches!(op, Op::MatMul | Op::IntegerMatMul), Unsupported, "{} is not a product", op.name());
        matmul::matmul(&factors[0], &factors[1], ty, epilogue)
    }
}

/// Makes the packed forms of `weight` that [`sums`] will ask for, given the type of its other factor. `example` has
/// the sizes of that factor and of the sums in one call, if they are known.
pub(crate) fn pack_weight(op: &Op, x: &TensorType, weight: &View, example: Option<(Dims, Dims)>) {
    if let Some((conv, is_backward)) = as_convolution(op) {
        example.into_iter().for_each(|(source, target)| conv::pack_filters(conv, is_backward, weight, source, target));
    } else if matches!(op, Op::Composite(Composite::Linear)) {
        matmul::pack_weight(x, &matmul::transposed(weight));
    } else {
        matmul::pack_weight(x, weight);
    }
}

/// The convolution that the operation computes, if any, and whether it computes the transpose of it.
pub(super) fn as_convolution(op: &Op) -> Option<(&Convolution, bool)> {
    pelton_ir::lookup!(op, {
        Op::Conv(conv) => (conv, false),
        Op::ConvTranspose { conv, .. } => (conv, true),
    })
}
