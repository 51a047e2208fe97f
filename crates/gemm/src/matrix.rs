//! The operands of a product.

use std::ops::Range;

use bytemuck::Pod;

/// A view whose element `(i, j)` is `data[i * row_stride + j * col_stride]`. Strides may be zero.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a, T> {
    pub data: &'a [T],
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    pub fn row_major(data: &'a [T], rows: usize, cols: usize, row_stride: usize) -> Self {
        Self { data, rows, cols, row_stride, col_stride: 1 }
    }

    /// A matrix of the same shape and strides over other data.
    pub fn over<U>(self, data: &[U]) -> Matrix<'_, U> {
        Matrix { data, rows: self.rows, cols: self.cols, row_stride: self.row_stride, col_stride: self.col_stride }
    }

    /// The same bits as elements of another type of the same size.
    pub(crate) fn cast<U: Pod>(self) -> Matrix<'a, U>
    where
        T: Pod,
    {
        assert_eq!(size_of::<T>(), size_of::<U>());
        self.over(bytemuck::cast_slice(self.data))
    }

    #[inline(always)]
    pub fn get(self, row: usize, col: usize) -> T {
        self.data[row * self.row_stride + col * self.col_stride]
    }

    pub fn transposed(self) -> Self {
        let Self { data, rows, cols, row_stride, col_stride } = self;
        Self { data, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let first = rows.start * self.row_stride + cols.start * self.col_stride;
        Self { rows: rows.len(), cols: cols.len(), ..self.shifted(first) }
    }

    /// The matrix of the same shape that begins `offset` elements further on.
    pub fn shifted(self, offset: usize) -> Self {
        Self { data: self.data.get(offset..).unwrap_or_default(), ..self }
    }

    /// The matrix's memory if that has no gaps, and otherwise an empty slice.
    pub fn dense_data(self) -> &'a [T] {
        let is_dense = |x: &Self| x.col_stride == 1 && x.row_stride == x.cols;

        if is_dense(&self) || is_dense(&self.transposed()) { &self.data[..self.rows * self.cols] } else { &[] }
    }

    pub fn assert_in_bounds(&self) {
        if self.rows > 0 && self.cols > 0 {
            let down = (self.rows - 1).saturating_mul(self.row_stride);
            let across = (self.cols - 1).saturating_mul(self.col_stride);
            assert!(down.saturating_add(across) < self.data.len(), "a matrix reaches beyond its data");
        }
    }
}

/// What a product is added to.
#[derive(Debug, Clone, Copy)]
pub enum Start<'a, T> {
    /// Nothing: the output is overwritten.
    Zero,
    /// One value for each column.
    Bias(&'a [T]),
    /// What the output already holds.
    Output,
}

impl<T> Start<'_, T> {
    /// Leaves out the first `cols` columns.
    #[inline(always)]
    pub fn skip(self, cols: usize) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(&bias[cols..]),
            other => other,
        }
    }
}

/// An axis along which products repeat, with each factor's stride. A stride of zero broadcasts that factor.
#[derive(Debug, Clone, Copy)]
pub struct BatchAxis {
    pub size: usize,
    pub a_stride: usize,
    pub b_stride: usize,
}

/// The operands of product number `index`, counting in row-major order.
pub(crate) fn batch_item<'a, A: Copy, B: Copy>(
    a: Matrix<'a, A>,
    b: Matrix<'a, B>,
    batch: &[BatchAxis],
    mut index: usize,
) -> (Matrix<'a, A>, Matrix<'a, B>) {
    let (mut a_offset, mut b_offset) = (0, 0);
    for axis in batch.iter().rev() {
        a_offset += index % axis.size * axis.a_stride;
        b_offset += index % axis.size * axis.b_stride;
        index /= axis.size;
    }
    (a.shifted(a_offset), b.shifted(b_offset))
}
