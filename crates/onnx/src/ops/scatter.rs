//! Writing by index.

use pelton_ir::{BinaryOp, Combine, Op, Window};
use pelton_ops::elementwise::is_finite;

use super::gather::{merged_positions, reached_by};
use super::moving::{FIRST_AND_THIRD, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Scatter", 3..=3, scatter_elements),
    op("ScatterElements", 3..=3, scatter_elements),
    op("ScatterND", 3..=3, scatter_nd),
    op("TensorScatter", 2..=3, tensor_scatter),
];

#[derive(Clone, Copy, PartialEq)]
enum Merge {
    Replace,
    Add,
    Mean,
    By(BinaryOp),
}

fn scattering(
    a: &Attributes<'_>,
    lower: impl Fn(&Call<'_>, Merge) -> Result<Tensor> + Send + Sync + 'static,
) -> Lowering {
    use {BinaryOp::*, Merge::By};
    let choices = [
        ("none", Merge::Replace),
        ("add", Merge::Add),
        ("mean", Merge::Mean),
        ("mul", By(Mul)),
        ("max", By(Max)),
        ("min", By(Min)),
    ];
    let merge = a.choice("reduction", &choices);
    let lowering = one(move |c| lower(c, merge));
    if merge == Merge::Replace { moving(FIRST_AND_THIRD, lowering) } else { lowering }
}

fn scatter(x: &Tensor, indices: &Tensor, updates: &Tensor, axis: usize, merge: Merge) -> Result<Tensor> {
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

fn scatter_elements(a: &Attributes<'_>) -> Lowering {
    let axis = a.int_or("axis", 0);
    scattering(a, move |c, merge| {
        let (x, indices, updates) = (c.tensor(0)?, c.tensor(1)?, c.tensor(2)?);
        let axis = x.axis(axis)?;
        let reached = reached_by(&x, &indices, axis)?;
        let part = scatter(&reached, &indices, &updates.reshape(indices.shape().clone())?, axis, merge)?;
        if part.shape() == x.shape() {
            return Ok(part);
        }
        let write_back = Op::SliceUpdate { window: Window::whole(part.shape()), combine: Combine::Replace };
        Ok(Tensor::primitive(&write_back, &[&x, &part.astype(x.dtype())?])?.swap_remove(0))
    })
}

fn scatter_nd(a: &Attributes<'_>) -> Lowering {
    scattering(a, |c, merge| {
        let (x, updates) = (c.tensor(0)?, c.tensor(2)?);
        let (positions, merged) = merged_positions(&x, &c.tensor(1)?, 0)?;
        let expected: Shape = positions.shape().iter().chain(&merged.shape()[1..]).collect();
        ensure!(
            expected.may_equal(updates.shape()),
            Value,
            "the updates must have shape {expected}, not {}",
            updates.shape()
        );
        let updates = updates.reshape(merged.shape().with(0, positions.shape().element_count()))?;
        scatter(&merged, &positions.along_axis(0, merged.rank())?, &updates, 0, merge)?.reshape(x.shape().clone())
    })
}

fn tensor_scatter(a: &Attributes<'_>) -> Lowering {
    let (axis, wraps) = (a.int_or("axis", -2), a.choice("mode", &[("linear", false), ("circular", true)]));
    let write = one(move |c| {
        let (cache, update) = (c.tensor(0)?, c.tensor(1)?);
        let (axis, rank) = (cache.axis(axis)?, cache.rank());
        ensure!(
            axis > 0 && update.rank() == rank,
            Value,
            "the update {} does not suit the cache {}",
            update.shape(),
            cache.shape()
        );
        let (steps, len) = (arange(&update.shape()[axis])?.along_axis(axis, rank)?, cache.shape()[axis].clone());
        let positions = c.optional(2)?.map_or(Ok(steps.clone()), |starts| steps.add(starts.along_axis(0, rank)?))?;
        let positions = if wraps { positions.rem(len)? } else { positions.check_indices(len, false)? };
        scatter(&cache, &positions, &update, axis, Merge::Replace)
    });
    moving(|input| input < 2, write)
}
