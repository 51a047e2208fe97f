//! The shape rules of the elementwise primitives, whose operands broadcast.

use super::checks::{has_dtype, is_defined_for, same_dtype};
use super::{BinaryOp, UnaryOp};
use crate::{DType, Kind, Result, TensorType};

// These are the sets of kinds of dtype that an operation may accept.
pub(super) const ANY: &[Kind] = &[Kind::Bool, Kind::Integer, Kind::Float];
pub(super) const NUMBERS: &[Kind] = &[Kind::Integer, Kind::Float];
pub(super) const FLOATS: &[Kind] = &[Kind::Float];
pub(super) const INTEGERS: &[Kind] = &[Kind::Integer];
pub(super) const BITS: &[Kind] = &[Kind::Bool, Kind::Integer];

impl UnaryOp {
    #[inline]
    pub fn accepts(self, kind: Kind) -> bool {
        self.kinds().contains(&kind)
    }
}

impl BinaryOp {
    #[inline]
    pub fn accepts(self, kind: Kind) -> bool {
        self.kinds().contains(&kind)
    }
}

#[inline(always)]
pub(super) fn unary(op: UnaryOp, x: &TensorType) -> Result<TensorType> {
    is_defined_for(x.dtype, op.accepts(x.dtype.kind()))?;
    Ok(x.clone())
}

#[inline(always)]
pub(super) fn binary(op: BinaryOp, a: &TensorType, b: &TensorType) -> Result<TensorType> {
    is_defined_for(a.dtype, op.accepts(a.dtype.kind()))?;
    Ok(TensorType::new(same_dtype(&[a, b])?, a.shape.broadcast(&b.shape)?))
}

#[inline]
pub(super) fn compare(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    same_dtype(&[a, b])?;
    Ok(TensorType::new(DType::Bool, a.shape.broadcast(&b.shape)?))
}

#[inline]
pub(super) fn select(condition: &TensorType, a: &TensorType, b: &TensorType) -> Result<TensorType> {
    has_dtype("the condition", condition, DType::Bool)?;
    Ok(TensorType::new(same_dtype(&[a, b])?, condition.shape.broadcast(&a.shape)?.broadcast(&b.shape)?))
}
