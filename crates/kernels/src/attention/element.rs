//! The two types that attention multiplies in: float32, and pairs of bfloat16. Scores and sums are float32 in both.
//!
//! The operands hold their pairs along the width, which suits the products that sum over the width. The other products
//! sum over positions, and their factors are paired anew, a tile at a time.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use pelton_gemm::formats::Pair;
use pelton_gemm::{Matrix, Term};
use pelton_simd::{ROUNDER, Vector, dispatch, for_lanes};

use super::head::{LONGEST_TILE, pack, padded};
use crate::bfloat16;
use crate::math::lanes::{EXP_NORMAL, exp_above, polynomial};

/// One or two neighbours along the width of an operand or a result.
pub trait Element: Term<Lhs = Self, Sum = f32> {
    const NUMBERS: usize;

    /// An operand as the right factor of a product that sums over its rows. If it `is_reused`, it is worth aligning.
    fn summed_over_rows<'a>(operand: Matrix<'a, Self>, is_reused: bool, room: &'a mut [f32]) -> Matrix<'a, Self>;
    /// Weights, or their gradients, as a left factor.
    fn left<'a>(weights: Matrix<'a, f32>, room: &'a mut [f32]) -> Matrix<'a, Self>;
    /// Their transpose as a left factor.
    fn left_transposed<'a>(weights: Matrix<'a, f32>, room: &'a mut [f32]) -> Matrix<'a, Self>;
    /// Fills the rows of a result from sums that lie in padded rows.
    fn store_rows<'r>(sums: &[f32], rows: impl Iterator<Item = &'r mut [Self]>);
    /// The dot product of the first `len` elements of two rows.
    fn dot<V: Vector>(a: &[Self], b: &[Self], len: usize) -> f32;
    /// `e^x` for `x` up to zero, as accurately as a weight needs it.
    fn exp<V: Vector>(x: V) -> V;

    /// The room for a copy of so many numbers, which only pairs need.
    fn room(numbers: usize) -> usize {
        if Self::NUMBERS == 1 { 0 } else { numbers.div_ceil(Self::NUMBERS) }
    }
}

impl Element for f32 {
    const NUMBERS: usize = 1;

    fn summed_over_rows<'a>(operand: Matrix<'a, f32>, is_reused: bool, room: &'a mut [f32]) -> Matrix<'a, f32> {
        if is_reused { pack(operand, room) } else { operand }
    }

    fn left<'a>(weights: Matrix<'a, f32>, _: &'a mut [f32]) -> Matrix<'a, f32> {
        weights
    }

    fn left_transposed<'a>(weights: Matrix<'a, f32>, _: &'a mut [f32]) -> Matrix<'a, f32> {
        weights.transposed()
    }

    fn store_rows<'r>(sums: &[f32], rows: impl Iterator<Item = &'r mut [f32]>) {
        dispatch!(|V| for (place, to) in rows.enumerate() {
            let from = &sums[place * padded(to.len())..];
            for_lanes!(V, 0..to.len(), |at| at.store(to, at.load(from)));
        });
    }

    #[inline(always)]
    fn dot<V: Vector>(a: &[f32], b: &[f32], len: usize) -> f32 {
        let mut dot = V::zero();
        for_lanes!(V, 0..len, |at| dot = at.load(a).mul_add(at.load(b), dot));
        dot.sum()
    }

    #[inline(always)]
    fn exp<V: Vector>(x: V) -> V {
        exp_above(x, EXP_NORMAL)
    }
}

impl Element for Pair {
    const NUMBERS: usize = 2;

    fn summed_over_rows<'a>(operand: Matrix<'a, Pair>, _: bool, room: &'a mut [f32]) -> Matrix<'a, Pair> {
        let (room, cols) = (cast_slice_mut::<_, Pair>(room), 2 * operand.cols);
        let (rows, stride) = (operand.rows.div_ceil(2), padded(cols));
        dispatch!(|V| for row in 0..if cols == 0 { 0 } else { rows } {
            let second = if 2 * row + 1 < operand.rows { Some(cast_slice(row_of(operand, 2 * row + 1))) } else { None };
            bfloat16::into_pairs::<V>(
                cast_slice(row_of(operand, 2 * row)),
                second,
                &mut room[row * stride..][..stride],
            );
        });
        Matrix::row_major(room, rows, cols, stride)
    }

    fn left<'a>(weights: Matrix<'a, f32>, room: &'a mut [f32]) -> Matrix<'a, Pair> {
        let (numbers, stride) = (cast_slice_mut::<_, bf16>(room), weights.row_stride);
        bfloat16::narrow_rows(numbers.chunks_exact_mut(stride).take(weights.rows).enumerate().map(|(row, to)| {
            if !weights.cols.is_multiple_of(2) {
                to[weights.cols] = bf16::ZERO;
            }
            (row_of(weights, row), &mut to[..weights.cols])
        }));
        Matrix::row_major(cast_slice(room), weights.rows, weights.cols.div_ceil(2), stride / 2)
    }

    fn left_transposed<'a>(weights: Matrix<'a, f32>, room: &'a mut [f32]) -> Matrix<'a, Pair> {
        const ZEROS: &[f32] = &[0.0; LONGEST_TILE];
        let (room, rows, stride) = (cast_slice_mut::<_, Pair>(room), weights.rows.div_ceil(2), padded(weights.cols));
        bfloat16::narrow_into_pairs(room.chunks_exact_mut(stride).take(rows).enumerate().map(|(row, to)| {
            let second = if 2 * row + 1 < weights.rows { row_of(weights, 2 * row + 1) } else { ZEROS };
            ([row_of(weights, 2 * row), second], to)
        }));
        Matrix::row_major(room, rows, weights.cols, stride).transposed()
    }

    fn store_rows<'r>(sums: &[f32], rows: impl Iterator<Item = &'r mut [Pair]>) {
        let rows = rows.map(cast_slice_mut::<_, bf16>).enumerate();
        bfloat16::narrow_rows(rows.map(|(place, to)| (&sums[place * padded(to.len())..][..to.len()], to)));
    }

    #[inline(always)]
    fn dot<V: Vector>(a: &[Pair], b: &[Pair], len: usize) -> f32 {
        let (mut dot, high) = (V::zero(), V::from_bits(0xffff_0000));
        for_lanes!(V, 0..len, |at| {
            let (a, b) = (at.load(cast_slice(a)), at.load(cast_slice(b)));
            dot = (a & high).mul_add(b & high, a.shift_left(16).mul_add(b.shift_left(16), dot));
        });
        dot.sum()
    }

    #[inline(always)]
    fn exp<V: Vector>(x: V) -> V {
        /// `2^r` for `|r|` up to a half, within a relative 1.1e-4.
        const NEAR_ZERO: [f32; 4] = [1.0, 0.693_282_9, 0.242_210_96, 0.055_008_93];
        /// Two to this power rounds to zero.
        const VANISHING: f32 = -160.0;
        let power = V::splat(VANISHING).max(x * V::splat(LOG2_E));
        let whole = (power + V::splat(ROUNDER)) - V::splat(ROUNDER);
        polynomial(power - whole, NEAR_ZERO).times_two_to(whole)
    }
}

#[inline(always)]
fn row_of<T>(matrix: Matrix<'_, T>, row: usize) -> &[T] {
    &matrix.data[row * matrix.row_stride..][..matrix.cols]
}
