//! Copying a strided matrix into rows of whole vectors.

use super::Matrix;
use super::vector::Vector;

/// Copies `from` to rows that are `stride` apart, and fills each row's last vector with zeros.
///
/// # Safety
/// The processor runs `V`, `from` is in bounds, and `to` has room.
#[inline(always)]
pub(crate) unsafe fn pack<V: Vector>(from: Matrix<V::Element>, to: *mut V::Element, stride: usize) {
    let Matrix { rows, cols, row_stride, col_stride, .. } = from;
    let (len, from, whole) = (from.data.len(), from.data.as_ptr(), cols - cols % V::LANES);
    // SAFETY: as the caller promises.
    unsafe {
        if col_stride == 1 {
            for row in 0..rows {
                let (from, to) = (from.add(row * row_stride), to.add(row * stride));
                for col in (0..whole).step_by(V::LANES) {
                    V::load(from.add(col)).store(to.add(col));
                }
                if whole < cols {
                    V::load_first(from.add(whole), cols - whole).store(to.add(whole));
                }
            }
            return;
        }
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
                V::zero().store(to.add(row * stride));
                for lane in 0..V::LANES.min(cols - col) {
                    *to.add(row * stride + lane) = *from.add(row * row_stride + lane * col_stride);
                }
            }
        }
    }
}

/// Turns the starts of `LANES` lines into `count` vectors, reading to the end of a piece. The loads put whole pieces
/// in place, so shuffles stay within a piece.
#[inline(always)]
unsafe fn transpose<V: Vector>(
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
                *value = V::load_pieces(from.add(row * from_stride + first), piece * from_stride);
            }
            for _ in 0..piece.ilog2() {
                let before = rows;
                for pair in 0..piece / 2 {
                    [rows[2 * pair], rows[2 * pair + 1]] = before[pair].interleave(before[pair + piece / 2]);
                }
            }
            for (row, value) in rows.into_iter().enumerate().take(piece) {
                if first + row < count {
                    value.store(to.add((first + row) * stride));
                }
            }
        }
    }
}
