//! Operations that rearrange elements, and the windows that slices take.

use std::ops::{Deref, DerefMut};

use super::attribute::{Attribute, Attributes, Field};
use super::checks::{has_axis, same_dtype};
use crate::{Result, Shape, Size, TensorType, ensure};

#[inline]
pub(super) fn reshape(x: &TensorType, shape: &Shape) -> Result<TensorType> {
    let (from, to) = (x.shape.element_count(), shape.element_count());
    ensure!(from.may_equal(&to), Value, "shape {} has {from} elements, but {shape} has {to}", x.shape);
    Ok(TensorType::new(x.dtype, shape.clone()))
}

#[inline]
pub(super) fn permute(x: &TensorType, order: &[usize]) -> Result<TensorType> {
    let names_each_once = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
    ensure!(names_each_once, Value, "{order:?} must name each axis of shape {} once", x.shape);
    Ok(TensorType::new(x.dtype, order.iter().map(|&axis| &x.shape[axis]).collect::<Shape>()))
}

#[inline]
pub(super) fn broadcast(x: &TensorType, shape: &Shape) -> Result<TensorType> {
    x.shape.check_broadcasts_to(shape).map(|()| TensorType::new(x.dtype, shape.clone()))
}

#[inline]
pub(super) fn slice(x: &TensorType, window: &Window) -> Result<TensorType> {
    window.check_within(&x.shape).map(|()| TensorType::new(x.dtype, window.shape()))
}

pub(super) fn slice_update(x: &TensorType, update: &TensorType, window: &Window) -> Result<TensorType> {
    window.check_within(&x.shape)?;
    TensorType::new(same_dtype(&[x, update])?, window.shape()).check()?;
    update.shape.check_broadcasts_to(&window.shape()).map(|()| x.clone())
}

pub(super) fn concat(axis: usize, parts: &[&TensorType]) -> Result<TensorType> {
    let first = parts[0];
    has_axis(first, axis)?;
    let mut total = Size::ZERO;
    for part in parts {
        ensure!(
            part.rank() == first.rank() && first.shape.with(axis, part.shape[axis].clone()).may_equal(&part.shape),
            Value,
            "shapes {} and {} may differ only along axis {axis}",
            first.shape,
            part.shape
        );
        total = total + &part.shape[axis];
    }
    Ok(TensorType::new(same_dtype(parts)?, first.shape.with(axis, total)))
}

/// The positions `start + i * step` for `i` in `0..len`. The step may be negative.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub start: Size,
    pub step: i64,
    pub len: Size,
}

impl Span {
    pub fn new(start: impl Into<Size>, len: impl Into<Size>) -> Self {
        Self { start: start.into(), step: 1, len: len.into() }
    }
}

/// A part of a tensor, given by one span for each axis.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Window(Vec<Span>);

impl Window {
    pub fn whole(shape: &Shape) -> Self {
        Self(shape.iter().map(|len| Span::new(Size::ZERO, len)).collect())
    }

    /// The window that takes the span of one axis, and all of the other axes.
    pub fn along(shape: &Shape, axis: usize, span: Span) -> Self {
        let mut window = Self::whole(shape);
        window[axis] = span;
        window
    }

    pub fn shape(&self) -> Shape {
        self.iter().map(|span| &span.len).collect()
    }

    pub fn covers(&self, shape: &Shape) -> bool {
        self.iter().zip(shape.iter()).all(|(span, len)| span.step == 1 && span.start == Size::ZERO && span.len == *len)
    }

    fn check_within(&self, shape: &Shape) -> Result<()> {
        ensure!(self.len() == shape.len(), Value, "a window of {} axes does not suit shape {shape}", self.len());
        for (axis, (Span { start, step, len }, size)) in self.iter().zip(shape.iter()).enumerate() {
            let outside = |at: &Size| !at.is_valid() || at.surely_less(&Size::ZERO) || (size - 1).surely_less(at);
            ensure!(
                *step != 0
                    && !(Size::ZERO.surely_less(len) && (outside(start) || outside(&(start + (len - 1) * *step)))),
                Index,
                "{len} positions from {start} in steps of {step} leave axis {axis} of shape {shape}"
            );
        }
        Ok(())
    }
}

impl From<Vec<Span>> for Window {
    fn from(spans: Vec<Span>) -> Self {
        Self(spans)
    }
}

impl Deref for Window {
    type Target = [Span];

    fn deref(&self) -> &[Span] {
        &self.0
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut [Span] {
        &mut self.0
    }
}

impl Field for Window {
    fn describe(&self, _: &'static str, out: &mut Attributes) {
        out.push(("starts", Attribute::sizes(self.iter().map(|span| &span.start))));
        out.push(("steps", Attribute::integers(self.iter().map(|span| span.step))));
        out.push(("lens", Attribute::sizes(self.iter().map(|span| &span.len))));
    }

    fn map_sizes(&mut self, f: &mut dyn FnMut(&mut Size)) {
        self.iter_mut().flat_map(|span| [&mut span.start, &mut span.len]).for_each(f);
    }
}
