//! Walks the positions of some axes through `N` strided arrays at once.

use std::ops::Range;

use smallvec::SmallVec;

#[derive(Debug, Clone, Copy)]
pub struct Axis<const N: usize> {
    pub len: usize,
    /// In elements, one for each array.
    pub strides: [usize; N],
}

impl<const N: usize> Axis<N> {
    pub const UNIT: Self = Self { len: 1, strides: [0; N] };

    /// The offsets `steps` further along this axis.
    #[inline(always)]
    pub(crate) fn advance(self, offsets: [usize; N], steps: usize) -> [usize; N] {
        std::array::from_fn(|array| offsets[array] + steps * self.strides[array])
    }

    /// Orders axes by how close neighbours lie in one array. An axis that only repeats counts as the farthest.
    #[inline]
    pub(crate) fn spacing(self, array: usize) -> usize {
        self.strides[array].wrapping_sub(1)
    }
}

/// Axes from the outermost to the innermost, merged wherever all arrays allow it. Positions count in that order.
#[derive(Debug, Clone)]
pub struct Grid<const N: usize> {
    outer: SmallVec<[Axis<N>; 3]>,
    inner: Axis<N>,
}

impl<const N: usize> FromIterator<Axis<N>> for Grid<N> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Axis<N>>>(axes: I) -> Self {
        let (mut outer, mut inner) = (SmallVec::new(), Axis::UNIT);
        for mut axis in axes.into_iter().filter(|axis| axis.len != 1) {
            if inner.strides == axis.advance([0; N], axis.len) {
                axis.len *= inner.len;
            } else if inner.len != 1 {
                outer.push(inner);
            }
            inner = axis;
        }
        Self { outer, inner }
    }
}

impl<const N: usize> Grid<N> {
    #[inline]
    pub(crate) fn positions(&self) -> usize {
        self.outer.iter().fold(self.inner.len, |count, axis| count * axis.len)
    }

    #[inline]
    pub(crate) fn inner(&self) -> Axis<N> {
        self.inner
    }

    /// Removes the innermost axis.
    #[inline]
    pub(crate) fn pop(&mut self) -> Axis<N> {
        std::mem::replace(&mut self.inner, self.outer.pop().unwrap_or(Axis::UNIT))
    }

    /// The offsets of the last position, which are the largest. There must be a position.
    pub(crate) fn last(&self) -> [usize; N] {
        self.offsets(self.positions() - 1)
    }

    #[inline]
    pub(crate) fn offsets(&self, position: usize) -> [usize; N] {
        self.runs(position..position + 1).next().map_or([0; N], |(offsets, _)| offsets)
    }

    /// Cuts the positions into runs along the innermost axis, and gives each one's first offsets and its length.
    #[inline(always)]
    pub(crate) fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = ([usize; N], usize)> {
        let (outer, inner, mut left) = (self.outer.as_slice(), self.inner, positions.len());
        let (mut line, mut skipped) = split(positions.start, inner.len);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if left == 0 {
                    return None;
                }
                let (mut offsets, mut rest) = (inner.advance([0; N], skipped), line);
                for axis in outer.iter().rev() {
                    let (quotient, steps) = split(rest, axis.len);
                    (offsets, rest) = (axis.advance(offsets, steps), quotient);
                }
                let len = left.min(inner.len - skipped);
                (line, skipped, left) = (line + 1, 0, left - len);
                Some((offsets, len))
            },
        )
    }
}

/// The quotient and remainder. The outermost axis, which is often the only one, needs no division.
#[inline(always)]
fn split(position: usize, len: usize) -> (usize, usize) {
    if position < len || len == 0 { (0, position) } else { (position / len, position % len) }
}
