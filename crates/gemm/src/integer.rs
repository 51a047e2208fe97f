//! Products of 8-bit integers, with int32 sums that wrap.
//!
//! Tiles multiply unsigned bytes by signed ones. A factor of the other kind is shifted by 128, and what that adds to the
//! sums is taken off again before the epilogue sees them.

use std::ops::RangeInclusive;

use bytemuck::{cast_slice, cast_slice_mut};
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::bytes::{Bytes, limit_of_four};
use super::matrix::batch_item;
use super::panels::for_each_panel;
use super::{BatchAxis, Epilogue, Extras, Matrix, Patch, Term};
use pelton_simd::vectorized;

const SHIFT: u8 = 128;
const TERMS_PER_TASK: usize = 1 << 13;

/// A matrix of `u8`, or of the bits of `i8`.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub bytes: Matrix<'a, u8>,
    pub is_signed: bool,
}

/// A right factor as panels, followed by the sum of each of its columns, and by the number of bytes in each term.
pub fn pack(b: Factor) -> Result<Scratch<i32>, OutOfMemory> {
    b.bytes.assert_in_bounds();
    if limit_of_four().is_none_or(|limit| lies_within(b, limit)) { pack_as::<4>(b) } else { pack_as::<2>(b) }
}

fn lies_within(Factor { bytes: b, is_signed }: Factor, limit: RangeInclusive<i8>) -> bool {
    let (b, flip) = (if b.row_stride == 1 { b.transposed() } else { b }, if is_signed { 0 } else { SHIFT });
    let fits = |all: bool, &byte: &u8| all & limit.contains(&((byte ^ flip) as i8));
    (0..b.rows).map(|row| b.block(row..row + 1, 0..b.cols).data).all(|row| match b.col_stride {
        1 => row[..b.cols].iter().fold(true, fits),
        stride => (0..b.cols).map(|col| &row[col * stride]).fold(true, fits),
    })
}

fn pack_as<const N: usize>(Factor { bytes: b, is_signed }: Factor) -> Result<Scratch<i32>, OutOfMemory>
where
    Bytes<N>: Term,
{
    let (routines, depth) = (Bytes::<N>::routines(), b.rows.div_ceil(N));
    let len = routines.padded(b.cols).saturating_mul(depth);
    let mut packed = Scratch::<i32>::new(len.saturating_add(b.cols).saturating_add(1))?;
    packed[len + b.cols] = N as i32;
    let (panels, sums) = packed[..len + b.cols].split_at_mut(len);
    let (flip, shift) = if is_signed { (0, 0) } else { (SHIFT, i32::from(SHIFT)) };
    sums.fill(shift.wrapping_mul(b.rows as i32));
    let sums = DisjointSlice::new(sums);
    for_each_panel::<Bytes<N>>(cast_slice_mut(panels), [depth, b.cols], |cols, panel| {
        // SAFETY: each panel has its own columns.
        let (sums, b) = (unsafe { sums.slice(cols.clone()) }, b.block(0..b.rows, cols));
        vectorized(
            #[inline(always)]
            || pack_panel(b, flip, panel, sums),
        );
    });
    Ok(packed)
}

#[inline(always)]
fn pack_panel<const N: usize>(b: Matrix<u8>, flip: u8, panel: &mut [Bytes<N>], sums: &mut [i32]) {
    let (width, bits) = (panel.len() / b.rows.div_ceil(N), Bytes::<N>::BITS_EACH);
    panel.fill(Bytes(0));
    for row in 0..b.rows {
        let (terms, bytes) = (&mut panel[row / N * width..][..b.cols], &b.data[row * b.row_stride..]);
        let put = |((term, sum), byte): ((&mut Bytes<N>, &mut i32), u8)| {
            let value = i32::from((byte ^ flip) as i8);
            term.0 |= (value & ((1 << bits) - 1)) << (row % N * bits);
            *sum = sum.wrapping_add(value);
        };
        let places = terms.iter_mut().zip(&mut *sums);
        match b.col_stride {
            1 => places.zip(bytes.iter().copied()).for_each(put),
            stride => places.zip((0..b.cols).map(|col| bytes[col * stride])).for_each(put),
        }
    }
}

/// Writes `a b` for each item of the batch, in row-major order. A `packed` right factor comes from [`pack`] and serves
/// every item; the elements of `b` may then be absent.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply(
    [a, b]: [Factor; 2],
    batch: &[BatchAxis],
    packed: Option<&[i32]>,
    epilogue: Option<Epilogue>,
    out: &mut [i32],
) -> Result<(), OutOfMemory> {
    assert_eq!(a.bytes.cols, b.bytes.rows, "the inner sizes of a product differ");
    let (m, n) = (a.bytes.rows, b.bytes.cols);
    let mut latest: Option<(*const u8, Scratch<i32>)> = None;
    for (item, out) in out.chunks_mut((m * n).max(1)).enumerate() {
        let (left, right) = batch_item(a.bytes, b.bytes, batch, item);
        let address = right.data.as_ptr();
        let packed = match (packed, &latest) {
            (Some(packed), _) => packed,
            (None, Some((known, packed))) if *known == address => packed,
            (None, _) => &latest.insert((address, pack(Factor { bytes: right, ..b })?)).1,
        };
        let report = |patch: Patch| {
            if let Some(epilogue) = epilogue {
                epilogue(Patch { rows: item * m + patch.rows.start..item * m + patch.rows.end, ..patch });
            }
        };
        let (&bytes_per_term, packed) = packed.split_last().expect("it comes from `pack`");
        let multiply = if bytes_per_term == 4 { multiply_packed::<4> } else { multiply_packed::<2> };
        multiply(Factor { bytes: left, ..a }, b, packed, &report, out)?;
    }
    Ok(())
}

fn multiply_packed<const N: usize>(
    a: Factor,
    b: Factor,
    packed: &[i32],
    epilogue: Epilogue,
    out: &mut [i32],
) -> Result<(), OutOfMemory>
where
    Bytes<N>: Term,
{
    let (m, depth, n) = (a.bytes.rows, a.bytes.cols.div_ceil(N), b.bytes.cols);
    let (panels, col_sums) = packed.split_at(packed.len() - n);
    let copy;
    let terms = match in_place::<N>(a) {
        Some(terms) => terms,
        None => {
            copy = copied(a)?;
            Matrix::row_major(&copy, m, depth, depth)
        }
    };
    let row_sums = (!b.is_signed).then(|| row_sums(terms)).transpose()?;
    let finish = |patch: Patch| {
        for row in patch.rows.clone().filter(|_| a.is_signed || !b.is_signed) {
            let start = patch.start.cast::<i32>().wrapping_add((row - patch.rows.start) * n);
            // SAFETY: the patch is lent to us.
            let sums = unsafe { std::slice::from_raw_parts_mut(start, patch.cols.len()) };
            let of_row = row_sums.as_ref().map_or(0, |sums| sums[row]);
            for (sum, &of_col) in sums.iter_mut().zip(&col_sums[patch.cols.clone()]) {
                let missing = if a.is_signed { of_row.wrapping_sub(of_col) } else { of_row };
                *sum = sum.wrapping_add(missing.wrapping_mul(SHIFT.into()));
            }
        }
        epilogue(patch);
    };
    let extras = Extras { bias: None, packed: Some(cast_slice(panels)), epilogue: Some(&finish) };
    super::multiply(terms, Matrix::row_major(&[], depth, n, n), &[], extras, cast_slice_mut(out))
}

/// A left factor's own memory, if that consists of whole terms of unsigned bytes.
fn in_place<const N: usize>(Factor { bytes: a, is_signed }: Factor<'_>) -> Option<Matrix<'_, Bytes<N>>> {
    let is_whole = a.col_stride == 1 && a.cols.is_multiple_of(4) && (a.rows == 1 || a.row_stride.is_multiple_of(4));
    let data = bytemuck::try_cast_slice(&a.data[..a.data.len() / 4 * 4]).ok()?;
    (is_whole && !is_signed && N == 4).then(|| Matrix::row_major(data, a.rows, a.cols / 4, a.row_stride / 4))
}

fn copied<const N: usize>(Factor { bytes: a, is_signed }: Factor) -> Result<Scratch<Bytes<N>>, OutOfMemory> {
    let (depth, flip) = (a.cols.div_ceil(N), if is_signed { SHIFT } else { 0 });
    let mut terms = Scratch::<Bytes<N>>::new(a.rows.saturating_mul(depth))?;
    pool::for_each_chunk(&mut terms, TERMS_PER_TASK.next_multiple_of(depth.max(1)), |at, rows| {
        for (terms, row) in rows.chunks_mut(depth).zip(at / depth..) {
            let from = a.block(row..row + 1, 0..a.cols);
            match N {
                4 => copy_row::<u8>(from, flip, cast_slice_mut(terms)),
                _ => copy_row::<u16>(from, flip, cast_slice_mut(terms)),
            }
        }
    });
    Ok(terms)
}

fn copy_row<T: From<u8> + Clone>(from: Matrix<u8>, flip: u8, to: &mut [T]) {
    let (to, padding) = to.split_at_mut(from.cols);
    match from.col_stride {
        1 => to.iter_mut().zip(from.data).for_each(|(to, from)| *to = (from ^ flip).into()),
        stride => to.iter_mut().enumerate().for_each(|(col, to)| *to = (from.data[col * stride] ^ flip).into()),
    }
    padding.fill(0.into());
}

fn row_sums<const N: usize>(a: Matrix<Bytes<N>>) -> Result<Scratch<i32>, OutOfMemory> {
    let mut sums = Scratch::new(a.rows)?;
    pool::for_each_chunk(&mut sums, TERMS_PER_TASK / a.cols.max(1), |first, sums| {
        vectorized(
            #[inline(always)]
            || {
                for (sum, row) in sums.iter_mut().zip(first..) {
                    let bytes: &[u8] = cast_slice(&a.shifted(row * a.row_stride).data[..a.cols]);
                    *sum = bytes.iter().fold(0i32, |sum, &byte| sum.wrapping_add(byte.into()));
                }
            },
        );
    });
    Ok(sums)
}
