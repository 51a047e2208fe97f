//! The innermost loops, which hold a tile of the result in registers.

use pelton_simd::{Register, Shuffle, prefetch};

use super::arithmetic::Arithmetic;
use super::hint::{CACHE_LINE, opaque};
use crate::{Lhs, Requantizer, Start, Sum, WeightFormat};

/// Some rows of `C = start + A B`, where `B` is a panel of a few vectors' width.
///
/// `A` is addressed through tables, so that it can be a strided matrix or the windows of a convolution. The summed
/// index walks `runs` of equal length, and element `i` of run `j` in row `r` is `a[a_rows[r] + runs[j] + i * a_step]`.
#[derive(Clone, Copy)]
pub struct Strip<'a, F: WeightFormat> {
    pub a: *const Lhs<F>,
    pub a_rows: &'a [usize],
    pub runs: &'a [usize],
    pub run_len: usize,
    pub a_step: usize,
    /// The panel. Its rows are `b_step` apart, and readable to the end of their last vector.
    pub b: *const F,
    /// Where each run begins in `B`. If this is empty, each continues from the one before.
    pub b_runs: &'a [usize],
    pub b_step: usize,
    pub c: *mut Sum<F>,
    /// Where each row of the result begins, counted from `c`.
    pub c_rows: &'a [usize],
    pub cols: usize,
    pub start: Start<'a, Sum<F>>,
    /// With this, the result is bytes, at `c`, and `c_rows` count those. The sums must start from a bias.
    pub requantizer: Option<Requantizer<'a>>,
}

/// What a tile may assume about a strip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StripLayout {
    General,
    /// The `a_rows` count up by one, which saves a register for each.
    Adjacent,
    /// Each step takes a piece (128 bits) of consecutive terms from `A`, and `B` holds such a piece for each column.
    /// So a result of at most one vector's width still uses each load from `A` several times.
    Narrow,
    /// One row of `A` meets several panels. `a_rows` tells where each begins in `B`, and `c_rows` where its sums go.
    Abreast,
}

/// Computes `ROWS` rows of the strip from `first` on, with `VECTORS` vectors in each row of `B`. On the way it
/// prefetches from `upcoming` on.
///
/// # Safety
/// The processor runs `A`, the strip has that width and [`StripLayout`], the rows exist, and all addresses are valid.
#[inline(always)]
pub(crate) unsafe fn product<A: Arithmetic, const ROWS: usize, const VECTORS: usize, const LAYOUT: usize>(
    strip: &Strip<A::Rhs>,
    first: usize,
    (mut upcoming, upcoming_step): (*const u8, usize),
) {
    let (adjacent, narrow) = (LAYOUT == StripLayout::Adjacent as usize, LAYOUT == StripLayout::Narrow as usize);
    // SAFETY: the caller makes the same promise.
    unsafe {
        let a_rows = *strip.a_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        let c_rows = &*strip.c_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        let requantizes = A::REQUANTIZES && strip.requantizer.is_some();
        for &row in if requantizes { &[][..] } else { c_rows } {
            for vector in 0..if narrow { 1 } else { VECTORS } {
                prefetch::<1>(strip.c.add(row + vector * A::Register::LANES));
            }
        }
        let mut sums = [[A::Register::zero(); VECTORS]; ROWS];
        let mut b = strip.b;
        // A step of 256-bit vectors is short, so counting it and prefetching take slots from the arithmetic. Unrolled, it
        // prefetches at every other step, which must not skip a cache line.
        let is_unrolled = size_of::<A::Register>() == 32 && ROWS * VECTORS >= 12 && 2 * upcoming_step <= CACHE_LINE;
        for (index, &run) in strip.runs.iter().enumerate() {
            let mut a = strip.a.add(if adjacent { run + a_rows[0] } else { run });
            b = strip.b_runs.get(index).map_or(b, |&run| strip.b.add(run));
            let (rounds, rest) = if is_unrolled { (strip.run_len / 4, strip.run_len % 4) } else { (0, strip.run_len) };
            for _ in 0..rounds {
                for _ in 0..2 {
                    step::<A, ROWS, VECTORS, LAYOUT>(strip, &a_rows, &mut a, &mut b, &mut sums);
                    step::<A, ROWS, VECTORS, LAYOUT>(strip, &a_rows, &mut a, &mut b, &mut sums);
                    prefetch::<2>(upcoming);
                    upcoming = upcoming.wrapping_add(2 * upcoming_step);
                }
            }
            for _ in 0..rest {
                step::<A, ROWS, VECTORS, LAYOUT>(strip, &a_rows, &mut a, &mut b, &mut sums);
                prefetch::<2>(upcoming);
                upcoming = upcoming.wrapping_add(upcoming_step);
            }
        }
        if narrow {
            let mut totals = [[A::Register::zero()]; ROWS];
            for ([total], sums) in totals.iter_mut().zip(sums) {
                *total = sum_pieces(sums);
            }
            finish(totals, strip.c, c_rows, strip.cols, strip.start);
        } else if requantizes && strip.cols == VECTORS * A::Register::LANES {
            finish_as_bytes::<A, ROWS, VECTORS>(sums, strip, c_rows, [0, A::Register::LANES]);
        } else if requantizes {
            finish_as_bytes::<A, ROWS, VECTORS>(sums, strip, c_rows, [0, strip.cols % A::Register::LANES]);
        } else if strip.cols == VECTORS * A::Register::LANES {
            finish(sums, strip.c, c_rows, A::Register::LANES, strip.start);
        } else {
            finish(sums, strip.c, c_rows, strip.cols % A::Register::LANES, strip.start);
        }
    }
}

/// Adds the next term to each sum, and moves `a` and `b` past it.
#[inline(always)]
unsafe fn step<A: Arithmetic, const ROWS: usize, const VECTORS: usize, const LAYOUT: usize>(
    strip: &Strip<A::Rhs>,
    a_rows: &[usize; ROWS],
    a: &mut *const Lhs<A::Rhs>,
    b: &mut *const A::Rhs,
    sums: &mut [[A::Register; VECTORS]; ROWS],
) {
    const STEPS_AHEAD: usize = 12;
    let (adjacent, narrow) = (LAYOUT == StripLayout::Adjacent as usize, LAYOUT == StripLayout::Narrow as usize);
    let abreast = LAYOUT == StripLayout::Abreast as usize;
    // SAFETY: as in `product`.
    unsafe {
        let mut b_row = [A::Register::zero(); VECTORS];
        for (row, sums) in sums.iter_mut().enumerate() {
            let (in_a, in_b) = if abreast { (0, a_rows[row]) } else { (if adjacent { row } else { a_rows[row] }, 0) };
            if row == 0 || abreast {
                for (vector, value) in b_row.iter_mut().enumerate() {
                    *value = A::read_all(b.add(in_b + vector * A::Register::LANES));
                }
            }
            let a = a.add(in_a).cast::<Sum<A::Rhs>>();
            let a = if narrow { A::Register::splat_piece(a) } else { A::Register::splat(*a) };
            for (sum, b) in sums.iter_mut().zip(b_row) {
                *sum = A::mul_add(a, b, *sum);
            }
        }
    }
    if adjacent && VECTORS >= 2 && ROWS * VECTORS >= 16 {
        // Each step reads another cache line of `A`, too far from the last for the hardware prefetcher to foresee.
        // Smaller tiles do without, since they are limited by their loads already.
        prefetch::<1>(a.wrapping_add(STEPS_AHEAD.wrapping_mul(strip.a_step)).wrapping_add(ROWS - 1));
        prefetch::<2>(a.wrapping_add(2 * A::Register::LANES));
    }
    *a = opaque(a.wrapping_add(strip.a_step));
    *b = opaque(b.wrapping_add(strip.b_step));
}

/// Adds up the lanes of each piece of each vector, and gives those totals in order.
#[inline(always)]
fn sum_pieces<V: Shuffle, const VECTORS: usize>(vectors: [V; VECTORS]) -> V {
    let mut sums = [V::zero(); 4];
    sums[..VECTORS].copy_from_slice(&vectors);
    for round in (0..V::PIECE_LANES.ilog2()).rev() {
        for pair in 0..1 << round {
            let [low, high] = sums[pair].interleave(sums[pair + (1 << round)]);
            sums[pair] = low + high;
        }
    }
    sums[0].transpose_pieces()
}

/// Stores `start + sums`. Only `last_lanes` lanes of each row's last vector exist.
#[inline(always)]
unsafe fn finish<V: Shuffle, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    c: *mut V::Element,
    c_rows: &[usize; ROWS],
    last_lanes: usize,
    start: Start<V::Element>,
) {
    // SAFETY: the caller vouches for `V` and for these lanes of the output and the bias.
    unsafe {
        let c_rows = *c_rows;
        for vector in 0..VECTORS {
            let lanes = if vector + 1 == VECTORS { last_lanes } else { V::LANES };
            let c = c.add(vector * V::LANES);
            match start {
                Start::Zero => {}
                Start::Bias(bias) => {
                    let bias: V = load(bias.as_ptr().add(vector * V::LANES), lanes);
                    for sums in &mut sums {
                        sums[vector] = sums[vector] + bias;
                    }
                }
                Start::Output => {
                    for (sums, row) in sums.iter_mut().zip(c_rows) {
                        sums[vector] = sums[vector] + load(c.add(row), lanes);
                    }
                }
            }
        }
        for (sums, row) in sums.into_iter().zip(c_rows) {
            for (vector, sum) in sums.into_iter().enumerate() {
                if vector + 1 < VECTORS || last_lanes == V::LANES {
                    sum.write_all(c.add(row + vector * V::LANES));
                } else {
                    sum.write(c.add(row + vector * V::LANES), last_lanes);
                }
            }
        }
    }
}

/// As [`finish`], through the strip's requantizer, for its columns from `col` on.
#[inline(always)]
unsafe fn finish_as_bytes<A: Arithmetic, const ROWS: usize, const VECTORS: usize>(
    sums: [[A::Register; VECTORS]; ROWS],
    strip: &Strip<A::Rhs>,
    c_rows: &[usize; ROWS],
    [col, last_lanes]: [usize; 2],
) {
    let (Some(requantizer), Start::Bias(bias)) = (strip.requantizer, strip.start) else {
        unreachable!("a strip that is requantized starts from a bias")
    };
    let (c, c_rows) = (strip.c.cast::<u8>(), *c_rows);
    // Indices keep the sums in registers, where iterators would not.
    #[allow(clippy::needless_range_loop)]
    for vector in 0..VECTORS {
        let (col, lanes) =
            (col + vector * A::Register::LANES, if vector + 1 == VECTORS { last_lanes } else { A::Register::LANES });
        // SAFETY: the caller vouches for `A`, and for these lanes of the output, the bias and the factors.
        unsafe {
            let bias: A::Register = load(bias.as_ptr().add(col), lanes);
            for row in 0..ROWS {
                A::requantize(&requantizer, sums[row][vector] + bias, [col, lanes], c.add(c_rows[row] + col));
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Shuffle>(from: *const V::Element, lanes: usize) -> V {
    // SAFETY: the caller vouches for `V` and for the lanes.
    unsafe { if lanes == V::LANES { V::read_all(from) } else { V::read(from, lanes) } }
}

/// Computes a strip of a depthwise convolution: column `j` of `C` multiplies column `j` of `B` by elements of `A` that lie `j` further on.
/// It may have any number of rows and columns, and `B` needs no padding and has no `b_runs`.
///
/// # Safety
/// The processor runs `A`, and all addresses are valid.
#[inline(always)]
pub(crate) unsafe fn columnwise<A: Arithmetic>(strip: &Strip<A::Rhs>) {
    let mut first = 0;
    while first < strip.a_rows.len() {
        // SAFETY: as the caller promises; each arm takes no more rows than are left.
        first += unsafe {
            match strip.a_rows.len() - first {
                9.. => columnwise_rows::<A, 9>(strip, first),
                4.. => columnwise_rows::<A, 4>(strip, first),
                3 => columnwise_rows::<A, 3>(strip, first),
                _ => columnwise_rows::<A, 1>(strip, first),
            }
        };
    }
}

#[inline(always)]
unsafe fn columnwise_rows<A: Arithmetic, const ROWS: usize>(strip: &Strip<A::Rhs>, first: usize) -> usize {
    let whole = strip.cols - strip.cols % A::Register::LANES;
    // SAFETY: as in `columnwise`.
    unsafe {
        for col in (0..whole).step_by(A::Register::LANES) {
            columnwise_tile::<A, ROWS>(strip, first, col, A::Register::LANES);
        }
        if whole < strip.cols {
            columnwise_tile::<A, ROWS>(strip, first, whole, strip.cols % A::Register::LANES);
        }
    }
    ROWS
}

#[inline(always)]
unsafe fn columnwise_tile<A: Arithmetic, const ROWS: usize>(
    strip: &Strip<A::Rhs>,
    first: usize,
    col: usize,
    lanes: usize,
) {
    // SAFETY: as in `columnwise`.
    unsafe {
        let rows: [_; ROWS] = std::array::from_fn(|r| strip.a.add(strip.a_rows[first + r] + col));
        let mut sums = [[A::Register::zero()]; ROWS];
        let mut b = strip.b.add(col);
        for &run in strip.runs {
            for step in 0..strip.run_len {
                let factor = A::read(b, lanes);
                for ([sum], row) in sums.iter_mut().zip(rows) {
                    *sum = A::mul_add(load(row.add(run + step * strip.a_step).cast(), lanes), factor, *sum);
                }
                b = b.wrapping_add(strip.b_step);
            }
        }
        let c_rows = &*strip.c_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        if A::REQUANTIZES && strip.requantizer.is_some() {
            finish_as_bytes::<A, ROWS, 1>(sums, strip, c_rows, [col, lanes]);
        } else {
            finish(sums, strip.c.add(col), c_rows, lanes, strip.start.skip(col));
        }
    }
}

/// The dot products of `x` with `ROWS` rows that begin at `rows`, `stride` apart.
///
/// # Safety
/// The processor runs `A`, and each row is as long as `x`.
#[inline(always)]
pub(crate) unsafe fn dots<A: Arithmetic, const ROWS: usize>(
    x: &[Lhs<A::Rhs>],
    rows: *const A::Rhs,
    stride: usize,
) -> [Sum<A::Rhs>; ROWS] {
    let whole = x.len() - x.len() % A::Register::LANES;
    // SAFETY: the caller makes the same promise.
    unsafe {
        let mut sums = [A::Register::zero(); ROWS];
        for at in (0..whole).step_by(A::Register::LANES) {
            let x = A::Register::read_all(x.as_ptr().add(at).cast());
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = A::mul_add(x, A::read_all(rows.add(row * stride + at)), *sum);
            }
        }
        if let rest @ 1.. = x.len() % A::Register::LANES {
            let x = A::Register::read(x.as_ptr().add(whole).cast(), rest);
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = A::mul_add(x, A::read(rows.add(row * stride + whole), rest), *sum);
            }
        }
        let mut totals = [Default::default(); ROWS];
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = sum.sum();
        }
        totals
    }
}
