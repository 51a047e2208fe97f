//! Copying a strided matrix into rows of whole vectors.

use bytemuck::Zeroable;
use pelton_simd::{MOST_LANES, Register, Shuffle};

use super::arithmetic::Arithmetic;
use crate::{Matrix, Sum};

/// Copies `from` to rows that are `stride` apart, converting it as `A` loads it. Each row's last vector is filled
/// with zeros.
///
/// # Safety
/// The processor runs `A`, `from` is in bounds, and `to` has room.
#[inline(always)]
pub(crate) unsafe fn pack<A: Arithmetic>(from: Matrix<A::Rhs>, to: *mut Sum<A::Rhs>, stride: usize) {
    let (Matrix { rows, cols, row_stride, col_stride, .. }, lanes) = (from, A::Register::LANES);
    let whole = cols - cols % lanes;
    // SAFETY: the caller makes the same promise.
    unsafe {
        if col_stride == 1 {
            for row in 0..rows {
                let (from, to) = (from.data.as_ptr().add(row * row_stride), to.add(row * stride));
                for col in (0..whole).step_by(lanes) {
                    A::read_all(from.add(col)).write_all(to.add(col));
                }
                if whole < cols {
                    A::read(from.add(whole), cols % lanes).write_all(to.add(whole));
                }
            }
        } else if A::CONVERTS {
            convert_columns::<A>(from, to, stride);
        } else {
            copy_columns::<A::Register>(from.cast(), to, stride);
        }
    }
}

/// Packs a matrix whose rows are not contiguous, one vector's width of columns at a time.
#[inline(always)]
unsafe fn copy_columns<V: Shuffle>(from: Matrix<V::Element>, to: *mut V::Element, stride: usize) {
    let Matrix { rows, cols, row_stride, col_stride, .. } = from;
    let (len, from, whole) = (from.data.len(), from.data.as_ptr(), cols - cols % V::LANES);
    // SAFETY: as in `pack`.
    unsafe {
        for col in (0..cols).step_by(V::LANES) {
            let (from, to) = (from.add(col * col_stride), to.add(col));
            let mut transposed = 0;
            if row_stride == 1 && col < whole {
                while transposed + V::LANES <= rows {
                    transpose::<V>(from.add(transposed), col_stride, to.add(transposed * stride), stride, V::LANES);
                    transposed += V::LANES;
                }
                if (col + V::LANES - 1) * col_stride + rows.next_multiple_of(V::PIECE_LANES) <= len {
                    let to = to.wrapping_add(transposed * stride);
                    transpose::<V>(from.add(transposed), col_stride, to, stride, rows - transposed);
                    transposed = rows;
                }
            }
            for row in transposed..rows {
                V::zero().write_all(to.add(row * stride));
                for lane in 0..V::LANES.min(cols - col) {
                    *to.add(row * stride + lane) = *from.add(row * row_stride + lane * col_stride);
                }
            }
        }
    }
}

/// As [`copy_columns`], for a format that must be converted. Each square of it is converted and then transposed.
#[inline(always)]
unsafe fn convert_columns<A: Arithmetic>(from: Matrix<A::Rhs>, to: *mut Sum<A::Rhs>, stride: usize) {
    let (Matrix { rows, cols, row_stride, col_stride, .. }, lanes) = (from, A::Register::LANES);
    // SAFETY: as in `pack`.
    unsafe {
        for col in (0..cols).step_by(lanes) {
            let (from, to, width) = (from.data.as_ptr().add(col * col_stride), to.add(col), lanes.min(cols - col));
            let transposed = if row_stride == 1 { rows - rows % lanes } else { 0 };
            let mut square = [A::Register::zero(); MOST_LANES];
            for row in (0..transposed).step_by(lanes) {
                for (lane, column) in square[..width].iter_mut().enumerate() {
                    *column = A::read_all(from.add(row + lane * col_stride));
                }
                transpose::<A::Register>(square.as_ptr().cast(), lanes, to.add(row * stride), stride, lanes);
            }
            let mut gathered = [A::Rhs::zeroed(); MOST_LANES];
            for row in transposed..rows {
                for (lane, element) in gathered[..width].iter_mut().enumerate() {
                    *element = *from.add(row * row_stride + lane * col_stride);
                }
                A::read_all(gathered.as_ptr()).write_all(to.add(row * stride));
            }
        }
    }
}

/// Transposes the first `count` elements of `LANES` contiguous columns into `count` rows. It reads on to the end of a
/// 128-bit piece. The loads put whole pieces in place, so that the shuffles stay within a piece.
#[inline(always)]
unsafe fn transpose<V: Shuffle>(
    from: *const V::Element,
    from_stride: usize,
    to: *mut V::Element,
    stride: usize,
    count: usize,
) {
    let piece = V::PIECE_LANES;
    // SAFETY: the caller vouches for `V` and for what is read and written.
    unsafe {
        for first in (0..count).step_by(piece) {
            let mut rows = [V::zero(); 4];
            for (row, value) in rows.iter_mut().enumerate().take(piece) {
                *value = V::read_pieces(from.add(row * from_stride + first), piece * from_stride);
            }
            for _ in 0..piece.ilog2() {
                let before = rows;
                for pair in 0..piece / 2 {
                    [rows[2 * pair], rows[2 * pair + 1]] = before[pair].interleave(before[pair + piece / 2]);
                }
            }
            for (row, value) in rows.into_iter().enumerate().take(piece) {
                if first + row < count {
                    value.write_all(to.add((first + row) * stride));
                }
            }
        }
    }
}
