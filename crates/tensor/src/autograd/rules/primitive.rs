//! The derivative of each primitive: what its rule needs of the forward pass, and the rule itself.

use pelton_ir::CompareOp::{Eq, Ne};
use pelton_ir::{Axes, BinaryOp, Combine, Convolution, Op, Reduction, Result, Shape, Size, Span, TensorType, bail};
use smallvec::{SmallVec, smallvec};

use super::{Backward, Cotangent, Cotangents, Reads, Rounding, composite, elementwise};
use crate::dispatch::apply_one;
use crate::{Tensor, trace};

/// The operations that have no float operand or no float result, and the one that no trace makes.
macro_rules! without_derivative {
    () => {
        Op::Full { .. }
            | Op::Constant(_)
            | Op::Iota { .. }
            | Op::Random { .. }
            | Op::Compare(_)
            | Op::IntegerMatMul
            | Op::ArgReduce { .. }
            | Op::ArgSort { .. }
            | Op::SearchSorted { .. }
            | Op::Nonzero { .. }
            | Op::CheckIndex { .. }
            | Op::Fused(_)
    };
}

/// What the forward pass must keep for the operation's rule, and how often that rule rounds.
pub(super) fn needs(op: &Op) -> (Reads, Rounding) {
    let reads = match op {
        Op::Unary(op) => return elementwise::unary_needs(*op),
        Op::Binary(op) => return elementwise::binary_needs(*op),
        Op::Composite(composite) => composite::reads(composite).unwrap_or(Reads::Nothing),
        Op::Select | Op::Gather { .. } | Op::Scatter { .. } => Reads::Indices,
        Op::MatMul | Op::Conv(_) | Op::ConvTranspose { .. } | Op::ConvWeightGrad { .. } => Reads::OtherFactor,
        Op::Reduce { reduction, .. } | Op::Scan { reduction, .. } => match reduction {
            Reduction::Sum => Reads::Nothing,
            Reduction::Prod => return (Reads::Everything, Rounding::Repeatedly),
            Reduction::Max | Reduction::Min => Reads::Everything,
        },
        Op::MaxPool(_) => Reads::Results,
        Op::Cast(_) | Op::Copy | Op::Relayout(_) | Op::After | Op::Require(_) | Op::Concat { .. } => Reads::Nothing,
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::SliceUpdate { .. } => Reads::Nothing,
        without_derivative!() => Reads::Nothing,
    };
    (reads, Rounding::Once)
}

/// The gradients of the operation's inputs, from that of its result.
pub(super) fn pull(op: &Op, step: &Backward<'_>) -> Result<Cotangents> {
    let (grad, shape) = (step.grad, |input: usize| &step.ty(input).shape);
    let sparse = |op, operands| Ok(smallvec![Some(Cotangent::Sparse(Box::new((step.ty(0).clone(), op, operands))))]);
    match op {
        Op::Unary(op) => step.each(|_| elementwise::unary(*op, step)),
        Op::Binary(op) => step.each(|input| elementwise::binary(*op, step, input)?.sum_to(shape(input))),
        Op::Composite(composite) => composite::pull(composite, step),
        Op::Cast(_) => step.each(|_| grad.astype(step.ty(0).dtype)),
        Op::Copy | Op::Relayout(_) | Op::After | Op::Require(_) => Ok(smallvec![Some(Cotangent::Dense(grad.clone()))]),
        Op::Select => step.each(|input| {
            let (if_true, if_false) = if input == 1 { (grad.into(), 0.into()) } else { (0.into(), grad.into()) };
            step.input(0).select(if_true, if_false)?.sum_to(shape(input))
        }),
        Op::Reshape(_) => step.each(|_| grad.reshape(shape(0).clone())),
        Op::Permute(order) => step.each(|_| grad.unpermute(order)),
        Op::Broadcast(_) => step.each(|_| grad.sum_to(shape(0))),
        Op::Slice(window) => {
            sparse(Op::SliceUpdate { window: window.clone(), combine: Combine::Add }, smallvec![grad.clone()])
        }
        Op::SliceUpdate { window, combine } => step.each(|input| match (input, combine) {
            (0, Combine::Add) => Ok(grad.clone()),
            (0, Combine::Replace) => apply_one(op, &[grad, &grad.number(0)?]),
            _ => grad.slice(window.clone())?.sum_to(shape(1)),
        }),
        Op::Concat { axis } => {
            let lengths = (0..step.pull.needs.len()).map(|part| &shape(part)[*axis]);
            let starts: Vec<_> =
                lengths.scan(Size::ZERO, |end, len| Some(std::mem::replace(end, &*end + len))).collect();
            step.each(|part| grad.narrow(*axis, Span::new(&starts[part], &shape(part)[*axis])))
        }
        Op::Reduce { reduction, axes, .. } => step.each(|_| reduce(*reduction, *axes, step)),
        Op::Scan { reduction: Reduction::Sum, axis } => step.each(|_| grad.flip(*axis)?.then(op)?.flip(*axis)),
        Op::Scan { reduction: Reduction::Prod, axis } => step.each(|_| running_product(*axis, step)),
        Op::Gather { axis } => {
            let (scatter, indices) = (Op::Scatter { axis: *axis, combine: Combine::Add }, step.input(1));
            let indexed = &shape(0)[Op::indexed_axes(*axis, shape(0).len(), indices.rank())];
            let spread = grad.shape().spliced(*axis..axis + 1, indexed);
            if spread == *shape(0) {
                return sparse(scatter, smallvec![indices, grad.clone()]);
            }
            let zeros = grad.full_beside(TensorType::new(grad.dtype(), spread), 0)?;
            step.each(|_| apply_one(&scatter, &[&zeros, &indices, grad])?.sum_to(shape(0)))
        }
        Op::Scatter { axis, combine } => step.each(|input| match (input, combine) {
            (0, Combine::Add) => Ok(grad.clone()),
            (0, Combine::Replace) => apply_one(op, &[grad, &step.input(1), &grad.number(0)?]),
            _ => apply_one(&Op::Gather { axis: *axis }, &[grad, &step.input(1)])?.sum_to(shape(2)),
        }),
        Op::MatMul => step.each(|input| match input {
            0 => summed_product(grad, &step.input(1).transposed()?, shape(0)),
            _ if shape(1).len() == 2 => step.input(0).as_rows()?.transposed()?.matmul(&grad.as_rows()?),
            _ => summed_product(&step.input(0).transposed()?, grad, shape(1)),
        }),
        Op::Conv(conv) => step.each(|input| match input {
            0 => conv_transpose(conv, grad, &step.input(1), shape(0)),
            _ => conv_weight_grad(conv, &step.input(0), grad, shape(1)),
        }),
        Op::ConvTranspose { conv, .. } => step.each(|input| match input {
            0 => apply_one(&Op::Conv(conv.clone()), &[grad, &step.input(1)]),
            _ => conv_weight_grad(conv, grad, &step.input(0), shape(1)),
        }),
        Op::ConvWeightGrad { conv, .. } => step.each(|input| match input {
            0 => conv_transpose(conv, &step.input(1), grad, shape(0)),
            _ => apply_one(&Op::Conv(conv.clone()), &[&step.input(0), grad]),
        }),
        Op::MaxPool(_) => step.each(|_| max_pool(step)),
        Op::Scan { reduction: Reduction::Max | Reduction::Min, .. } | without_derivative!() => {
            bail!(Unsupported, "{} has no derivative", op.name())
        }
    }
}

/// Computes `left @ right`, summed over the batch axes along which `shape` was broadcast. Where the separate products
/// would take more memory than their factors, those axes join the inner one, so that one product does the sum.
fn summed_product(left: &Tensor, right: &Tensor, shape: &Shape) -> Result<Tensor> {
    let rank = left.rank().max(right.rank());
    let (rows, columns) = (rank - 2, rank - 1);
    let len =
        |shape: &Shape, axis: usize| (axis + shape.len()).checked_sub(rank).map_or(Size::ONE, |at| shape[at].clone());
    let is_summed = |&axis: &usize| {
        let own = len(left.shape(), axis);
        len(shape, axis) == Size::ONE && own != Size::ONE && own == len(right.shape(), axis)
    };
    let summed: Axes = (0..rows).filter(is_summed).collect();
    let are_products_small = || {
        let batch: Shape = (0..rows).map(|axis| len(left.shape(), axis).maximum(&len(right.shape(), axis))).collect();
        let products = batch.element_count() * len(shape, rows) * len(shape, columns);
        products.surely_at_most(&(left.shape().element_count() + right.shape().element_count()))
    };
    if summed.is_empty() || are_products_small() {
        return left.matmul(right)?.sum_to(shape);
    }
    let kept: Vec<_> = (0..rows).filter(|&axis| !summed.contains(axis)).collect();
    let as_rows = |factor: &Tensor| {
        let order: Vec<_> = kept.iter().copied().chain(summed.iter()).chain([rows, columns]).collect();
        factor.with_rank(rank)?.permute(&order)?.merge_axes(kept.len()..columns)
    };
    let product = as_rows(&left.transposed()?)?.transposed()?.matmul(&as_rows(right)?)?;
    let mut unmerged = product.shape().clone();
    summed.iter().for_each(|axis| unmerged.insert(axis, Size::ONE));
    product.reshape(unmerged)?.sum_to(shape)
}

fn conv_transpose(conv: &Convolution, y: &Tensor, weight: &Tensor, x: &Shape) -> Result<Tensor> {
    apply_one(&Op::ConvTranspose { conv: conv.clone(), space: x[2..].into() }, &[y, weight])
}

fn conv_weight_grad(conv: &Convolution, x: &Tensor, y: &Tensor, weight: &Shape) -> Result<Tensor> {
    apply_one(&Op::ConvWeightGrad { conv: conv.clone(), kernel: weight[2..].into() }, &[x, y])
}

fn reduce(reduction: Reduction, axes: Axes, step: &Backward<'_>) -> Result<Tensor> {
    let shape = &step.ty(0).shape;
    let kept = shape.reduced(axes, true);
    let grad = step.grad.reshape(kept.clone())?;
    match reduction {
        Reduction::Sum => grad.broadcast_to(shape.clone()),
        Reduction::Max | Reduction::Min => {
            let x = step.input(0);
            let winners = x.compare(Eq, step.result().reshape(kept)?)?.binary(BinaryOp::Or, x.compare(Ne, &x)?)?;
            let share = grad.astype(grad.dtype().widened())?.div(winners.reduce(Reduction::Sum, axes, true)?)?;
            share.astype(grad.dtype())?.mul(winners)
        }
        // Each gradient is the product of all other elements. It is found without a division, so that zeros are right.
        Reduction::Prod => {
            let others = (0..shape.len()).filter(|&axis| !axes.contains(axis));
            let (last, order) = (others.clone().count(), others.chain(axes.iter()).collect::<SmallVec<[_; 4]>>());
            let grouped = step.input(0).permute(&order)?;
            let rows = grouped.merge_axes(last..shape.len())?;
            let after = product_before(&rows.flip(last)?, last)?.flip(last)?;
            product_before(&rows, last)?.mul(after)?.reshape(grouped.shape().clone())?.unpermute(&order)?.mul(grad)
        }
    }
}

/// Moves the elements along an axis, toward its end for a positive distance, and fills what that leaves.
fn shifted(x: &Tensor, axis: usize, distance: i64, fill: i64) -> Result<Tensor> {
    let len = &x.shape()[axis];
    let padded = x.pad_axis(axis, distance.max(0), (-distance).max(0), fill.into())?;
    padded.narrow(axis, Span::new((-distance).max(0), len))
}

fn product_before(x: &Tensor, axis: usize) -> Result<Tensor> {
    shifted(x, axis, 1, 1)?.scan(Reduction::Prod, axis)
}

/// Solves `sum[i] = grad[i] + x[i + 1] * sum[i + 1]` by doubling, which needs no division either.
fn running_product(axis: usize, step: &Backward<'_>) -> Result<Tensor> {
    let (x, len) = (step.input(0), trace::specialize(&step.ty(0).shape[axis])?);
    let (mut sum, mut factor, mut reach) = (step.grad.clone(), shifted(&x, axis, -1, 0)?, 1);
    while reach < len {
        sum = sum.add(factor.mul(shifted(&sum, axis, -reach, 0)?)?)?;
        factor = factor.mul(shifted(&factor, axis, -reach, 0)?)?;
        reach *= 2;
    }
    shifted(&step.result(), axis, 1, 1)?.mul(sum)
}

fn max_pool(step: &Backward<'_>) -> Result<Tensor> {
    let shape = &step.ty(0).shape;
    let flat = |x: &Tensor| x.merge_axes(2..shape.len());
    // Zeros without a layout of their own let the result take that of the indices.
    let zeros = flat(&step.grad.number(0)?.broadcast_to(shape.clone())?)?;
    let scatter = Op::Scatter { axis: 2, combine: Combine::Add };
    zeros.absorb(&scatter, &[&flat(&step.side_result(1))?, &flat(step.grad)?])?.reshape(shape.clone())
}
