//! Products of 8-bit integers, with int32 sums that wrap.
//!
//! Tiles multiply unsigned bytes by signed ones. A factor of the other kind is shifted by 128, and what that adds to the
//! sums is taken off again before the epilogue sees them.

use std::num::Wrapping;
use std::ops::RangeInclusive;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};
use pelton_simd::vectorized;

use crate::formats::Group;
use crate::matrix::batch_item;
use crate::{BatchAxis, Epilogue, Error, Extras, Matrix, PackedWeight, Patch, Term, WeightFormat};

const SHIFT: u8 = 128;
/// The weights for which a kernel that saturates is still exact. Models are often quantized to suit such kernels.
pub const SEVEN_BITS: RangeInclusive<i8> = -64..=64;
const TERMS_PER_TASK: usize = 1 << 13;

/// A matrix of `u8`, or of the bits of `i8`.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub bytes: Matrix<'a, u8>,
    pub is_signed: bool,
}

/// A packed right factor.
pub struct Packed {
    weight: PackedWeight,
    /// The sum of each column, which undoes the shift of a signed left factor.
    col_sums: Scratch<i32>,
    is_signed: bool,
}

impl Packed {
    pub fn bytes(&self) -> usize {
        self.weight.bytes() + size_of_val(&*self.col_sums)
    }
}

/// Packs a right factor with four integers in each term, or with two if the kernel for four would saturate on it.
pub fn pack(b: Factor) -> Result<Packed, OutOfMemory> {
    b.bytes.assert_in_bounds();
    let is_exact = !Group::<i8, 4>::kernel().saturates || lies_within(b, SEVEN_BITS);
    if is_exact { pack_as::<Group<i8, 4>, 4>(b) } else { pack_as::<Group<i16, 2>, 2>(b) }
}

fn lies_within(Factor { bytes: b, is_signed }: Factor, limit: RangeInclusive<i8>) -> bool {
    let (b, flip) = (if b.row_stride == 1 { b.transposed() } else { b }, if is_signed { 0 } else { SHIFT });
    let fits = |all: bool, &byte: &u8| all & limit.contains(&((byte ^ flip) as i8));
    (0..b.rows).map(|row| b.block(row..row + 1, 0..b.cols).data).all(|row| match b.col_stride {
        1 => row[..b.cols].iter().fold(true, fits),
        stride => (0..b.cols).map(|col| &row[col * stride]).fold(true, fits),
    })
}

/// The term `T` holds `N` integers.
fn pack_as<T: Term, const N: usize>(Factor { bytes: b, is_signed }: Factor) -> Result<Packed, OutOfMemory> {
    let (flip, shift) = if is_signed { (0, 0) } else { (SHIFT, i32::from(SHIFT)) };
    let mut col_sums = Scratch::new(b.cols)?;
    col_sums.fill(shift.wrapping_mul(b.rows as i32));
    let sums = DisjointSlice::new(&mut col_sums);
    let weight = PackedWeight::from_panels::<T>(T::kernel(), [b.rows.div_ceil(N), b.cols], |cols, panel| {
        // SAFETY: each panel has its own columns.
        let (sums, b) = (unsafe { sums.slice(cols.clone()) }, b.block(0..b.rows, cols));
        vectorized(
            #[inline(always)]
            || pack_panel::<N>(b, flip, cast_slice_mut(panel), sums),
        );
    })?;
    Ok(Packed { weight, col_sums, is_signed })
}

/// Packs one panel, with `flip` applied to each byte's bits, and adds its columns to `sums`.
#[inline(always)]
fn pack_panel<const N: usize>(b: Matrix<u8>, flip: u8, panel: &mut [i32], sums: &mut [i32]) {
    let (width, bits) = (panel.len() / b.rows.div_ceil(N), 32 / N);
    panel.fill(0);
    for row in 0..b.rows {
        let (terms, bytes) = (&mut panel[row / N * width..][..b.cols], &b.data[row * b.row_stride..]);
        let put = |((term, sum), byte): ((&mut i32, &mut i32), u8)| {
            let value = i32::from((byte ^ flip) as i8);
            *term |= (value & ((1 << bits) - 1)) << (row % N * bits);
            *sum = sum.wrapping_add(value);
        };
        let places = terms.iter_mut().zip(&mut *sums);
        match b.col_stride {
            1 => places.zip(bytes.iter().copied()).for_each(put),
            stride => places.zip((0..b.cols).map(|col| bytes[col * stride])).for_each(put),
        }
    }
}

/// Writes `a b + bias` for each item of the batch, in row-major order. A `packed` right factor comes from [`pack`] and serves
/// every item; the elements and the sign of `b` are then not read. Without `out`, only the epilogue sees the sums.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply(
    [a, b]: [Factor; 2],
    batch: &[BatchAxis],
    Extras { bias, packed, epilogue }: Extras<i32, &Packed>,
    mut out: Option<&mut [i32]>,
) -> Result<(), Error> {
    assert_eq!(a.bytes.cols, b.bytes.rows, "the inner sizes of a product differ");
    let (m, n) = (a.bytes.rows, b.bytes.cols);
    let mut latest: Option<(*const u8, Packed)> = None;
    let items = if m * n == 0 { 0 } else { batch.iter().map(|axis| axis.size).product() };
    for item in 0..items {
        let out = out.as_mut().map(|out| &mut out[item * m * n..][..m * n]);
        let (left, right) = batch_item(a.bytes, b.bytes, batch, item);
        let address = right.data.as_ptr();
        let packed = match (packed, &latest) {
            (Some(packed), _) => packed,
            (None, Some((known, packed))) if *known == address => packed,
            (None, _) => &latest.insert((address, pack(Factor { bytes: right, ..b })?)).1,
        };
        let report = |patch: Patch| {
            if let Some(epilogue) = epilogue {
                epilogue(patch.moved(item * m, 0));
            }
        };
        let has_four = packed.weight.format() == Group::<i8, 4>::NAME;
        let multiply = if has_four { multiply_packed::<Group<i8, 4>, 4> } else { multiply_packed::<Group<i16, 2>, 2> };
        multiply(Factor { bytes: left, ..a }, packed, (n, bias), &report, out)?;
    }
    Ok(())
}

/// Computes one product of `n` columns.
fn multiply_packed<T: Term<Sum = Wrapping<i32>>, const N: usize>(
    a: Factor,
    b: &Packed,
    (n, bias): (usize, Option<&[i32]>),
    epilogue: Epilogue,
    out: Option<&mut [i32]>,
) -> Result<(), Error> {
    let (m, depth) = (a.bytes.rows, a.bytes.cols.div_ceil(N));
    let panels = b.weight.panels::<T>(T::kernel(), [depth, n])?;
    let copy;
    let terms = match in_place::<T::Lhs, N>(a) {
        Some(terms) => terms,
        None => {
            copy = copied::<T::Lhs, N>(a)?;
            Matrix::row_major(&copy, m, depth, depth)
        }
    };
    let row_sums = (!b.is_signed).then(|| row_sums(terms)).transpose()?;
    let finish = |patch: Patch| {
        for row in patch.rows.clone().filter(|_| a.is_signed || !b.is_signed) {
            let start = patch.start.cast::<i32>().wrapping_add((row - patch.rows.start) * patch.stride);
            // SAFETY: the patch is lent to us.
            let sums = unsafe { std::slice::from_raw_parts_mut(start, patch.cols.len()) };
            let of_row = row_sums.as_ref().map_or(0, |sums| sums[row]);
            for (sum, &of_col) in sums.iter_mut().zip(&b.col_sums[patch.cols.clone()]) {
                let missing = if a.is_signed { of_row.wrapping_sub(of_col) } else { of_row };
                *sum = sum.wrapping_add(missing.wrapping_mul(SHIFT.into()));
            }
        }
        epilogue(patch);
    };
    let extras = Extras { bias: bias.map(cast_slice), packed: Some(panels), epilogue: Some(&finish) };
    Ok(super::multiply::<T>(terms, Matrix::row_major(&[], depth, n, n), &[], extras, out.map(cast_slice_mut))?)
}

/// A left factor's own memory, if that consists of whole terms of unsigned bytes.
fn in_place<L: Pod, const N: usize>(Factor { bytes: a, is_signed }: Factor<'_>) -> Option<Matrix<'_, L>> {
    let is_whole = a.col_stride == 1 && a.cols.is_multiple_of(4) && (a.rows == 1 || a.row_stride.is_multiple_of(4));
    let data = bytemuck::try_cast_slice(&a.data[..a.data.len() / 4 * 4]).ok()?;
    (is_whole && !is_signed && N == 4).then(|| Matrix::row_major(data, a.rows, a.cols / 4, a.row_stride / 4))
}

/// Copies a left factor into terms of `N` unsigned integers.
fn copied<L: Pod + Send, const N: usize>(Factor { bytes: a, is_signed }: Factor) -> Result<Scratch<L>, OutOfMemory> {
    let (depth, flip) = (a.cols.div_ceil(N), if is_signed { SHIFT } else { 0 });
    let mut terms = Scratch::<L>::new(a.rows.saturating_mul(depth))?;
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

/// The sum of each row of a left factor, which undoes the shift of an unsigned right factor.
fn row_sums<L: Pod + Sync>(a: Matrix<L>) -> Result<Scratch<i32>, OutOfMemory> {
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
