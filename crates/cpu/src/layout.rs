//! Where each element of a buffer lies.

use pelton_ir::{Shape, Size};
use smallvec::{SmallVec, smallvec};

pub(crate) type Dims = SmallVec<[usize; 5]>;

/// Providers run only what has been bound.
#[inline]
pub(crate) fn bound(size: &Size) -> usize {
    size.constant().expect("a bound size") as usize
}

#[inline]
pub(crate) fn dims_of(shape: &Shape) -> Dims {
    shape.iter().map(bound).collect()
}

/// All in elements. A stride of 0 repeats an element; the stride of an axis of size 1 means nothing.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Layout {
    pub dims: Dims,
    pub strides: Dims,
    pub offset: usize,
}

/// The derived one would copy element by element.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Self { dims: Dims::from_slice(&self.dims), strides: Dims::from_slice(&self.strides), offset: self.offset }
    }
}

impl Layout {
    #[inline]
    pub fn row_major(dims: Dims) -> Self {
        let rank = dims.len();
        Self::dense(dims, 0..rank)
    }

    /// Without gaps, with the axes in `order` from the outermost to the innermost.
    #[inline]
    pub fn dense(dims: Dims, order: impl DoubleEndedIterator<Item = usize>) -> Self {
        let (mut strides, mut stride): (Dims, _) = (smallvec![0; dims.len()], 1);
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= dims[axis].max(1);
        }
        Self { dims, strides, offset: 0 }
    }

    /// Adds an innermost axis to a row-major layout.
    #[inline]
    pub fn push_axis(&mut self, len: usize) {
        self.strides.iter_mut().for_each(|stride| *stride *= len.max(1));
        self.dims.push(len);
        self.strides.push(1);
    }

    /// The order (batch, space..., channels) of a tensor whose axes are (batch, channels, space...).
    pub fn channels_last(rank: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        [0].into_iter().chain(2..rank).chain([1])
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// The distance from the first element to just past the last.
    pub fn span(&self) -> usize {
        if self.len() == 0 { 0 } else { self.axes().map(|(len, stride)| (len - 1) * stride).sum::<usize>() + 1 }
    }

    #[inline]
    pub fn is_row_major(&self) -> bool {
        self.is_dense_in(0..self.rank())
    }

    /// The number of elements if their strides are those of row-major order. One pass finds both.
    #[inline]
    pub fn row_major_len(&self) -> Option<usize> {
        let mut axes = self.dims.iter().zip(&self.strides[..]).rev();
        axes.try_fold(1, |inner, (&len, &stride)| (len == 1 || stride == inner).then(|| inner * len))
    }

    #[inline]
    pub fn is_dense_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        let mut expected = 1;
        let fits = |axis: usize| {
            let fits = self.dims[axis] == 1 || self.strides[axis] == expected;
            expected *= self.dims[axis];
            fits
        };
        order.rev().all(fits) || self.len() == 0
    }

    #[inline]
    pub fn is_dense(&self) -> bool {
        self.is_row_major() || self.is_dense_in(self.memory_order().into_iter())
    }

    #[inline]
    pub fn repeats_elements(&self) -> bool {
        self.axes().any(|(len, stride)| len > 1 && stride == 0)
    }

    /// The axes from the outermost to the innermost. Those whose stride says nothing keep their places.
    pub fn memory_order(&self) -> Dims {
        let matters = |axis: &usize| self.dims[*axis] > 1 && self.strides[*axis] > 0;
        let mut sorted: Dims = (0..self.rank()).filter(matters).collect();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        let mut sorted = sorted.into_iter();
        (0..self.rank()).filter_map(|axis| if matters(&axis) { sorted.next() } else { Some(axis) }).collect()
    }

    /// As [`Layout::memory_order`], but with the last axis innermost.
    pub fn order_by_rows(&self) -> Dims {
        let last = self.rank() - 1;
        self.memory_order().into_iter().filter(|&axis| axis != last).chain([last]).collect()
    }

    pub fn permuted(&self, order: impl Iterator<Item = usize>) -> Self {
        let (dims, strides) = order.map(|axis| (self.dims[axis], self.strides[axis])).unzip();
        Self { dims, strides, offset: self.offset }
    }

    pub fn broadcast_to(&self, dims: &[usize]) -> Self {
        let kept = self.axes().map(|(len, stride)| if len == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, dims.len() - self.rank()).chain(kept).collect();
        Self { dims: dims.into(), strides, offset: self.offset }
    }

    /// The same elements in row-major order under other dims, unless strides cannot express that.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        if self.is_row_major() {
            return Some(Self { offset: self.offset, ..Self::row_major(dims.into()) });
        }
        let mut strides: Dims = smallvec![0; dims.len()];
        let mut old = self.axes().rev().filter(|&(len, _)| len > 1);
        // What is left of the run of evenly spaced elements that the new axes are being cut from.
        let (mut left, mut stride) = (1, 0);
        for (axis, &len) in dims.iter().enumerate().rev().filter(|&(_, &len)| len > 1) {
            while left % len != 0 {
                let (next_len, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left {
                    return None;
                }
                left *= next_len;
            }
            strides[axis] = stride;
            (left, stride) = (left / len, stride * len);
        }
        Some(Self { dims: dims.into(), strides, offset: self.offset })
    }

    /// Each axis's size and stride.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.dims.iter().copied().zip(self.strides.iter().copied())
    }
}
