//! The loops that decode a panel's codes to `f32`: into memory, or in the registers of a tile.

use std::ops::Range;

use pelton_simd::{Isa, Widen, dispatch, match_isa, prefetch};

use super::panel::{Block, Panel, VECTORS, WORD_BITS, field, load};
use super::{BLOCK_STEP, Decoding, Target};
use crate::Matrix;

/// So many bytes before a panel's codes are needed, they are asked for.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// Calls a function that is generic over the vector, the bits and whether there is a table, in the form for a panel.
macro_rules! specialized {
    ($isa:expr, $panel:expr, $function:ident $arguments:tt) => {
        match ($panel.weight.bits, $panel.weight.decoding) {
            (_, Decoding::Table(_)) => match_isa!($isa, dispatch, V, $function::<V, 4, true> $arguments),
            (2, _) => match_isa!($isa, dispatch, V, $function::<V, 2, false> $arguments),
            (4, _) => match_isa!($isa, dispatch, V, $function::<V, 4, false> $arguments),
            _ => match_isa!($isa, dispatch, V, $function::<V, 8, false> $arguments),
        }
    };
}

/// Writes the weights of some inputs as rows that are `stride` apart, up to a whole number of steps.
///
/// # Safety
/// The processor runs `isa`, for which the panel was made. It has those inputs, which begin at a step, and `to` has room.
#[allow(unused_unsafe, reason = "`dispatch!` has a block of its own")]
pub(super) unsafe fn decode(isa: Isa, panel: &Panel, inputs: Range<usize>, to: *mut f32, stride: usize) {
    let inputs = inputs.start..inputs.end.next_multiple_of(BLOCK_STEP);
    // SAFETY: the caller makes the same promise.
    unsafe { specialized!(isa, panel, decode_with(panel, inputs, to, stride)) }
}

#[inline(always)]
unsafe fn decode_with<V: Widen, const BITS: usize, const TABLE: bool>(
    panel: &Panel,
    inputs: Range<usize>,
    to: *mut f32,
    stride: usize,
) {
    // SAFETY: as in `decode`.
    unsafe {
        for_each_input::<V, BITS, TABLE>(
            panel,
            inputs.clone(),
            #[inline(always)]
            |input, [first, second]| {
                let row = to.add((input - inputs.start) * stride);
                first.write_all(row);
                second.write_all(row.add(V::LANES));
            },
        );
    }
}

/// Multiplies a few rows by a panel.
///
/// # Safety
/// The processor runs `isa`, for which the panel was made. It has an input for each column of `x`, whose rows are
/// contiguous and consist of whole steps. The target has as many rows.
#[allow(unused_unsafe, reason = "`dispatch!` has a block of its own")]
pub(super) unsafe fn multiply_panel(isa: Isa, x: Matrix<f32>, panel: &Panel, target: Target) {
    // SAFETY: the caller makes the same promise.
    unsafe { specialized!(isa, panel, tiles(x, panel, target)) }
}

#[inline(always)]
unsafe fn tiles<V: Widen, const BITS: usize, const TABLE: bool>(x: Matrix<f32>, panel: &Panel, target: Target) {
    let mut first = 0;
    while first < x.rows {
        // SAFETY: as in `multiply_panel`; each arm takes no more rows than are left.
        first += unsafe {
            match x.rows - first {
                4.. => tile::<V, BITS, TABLE, 4>(x, first, panel, target),
                2.. => tile::<V, BITS, TABLE, 2>(x, first, panel, target),
                _ => tile::<V, BITS, TABLE, 1>(x, first, panel, target),
            }
        };
    }
}

#[inline(always)]
unsafe fn tile<V: Widen, const BITS: usize, const TABLE: bool, const ROWS: usize>(
    x: Matrix<f32>,
    first: usize,
    panel: &Panel,
    target: Target,
) -> usize {
    let (mut sums, rows) = ([[V::zero(); VECTORS]; ROWS], x.data[first * x.row_stride..].as_ptr());
    // SAFETY: as in `multiply_panel`.
    unsafe {
        for_each_input::<V, BITS, TABLE>(
            panel,
            0..x.cols,
            #[inline(always)]
            |input, weights| {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let factor = V::splat(*rows.add(row * x.row_stride + input));
                    *sums = [factor.mul_add(weights[0], sums[0]), factor.mul_add(weights[1], sums[1])];
                }
            },
        );
        for (row, sums) in sums.into_iter().enumerate() {
            target.store(first + row, sums);
        }
    }
    ROWS
}

/// Shows `visit` the weights of each input in turn. The inputs are whole steps.
#[inline(always)]
unsafe fn for_each_input<V: Widen, const BITS: usize, const TABLE: bool>(
    panel: &Panel,
    inputs: Range<usize>,
    mut visit: impl FnMut(usize, [V; VECTORS]),
) {
    let (len, per_word) = (panel.weight.block, WORD_BITS / BITS);
    let table = if let Decoding::Table(table) = panel.weight.decoding { table } else { &[0.0; 16] };
    for block in inputs.start / len..inputs.end.div_ceil(len) {
        // SAFETY: the caller vouches for the inputs, and so for their blocks.
        let Block { zeros, scales, offsets } = unsafe { panel.block::<V, BITS>(block) };
        for index in inputs.start.max(block * len) / per_word..inputs.end.min((block + 1) * len) / per_word {
            // SAFETY: as above.
            let words = unsafe { load::<V>(panel.codes, index) };
            prefetch::<1>(panel.codes.wrapping_add(index * VECTORS * V::LANES).wrapping_byte_add(PREFETCH_BYTES));
            for position in 0..per_word {
                let mut weights = words;
                for (vector, weight) in weights.iter_mut().enumerate() {
                    let code = field::<V, BITS>(*weight, position);
                    let level = if TABLE { code.look_up(table) } else { code.to_floats() - zeros[vector] };
                    *weight = level.mul_add(scales[vector], offsets[vector]);
                }
                visit(index * per_word + position, weights);
            }
        }
    }
}
