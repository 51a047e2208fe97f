//! Arithmetic on positions: diagonals, triangles, one-hot codes and row-major offsets.

use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(eye(rows, columns, offset)),
    operation!(one_hot(indices, depth, axis)),
    operation!(triangle(x, offset, upper)),
];

/// For each row of a matrix, the column in which it crosses the diagonal that is `offset` above the main one.
fn crossings(rows: &Size, offset: &Tensor) -> Result<Tensor> {
    // This is past every column, and short of where the sum would wrap.
    const FARTHEST: i64 = 1 << 62;
    arange(rows)?.unsqueeze(1)?.add(offset.astype(DType::I64)?.minimum(FARTHEST)?)
}

/// Whether each element of a matrix lies on the diagonal that is `offset` above the main one.
pub fn eye(rows: &Size, columns: &Size, offset: &Tensor) -> Result<Tensor> {
    arange(columns)?.eq(crossings(rows, offset)?)
}

/// Each matrix with zeros below that diagonal if `upper`, and otherwise with zeros above it.
pub fn triangle(x: &Tensor, offset: &Tensor, upper: bool) -> Result<Tensor> {
    let [.., rows, columns] = x.shape().as_slice() else { bail!(Value, "shape {} is no matrix", x.shape()) };
    let (columns, diagonal) = (arange(columns)?, crossings(rows, offset)?);
    if upper { columns.ge(diagonal) } else { columns.le(diagonal) }?.choose(x, false)
}

/// Whether each position along a new axis of length `depth` is the index. An index out of range marks none.
pub fn one_hot(indices: &Tensor, depth: &Size, axis: i64) -> Result<Tensor> {
    let rank = indices.rank() + 1;
    let axis = axis_among(axis, rank)?;
    indices.unsqueeze(axis)?.eq(arange(depth)?.along_axis(axis, rank)?)
}

/// Turns coordinates, whose tuples lie along `axis`, into row-major positions in a tensor of the given sizes.
pub fn ravel(coordinates: &Tensor, axis: usize, sizes: &[Size], from_end_if_negative: bool) -> Result<Tensor> {
    let ty = TensorType::new(DType::I64, coordinates.shape().reduced(Axes::one(axis), false));
    sizes.iter().enumerate().try_fold(coordinates.full_beside(ty, 0)?, |positions, (at, len)| {
        positions.mul(len.clone())?.add(coordinates.at(axis, at)?.check_indices(len.clone(), from_end_if_negative)?)
    })
}
