//! The operation behind `pelton.sparse`.

use pelton_ir::Compressed;
use pelton_tensor::ops::SparseMatrix;
use pyo3::prelude::*;

use crate::arguments::{self, Object, TensorArg};
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

/// From `(blocks, rows, columns, compressed axis or None, grid)`.
fn matrix(parts: &Object<'_>) -> Result<SparseMatrix> {
    let (blocks, rows, columns, axis, grid): (TensorArg, TensorArg, TensorArg, Option<u8>, Object<'_>) =
        parts.extract()?;
    let (compressed, grid) = match (axis, arguments::shape(&grid)?.as_slice()) {
        (None, [rows, columns]) => (Compressed::Neither, [rows.clone(), columns.clone()]),
        (Some(0), [rows, columns]) => (Compressed::Rows, [rows.clone(), columns.clone()]),
        (Some(1), [rows, columns]) => (Compressed::Columns, [rows.clone(), columns.clone()]),
        _ => raise!(Value, "a sparse matrix has two axes"),
    };
    Ok(SparseMatrix { blocks: blocks.0, rows: rows.0, columns: columns.0, compressed, grid })
}

#[pyfunction]
pub fn sparse_product(parts: &Object<'_>, dense: TensorArg) -> Result<PyTensor> {
    wrap(matrix(parts)?.times(&dense))
}
