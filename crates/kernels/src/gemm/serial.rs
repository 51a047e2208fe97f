//! One thread's product: the choice of method, and the loops that keep operands in cache.

use pelton_runtime::memory::ALIGNMENT;

use super::routines::DOT_ROWS;
use super::{Float, Matrix, STRIP_ROWS, Start, Strip, WORKSPACE_BYTES, spans, with_workspace};

/// The most terms that a tile sums before it goes back to memory.
const DEPTH: usize = 256;
/// With so few rows, each element of `B` is used too seldom to repay packing.
const FEW_ROWS: usize = 12;
/// How many rows of a large unpacked `B` are read side by side; the hardware prefetcher follows no more.
const STREAMS: usize = 16;
const L1_BYTES: usize = 32 << 10;

/// Writes `start + a b` to rows of `out` that are `out_stride` apart, on this thread and without allocating.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply_serial<T: Float>(a: Matrix<T>, b: Matrix<T>, start: Start<T>, out: &mut [T], out_stride: usize) {
    Matrix::row_major(out, a.rows, b.cols, out_stride).assert_in_bounds();
    // SAFETY: the output was just checked, and is borrowed exclusively.
    unsafe { Method::choose(a, b).run(a, b, start, out.as_mut_ptr(), out_stride) }
}

/// How a product is summed. It fixes the result's bits, however rows and columns are then shared among threads.
#[derive(Clone, Copy)]
pub(super) enum Method {
    /// Dot products, for a thin result whose operands both run along the summed index.
    Dots,
    /// Register tiles that sum `depth` terms at a time.
    Tiles { depth: usize, pack: bool },
}

impl Method {
    pub fn choose<T: Float>(a: Matrix<T>, b: Matrix<T>) -> Self {
        let (thinnest, k) = (a.rows.min(b.cols), a.cols);
        if a.col_stride == 1 && b.row_stride == 1 && thinnest <= 4 && k >= 8 * thinnest {
            return Self::Dots;
        }
        let depth = if k <= DEPTH { k } else { k.div_ceil(k.div_ceil(DEPTH)).next_multiple_of(16) };
        let stays_in_l1 = depth.saturating_mul(b.row_stride) <= L1_BYTES / size_of::<T>();
        if b.col_stride == 1 && a.rows <= FEW_ROWS {
            let is_narrow = b.cols <= T::routines().panel_cols();
            return Self::Tiles { depth: if stays_in_l1 || is_narrow { depth } else { STREAMS }, pack: false };
        }
        let is_aligned = (b.data.as_ptr().addr() | b.row_stride.wrapping_mul(size_of::<T>())).is_multiple_of(ALIGNMENT);
        Self::Tiles { depth, pack: !(b.col_stride == 1 && is_aligned && stays_in_l1) }
    }

    /// # Safety
    /// `c` points to `a.rows` rows of `b.cols` elements, `c_stride` apart, which nothing else uses meanwhile.
    pub unsafe fn run<T: Float>(self, a: Matrix<T>, b: Matrix<T>, start: Start<T>, c: *mut T, c_stride: usize) {
        assert_eq!(a.cols, b.rows, "the inner sizes of a product differ");
        assert!(!matches!(start, Start::Bias(bias) if bias.len() < b.cols), "the bias is too short");
        a.assert_in_bounds();
        b.assert_in_bounds();
        let product = Product { a, b, start, c, c_stride };
        match self {
            _ if a.rows == 0 || b.cols == 0 => {}
            _ if a.cols == 0 => product.without_terms(),
            Self::Dots => product.by_dots(),
            Self::Tiles { depth, pack } => with_workspace(|workspace| product.by_tiles(depth, pack, workspace)),
        }
    }
}

/// Made only by [`Method::run`], so all of it is in bounds and the output is ours.
struct Product<'a, T> {
    a: Matrix<'a, T>,
    b: Matrix<'a, T>,
    start: Start<'a, T>,
    c: *mut T,
    c_stride: usize,
}

impl<T: Float> Product<'_, T> {
    fn finish(&self, row: usize, col: usize, sum: T) {
        // SAFETY: callers pass a position within the output.
        let out = unsafe { &mut *self.c.add(row * self.c_stride + col) };
        *out = match self.start {
            Start::Zero => sum,
            Start::Bias(bias) => sum + bias[col],
            Start::Output => sum + *out,
        };
    }

    fn without_terms(&self) {
        for row in 0..self.a.rows {
            (0..self.b.cols).for_each(|col| self.finish(row, col, T::default()));
        }
    }

    fn by_dots(&self) {
        let (a, b) = (self.a, self.b.transposed());
        if a.rows <= b.rows {
            dot_all_rows(a, b, |row, col, sum| self.finish(row, col, sum));
        } else {
            dot_all_rows(b, a, |col, row, sum| self.finish(row, col, sum));
        }
    }

    /// A block of `B` stays in L2 while strips of `A`, read in place, pass over its panels.
    fn by_tiles(&self, depth: usize, pack: bool, workspace: &mut [T]) {
        let Self { a, b, c, c_stride, .. } = *self;
        let routines = T::routines();
        let panel_cols = routines.panel_cols();
        let a_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(a.row_stride));
        let c_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(c_stride));
        let block_cols = match pack {
            // A single strip uses each panel once, best while it is still in L1.
            true if a.rows <= STRIP_ROWS => panel_cols,
            true => WORKSPACE_BYTES / 2 / size_of::<T>() / depth.next_power_of_two(),
            false => b.cols,
        };
        for block in spans(0..b.cols, block_cols) {
            for terms in spans(0..a.cols, depth) {
                // An unpacked `B` still has its last panel packed, if that ends within a vector.
                let packed_at = |cols: &std::ops::Range<usize>| match pack {
                    true => Some((cols.start - block.start) * depth),
                    false => (routines.padded(cols.len()) != cols.len()).then_some(0),
                };
                for cols in spans(block.clone(), panel_cols) {
                    if let Some(at) = packed_at(&cols) {
                        let width = routines.padded(cols.len());
                        routines.pack(b.block(terms.clone(), cols), &mut workspace[at..], width);
                    }
                }
                for rows in spans(0..a.rows, STRIP_ROWS) {
                    for cols in spans(block.clone(), panel_cols) {
                        let (panel, b_step) = match packed_at(&cols) {
                            Some(at) => (&workspace[at..], routines.padded(cols.len())),
                            None => (&b.data[terms.start * b.row_stride + cols.start..], b.row_stride),
                        };
                        let strip = Strip {
                            a: a.data[rows.start * a.row_stride..].as_ptr(),
                            a_rows: &a_rows[..rows.len()],
                            runs: &[terms.start * a.col_stride],
                            run_len: terms.len(),
                            a_step: a.col_stride,
                            b: panel.as_ptr(),
                            b_step,
                            c: c.wrapping_add(rows.start * c_stride + cols.start),
                            c_rows: &c_rows,
                            cols: cols.len(),
                            start: if terms.start == 0 { self.start.skip(cols.start) } else { Start::Output },
                        };
                        // SAFETY: the strip lies within the product, and its panel consists of whole vectors.
                        unsafe { routines.multiply(&strip, a.row_stride == 1) };
                    }
                }
            }
        }
    }
}

/// Reports the dot product of each row of `few` with each row of `many`, which is read from memory once.
fn dot_all_rows<T: Float>(few: Matrix<T>, many: Matrix<T>, report: impl Fn(usize, usize, T)) {
    let routines = T::routines();
    for group in spans(0..many.rows, DOT_ROWS) {
        for row in 0..few.rows {
            let x = &few.data[row * few.row_stride..][..few.cols];
            let other = |index: usize| many.data[index * many.row_stride..].as_ptr();
            if group.len() == DOT_ROWS {
                // SAFETY: the group's rows are in bounds, contiguous, and as long as `x`.
                let sums = unsafe { (routines.dots)(x, other(group.start), many.row_stride) };
                group.clone().zip(sums).for_each(|(index, sum)| report(row, index, sum));
            } else {
                // SAFETY: as above.
                group.clone().for_each(|index| report(row, index, unsafe { (routines.dot)(x, other(index), 0) }[0]));
            }
        }
    }
}
