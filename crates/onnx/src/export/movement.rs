//! Views, joins and assignments to windows.

use pelton_ir::{Combine, DType, Scalar, Shape, Size, Span, Window};

use super::builder::{Attribute, Facts};
use super::wire::Wire;

impl<'a> Wire<'a> {
    pub fn unreshaped(self) -> Self {
        self.facts().unreshaped.map_or(self, |id| self.builder.wire(id))
    }

    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        let (shape, source) = (shape.into(), self.unreshaped());
        if let Some(&same) = [self, source].iter().find(|wire| wire.shape() == shape) {
            return same;
        }
        let wanted = source.abbreviated(&shape);
        let attributes = if wanted.is_some() { Vec::new() } else { vec![Attribute::int("allowzero", 1)] };
        let wanted = wanted.map_or_else(|| self.builder.sizes(&shape), |wanted| self.builder.integers(wanted));
        let result = source.apply("Reshape", &[wanted], attributes, shape);
        self.builder.add(Facts { unreshaped: Some(source.id), fill: self.facts().fill, ..result.facts() })
    }

    /// The shape as constants, where 0 can copy the symbolic sizes or -1 can infer the only one.
    fn abbreviated(self, shape: &Shape) -> Option<Vec<i64>> {
        let (own, symbolic) = (self.shape(), shape.iter().filter(|size| size.constant().is_none()).count());
        let entry = |(axis, size): (usize, &Size)| match size.constant() {
            Some(len) => (len > 0).then_some(len),
            None if own.get(axis) == Some(size) => Some(0),
            None => (symbolic == 1).then_some(-1),
        };
        shape.iter().enumerate().map(entry).collect()
    }

    pub fn flat(self) -> Self {
        self.reshape([self.shape().element_count()])
    }

    /// All elements along one axis of `rank`.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let ones: Shape = std::iter::repeat_n(Size::ONE, rank).collect();
        self.reshape(ones.with(axis, self.shape().element_count()))
    }

    pub fn permute(self, order: &[usize]) -> Self {
        let (own, attributes) = (self.shape(), vec![Attribute::counts("perm", order.iter().copied())]);
        self.apply("Transpose", &[], attributes, order.iter().map(|&axis| &own[axis]).collect())
    }

    pub fn swap_axes(self, a: usize, b: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    pub fn expand(self, shape: &Shape) -> Self {
        if self.shape() == *shape {
            return self;
        }
        let x = if self.dtype() == DType::BF16 { self.computable() } else { self };
        x.apply("Expand", &[self.builder.sizes(shape)], Vec::new(), shape.clone()).cast(self.dtype())
    }

    pub fn concat(parts: &[Self], axis: usize) -> Self {
        let filled: Vec<_> = parts.iter().copied().filter(|part| part.shape()[axis] != Size::ZERO).collect();
        let [first, others @ ..] = &filled[..] else { return parts[0] };
        let len = filled.iter().fold(Size::ZERO, |len, part| len + &part.shape()[axis]);
        let (attributes, shape) = (vec![Attribute::int("axis", axis as i64)], first.shape().with(axis, len));
        if others.is_empty() { *first } else { first.apply("Concat", others, attributes, shape) }
    }

    pub fn slice(self, window: &Window) -> Self {
        let (shape, builder) = (self.shape(), self.builder);
        let (mut starts, mut ends, mut axes, mut steps) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (axis, Span { start, step, len }) in cuts(window, &shape) {
            // Only an empty span starts before the axis. Backwards, an end before the axis is counted from the far side.
            let start = if *step < 0 { start.maximum(&Size::ZERO) } else { start.clone() };
            let end = &start + len * *step;
            ends.push(if *step < 0 { end - &shape[axis] } else { end });
            starts.push(start);
            axes.push(axis as i64);
            steps.push(*step);
        }
        if axes.is_empty() {
            return self;
        }
        let bounds = [builder.sizes(&starts), builder.sizes(&ends), builder.integers(axes), builder.integers(steps)];
        self.apply("Slice", &bounds, Vec::new(), window.shape())
    }

    pub fn narrow(self, axis: usize, span: Span) -> Self {
        self.slice(&Window::along(&self.shape(), axis, span))
    }

    /// `widths` has those before each axis, and then those after.
    pub fn pad(self, widths: &[Size], fill: Scalar) -> Self {
        let (x, (before, after)) = (self.computable(), widths.split_at(self.rank()));
        let shape = self.shape().iter().zip(before.iter().zip(after)).map(|(len, (a, b))| len + a + b).collect();
        x.apply("Pad", &[self.builder.sizes(widths), self.number(fill).computable()], Vec::new(), shape)
            .cast(self.dtype())
    }

    pub fn update_slice(self, window: &Window, update: Self, combine: Combine) -> Self {
        let update = match combine {
            Combine::Replace => update.expand(&window.shape()),
            Combine::Add => (self.slice(window) + update).known_as(window.shape()),
        };
        match self.facts().fill.filter(|_| self.rank() > 0 && window.iter().all(|span| span.step == 1)) {
            Some(fill) => {
                let (shape, before) = (self.shape(), window.iter().map(|span| span.start.clone()));
                let after = window.iter().zip(shape.iter()).map(|(span, len)| len - &span.start - &span.len);
                update.pad(&before.chain(after).collect::<Vec<_>>(), fill)
            }
            None => self.replace(window, update),
        }
    }

    /// One axis at a time.
    fn replace(self, window: &Window, update: Self) -> Self {
        let shape = self.shape();
        let Some((axis, span)) = cuts(window, &shape).next() else { return update };
        let mut rest = window.clone();
        rest[axis] = Span::new(Size::ZERO, &span.len);
        let middle = self.narrow(axis, span.clone()).replace(&rest, update);
        if span.step != 1 {
            let positions = self.builder.iota(&span.len) * span.step + span.start.clone();
            return self.scatter(axis, positions.along(axis, shape.len()), middle, Combine::Replace);
        }
        let end = &span.start + &span.len;
        let [before, after] = [Span::new(Size::ZERO, &span.start), Span::new(&end, &shape[axis] - &end)];
        Self::concat(&[self.narrow(axis, before), middle, self.narrow(axis, after)], axis).known_as(shape)
    }
}

/// The spans that are less than their whole axis.
fn cuts<'a>(window: &'a Window, shape: &'a Shape) -> impl Iterator<Item = (usize, &'a Span)> {
    window.iter().enumerate().filter(|(axis, span)| **span != Span::new(Size::ZERO, &shape[*axis]))
}
