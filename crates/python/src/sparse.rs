//! The operation behind `pelton.sparse`.

use pelton_ir::Compressed;
use pelton_tensor::ops::SparseMatrix;
use pyo3::prelude::*;

use crate::arguments::{ShapeArg, TensorArg};
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

/// The matrix comes as its blocks, their rows and columns, the compressed axis if there is one, and the grid.
#[pyfunction]
pub fn sparse_product(
    parts: (TensorArg, TensorArg, TensorArg, Option<u8>, ShapeArg),
    dense: TensorArg,
) -> Result<PyTensor> {
    let (blocks, rows, columns, axis, grid) = parts;
    let (compressed, grid) = match (axis, grid.as_slice()) {
        (None, [rows, columns]) => (Compressed::Neither, [rows.clone(), columns.clone()]),
        (Some(0), [rows, columns]) => (Compressed::Rows, [rows.clone(), columns.clone()]),
        (Some(1), [rows, columns]) => (Compressed::Columns, [rows.clone(), columns.clone()]),
        _ => raise!(Value, "a sparse matrix has two axes"),
    };
    wrap(SparseMatrix { blocks: blocks.0, rows: rows.0, columns: columns.0, compressed, grid }.times(&dense))
}
