//! The result of dequantizing, which is computed only for a reader that cannot work on the integers themselves.

use std::sync::Arc;

use pelton_ir::{Result, TensorType};
use pelton_ops::quantization::QuantizedMatrix;
use pelton_tensor::Tensor;

use super::Value;

/// Floats that are still held as integers and scales.
pub trait Dequantized: Send + Sync {
    fn ty(&self) -> &TensorType;

    fn tensor(&self) -> Result<Tensor>;

    /// For a matrix, the form in which a product that sums along `axis` reads it, if it has such a form.
    fn matrix(&self, axis: usize) -> Result<Option<QuantizedMatrix>>;

    /// Its bytes, if they have one scale, or one for each position along `axis`.
    fn bytes(&self, _axis: Option<usize>) -> Result<Option<ScaledBytes>> {
        Ok(None)
    }

    fn sums(&self) -> Option<&ScaledSums> {
        None
    }
}

/// The numbers `(integers - zero) * scale`, where the integers are uint8 or int8, and the others scalars or vectors.
#[derive(Clone)]
pub struct ScaledBytes {
    pub integers: Tensor,
    pub scale: Tensor,
    pub zero: Option<Tensor>,
}

/// The float32 numbers `sums * scale`, where the sums are a product's, in int32, and the scale broadcasts.
pub struct ScaledSums {
    pub sums: Tensor,
    pub scale: Tensor,
    pub ty: TensorType,
}

impl Dequantized for ScaledSums {
    fn ty(&self) -> &TensorType {
        &self.ty
    }

    fn tensor(&self) -> Result<Tensor> {
        self.sums.astype(self.ty.dtype)?.mul(&self.scale)
    }

    fn matrix(&self, _: usize) -> Result<Option<QuantizedMatrix>> {
        Ok(None)
    }

    fn sums(&self) -> Option<&ScaledSums> {
        Some(self)
    }
}

struct Transposed(Arc<dyn Dequantized>, TensorType);

impl Value {
    /// See [`Dequantized::bytes`].
    pub(crate) fn scaled_bytes(&self, axis: Option<usize>) -> Result<Option<ScaledBytes>> {
        if let Self::Dequantized(value) = self { value.bytes(axis) } else { Ok(None) }
    }

    /// Transposes a matrix that is not dequantized yet, and leaves it so.
    pub(crate) fn dequantized_transpose(&self) -> Option<Self> {
        let Self::Dequantized(matrix) = self else { return None };
        let [rows, columns] = &matrix.ty().shape[..] else { return None };
        let ty = TensorType::new(matrix.ty().dtype, [columns, rows]);
        Some(Self::Dequantized(Arc::new(Transposed(matrix.clone(), ty))))
    }
}

impl Dequantized for Transposed {
    fn ty(&self) -> &TensorType {
        &self.1
    }

    fn tensor(&self) -> Result<Tensor> {
        self.0.tensor()?.transposed()
    }

    fn matrix(&self, axis: usize) -> Result<Option<QuantizedMatrix>> {
        self.0.matrix(1 - axis)
    }

    fn bytes(&self, axis: Option<usize>) -> Result<Option<ScaledBytes>> {
        let transposed = |bytes: ScaledBytes| Ok(ScaledBytes { integers: bytes.integers.transposed()?, ..bytes });
        self.0.bytes(axis.map(|axis| 1 - axis))?.map(transposed).transpose()
    }
}
