//! Matrix products, and the autocast that they share with convolution and attention.

use pelton_ir::{Composite, DType, Op, Result, ensure};
use smallvec::SmallVec;

use crate::dispatch::apply_one;
use crate::{Tensor, mode, trace};

/// The factors of a product in one dtype: the promoted one, or autocast's in place of float32.
pub(super) fn factors<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<SmallVec<[Tensor; 3]>> {
    let tensors: SmallVec<[_; 3]> = tensors.into_iter().collect();
    let promoted = tensors.iter().try_fold(DType::Bool, |dtype, tensor| dtype.promote(tensor.dtype()))?;
    let dtype = mode::autocast().filter(|_| promoted.widened() == DType::F32).unwrap_or(promoted);
    tensors.into_iter().map(|tensor| tensor.astype(dtype)).collect()
}

pub(super) fn apply_to_factors<'a>(op: &Op, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
    let tensors: SmallVec<[_; 3]> = tensors.into_iter().collect();
    if takes_half_weight(&tensors) {
        return apply_one(op, &tensors);
    }
    apply_one(op, &factors(tensors)?.iter().collect::<SmallVec<[_; 3]>>())
}

/// Whether an eager float32 product can take its half-precision matrix as it is stored, and not a widened copy. Only
/// the CPU's kernels can, and a compiled program gets the same from a pass.
fn takes_half_weight(factors: &[&Tensor]) -> bool {
    let [x, weight, bias @ ..] = factors else { return false };
    let is_mixed = weight.dtype().is_half() && [x].into_iter().chain(bias).all(|other| other.dtype() == DType::F32);
    let is_eager = || !trace::is_active() && factors.iter().all(|factor| factor.device().is_host());
    is_mixed && weight.rank() == 2 && !weight.requires_grad() && mode::autocast().is_none() && is_eager()
}

impl Tensor {
    /// NumPy's: a vector is a row on the left and a column on the right, and leading axes broadcast.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let (a, b) = (self.shape(), other.shape());
        if (self.dtype(), other.dtype()) == (DType::Bool, DType::Bool) {
            return self.astype(DType::I64)?.matmul(other)?.astype(DType::Bool);
        }
        if a.len() >= 2 && b.len() >= 2 {
            return apply_to_factors(&Op::MatMul, [self, other]);
        }
        ensure!(!a.is_empty() && !b.is_empty(), Value, "matmul: shapes {a} and {b} must not be 0-d; use * instead");
        let (depth, other_depth) = (&a[a.len() - 1], &b[b.len().saturating_sub(2)]);
        ensure!(
            depth.may_equal(other_depth),
            Value,
            "matmul: shapes {a} and {b} do not fit: {depth} is not {other_depth}"
        );
        let column = if b.len() == 1 { other.merge_axes(1..1)? } else { other.clone() };
        let product = apply_to_factors(&Op::MatMul, [&self.with_rank(2)?, &column])?;
        let mut shape = product.shape().clone();
        let rows = shape.len() - 2;
        if b.len() == 1 {
            shape.pop();
        }
        if a.len() == 1 {
            shape.remove(rows);
        }
        product.reshape(shape)
    }

    /// The int32 products of the last two axes of uint8 or int8 tensors. The other axes broadcast.
    pub fn integer_matmul(&self, other: &Self) -> Result<Self> {
        apply_one(&Op::IntegerMatMul, &[self, other])
    }

    /// `self @ weight.T + bias`
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        apply_to_factors(&Composite::Linear.into(), [self, weight].into_iter().chain(bias))
    }
}
