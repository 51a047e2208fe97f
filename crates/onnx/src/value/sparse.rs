//! Sparse tensors, which a session takes as inputs.

use pelton_ir::{Combine, Compressed, Result, Shape, Size, TensorType, ensure};
use pelton_ops::positions::ravel;
use pelton_tensor::Tensor;
use pelton_tensor::ops::SparseMatrix;

/// A tensor that is zero but for some values. Those at one place add up.
pub struct Sparse {
    /// The `n` values, as a vector.
    pub values: Tensor,
    /// Where each value lies, as int64 of shape `(rank, n)`.
    pub coordinates: Tensor,
    pub shape: Shape,
}

impl Sparse {
    pub(super) fn dense(&self) -> Result<Tensor> {
        let positions = ravel(&self.coordinates, 0, &self.shape, false)?;
        let zeros = self.values.full_beside(TensorType::new(self.values.dtype(), [self.shape.element_count()]), 0)?;
        zeros.put_along_axis(&positions, (&self.values).into(), 0, Combine::Add)?.reshape(self.shape.clone())
    }

    pub(crate) fn matrix(&self) -> Result<SparseMatrix> {
        ensure!(self.shape.len() == 2, Value, "needs a sparse matrix, not shape {}", self.shape);
        Ok(SparseMatrix {
            blocks: self.values.reshape([self.values.shape().element_count(), Size::ONE, Size::ONE])?,
            rows: self.coordinates.at(0, 0usize)?,
            columns: self.coordinates.at(0, 1usize)?,
            compressed: Compressed::Neither,
            grid: [self.shape[0].clone(), self.shape[1].clone()],
        })
    }
}
