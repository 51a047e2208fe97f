//! Integer tiles, which multiply a panel's codes by a left factor that has been rounded to 8 bits.
//!
//! A shift and a mask take one code from each byte of a word. Those four codes make a *plane*, and a dot-product
//! instruction multiplies them by four numbers of the left factor. The integer sums of a *run* of terms, which lies
//! within one block, are exact. They are then scaled, and added up as floats.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};
use pelton_simd::{Isa, MulAdd, ROUNDER, Register, Vector, Widen, prefetch, vectorized};

use super::floats::PREFETCH_BYTES;
use super::panel::{Block, Panel, VECTORS, WORD_BITS, load};
use super::{BLOCK_STEP, Target, Weight};
use crate::arch::dot_kernels;
use crate::{Matrix, TASK_WORK};

/// The largest magnitude of a rounded number.
const LEVELS: f32 = 127.0;

/// A dot product of four unsigned codes and four signed bytes in each lane. No sum of a run may saturate.
pub(crate) trait ByteDot {
    type Vector: Widen;
    /// The most terms in a run.
    const RUN: usize = 256;
    /// What [`ByteDot::add`] subtracts from each code.
    const CENTER: f32 = 0.0;

    /// # Safety
    /// The processor has the instructions.
    unsafe fn add(sums: Self::Vector, codes: Self::Vector, bytes: Self::Vector) -> Self::Vector;

    /// Turns the sums of a run into one 32-bit integer in each lane.
    ///
    /// # Safety
    /// The processor has the instructions.
    #[inline(always)]
    unsafe fn total(sums: Self::Vector) -> Self::Vector {
        sums
    }
}

type Tiles = unsafe fn(&RoundedRows, Range<usize>, &Panel, Target);

/// The loops for quantized weights, compiled for one dot-product instruction.
pub struct Kernel {
    pub name: &'static str,
    pub isa: Isa,
    pub(crate) lanes: usize,
    /// For codes of 2, 4 and 8 bits: the most terms in a run, and the tiles.
    pub(crate) by_bits: [(usize, Tiles); 3],
}

/// `quantized_kernel!(name, isa, ["target features"], rows of a tile, dot for 2 and 4 bits, dot for 8 bits)` is a
/// constant [`Kernel`].
macro_rules! quantized_kernel {
    ($name:literal, $isa:expr, [$($features:literal)?], $rows:literal, $narrow:ty, $wide:ty) => {{
        use $crate::quantized::integers::{ByteDot, Kernel, RoundedRows, tiles};
        $(#[target_feature(enable = $features)])?
        unsafe fn compiled<D: ByteDot, const BITS: usize>(
            x: &RoundedRows,
            rows: std::ops::Range<usize>,
            panel: &$crate::quantized::Panel,
            target: $crate::quantized::Target,
        ) {
            // SAFETY: the caller makes the promises that the loop needs.
            unsafe { tiles::<D, BITS, $rows>(x, rows, panel, target) }
        }
        Kernel {
            name: $name,
            isa: $isa,
            lanes: <<$wide as ByteDot>::Vector as pelton_simd::Register>::LANES,
            by_bits: [
                (<$narrow>::RUN, compiled::<$narrow, 2>),
                (<$narrow>::RUN, compiled::<$narrow, 4>),
                (<$wide>::RUN, compiled::<$wide, 8>),
            ],
        }
    }};
}
pub(crate) use quantized_kernel;

impl Kernel {
    /// Every kernel that this processor can run, from the slowest to the fastest, whatever `PELTON_ISA` says.
    pub fn all() -> Vec<&'static Self> {
        dot_kernels().quantized
    }

    /// The fastest kernel within the current instruction set.
    pub fn fastest() -> &'static Self {
        static SELECTED: std::sync::OnceLock<&Kernel> = std::sync::OnceLock::new();
        SELECTED.get_or_init(|| Self::all().into_iter().rfind(|it| it.isa <= Isa::current()).expect("one is portable"))
    }

    fn for_bits(&self, bits: usize) -> (usize, Tiles) {
        self.by_bits[bits.ilog2() as usize - 1]
    }

    /// # Safety
    /// The rows were rounded for this kernel and the panel's weight. The panel has all inputs, and the target all rows.
    pub(super) unsafe fn multiply_panel(&self, x: &RoundedRows, rows: Range<usize>, panel: &Panel, target: Target) {
        // SAFETY: the caller makes the same promise, and only kernels that the processor runs are handed out.
        unsafe { self.for_bits(panel.weight.bits).1(x, rows, panel, target) }
    }
}

/// The left factor as signed bytes. Each row is its runs, and each run is its scale, the sum of its bytes as a float,
/// and then the bytes, in the order of the planes that they meet.
pub(crate) struct RoundedRows {
    words: Scratch<f32>,
    row_len: usize,
    /// The terms in a run.
    run: usize,
    runs: usize,
}

/// The words before the bytes of a run.
const HEADER: usize = 2;

impl RoundedRows {
    pub(super) fn new(kernel: &Kernel, x: Matrix<f32>, weight: &Weight) -> Result<Self, OutOfMemory> {
        let run = kernel.for_bits(weight.bits).0.min(1 << weight.block.trailing_zeros());
        let (runs, run_len) = (x.cols.div_ceil(run), HEADER + run / 4);
        let (row_len, mut words) = (runs * run_len, Scratch::new(x.rows * runs * run_len)?);
        let all = DisjointSlice::new(&mut words);
        pool::for_each_range(x.rows, TASK_WORK / 16 / x.cols, |rows| {
            for row in rows {
                // SAFETY: each task has its own rows.
                let to = unsafe { all.slice(row * row_len..(row + 1) * row_len) };
                let from = &x.data[row * x.row_stride..][..x.cols];
                match weight.bits {
                    2 => round_row::<4>(from, weight.block, run, to),
                    4 => round_row::<2>(from, weight.block, run, to),
                    _ => round_row::<1>(from, weight.block, run, to),
                }
            }
        });
        Ok(Self { words, row_len, run, runs })
    }
}

/// A word of codes has `PLANES` planes. A block with an infinity or a NaN gets the scale NaN.
fn round_row<const PLANES: usize>(row: &[f32], block: usize, run: usize, to: &mut [f32]) {
    vectorized(
        #[inline(always)]
        || {
            let mut runs = to.chunks_exact_mut(HEADER + run / 4);
            for numbers in row.chunks(block) {
                // The bits of a magnitude are in the order of its value, with NaN last.
                let largest = f32::from_bits(numbers.iter().fold(0, |most, x| x.abs().to_bits().max(most)));
                let inverse = (LEVELS / largest).min(f32::MAX);
                for (numbers, to) in numbers.chunks(run).zip(&mut runs) {
                    let (header, bytes) = to.split_at_mut(HEADER);
                    let (steps, rest) = numbers.as_chunks::<BLOCK_STEP>();
                    let (whole, after) = bytemuck::cast_slice_mut(bytes).split_at_mut(steps.len());
                    let mut sum = 0;
                    for (to, step) in whole.iter_mut().zip(steps) {
                        sum += round_step::<PLANES>(step, inverse, to);
                    }
                    if let Some(to) = after.first_mut() {
                        let mut step = [0.0; BLOCK_STEP];
                        step[..rest.len()].copy_from_slice(rest);
                        sum += round_step::<PLANES>(&step, inverse, to);
                        after[1..].fill([0; BLOCK_STEP]);
                    }
                    header.copy_from_slice(&[largest / LEVELS + largest * 0.0, sum as f32]);
                }
            }
        },
    );
}

/// Rounds the numbers of one step, and gives the sum of the results.
#[inline(always)]
fn round_step<const PLANES: usize>(numbers: &[f32; BLOCK_STEP], inverse: f32, to: &mut [i8; BLOCK_STEP]) -> i32 {
    let mut rounded = [0; BLOCK_STEP];
    for (rounded, x) in rounded.iter_mut().zip(numbers) {
        *rounded = (x * inverse + ROUNDER).to_bits() as i8;
    }
    for (at, to) in to.iter_mut().enumerate() {
        let (word, plane, byte) = (at / (4 * PLANES), at / 4 % PLANES, at % 4);
        *to = rounded[(4 * word + byte) * PLANES + plane];
    }
    rounded.iter().map(|&byte| i32::from(byte)).sum()
}

/// Computes the rows by tiles of `ROWS`, and the rest by smaller ones.
///
/// # Safety
/// As for [`Kernel::multiply_panel`], and the processor runs `D`.
#[inline(always)]
pub(crate) unsafe fn tiles<D: ByteDot, const BITS: usize, const ROWS: usize>(
    x: &RoundedRows,
    rows: Range<usize>,
    panel: &Panel,
    target: Target,
) {
    let mut done = 0;
    while done < rows.len() {
        let first = rows.start + done;
        // SAFETY: as the caller promises; each arm takes no more rows than are left.
        done += unsafe {
            match rows.len() - done {
                left if left >= ROWS => tile::<D, BITS, ROWS>(x, first, panel, target, done),
                2.. => tile::<D, BITS, 2>(x, first, panel, target, done),
                _ => tile::<D, BITS, 1>(x, first, panel, target, done),
            }
        };
    }
}

/// Each row's sums are added up in one order, so a row's result does not depend on the rows beside it.
#[inline(always)]
unsafe fn tile<D: ByteDot, const BITS: usize, const ROWS: usize>(
    x: &RoundedRows,
    first: usize,
    panel: &Panel,
    target: Target,
    target_row: usize,
) -> usize {
    let (planes, zero) = (8 / BITS, D::Vector::zero());
    let mask = D::Vector::from_bits(0x0101_0101 * ((1 << BITS) - 1));
    let (words_per_run, runs_per_block) = (x.run * BITS / WORD_BITS, panel.weight.block / x.run);
    let mut totals = [[zero; VECTORS]; ROWS];
    // SAFETY: as in `tiles`.
    unsafe {
        let (mut numbers, mut codes) = (x.words.as_ptr().add(first * x.row_len), panel.codes);
        let (mut block, mut runs_left) = (0, runs_per_block);
        for _ in 0..x.runs {
            let (header, mut sums) = (numbers, [[zero; VECTORS]; ROWS]);
            numbers = numbers.add(HEADER);
            for _ in 0..words_per_run {
                let words = load::<D::Vector>(codes, 0);
                prefetch::<1>(codes.wrapping_byte_add(PREFETCH_BYTES));
                for plane in 0..planes {
                    let shift = (plane * BITS) as i32;
                    let plane = [words[0].shift_right(shift) & mask, words[1].shift_right(shift) & mask];
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let bytes = D::Vector::splat(*numbers.add(row * x.row_len));
                        *sums = [D::add(sums[0], plane[0], bytes), D::add(sums[1], plane[1], bytes)];
                    }
                    numbers = numbers.add(1);
                }
                codes = codes.add(VECTORS * D::Vector::LANES);
            }
            let Block { zeros, scales, .. } = panel.block::<D::Vector, BITS>(block);
            for (row, (totals, sums)) in totals.iter_mut().zip(sums).enumerate() {
                let [scale, sum] = *header.add(row * x.row_len).cast::<[f32; HEADER]>();
                for vector in 0..VECTORS {
                    let shift = D::Vector::splat(D::CENTER) - zeros[vector];
                    let exact = shift.mul_add(D::Vector::splat(sum), D::total(sums[vector]).to_floats());
                    totals[vector] = (exact * D::Vector::splat(scale)).mul_add(scales[vector], totals[vector]);
                }
            }
            runs_left -= 1;
            if runs_left == 0 {
                (block, runs_left) = (block + 1, runs_per_block);
            }
        }
        for (row, totals) in totals.into_iter().enumerate() {
            target.store(target_row + row, totals);
        }
    }
    ROWS
}
