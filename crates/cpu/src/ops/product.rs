//! The sums of a product or a convolution. Those of half-precision factors are float32.

use pelton_gemm::{Epilogue, Pair};
use pelton_ir::{Composite, DType, Op, Result, TensorType};
use smallvec::SmallVec;

use super::{cast, conv, matmul, type_of};
use crate::kernel::Kernel;
use crate::layout::Layout;
use crate::map::Map;
use crate::view::{Operand, View};

pub(super) fn sums(op: &Op, factors: &[Operand<'_>], ty: &TensorType, epilogue: Option<Epilogue>) -> Result<View> {
    if factors[0].dtype.is_half() {
        let prepared = prepared(op, factors)?;
        return sums(op, &prepared.iter().map(Operand::lent).collect::<SmallVec<[_; 3]>>(), ty, epilogue);
    }
    match op {
        Op::Conv(conv) => conv::convolve(conv, false, factors, ty, epilogue),
        Op::ConvTranspose { conv, .. } => conv::convolve(conv, true, factors, ty, epilogue),
        Op::Composite(Composite::Linear) => matmul::linear(factors, ty, epilogue),
        _ => matmul::matmul(&factors[0], &factors[1], ty, epilogue),
    }
}

/// Half-precision operands in float32, or as [`Pair`]s in uint32 where that is faster.
fn prepared(op: &Op, operands: &[Operand<'_>]) -> Result<SmallVec<[View; 3]>> {
    let (left, right) = (&operands[0], &operands[1]);
    let is_even = left.len() > 0 && right.len() > 0 && left.dims[left.rank() - 1].is_multiple_of(2);
    let summed_axes = match op {
        _ if !(left.dtype == DType::BF16 && is_even && Pair::is_faster()) => &[][..],
        Op::MatMul => &[left.rank() - 1, right.rank() - 2],
        Op::Composite(Composite::Linear) => &[left.rank() - 1, 1],
        _ => &[],
    };
    let prepare = |(at, operand): (usize, &Operand<'_>)| match summed_axes.get(at) {
        Some(&axis) => operand.as_pairs(axis).map_or_else(|| paired(operand, axis), Ok),
        None => cast::converted(operand, DType::F32),
    };
    operands.iter().enumerate().map(prepare).collect()
}

/// A copy that is as [`View::as_pairs`] would give it. The other axes keep their order in memory.
fn paired(view: &View, axis: usize) -> Result<View> {
    let mut even = Layout::clone(view);
    (even.dims[axis], even.strides[axis]) = (view.dims[axis] / 2, view.strides[axis] * 2);
    let odd = Layout { offset: even.offset + view.strides[axis], ..even.clone() };
    let dims = even.dims.clone();
    let halves = [even, odd].map(|layout| view.viewed(layout).distinct());
    let map = Map { inputs: &halves.each_ref().map(Operand::lent), result: &type_of(&halves[0], DType::U32) };
    let pairs = map.apply(Kernel::binary(|first: u16, second: u16| bytemuck::cast::<_, u32>([first, second])))?;
    Ok(pairs.viewed(pairs.broadcast_to(&dims)))
}
