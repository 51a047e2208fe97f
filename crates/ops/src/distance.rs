//! The directions of vectors, and the distances and angles between vectors.

use pelton_tensor::mode::{self, Mode};

use crate::chunks::checkpointed;
use crate::einsum::einsum;
use crate::elementwise::{clip, promoted};
use crate::prelude::*;
use crate::reduction::vector_norm;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(cosine_similarity(a, b, axis, eps)),
    operation!(limit_rows(x, longest, order)),
    operation!(normalize(x, order, axes, eps)),
    operation!(pairwise_distance(a, b, order, eps, keep_dims, least_piece)),
    operation!(vecdot(a, b, axis)),
];

/// Smaller pieces of a distance would cost more in calls than they save in memory.
const LEAST_PIECE_ELEMENTS: usize = 1 << 20;

/// Divides by the norm along the axes, or by `eps` where that is larger. `None` stands for all axes.
pub fn normalize(x: &Tensor, order: f64, axes: Option<&[i64]>, eps: Operand<'_>) -> Result<Tensor> {
    let axes = axes.map_or(Ok(Axes::all(x.rank())), |axes| x.axes(axes))?;
    x.rounded_once(|x| x.div(clip(&vector_norm(x, axes, true, order)?, Some(eps), None)?))
}

/// Shortens each vector along the last axis whose norm is over `longest`.
pub fn limit_rows(x: &Tensor, longest: Operand<'_>, order: f64) -> Result<Tensor> {
    let lengths = vector_norm(&x.widened()?, x.axes(&[-1])?, true, order)?;
    lengths.gt(longest.clone())?.choose(x.div(lengths.add(1e-7)?)?.mul(longest)?, x)
}

/// Dot products along an axis of each operand, while the other axes broadcast.
pub fn vecdot(a: &Tensor, b: &Tensor, axis: i64) -> Result<Tensor> {
    let rows = |x: &Tensor| x.move_axis(axis_among(axis, x.rank()).map_err(|it| it.within("vecdot"))?, x.rank() - 1);
    let ([x, y], rank) = (promoted(rows(a)?.into(), rows(b)?.into())?, a.rank().max(b.rank()));
    let fits = trace::are_equal(&x.shape()[x.rank() - 1..], &y.shape()[y.rank() - 1..]);
    ensure!(fits, Value, "vecdot: the shapes {} and {} differ along axis {axis}", a.shape(), b.shape());
    let (dtype, x, y) = (x.dtype(), x.widened()?.with_rank(rank)?, y.with_rank(rank)?);
    let repeats = |x: &Shape, other: &Shape| (0..rank).any(|at| x[at] == Size::ONE && other[at] != Size::ONE);
    if dtype.is_float() && repeats(x.shape(), y.shape()) && repeats(y.shape(), x.shape()) {
        // The elements' products would outnumber both the operands and the result, so a matrix product sums them.
        let _mode = Mode { grad: mode::is_grad_enabled(), autocast: None }.enter();
        return einsum("...i,...i->...", vec![x, y])?.astype(dtype);
    }
    x.mul(y)?.fold(Reduction::Sum, rank - 1)?.astype(dtype)
}

pub fn cosine_similarity(a: &Tensor, b: &Tensor, axis: i64, eps: Operand<'_>) -> Result<Tensor> {
    let shape = a.shape().broadcast(b.shape())?.broadcast(&[Size::ONE].into())?;
    let axis = axis_among(axis, shape.len()).map_err(|error| error.within("cosine_similarity"))?;
    // An operand is broadcast along the axis alone, since the other axes may pair each vector with each.
    let direction = |x: &Tensor| {
        let x = x.widened()?.with_rank(shape.len())?;
        normalize(&x.broadcast_to(x.shape().with(axis, shape[axis].clone()))?, 2.0, Some(&[axis as i64]), eps.clone())
    };
    vecdot(&direction(a)?, &direction(b)?, axis as i64)?.rounded_for(&[a, b])
}

/// The norm of `a - b + eps` along the last axis.
///
/// Where broadcasting pairs each vector with each, the differences would outnumber both the operands and the result.
/// They are then made in pieces, of at least `least_piece` elements, which the backward pass makes again.
pub fn pairwise_distance(
    a: &Tensor,
    b: &Tensor,
    order: f64,
    eps: Operand<'_>,
    keep_dims: bool,
    least_piece: Option<usize>,
) -> Result<Tensor> {
    let shape = a.shape().broadcast(b.shape())?;
    let last = axis_among(-1, shape.len())?;
    let pair = [a.widened()?.with_rank(shape.len())?, b.widened()?.with_rank(shape.len())?];
    let eps = eps.into_dtype(pair[0].dtype().promote(pair[1].dtype())?.promote(DType::F32)?)?.into_owned();
    let distance = move |[a, b, eps]: [&Tensor; 3]| vector_norm(&a.sub(b)?.add(eps)?, Axes::one(last), true, order);
    let needed = a.shape().element_count() + b.shape().element_count() + Shape::product(&shape[..last]);
    let budget = needed.maximum(&least_piece.unwrap_or(LEAST_PIECE_ELEMENTS).into());
    let distances = match (shape.element_count().constant(), budget.constant()) {
        (Some(count), Some(budget)) if count > budget => {
            let axis = (0..last).max_by_key(|&axis| shape[axis].constant()).unwrap_or(0);
            let len = shape[axis].known()?;
            let step = (len as u128 * budget as u128 / count as u128).max(1) as usize;
            let piece = |start: usize| {
                let part = |x: &Tensor| match x.shape()[axis] == Size::ONE {
                    true => Ok(x.clone()),
                    false => x.part(axis, start, step.min(len - start)),
                };
                let operands = [part(&pair[0])?, part(&pair[1])?, eps.clone()];
                Ok(checkpointed(&operands, move |it| Ok(vec![distance([&it[0], &it[1], &it[2]])?]))?.remove(0))
            };
            concat(&(0..len).step_by(step).map(piece).collect::<Result<Vec<_>>>()?, axis as i64)?
        }
        _ => distance([&pair[0], &pair[1], &eps])?,
    };
    distances.reshape(shape.reduced(Axes::one(last), keep_dims))?.rounded_for(&[a, b])
}
