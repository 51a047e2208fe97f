//! Looking at the same elements in another way, and joining tensors.

use std::ops::Range;

use pelton_ir::{Op, Result, Shape, Size, Span, Window, ensure};
use smallvec::SmallVec;

use crate::Tensor;
use crate::dispatch::apply_one;

pub fn concat(parts: &[Tensor], axis: i64) -> Result<Tensor> {
    ensure!(!parts.is_empty(), Value, "concat: needs at least one tensor");
    let dtype = parts.iter().try_fold(parts[0].dtype(), |dtype, part| dtype.promote(part.dtype()))?;
    let parts = parts.iter().map(|part| part.astype(dtype)).collect::<Result<Vec<_>>>()?;
    apply_one(&Op::Concat { axis: parts[0].axis(axis)? }, &parts.iter().collect::<Vec<_>>())
}

impl Tensor {
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if shape == *self.shape() { Ok(self.clone()) } else { self.then(&Op::Reshape(shape)) }
    }

    /// One size may be -1, and is then what the others leave.
    pub fn reshape_inferring(&self, mut shape: Shape) -> Result<Self> {
        if let Some(axis) = shape.iter().position(|size| size.constant() == Some(-1)) {
            let (count, rest) = (self.shape().element_count(), shape.with(axis, Size::ONE).element_count());
            let inferred = count.floor_div(&rest);
            ensure!(
                !rest.surely_less(&Size::ONE) && inferred.is_valid() && (&inferred * &rest).may_equal(&count),
                Value,
                "reshape: no single size for -1 makes {shape} hold the {count} elements of shape {}",
                self.shape()
            );
            shape[axis] = inferred;
        }
        self.reshape(shape)
    }

    /// Makes one axis of a run of axes, or a new axis of size 1 of an empty run.
    pub fn merge_axes(&self, axes: Range<usize>) -> Result<Self> {
        self.reshape(self.shape().merged(axes))
    }

    /// A matrix whose rows lie along the last axis.
    pub(crate) fn as_rows(&self) -> Result<Self> {
        self.merge_axes(0..self.rank() - 1)
    }

    /// With axes of size 1 in front, up to `rank`.
    pub fn with_rank(&self, rank: usize) -> Result<Self> {
        let ones = std::iter::repeat_n(&Size::ONE, rank.saturating_sub(self.rank()));
        self.reshape(ones.chain(self.shape().iter()).collect::<Shape>())
    }

    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        if order.iter().copied().eq(0..self.rank()) { Ok(self.clone()) } else { self.then(&Op::Permute(order.into())) }
    }

    /// Undoes `permute(order)`.
    pub(crate) fn unpermute(&self, order: &[usize]) -> Result<Self> {
        let mut inverse: SmallVec<[usize; 4]> = order.into();
        order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        self.permute(&inverse)
    }

    pub fn swap_axes(&self, a: i64, b: i64) -> Result<Self> {
        let mut order: SmallVec<[usize; 4]> = (0..self.rank()).collect();
        order.swap(self.axis(a)?, self.axis(b)?);
        self.permute(&order)
    }

    /// Swaps the last two axes.
    pub fn transposed(&self) -> Result<Self> {
        self.swap_axes(-2, -1)
    }

    pub fn broadcast_to(&self, shape: Shape) -> Result<Self> {
        if shape == *self.shape() { Ok(self.clone()) } else { self.then(&Op::Broadcast(shape)) }
    }

    pub fn slice(&self, window: Window) -> Result<Self> {
        let is_whole = window.len() == self.rank() && window.covers(self.shape());
        if is_whole { Ok(self.clone()) } else { self.then(&Op::Slice(window)) }
    }

    pub fn narrow(&self, axis: usize, span: Span) -> Result<Self> {
        self.slice(Window::along(self.shape(), axis, span))
    }

    pub fn flip(&self, axis: usize) -> Result<Self> {
        let len = &self.shape()[axis];
        self.narrow(axis, Span { step: -1, ..Span::new(len - 1, len) })
    }
}
