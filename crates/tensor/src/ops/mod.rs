//! Operations as users know them, composed of primitives. Most are methods of [`Tensor`].

mod attention;
mod conv;
mod elementwise;
mod index;
mod nn;
mod optim;
mod pad;
mod product;
mod reduce;
mod shape;
mod shorthand;
mod sparse;

use std::borrow::Cow;

use pelton_ir::{DType, Op, Result, Scalar, Size, TensorType};

pub use self::attention::{Attention, Mask, attention_scale};
pub(crate) use self::elementwise::promoted_in_place;
pub use self::elementwise::{binary, compare};
pub use self::index::Index;
pub(crate) use self::index::{Assignment, AxisOrigins, Selection, assignment};
pub use self::optim::{Parameter, ParameterGroup, optimizer_step};
pub use self::shape::concat;
pub use self::sparse::SparseMatrix;
use crate::dispatch::apply_one;
use crate::{Tensor, trace};

/// A tensor, or a number that takes the dtype of the tensor beside it.
#[derive(Clone)]
pub enum Operand<'a> {
    Tensor(Cow<'a, Tensor>),
    Number(Scalar),
    /// A float that a trace keeps open. A 0-d tensor holds it, but it is promoted as a number is.
    WeakFloat(Tensor),
}

impl<'a> Operand<'a> {
    /// The dtype in which two operands meet.
    #[inline]
    pub fn common_dtype(&self, other: &Self) -> Result<DType> {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) => a.dtype().promote(b.dtype()),
            (Self::Tensor(tensor), Self::Number(number)) | (Self::Number(number), Self::Tensor(tensor)) => {
                Ok(number.dtype_beside(tensor.dtype()))
            }
            (Self::Number(a), Self::Number(b)) => Ok(a.kind().max(b.kind()).default_dtype()),
            (Self::WeakFloat(_), other) | (other, Self::WeakFloat(_)) => other.common_dtype(&0.0.into()),
        }
    }

    #[inline]
    pub fn into_dtype(self, dtype: DType) -> Result<Cow<'a, Tensor>> {
        match self {
            Self::Tensor(tensor) if tensor.dtype() == dtype => Ok(tensor),
            Self::Tensor(tensor) => tensor.astype(dtype).map(Cow::Owned),
            Self::WeakFloat(number) => number.astype(dtype).map(Cow::Owned),
            Self::Number(number) => {
                number.check_fits(dtype)?;
                Tensor::full(TensorType::scalar(dtype), number).map(Cow::Owned)
            }
        }
    }

    /// A number gets the default dtype of its kind.
    pub fn into_tensor(self) -> Result<Tensor> {
        let dtype = self.common_dtype(&self)?;
        self.into_dtype(dtype).map(Cow::into_owned)
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(Cow::Borrowed(tensor))
    }
}

impl From<Tensor> for Operand<'_> {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(Cow::Owned(tensor))
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    #[inline]
    fn from(number: T) -> Self {
        Self::Number(number.into())
    }
}

impl Tensor {
    /// It has no device of its own, and goes wherever it is used.
    pub fn full(ty: TensorType, value: impl Into<Scalar>) -> Result<Self> {
        apply_one(&Op::Full { value: value.into(), ty }, &[])
    }

    /// The same on this tensor's device.
    pub fn full_beside(&self, ty: TensorType, value: impl Into<Scalar>) -> Result<Self> {
        Self::made_on(self.device(), &Op::Full { value: value.into(), ty })
    }

    /// The int64 numbers `0..len`.
    pub fn arange(len: Size) -> Result<Self> {
        apply_one(&Op::Iota { len }, &[])
    }

    /// A number of this tensor's dtype.
    pub fn number(&self, value: impl Into<Scalar>) -> Result<Self> {
        Self::full(TensorType::scalar(self.dtype()), value)
    }

    /// The same values in row-major memory of their own.
    pub fn copy(&self) -> Result<Self> {
        self.then(&Op::Copy)
    }

    /// This tensor, if the condition holds everywhere. Otherwise the result fails with the message.
    pub fn require(&self, condition: &Self, message: &str) -> Result<Self> {
        apply_one(&Op::Require(message.into()), &[self, condition])
    }

    /// This tensor, unless one of the others has failed.
    pub fn after(&self, others: &[&Self]) -> Result<Self> {
        // A program fails as a whole anyway.
        if trace::is_active() { Ok(self.clone()) } else { self.behind(others) }
    }

    /// The same, and in a graph a barrier that no pass moves or merges computations across.
    pub(crate) fn behind(&self, others: &[&Self]) -> Result<Self> {
        let others: Vec<_> = others.iter().map(|other| other.detach()).collect();
        apply_one(&Op::After, &[self].into_iter().chain(&others).collect::<Vec<_>>())
    }
}
