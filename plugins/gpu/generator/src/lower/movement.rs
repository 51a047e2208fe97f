//! Operations that move elements without computing on them.

use pelton_ir::{Combine, DType, Result, Scalar, Window};

use super::Planner;
use crate::View;
use crate::expr::Expr;
use crate::view::checked_count;

pub(super) fn slice(x: &View, window: &Window) -> Result<View> {
    window.iter().enumerate().try_fold(x.clone(), |x, (axis, span)| {
        let len = span.len.known()?;
        let start = if len == 0 { 0 } else { span.start.known()? };
        Ok(x.with(x.layout.slice(axis, start as i64, span.step, len)))
    })
}

impl Planner {
    pub(super) fn full(&mut self, value: &Scalar, dtype: DType, dims: &[usize]) -> Result<View> {
        checked_count(dims)?;
        Ok(self.compute(&[], &Expr::number(value.clone(), dtype))?.broadcast(dims))
    }

    pub(super) fn fill(&mut self, target: &View, value: Scalar) {
        self.write(target, &Expr::number(value, target.dtype));
    }

    pub(super) fn copy(&mut self, x: &View) -> Result<View> {
        self.compute(x.dims(), &Expr::load(x))
    }

    pub(super) fn row_major(&mut self, x: &View) -> Result<View> {
        if x.layout.is_row_major() { Ok(x.clone()) } else { self.copy(x) }
    }

    pub(super) fn reshape(&mut self, x: &View, dims: &[usize]) -> Result<View> {
        match x.layout.reshape(dims) {
            Some(layout) => Ok(x.with(layout)),
            None => self.copy(x).and_then(|copy| self.reshape(&copy, dims)),
        }
    }

    pub(super) fn slice_update(&mut self, x: &View, update: &View, window: &Window, combine: Combine) -> Result<View> {
        let (part, update) = (slice(x, window)?, Expr::load(update));
        self.write(&part, &if combine == Combine::Add { Expr::load(&part) + update } else { update });
        Ok(x.clone())
    }

    /// A launch for each part, so that their number meets no limit on buffers.
    pub(super) fn concat(&mut self, parts: &[View], axis: usize, dims: &[usize]) -> Result<View> {
        let (whole, mut start) = (self.allocate(parts[0].dtype, dims)?, 0);
        for part in parts {
            self.write(&whole.narrow(axis, start, part.dims()[axis]), &Expr::load(part));
            start += part.dims()[axis];
        }
        Ok(whole)
    }

    /// Puts so many elements before and after each of the last axes.
    pub(super) fn pad(&mut self, x: &View, margins: &[[usize; 2]], value: Scalar) -> Result<View> {
        if margins.iter().all(|&margin| margin == [0, 0]) {
            return Ok(x.clone());
        }
        let (mut dims, axes) = (x.dims().to_vec(), (x.layout.rank() - margins.len()..).zip(margins));
        axes.clone().for_each(|(axis, [before, after])| dims[axis] += before + after);
        let padded = self.allocate(x.dtype, &dims)?;
        let inside = axes.fold(padded.clone(), |view, (axis, &[before, _])| view.narrow(axis, before, x.dims()[axis]));
        self.fill(&padded, value);
        self.write(&inside, &Expr::load(x));
        Ok(padded)
    }
}
