//! The driver, which cuts a product into work for a kernel.
//!
//! This file shares a batch of products among threads, as blocks of the result or, in `parts`, as ranges of terms.
//! `method` chooses how the terms are summed, `serial` computes one thread's share in that way, and `blocks` holds the
//! loops around the tiles. `integer` puts products of 8-bit integers into the form that their kernels take.

mod blocks;
pub mod integer;
pub(crate) mod method;
mod parts;
pub(crate) mod serial;

use std::ptr::null_mut;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use self::method::{Method, depth_for};
use self::serial::Product;
use crate::formats::commutes;
use crate::matrix::batch_item;
use crate::{BatchAxis, Extras, Kernel, Lhs, Matrix, Panels, Patch, Start, Sum, Term, WeightFormat};

/// The number of multiply-adds that repays handing a task to another thread: about five microseconds' worth.
pub const TASK_WORK: usize = 1 << 18;
/// Loading an element from memory costs about as much as this many multiply-adds.
const ELEMENT_WORK: usize = 8;
/// A block this long on both sides spends little of its time packing, so more tasks than threads cost little.
const AMPLE_SIDE: usize = 384;

/// [`Kernel::multiply`] by the fastest kernel for the format.
pub fn multiply<F: WeightFormat>(
    a: Matrix<Lhs<F>>,
    b: Matrix<F>,
    batch: &[BatchAxis],
    extras: Extras<Sum<F>, Panels<F>>,
    out: Option<&mut [Sum<F>]>,
) -> Result<(), OutOfMemory> {
    F::Decoded::kernel().multiply(a, b, batch, extras, out)
}

impl<T: Term> Kernel<T> {
    /// Writes `a b + bias` for each item of the batch, in row-major order. An empty `batch` means one product.
    /// A packed `b` serves every item. Without `out`, the sums are transient: only the epilogue sees them.
    ///
    /// # Panics
    /// If the shapes disagree or reach beyond their slices, or the panels were lent for another kernel.
    pub fn multiply<F: WeightFormat<Decoded = T>>(
        &'static self,
        a: Matrix<T::Lhs>,
        b: Matrix<F>,
        batch: &[BatchAxis],
        extras: Extras<T::Sum, Panels<F>>,
        out: Option<&mut [T::Sum]>,
    ) -> Result<(), OutOfMemory> {
        let (m, k, n) = (a.rows, a.cols, b.cols);
        let Extras { bias, packed: panels, epilogue } = extras;
        assert!(panels.is_none_or(|panels| panels.shape == [k, n] && std::ptr::eq(panels.kernel, self)));
        let items = batch.iter().fold(1, |items, axis| axis.size.saturating_mul(items));
        let len = m.saturating_mul(n).saturating_mul(items);
        assert!(out.as_ref().is_none_or(|out| out.len() == len));
        if len == 0 {
            return Ok(());
        }
        let item_work = (m * n + ELEMENT_WORK * (m + n)).saturating_mul(k).saturating_add(ELEMENT_WORK * m * n);
        let affordable_tasks = item_work.saturating_mul(items) / TASK_WORK;
        let start = bias.map_or(Start::Zero, Start::Bias);
        let is_column = n == 1 && m > 1 && a.row_stride == 1 && a.col_stride != 1;
        let out = match (out, parts::count([m, k, n], items, affordable_tasks)) {
            (None, None) if panels.is_some() && k > 0 && depth_for(a) == k => None,
            (None, _) => return self.multiply(a, b, batch, extras, Some(&mut Scratch::new(len)?)),
            (Some(out), _) if is_column && commutes::<F>() && bias.is_none() && panels.is_none() => {
                // Transposed into a row, the result fills whole vectors.
                let swap = |axis: &BatchAxis| BatchAxis { a_stride: axis.b_stride, b_stride: axis.a_stride, ..*axis };
                let batch: Vec<_> = batch.iter().map(swap).collect();
                self.multiply::<F>(b.transposed().cast(), a.transposed().cast(), &batch, Extras::default(), Some(out))?;
                finish_rows(extras, out, n);
                return Ok(());
            }
            (Some(out), Some(count)) => {
                for (item, out) in out.chunks_mut(m * n).enumerate() {
                    let (a, b) = batch_item(a, b, batch, item);
                    parts::multiply(self, a, b, panels, start, count, out)?;
                }
                finish_rows(extras, out, n);
                return Ok(());
            }
            (Some(out), None) => Some(DisjointSlice::new(out)),
        };

        let method = Method::choose(self, a, b);
        let [block_rows, block_cols] = block_shape([m, n], self.panel_cols(), items, affordable_tasks);
        let (across, blocks) = (n.div_ceil(block_cols), m.div_ceil(block_rows) * n.div_ceil(block_cols));
        let grain = if affordable_tasks < 2 { items } else { TASK_WORK.div_ceil(item_work) };
        pool::for_each_range(items * blocks, grain, |tasks| {
            for task in tasks {
                let (item, block) = (task / blocks, task % blocks);
                let (row, col) = (block / across * block_rows, block % across * block_cols);
                let (a, b) = batch_item(a, b, batch, item);
                let (a, b) = (a.block(row..m.min(row + block_rows), 0..k), b.block(0..k, col..n.min(col + block_cols)));
                let (row, panels) = (item * m + row, panels.map(|panels| panels.skip(0, col)));
                let c = out.as_ref().map_or(null_mut(), |out| out.as_ptr().wrapping_add(row * n + col));
                let report = epilogue.map(|epilogue| move |patch: Patch| epilogue(patch.moved(row, col)));
                let (start, completed) = (start.skip(col), report.as_ref().map(|report| report as _));
                // SAFETY: the block lies within `out`, and no other task has it.
                unsafe { method.run(Product { kernel: self, a, b, panels, start, c, c_stride: n, completed }) };
            }
        });
        Ok(())
    }
}

/// Runs the epilogue over an output that is already complete.
pub fn finish_rows<T: Send, P>(extras: Extras<T, P>, out: &mut [T], cols: usize) {
    if let Some(epilogue) = extras.epilogue {
        pool::for_each_chunk(out, (TASK_WORK / ELEMENT_WORK).next_multiple_of(cols), |at, chunk| {
            epilogue(Patch {
                rows: at / cols..(at + chunk.len()) / cols,
                cols: 0..cols,
                start: chunk.as_mut_ptr().cast(),
                stride: cols,
            });
        });
    }
}

/// Cuts each result into blocks that are near square, since each block reads its own rows of `A` and columns of `B`.
/// The cut may follow the thread count, because it does not change the order of any sum.
fn block_shape([m, n]: [usize; 2], panel_cols: usize, items: usize, affordable_tasks: usize) -> [usize; 2] {
    let threads = pool::threads();
    if affordable_tasks < 2 || threads == 1 || items >= 4 * threads {
        return [m, n];
    }
    let rounds = (m * n * items / (AMPLE_SIDE * AMPLE_SIDE * threads)).clamp(1, 8);
    let tasks = (threads * rounds).min(affordable_tasks);
    let blocks = if items.is_multiple_of(tasks) { 1 } else { tasks };
    let shapes = (1..=blocks).filter(|down| blocks.is_multiple_of(*down)).map(|down| {
        let rows = m.div_ceil(down).next_multiple_of(4);
        [rows.min(m), n.div_ceil(blocks / down).next_multiple_of(panel_cols).min(n)]
    });
    // Ties go to blocks of whole rows, since the operations before and after share their work among threads by rows.
    shapes.rev().min_by_key(|[rows, cols]| rows * cols + ELEMENT_WORK * (rows + cols)).unwrap_or([m, n])
}

/// Multiplies by a plain loop, for types that have no kernel. `mul_add(sum, x, y)` adds one term to a sum.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply_with<T: Copy + Default + Send + Sync>(
    a: Matrix<T>,
    b: Matrix<T>,
    batch: &[BatchAxis],
    out: &mut [T],
    mul_add: impl Fn(T, T, T) -> T + Sync,
) {
    let (m, k, n) = (a.rows, a.cols, b.cols);
    assert_eq!(k, b.rows, "the inner sizes of a product differ");
    let rows_per_task = (TASK_WORK / ELEMENT_WORK).div_ceil(n.saturating_mul(k).max(1));
    pool::for_each_chunk(out, rows_per_task * n, |at, chunk| {
        chunk.fill(T::default());
        for (sums, row) in chunk.chunks_mut(n).zip(at / n..) {
            let (a, b) = batch_item(a, b, batch, row / m);
            for term in 0..k {
                let (x, ys) = (a.data[row % m * a.row_stride + term * a.col_stride], &b.data[term * b.row_stride..]);
                sums.iter_mut().enumerate().for_each(|(col, sum)| *sum = mul_add(*sum, x, ys[col * b.col_stride]));
            }
        }
    });
}
