//! Reading by index.

use pelton_ops::positions::ravel;
use pelton_tensor::ops::Index;

use super::moving::{FIRST, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Compress", 2..=2, |a| moving(FIRST, compress(a))),
    op("Gather", 2..=2, |a| moving(FIRST, gather(a))),
    op("GatherElements", 2..=2, |a| moving(FIRST, gather_elements(a))),
    op("GatherND", 2..=2, |a| moving(FIRST, gather_nd(a))),
    op("NonZero", 1..=1, |_| one(nonzero)),
];

fn gather(a: &Attributes<'_>) -> Lowering {
    let axis = a.int_or("axis", 0);
    one(move |c| {
        let (x, indices) = (c.tensor(0)?, c.value(1)?);
        let axis = x.axis(axis)?;
        // Indexing by one known position gives a view, where a gather would copy.
        match (indices.shape()?.len(), indices, indices.known_number()) {
            (0, Value::Sizes(table, _), _) => x.index_axis(axis, Index::At(table.items()[0].clone())),
            (0, _, Some(Scalar::Int(at))) => x.index_axis(axis, Index::At((at as i64).into())),
            _ => x.take(&indices.tensor()?, axis),
        }
    })
}

/// The part of `x` that indices reach, which may be smaller along the other axes.
pub fn reached_by(x: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    ensure!(x.rank() == indices.rank(), Value, "indices of shape {} do not suit shape {}", indices.shape(), x.shape());
    (0..x.rank())
        .filter(|&other| other != axis)
        .try_fold(x.clone(), |x, other| x.part(other, Size::ZERO, &indices.shape()[other]))
}

fn gather_elements(a: &Attributes<'_>) -> Lowering {
    let axis = a.int_or("axis", 0);
    one(move |c| {
        let (x, indices) = (c.tensor(0)?, c.tensor(1)?);
        let axis = x.axis(axis)?;
        reached_by(&x, &indices, axis)?.take_along_axis(&indices, axis)
    })
}

/// The tuples along the last axis of `indices` address the axes of `x` from `first` on. This merges those axes into one,
/// and gives the tuples' positions along it, and the reshaped `x`.
pub fn merged_positions(x: &Tensor, indices: &Tensor, first: usize) -> Result<(Tensor, Tensor)> {
    let Some((depth, leading)) = indices.shape().split_last() else { bail!(Value, "the indices have no axes") };
    let depth = trace::specialize(depth)? as usize;
    ensure!(
        first <= leading.len() && first.saturating_add(depth) <= x.rank(),
        Value,
        "indices of shape {} do not suit shape {}",
        indices.shape(),
        x.shape()
    );
    let axes = first..first + depth;
    Ok((ravel(indices, leading.len(), &x.shape()[axes.clone()], true)?, x.merge_axes(axes)?))
}

fn gather_nd(a: &Attributes<'_>) -> Lowering {
    let batch_axes = usize::try_from(a.int_or("batch_dims", 0)).unwrap_or(usize::MAX);
    one(move |c| {
        let (positions, x) = merged_positions(&c.tensor(0)?, &c.tensor(1)?, batch_axes)?;
        let (batch, rest) = (&x.shape()[..batch_axes], &x.shape()[batch_axes + 1..]);
        ensure!(
            trace::are_equal(batch, &positions.shape()[..batch_axes]),
            Value,
            "the batch axes of the data and the indices differ"
        );
        let rows = positions.merge_axes(batch_axes..positions.rank())?.unsqueeze(batch_axes + 1)?;
        let taken = x.merge_axes(batch_axes + 1..x.rank())?.take_along_axis(&rows, batch_axes)?;
        taken.reshape(positions.shape().iter().chain(rest).collect::<Shape>())
    })
}

fn compress(a: &Attributes<'_>) -> Lowering {
    let axis = a.int("axis");
    one(move |c| {
        let x = if axis.is_some() { c.tensor(0)? } else { c.tensor(0)?.flat()? };
        let (axis, condition) = (x.axis(axis.unwrap_or(0))?, c.tensor(1)?.flat()?);
        let len = condition.shape()[0].minimum(&x.shape()[axis]);
        x.take(&condition.part(0, Size::ZERO, len)?.flat_nonzero()?, axis)
    })
}

fn nonzero(c: &Call<'_>) -> Result<Tensor> {
    let x = c.tensor(0)?;
    match pelton_ops::searching::nonzero(&x)? {
        rows if rows.is_empty() => zeros(DType::I64, [&Size::ZERO, &x.flat_nonzero()?.shape()[0]]),
        rows => stack(&rows, 0),
    }
}
