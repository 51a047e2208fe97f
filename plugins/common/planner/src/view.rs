//! Where a tensor's elements lie. Reshaping, permuting, broadcasting and slicing only change this description.

use std::ops::Range;

use pelton_ir::{DType, Result, ensure};

/// Kernels count in 32 bits, and need room above the last position.
const MOST_ELEMENTS: usize = i32::MAX as usize;

/// What a dense tensor takes on the device, unless kernels could not address it.
pub fn storage_bytes(dtype: DType, dims: &[usize]) -> Result<usize> {
    Ok(checked_count(dims)? * dtype.bytes())
}

pub(crate) fn checked_count(dims: &[usize]) -> Result<usize> {
    let count = count(dims);
    ensure!(count <= MOST_ELEMENTS, Memory, "the sizes {dims:?} exceed the {MOST_ELEMENTS} elements of a GPU tensor");
    Ok(count)
}

pub fn count(dims: &[usize]) -> usize {
    dims.iter().fold(1, |count, &len| count.saturating_mul(len))
}

/// The position of each element: the offset plus each index times its stride.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dims: Vec<usize>,
    pub strides: Vec<i64>,
    pub offset: i64,
}

impl Layout {
    pub fn row_major(dims: &[usize]) -> Self {
        let strides = (0..dims.len()).map(|axis| count(&dims[axis + 1..]) as i64).collect();
        Self { dims: dims.to_vec(), strides, offset: 0 }
    }

    /// From each axis's length and stride.
    pub fn of_axes(offset: i64, axes: impl IntoIterator<Item = (usize, i64)>) -> Self {
        let (dims, strides) = axes.into_iter().unzip();
        Self { dims, strides, offset }
    }

    /// The layout in which each element's position is its index along one axis.
    pub fn index_along(dims: &[usize], axis: usize) -> Self {
        Self::of_axes(0, dims.iter().enumerate().map(|(at, &len)| (len, i64::from(at == axis))))
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    pub fn count(&self) -> usize {
        count(&self.dims)
    }

    pub fn axis(&self, axis: usize) -> (usize, i64) {
        (self.dims[axis], self.strides[axis])
    }

    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + ExactSizeIterator + Clone {
        (0..self.rank()).map(|axis| self.axis(axis))
    }

    pub fn is_row_major(&self) -> bool {
        let dense = Self::row_major(&self.dims);
        self.count() == 0 || self.axes().zip(dense.strides).all(|((len, stride), dense)| len == 1 || stride == dense)
    }

    /// From the lowest position to just past the highest.
    pub fn extent(&self) -> Range<usize> {
        if self.count() == 0 {
            return 0..0;
        }
        let reaches = self.axes().map(|(len, stride)| (len as i64 - 1) * stride);
        let (back, ahead) = reaches.fold((0, 0), |(back, ahead), reach| (back + reach.min(0), ahead + reach.max(0)));
        (self.offset + back) as usize..(self.offset + ahead) as usize + 1
    }

    /// These axes in this order. One that is left out stays at its first index.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        Self::of_axes(self.offset, axes.into_iter().map(|axis| self.axis(axis)))
    }

    pub fn broadcast(&self, dims: &[usize]) -> Self {
        let stride = |axis: usize| match (axis + self.rank()).checked_sub(dims.len()) {
            Some(own) if self.dims[own] != 1 => self.strides[own],
            _ => 0,
        };
        Self::of_axes(self.offset, dims.iter().enumerate().map(|(axis, &len)| (len, stride(axis))))
    }

    /// On a grid with these dims, of which `axes` are its own.
    pub fn spread(&self, dims: &[usize], axes: &[usize]) -> Self {
        let mut strides = vec![0; dims.len()];
        axes.iter().zip(self.axes()).filter(|(_, (len, _))| *len != 1).for_each(|(&to, (_, by))| strides[to] = by);
        Self { dims: dims.to_vec(), strides, offset: self.offset }
    }

    /// With one axis as several, whose lengths multiply to its own.
    pub fn split(&self, axis: usize, lens: &[usize]) -> Self {
        let parts = lens.iter().enumerate().map(|(at, &len)| (len, self.strides[axis] * count(&lens[at + 1..]) as i64));
        Self::of_axes(self.offset, self.axes().take(axis).chain(parts).chain(self.axes().skip(axis + 1)))
    }

    pub fn slice(&self, axis: usize, start: i64, step: i64, len: usize) -> Self {
        let mut layout = self.clone();
        // The start of no elements, and the step of one, may be any number.
        layout.offset += if len > 0 { start.wrapping_mul(self.strides[axis]) } else { 0 };
        layout.strides[axis] = if len > 1 { step.wrapping_mul(self.strides[axis]) } else { 0 };
        layout.dims[axis] = len;
        layout
    }

    /// The same elements in the same order with other dims, if strides can describe that.
    pub fn reshape(&self, dims: &[usize]) -> Option<Self> {
        if self.count() == 0 {
            return Some(Self::row_major(dims));
        }
        let mut runs = merge_axes(&self.dims, &[&self.strides]).into_iter().rev();
        let (mut strides, mut left, mut stride) = (vec![0; dims.len()], 1, 0);
        for (axis, &len) in dims.iter().enumerate().rev().filter(|&(_, &len)| len > 1) {
            if left == 1 {
                (left, stride) = runs.next().map(|(len, strides)| (len, strides[0]))?;
            }
            if left % len != 0 {
                return None;
            }
            strides[axis] = stride;
            (left, stride) = (left / len, stride * len as i64);
        }
        Some(Self { dims: dims.to_vec(), strides, offset: self.offset })
    }
}

/// The fewest axes that step through several layouts as `dims` do: each one's length, and its stride in each layout.
pub fn merge_axes(dims: &[usize], layouts: &[&[i64]]) -> Vec<(usize, Vec<i64>)> {
    let mut merged: Vec<(usize, Vec<i64>)> = Vec::new();
    for (axis, &len) in dims.iter().enumerate().filter(|&(_, &len)| len != 1) {
        let inner: Vec<_> = layouts.iter().map(|strides| strides[axis]).collect();
        match merged.last_mut() {
            Some(outer) if outer.1.iter().zip(&inner).all(|(&outer, &inner)| outer == inner * len as i64) => {
                *outer = (outer.0 * len, inner);
            }
            _ => merged.push((len, inner)),
        }
    }
    merged
}

/// A plan's name for a block of memory. Those of its inputs come first.
pub type StorageId = usize;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct View {
    pub storage: StorageId,
    pub dtype: DType,
    pub layout: Layout,
}

impl View {
    pub fn dims(&self) -> &[usize] {
        &self.layout.dims
    }

    pub fn is_empty(&self) -> bool {
        self.layout.count() == 0
    }

    /// Other elements of the same storage.
    pub fn with(&self, layout: Layout) -> Self {
        Self { storage: self.storage, dtype: self.dtype, layout }
    }

    /// The bytes of its storage from the lowest element to the highest.
    pub fn bytes(&self) -> Range<usize> {
        let extent = self.layout.extent();
        extent.start * self.dtype.bytes()..extent.end * self.dtype.bytes()
    }

    /// On a grid with these dims, of which `axes` are its own. It is the same all along the others.
    pub fn spread(&self, dims: &[usize], axes: &[usize]) -> Self {
        self.with(self.layout.spread(dims, axes))
    }

    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.with(self.layout.select(axes))
    }

    pub fn broadcast(&self, dims: &[usize]) -> Self {
        self.with(self.layout.broadcast(dims))
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        self.with(self.layout.slice(axis, start as i64, 1, len))
    }

    /// One index of the first axis, without that axis.
    pub fn item(&self, index: usize) -> Self {
        self.narrow(0, index, 1).select(1..self.layout.rank())
    }

    /// With a new first axis of length 1.
    pub fn unsqueezed(&self) -> Self {
        self.broadcast(&[&[1], self.dims()].concat())
    }

    pub fn with_axis_last(&self, axis: usize) -> Self {
        self.select((0..self.layout.rank()).filter(|&other| other != axis).chain([axis]))
    }
}
