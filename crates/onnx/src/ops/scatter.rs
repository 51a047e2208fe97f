//! Writing by index.

use pelton_ir::{Combine, Op, Window};
use pelton_ops::scatter::{MERGES, Merge, scatter};

use super::gather::{merged_positions, reached_by};
use super::moving::{FIRST_AND_THIRD, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Scatter", 3..=3, scatter_elements),
    op("ScatterElements", 3..=3, scatter_elements),
    op("ScatterND", 3..=3, scatter_nd),
    op("TensorScatter", 2..=3, tensor_scatter),
];

fn scattering(
    a: &Attributes<'_>,
    lower: impl Fn(&Call<'_>, Merge) -> Result<Tensor> + Send + Sync + 'static,
) -> Lowering {
    let merge = a.choice("reduction", &MERGES);
    let lowering = one(move |c| lower(c, merge));
    if merge == Merge::Replace { moving(FIRST_AND_THIRD, lowering) } else { lowering }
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
