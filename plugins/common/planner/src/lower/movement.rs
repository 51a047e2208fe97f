//! Operations that move elements without computing on them.

use pelton_ir::CompareOp::Lt;
use pelton_ir::{Combine, DType, Result, Scalar, Window};

use super::Planner;
use crate::expr::Expr;
use crate::kernel::{Map, Store};
use crate::view::checked_count;
use crate::{Layout, View};

const MOST_PARTS: usize = 8;

pub(super) fn slice(x: &View, window: &Window) -> Result<View> {
    window.iter().enumerate().try_fold(x.clone(), |x, (axis, span)| {
        let len = span.len.known()?;
        let start = if len == 0 { 0 } else { span.start.known()? };
        Ok(x.with(x.layout.slice(axis, start as i64, span.step, len)))
    })
}

impl Planner<'_> {
    pub(super) fn full(&mut self, value: &Scalar, dtype: DType, dims: &[usize]) -> Result<View> {
        checked_count(dims)?;
        let one = self.compute(&[], &Expr::number(value.clone(), dtype))?;
        self.numbers.insert(one.storage, value.clone());
        Ok(one.broadcast(dims))
    }

    pub(super) fn copy(&mut self, x: &View) -> Result<View> {
        self.compute(x.dims(), &self.load(x))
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
        let (part, update) = (slice(x, window)?, self.load(update));
        self.write(&part, &if combine == Combine::Add { Expr::load(&part) + update } else { update });
        Ok(x.clone())
    }

    /// Neighbouring parts of one length share a launch.
    pub(super) fn concat(&mut self, parts: &[View], axis: usize, dims: &[usize]) -> Result<View> {
        let (whole, mut start) = (self.allocate(parts[0].dtype, dims)?, 0);
        let most = (self.target.most_buffers / 2).clamp(1, MOST_PARTS);
        for alike in parts.chunk_by(|a, b| a.dims() == b.dims()).flat_map(|alike| alike.chunks(most)) {
            let (len, first) = (alike[0].dims()[axis], start);
            let store = |(at, part)| Store::new(&whole.narrow(axis, first + at * len, len), &self.load(part));
            self.map(Map::new(alike[0].dims(), alike.iter().enumerate().map(store).collect()));
            start += alike.len() * len;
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
        let (mut layout, mut is_inside) =
            (Layout { dims: dims.clone(), ..x.layout.clone() }, Expr::number(true, DType::Bool));
        for (axis, &[before, _]) in axes {
            layout.offset -= before as i64 * layout.strides[axis];
            // An index before the start wraps around, and so is too large too.
            is_inside = is_inside & (Expr::index_along(&dims, axis) - before as i64).is(Lt, x.dims()[axis] as i64);
        }
        let padding = Expr::number(value, x.dtype);
        let position = Expr::index(x.layout.offset).unless(&is_inside, Expr::position(layout));
        self.compute(
            &dims,
            &if x.is_empty() { padding } else { padding.unless(&is_inside, Expr::element(x, &position)) },
        )
    }
}
