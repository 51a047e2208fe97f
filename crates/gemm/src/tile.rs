//! The innermost loops, which hold a tile of the result in registers.

use super::Start;
use pelton_simd::prefetch;

use super::hint::{CACHE_LINE, opaque};
use super::vector::Vector;

/// Some rows of `C = start + A B`, where `B` is a panel of a few vectors' width.
///
/// `A` is addressed through tables, so that it can be a strided matrix or the windows of a convolution. The summed
/// index walks `runs` of equal length, and element `i` of run `j` in row `r` is `a[a_rows[r] + runs[j] + i * a_step]`.
#[derive(Clone, Copy)]
pub struct Strip<'a, T> {
    pub a: *const T,
    pub a_rows: &'a [usize],
    pub runs: &'a [usize],
    pub run_len: usize,
    pub a_step: usize,
    /// Its rows are `b_step` apart, and readable to the end of their last vector.
    pub b: *const T,
    /// Where each run begins in `B`. If this is empty, each continues from the one before.
    pub b_runs: &'a [usize],
    pub b_step: usize,
    pub c: *mut T,
    pub c_rows: &'a [usize],
    pub cols: usize,
    pub start: Start<'a, T>,
}

/// What a tile may assume about a strip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StripLayout {
    General,
    /// The `a_rows` count up by one, which saves a register for each.
    Adjacent,
    /// Each step takes a whole piece of consecutive terms from `A`, and `B` holds such a piece for each column.
    /// So a result of at most one vector's width still uses each load from `A` several times.
    Narrow,
    /// One row of `A` meets several panels. `a_rows` tells where each begins in `B`, and `c_rows` where its sums go.
    Abreast,
}

/// Computes `ROWS` rows of the strip from `first` on, with `VECTORS` vectors in each row of `B`. On the way it
/// prefetches from `upcoming` on.
///
/// # Safety
/// The processor runs `V`, the strip has that width and [`StripLayout`], the rows exist, and all addresses are valid.
#[inline(always)]
pub(crate) unsafe fn product<V: Vector, const ROWS: usize, const VECTORS: usize, const FORM: usize>(
    strip: &Strip<V::Element>,
    first: usize,
    (mut upcoming, upcoming_step): (*const u8, usize),
) {
    let (adjacent, narrow) = (FORM == StripLayout::Adjacent as usize, FORM == StripLayout::Narrow as usize);
    // SAFETY: as the caller promises.
    unsafe {
        let a_rows = *strip.a_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        let c_rows = &*strip.c_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        for &row in c_rows {
            for vector in 0..if narrow { 1 } else { VECTORS } {
                prefetch::<1>(strip.c.add(row + vector * V::LANES));
            }
        }
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        let mut b = strip.b;
        // A step of 256-bit vectors is short, so counting it and prefetching take slots from the arithmetic. Unrolled, it
        // prefetches at every other step, which must not skip a cache line.
        let is_unrolled = size_of::<V>() == 32 && ROWS * VECTORS >= 12 && 2 * upcoming_step <= CACHE_LINE;
        for (index, &run) in strip.runs.iter().enumerate() {
            let mut a = strip.a.add(if adjacent { run + a_rows[0] } else { run });
            b = strip.b_runs.get(index).map_or(b, |&run| strip.b.add(run));
            let (rounds, rest) = if is_unrolled { (strip.run_len / 4, strip.run_len % 4) } else { (0, strip.run_len) };
            for _ in 0..rounds {
                for _ in 0..2 {
                    step::<V, ROWS, VECTORS, FORM>(strip, &a_rows, &mut a, &mut b, &mut sums);
                    step::<V, ROWS, VECTORS, FORM>(strip, &a_rows, &mut a, &mut b, &mut sums);
                    prefetch::<2>(upcoming);
                    upcoming = upcoming.wrapping_add(2 * upcoming_step);
                }
            }
            for _ in 0..rest {
                step::<V, ROWS, VECTORS, FORM>(strip, &a_rows, &mut a, &mut b, &mut sums);
                prefetch::<2>(upcoming);
                upcoming = upcoming.wrapping_add(upcoming_step);
            }
        }
        if narrow {
            let mut totals = [[V::zero()]; ROWS];
            for ([total], sums) in totals.iter_mut().zip(sums) {
                *total = sum_pieces(sums);
            }
            finish(totals, strip.c, c_rows, strip.cols, strip.start);
        } else if strip.cols == VECTORS * V::LANES {
            finish(sums, strip.c, c_rows, V::LANES, strip.start);
        } else {
            finish(sums, strip.c, c_rows, strip.cols % V::LANES, strip.start);
        }
    }
}

/// Adds the next term to each sum, and moves `a` and `b` past it.
#[inline(always)]
unsafe fn step<V: Vector, const ROWS: usize, const VECTORS: usize, const FORM: usize>(
    strip: &Strip<V::Element>,
    a_rows: &[usize; ROWS],
    a: &mut *const V::Element,
    b: &mut *const V::Element,
    sums: &mut [[V; VECTORS]; ROWS],
) {
    const STEPS_AHEAD: usize = 12;
    let (adjacent, narrow) = (FORM == StripLayout::Adjacent as usize, FORM == StripLayout::Narrow as usize);
    let abreast = FORM == StripLayout::Abreast as usize;
    // SAFETY: as in `product`.
    unsafe {
        let mut b_row = [V::zero(); VECTORS];
        for (row, sums) in sums.iter_mut().enumerate() {
            let (in_a, in_b) = if abreast { (0, a_rows[row]) } else { (if adjacent { row } else { a_rows[row] }, 0) };
            if row == 0 || abreast {
                for (vector, value) in b_row.iter_mut().enumerate() {
                    *value = V::load(b.add(in_b + vector * V::LANES));
                }
            }
            let a = a.add(in_a);
            let a = if narrow { V::splat_piece(a) } else { V::splat(*a) };
            for (sum, b) in sums.iter_mut().zip(b_row) {
                *sum = a.mul_add(b, *sum);
            }
        }
    }
    if adjacent && VECTORS >= 2 && ROWS * VECTORS >= 16 {
        // Each step is in another cache line, too far from the last for the hardware to foresee.
        // Smaller tiles have no loads to spare.
        prefetch::<1>(a.wrapping_add(STEPS_AHEAD.wrapping_mul(strip.a_step)).wrapping_add(ROWS - 1));
        prefetch::<2>(a.wrapping_add(2 * V::LANES));
    }
    *a = opaque(a.wrapping_add(strip.a_step));
    *b = opaque(b.wrapping_add(strip.b_step));
}

/// The sum of each piece of each vector, in order.
#[inline(always)]
unsafe fn sum_pieces<V: Vector, const VECTORS: usize>(vectors: [V; VECTORS]) -> V {
    // SAFETY: the caller vouches for `V`.
    unsafe {
        let mut sums = [V::zero(); 4];
        sums[..VECTORS].copy_from_slice(&vectors);
        for round in (0..V::PIECE_LANES.ilog2()).rev() {
            for pair in 0..1 << round {
                let [low, high] = sums[pair].interleave(sums[pair + (1 << round)]);
                sums[pair] = low.add(high);
            }
        }
        sums[0].transpose_pieces()
    }
}

/// Stores `start + sums`. Only `last_lanes` lanes of each row's last vector exist.
#[inline(always)]
unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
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
                    let bias = load(bias.as_ptr().add(vector * V::LANES), lanes);
                    for sums in &mut sums {
                        sums[vector] = sums[vector].add(bias);
                    }
                }
                Start::Output => {
                    for (sums, row) in sums.iter_mut().zip(c_rows) {
                        sums[vector] = sums[vector].add(load(c.add(row), lanes));
                    }
                }
            }
        }
        for (sums, row) in sums.into_iter().zip(c_rows) {
            for (vector, sum) in sums.into_iter().enumerate() {
                if vector + 1 < VECTORS || last_lanes == V::LANES {
                    sum.store(c.add(row + vector * V::LANES));
                } else {
                    sum.store_first(c.add(row + vector * V::LANES), last_lanes);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Vector>(from: *const V::Element, lanes: usize) -> V {
    // SAFETY: the caller vouches for `V` and for the lanes.
    unsafe { if lanes == V::LANES { V::load(from) } else { V::load_first(from, lanes) } }
}

/// A depthwise strip: column `j` of `C` multiplies column `j` of `B` by elements of `A` that lie `j` further on.
/// It may have any number of rows and columns, and `B` needs no padding and has no `b_runs`.
///
/// # Safety
/// The processor runs `V`, and all addresses are valid.
#[inline(always)]
pub(crate) unsafe fn columnwise<V: Vector>(strip: &Strip<V::Element>) {
    let mut first = 0;
    while first < strip.a_rows.len() {
        // SAFETY: as the caller promises; each arm takes no more rows than are left.
        first += unsafe {
            match strip.a_rows.len() - first {
                9.. => columnwise_rows::<V, 9>(strip, first),
                4.. => columnwise_rows::<V, 4>(strip, first),
                3 => columnwise_rows::<V, 3>(strip, first),
                _ => columnwise_rows::<V, 1>(strip, first),
            }
        };
    }
}

#[inline(always)]
unsafe fn columnwise_rows<V: Vector, const ROWS: usize>(strip: &Strip<V::Element>, first: usize) -> usize {
    let whole = strip.cols - strip.cols % V::LANES;
    // SAFETY: as in `columnwise`.
    unsafe {
        for col in (0..whole).step_by(V::LANES) {
            columnwise_tile::<V, ROWS>(strip, first, col, V::LANES);
        }
        if whole < strip.cols {
            columnwise_tile::<V, ROWS>(strip, first, whole, strip.cols % V::LANES);
        }
    }
    ROWS
}

#[inline(always)]
unsafe fn columnwise_tile<V: Vector, const ROWS: usize>(
    strip: &Strip<V::Element>,
    first: usize,
    col: usize,
    lanes: usize,
) {
    // SAFETY: as in `columnwise`.
    unsafe {
        let rows: [_; ROWS] = std::array::from_fn(|r| strip.a.add(strip.a_rows[first + r] + col));
        let mut sums = [[V::zero()]; ROWS];
        let mut b = strip.b.add(col);
        for &run in strip.runs {
            for step in 0..strip.run_len {
                let factor = load::<V>(b, lanes);
                for ([sum], row) in sums.iter_mut().zip(rows) {
                    *sum = load::<V>(row.add(run + step * strip.a_step), lanes).mul_add(factor, *sum);
                }
                b = b.wrapping_add(strip.b_step);
            }
        }
        let c_rows = &*strip.c_rows.as_ptr().add(first).cast::<[usize; ROWS]>();
        finish(sums, strip.c.add(col), c_rows, lanes, strip.start.skip(col));
    }
}

/// The dot products of `x` with `ROWS` rows that begin at `rows`, `stride` apart.
///
/// # Safety
/// The processor runs `V`, and each row is as long as `x`.
#[inline(always)]
pub(crate) unsafe fn dots<V: Vector, const ROWS: usize>(
    x: &[V::Element],
    rows: *const V::Element,
    stride: usize,
) -> [V::Element; ROWS] {
    let whole = x.len() - x.len() % V::LANES;
    // SAFETY: as the caller promises.
    unsafe {
        let mut sums = [V::zero(); ROWS];
        for at in (0..whole).step_by(V::LANES) {
            let x = V::load(x.as_ptr().add(at));
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = V::load(rows.add(row * stride + at)).mul_add(x, *sum);
            }
        }
        if let rest @ 1.. = x.len() - whole {
            let x = V::load_first(x.as_ptr().add(whole), rest);
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = V::load_first(rows.add(row * stride + whole), rest).mul_add(x, *sum);
            }
        }
        let mut totals = [V::Element::default(); ROWS];
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = sum.sum();
        }
        totals
    }
}
