//! Writing by index, where several updates may meet at one element.

use pelton_ir::{BinaryOp, Combine};

use crate::elementwise::is_finite;
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[operation!(scatter_by(x, indices, updates, axis, merge))];

#[derive(Clone, Copy, PartialEq)]
pub enum Merge {
    Replace,
    Add,
    Mean,
    By(BinaryOp),
}

/// By their names in ONNX.
pub const MERGES: [(&str, Merge); 6] = [
    ("none", Merge::Replace),
    ("add", Merge::Add),
    ("mean", Merge::Mean),
    ("mul", Merge::By(BinaryOp::Mul)),
    ("max", Merge::By(BinaryOp::Max)),
    ("min", Merge::By(BinaryOp::Min)),
];

pub fn scatter_by(x: &Tensor, indices: &Tensor, updates: &Tensor, axis: usize, merge: &str) -> Result<Tensor> {
    let Some(&(_, merge)) = MERGES.iter().find(|(name, _)| *name == merge) else {
        bail!(Value, "scatter: there is no reduction {merge:?}")
    };
    scatter(x, indices, updates, axis, merge)
}

/// Merges each update with the element of `x` that is at its own position, but at its index along the axis.
pub fn scatter(x: &Tensor, indices: &Tensor, updates: &Tensor, axis: usize, merge: Merge) -> Result<Tensor> {
    match merge {
        Merge::Replace => x.put_along_axis(indices, updates.into(), axis, Combine::Replace),
        Merge::Add => x.put_along_axis(indices, updates.into(), axis, Combine::Add),
        Merge::Mean => {
            let wide = if x.dtype().is_float() || x.dtype() == DType::U64 { x.dtype() } else { DType::I64 };
            let ones = Tensor::full(TensorType::new(wide, x.shape().clone()), 1)?;
            let counts = ones.put_along_axis(indices, 1.into(), axis, Combine::Add)?;
            let sums = scatter(&x.astype(wide)?, indices, updates, axis, Merge::Add)?;
            if wide.is_float() { sums.div(counts)? } else { sums.floor_div(counts)? }.astype(x.dtype())
        }
        Merge::By(op @ (BinaryOp::Max | BinaryOp::Min)) if x.requires_grad() || updates.requires_grad() => {
            // Elements that tie share the gradient evenly, as in PyTorch. Their terms here are zeros that carry it.
            let best = scatter(&x.detach(), indices, &updates.detach(), axis, Merge::By(op))?;
            let wins = [x.eq(&best)?, updates.eq(best.take_along_axis(indices, axis)?)?];
            let carrier = |x: &Tensor, wins: &Tensor| wins.and(is_finite(x)?)?.choose(x.sub(x.detach())?, 0);
            let total = |own: Tensor, others: Tensor| scatter(&own, indices, &others, axis, Merge::Add);
            let winners = total(wins[0].astype(x.dtype())?, wins[1].astype(x.dtype())?)?.maximum(1)?;
            best.add(total(carrier(x, &wins[0])?, carrier(updates, &wins[1])?)?.div(winners)?)
        }
        Merge::By(op) => {
            // Sorted, the updates of one element form a run. Doubling gives each run's total to its last, which wins.
            let indices = indices.check_indices(x.shape()[axis].clone(), true)?;
            let order = indices.argsort(axis, false)?;
            let (indices, mut totals) =
                (indices.take_along_axis(&order, axis)?, updates.take_along_axis(&order, axis)?);
            let shifted = |x: &Tensor, by: i64, filler: i64| x.pad_axis(axis, by, -by, filler.into());
            let (len, mut distance) = (&indices.shape()[axis], 1);
            while trace::holds(&(len - distance - 1), trace::Relation::NotNegative)? {
                let is_in_run = shifted(&indices, distance, -1)?.eq(&indices)?;
                totals = totals.unless(&is_in_run, totals.binary(op, shifted(&totals, distance, 0)?)?)?;
                distance *= 2;
            }
            let mut results = x.take_along_axis(&indices, axis)?.binary(op, totals)?;
            if results.requires_grad() {
                // A scatter passes a gradient also to what is written over.
                let next = indices.pad_axis(axis, 0i64, 1i64, (-1).into())?.part(axis, Size::ONE, len)?;
                results = results.unless(&next.eq(&indices)?, 0)?;
            }
            scatter(x, &indices, &results, axis, Merge::Replace)
        }
    }
}
