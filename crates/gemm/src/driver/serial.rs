//! One thread's share of a product, computed by whichever [`Method`] was chosen for it.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use pelton_simd::vectorized;

use super::blocks::BLOCK_BYTES;
use super::method::{Method, depth_for};
use crate::formats::commutes;
use crate::kernel::{DOT_ROWS, STRIP_ROWS};
use crate::{Kernel, Lhs, Matrix, Panels, Patch, Start, Sum, Term, WeightFormat, spans, with_workspace};

/// Writes `start + a b` to rows of `out` that are `out_stride` apart, on this thread and without allocating.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply_serial<T: Term>(
    a: Matrix<T::Lhs>,
    b: Matrix<T>,
    start: Start<T::Sum>,
    out: &mut [T::Sum],
    out_stride: usize,
) {
    Matrix::row_major(out, a.rows, b.cols, out_stride).assert_in_bounds();
    let (kernel, c) = (T::kernel(), out.as_mut_ptr());
    let product = Product { kernel, a, b, panels: None, start, c, c_stride: out_stride, completed: None };
    // SAFETY: the output was just checked, and is borrowed exclusively.
    unsafe { Method::choose(kernel, a, b).run(product) }
}

impl Method {
    /// # Safety
    /// `c` points to `a.rows` rows of `b.cols` elements, `c_stride` apart, which nothing else uses meanwhile.
    pub unsafe fn run<F: WeightFormat>(self, product: Product<F>) {
        let Product { a, b, start, .. } = product;
        assert_eq!(a.cols, b.rows, "the inner sizes of a product differ");
        assert!(!matches!(start, Start::Bias(bias) if bias.len() < b.cols), "the bias is too short");
        a.assert_in_bounds();
        if product.panels.is_none() {
            b.assert_in_bounds();
        }
        match self {
            _ if a.rows == 0 || b.cols == 0 => {}
            _ if a.cols == 0 => product.without_terms(),
            _ if product.panels.is_some() => with_workspace(|room| product.by_tiles(depth_for(a), true, room)),
            Self::Dots => product.by_dots(),
            Self::Multiples => product.by_multiples(),
            Self::Streams { depth } => with_workspace(|room| product.by_streams(depth, room)),
            Self::TransposedTiles { depth } => with_workspace(|room| product.by_transposed_tiles(depth, room)),
            Self::Tiles { depth, pack } => with_workspace(|workspace| product.by_tiles(depth, pack, workspace)),
        }
    }
}

/// A function that is shown each part of a product as soon as its sums are complete.
pub(crate) type Completed<'a> = &'a dyn Fn(Patch);

/// The operands of `c = start + a b`. If there are `panels`, they hold the elements of `b`, which gives only the shape.
///
/// Its methods are reached only through [`Method::run`], so all of it is in bounds and nothing else uses the output.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a, F: WeightFormat> {
    pub kernel: &'static Kernel<F::Decoded>,
    pub a: Matrix<'a, Lhs<F>>,
    pub b: Matrix<'a, F>,
    pub panels: Option<Panels<'a, F>>,
    pub start: Start<'a, Sum<F>>,
    /// It is null if the sums are transient, which needs `panels` whose terms the tiles add up in one go.
    pub c: *mut Sum<F>,
    pub c_stride: usize,
    pub completed: Option<Completed<'a>>,
}

impl<F: WeightFormat> Product<'_, F> {
    pub(crate) fn complete(&self, rows: Range<usize>, cols: Range<usize>) {
        if let Some(completed) = self.completed {
            let start = self.c.wrapping_add(rows.start * self.c_stride + cols.start).cast();
            completed(Patch { rows, cols, start, stride: self.c_stride });
        }
    }

    /// Stores `start + sums` in a row, from `col` on.
    #[inline(always)]
    fn finish(&self, row: usize, col: usize, sums: &[Sum<F>]) {
        // SAFETY: callers pass positions within the output.
        let out = unsafe { std::slice::from_raw_parts_mut(self.c.add(row * self.c_stride + col), sums.len()) };
        match self.start.skip(col) {
            Start::Zero => out.copy_from_slice(sums),
            Start::Bias(bias) => out.iter_mut().zip(sums).zip(bias).for_each(|((out, &sum), &bias)| *out = sum + bias),
            Start::Output => out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = sum + *out),
        }
    }

    fn without_terms(&self) {
        for row in 0..self.a.rows {
            (0..self.b.cols).for_each(|col| self.finish(row, col, &[Default::default()]));
        }
        self.complete(0..self.a.rows, 0..self.b.cols);
    }

    fn by_dots(&self) {
        let (kernel, a, b) = (self.kernel.reading::<F>(), self.a, self.b.transposed());
        if a.rows <= b.rows || !commutes::<F>() {
            dot_all_rows(kernel, a, b, |row, col, sum| self.finish(row, col, &[sum]));
        } else {
            dot_all_rows(kernel, b.cast(), a.cast(), |col, row, sum| self.finish(row, col, &[sum]));
        }
        self.complete(0..a.rows, 0..b.rows);
    }

    fn by_multiples(&self) {
        const RUN: usize = 512;
        let (a, b, zero) = (self.a, self.b.cast::<F::Decoded>(), Sum::<F>::default());
        let mut sums = [zero; RUN];
        for rows in spans(0..a.rows, STRIP_ROWS) {
            for (row, cols) in rows.clone().flat_map(|row| spans(0..b.cols, RUN).map(move |cols| (row, cols))) {
                let line = |term: usize| &b.data[term * b.row_stride..][cols.clone()];
                let (sums, first, last) = (&mut sums[..cols.len()], a.get(row, 0), a.get(row, a.cols - 1));
                vectorized(
                    #[inline(always)]
                    || {
                        // As in the tiles, a sum begins with a positive zero.
                        sums.iter_mut().zip(line(0)).for_each(|(sum, &x)| *sum = zero + Term::product(first, x));
                        if a.cols == 2 {
                            sums.iter_mut().zip(line(1)).for_each(|(sum, &x)| *sum = *sum + Term::product(last, x));
                        }
                        self.finish(row, cols.start, sums);
                    },
                );
            }
            self.complete(rows, 0..b.cols);
        }
    }

    /// The sums are passed over many times, so they are kept where they share no cache line with another thread's.
    fn by_streams(&self, depth: usize, workspace: &mut [F::Decoded]) {
        let (workspace, sums) = workspace.split_at_mut(BLOCK_BYTES / size_of::<F::Decoded>());
        let sums: &mut [Sum<F>] = cast_slice_mut(sums);
        for cols in spans(0..self.b.cols, sums.len() / self.a.rows.next_power_of_two()) {
            let (b, stride) = (self.b.block(0..self.b.rows, cols.clone()), self.kernel.padded(cols.len()));
            Product { b, start: Start::Zero, c: sums.as_mut_ptr(), c_stride: stride, completed: None, ..*self }
                .by_tiles(depth, false, workspace);
            (0..self.a.rows).for_each(|row| self.finish(row, cols.start, &sums[row * stride..][..cols.len()]));
            self.complete(0..self.a.rows, cols);
        }
    }

    /// Computes the transposed product in the workspace, and transposes that into the output.
    fn by_transposed_tiles(&self, depth: usize, workspace: &mut [F::Decoded]) {
        let (kernel, m) = (self.kernel, self.a.rows);
        let (workspace, rest) = workspace.split_at_mut(BLOCK_BYTES / size_of::<F::Decoded>());
        let (sums, transposed) = rest.split_at_mut(rest.len() / 2);
        let sums: &mut [Sum<F>] = cast_slice_mut(sums);
        let stride = kernel.padded(m);
        for cols in spans(0..self.b.cols, sums.len() / stride.next_power_of_two()) {
            let (a, b) = (self.b.block(0..self.b.rows, cols.clone()).transposed().cast(), self.a.transposed().cast());
            // The bias joins the first `depth` terms, as in `by_tiles`, so that a packed `B` changes no bit.
            let (start, outer) = match self.start.skip(cols.start) {
                Start::Bias(bias) if a.cols > depth => {
                    sums.chunks_mut(stride).zip(&bias[..cols.len()]).for_each(|(sums, &bias)| sums.fill(bias));
                    (Start::Output, Self { start: Start::Zero, ..*self })
                }
                _ => (Start::Zero, *self),
            };
            Product::<F> { kernel, a, b, panels: None, start, c: sums.as_mut_ptr(), c_stride: stride, completed: None }
                .by_tiles(depth, true, workspace);
            for piece in spans(0..cols.len(), kernel.panel_cols()) {
                let (first, width) = (cols.start + piece.start, kernel.panel_cols());
                let sums = Matrix::row_major(&sums[piece.start * stride..], piece.len(), stride, stride);
                kernel.pack(sums.transposed().cast(), transposed, width);
                for (row, sums) in cast_slice_mut(transposed).chunks(width).take(m).enumerate() {
                    outer.finish(row, first, &sums[..piece.len()]);
                }
            }
            self.complete(0..m, cols);
        }
    }
}

/// Reports the dot product of each row of `few` with each row of `many`, which is read from memory once.
fn dot_all_rows<F: WeightFormat>(
    kernel: &Kernel<F>,
    few: Matrix<Lhs<F>>,
    many: Matrix<F>,
    report: impl Fn(usize, usize, Sum<F>),
) {
    // The rows that are taken together lie far apart, so that each is a part of a long stream.
    let gap = many.rows / DOT_ROWS;
    let x = |row: usize| &few.data[row * few.row_stride..][..few.cols];
    let other = |row: usize| many.data[row * many.row_stride..].as_ptr();
    for (first, row) in (0..gap).flat_map(|first| (0..few.rows).map(move |row| (first, row))) {
        // SAFETY: the rows are in bounds, contiguous, and as long as `x`.
        let sums = unsafe { (kernel.dots)(x(row), other(first), gap * many.row_stride) };
        sums.into_iter().enumerate().for_each(|(at, sum)| report(row, first + at * gap, sum));
    }
    for (index, row) in (gap * DOT_ROWS..many.rows).flat_map(|index| (0..few.rows).map(move |row| (index, row))) {
        // SAFETY: as above.
        report(row, index, unsafe { (kernel.dot)(x(row), other(index), 0) }[0]);
    }
}
