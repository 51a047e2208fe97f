//! The operands of a product.

use std::ops::Range;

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

    pub fn transposed(self) -> Self {
        let Self { data, rows, cols, row_stride, col_stride } = self;
        Self { data, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let first = rows.start * self.row_stride + cols.start * self.col_stride;
        Self { rows: rows.len(), cols: cols.len(), ..self.shifted(first) }
    }

    /// The same shape, `offset` elements further on.
    pub fn shifted(self, offset: usize) -> Self {
        Self { data: self.data.get(offset..).unwrap_or_default(), ..self }
    }

    /// All of its memory if that has no gaps, and otherwise nothing.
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
    /// For the columns from `cols` on.
    #[inline(always)]
    pub fn skip(self, cols: usize) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(&bias[cols..]),
            other => other,
        }
    }
}

/// A dimension along which products repeat, with each operand's stride; zero broadcasts it.
#[derive(Debug, Clone, Copy)]
pub struct BatchAxis {
    pub size: usize,
    pub a_stride: usize,
    pub b_stride: usize,
}

/// The operands of product number `index`, counting in row-major order.
pub(crate) fn batch_item<'a, T: Copy>(
    a: Matrix<'a, T>,
    b: Matrix<'a, T>,
    batch: &[BatchAxis],
    mut index: usize,
) -> (Matrix<'a, T>, Matrix<'a, T>) {
    let (mut a_offset, mut b_offset) = (0, 0);
    for axis in batch.iter().rev() {
        a_offset += index % axis.size * axis.a_stride;
        b_offset += index % axis.size * axis.b_stride;
        index /= axis.size;
    }
    (a.shifted(a_offset), b.shifted(b_offset))
}
