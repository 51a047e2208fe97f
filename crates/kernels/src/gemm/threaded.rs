//! Sharing a batch of products among threads.

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::matrix::batch_item;
use super::serial::Method;
use super::{BatchAxis, Float, Matrix, Start};

/// Multiply-adds that repay handing a task to another thread: about five microseconds' worth.
pub(crate) const TASK_WORK: usize = 1 << 18;
/// Bringing in an element costs about as much as this many multiply-adds.
const ELEMENT_WORK: usize = 8;
/// A block this long on both sides spends little of its time packing, so more tasks than threads cost little.
const AMPLE_SIDE: usize = 384;
/// A result up to this size has too few tiles to share, so a long sum is split instead.
const SMALL_RESULT: usize = 128 * 256;
const SHORTEST_PART: usize = 1024;
const MOST_PARTS: usize = 64;

/// Writes `a b + bias` for each item of the batch, in row-major order. An empty `batch` means one product.
///
/// # Panics
/// If the shapes disagree or reach beyond their slices.
pub fn multiply<T: Float>(
    a: Matrix<T>,
    b: Matrix<T>,
    batch: &[BatchAxis],
    bias: Option<&[T]>,
    out: &mut [T],
) -> Result<(), OutOfMemory> {
    let (m, k, n) = (a.rows, a.cols, b.cols);
    let items = batch.iter().fold(1, |items, axis| axis.size.saturating_mul(items));
    assert_eq!(Some(out.len()), m.checked_mul(n).and_then(|len| len.checked_mul(items)));
    if out.is_empty() {
        return Ok(());
    }
    if n == 1 && m > 1 && a.row_stride == 1 && a.col_stride != 1 && bias.is_none() {
        // As a row, the result fills whole vectors.
        let swap = |axis: &BatchAxis| BatchAxis { a_stride: axis.b_stride, b_stride: axis.a_stride, ..*axis };
        return multiply(b.transposed(), a.transposed(), &batch.iter().map(swap).collect::<Vec<_>>(), None, out);
    }
    let start = bias.map_or(Start::Zero, Start::Bias);
    let method = Method::choose(a, b);
    let item_work = (m * n + ELEMENT_WORK * (m + n)).saturating_mul(k).saturating_add(ELEMENT_WORK * m * n);
    let affordable_tasks = item_work.saturating_mul(items) / TASK_WORK;
    if let parts @ 2.. = (k / SHORTEST_PART).min(affordable_tasks).min(MOST_PARTS)
        && items == 1
        && m * n <= SMALL_RESULT
    {
        return multiply_in_parts(a, b, start, parts, out);
    }

    let [block_rows, block_cols] = block_shape::<T>(m, n, items, affordable_tasks);
    let (across, blocks) = (n.div_ceil(block_cols), m.div_ceil(block_rows) * n.div_ceil(block_cols));
    let grain = if affordable_tasks < 2 { items } else { TASK_WORK.div_ceil(item_work) };
    let out = DisjointSlice::new(out);
    pool::for_each_range(items * blocks, grain, |tasks| {
        for task in tasks {
            let (item, block) = (task / blocks, task % blocks);
            let (row, col) = (block / across * block_rows, block % across * block_cols);
            let (a, b) = batch_item(a, b, batch, item);
            let (a, b) = (a.block(row..m.min(row + block_rows), 0..k), b.block(0..k, col..n.min(col + block_cols)));
            // SAFETY: the block lies within `out`, and no other task has it.
            unsafe { method.run(a, b, start.skip(col), out.as_ptr().add((item * m + row) * n + col), n) };
        }
    });
    Ok(())
}

/// Cuts each result into blocks that are near square, since each block reads its own rows of `A` and columns of `B`.
/// The cut may follow the thread count, because it does not change the order of any sum.
fn block_shape<T: Float>(m: usize, n: usize, items: usize, affordable_tasks: usize) -> [usize; 2] {
    let threads = pool::threads();
    if affordable_tasks < 2 || threads == 1 || items >= 4 * threads {
        return [m, n];
    }
    let rounds = (m * n * items / (AMPLE_SIDE * AMPLE_SIDE * threads)).clamp(1, 8);
    let tasks = (threads * rounds).min(affordable_tasks);
    let blocks = if items.is_multiple_of(tasks) { 1 } else { tasks };
    let panel_cols = T::routines().panel_cols();
    let shapes = (1..=blocks).filter(|down| blocks.is_multiple_of(*down)).map(|down| {
        let rows = m.div_ceil(down).next_multiple_of(4);
        [rows.min(m), n.div_ceil(blocks / down).next_multiple_of(panel_cols).min(n)]
    });
    // Ties go to whole rows, which is how the operations before and after share their work.
    shapes.rev().min_by_key(|[rows, cols]| rows * cols + ELEMENT_WORK * (rows + cols)).unwrap_or([m, n])
}

/// Sums ranges of the inner index apart, and then adds them in order.
fn multiply_in_parts<T: Float>(
    a: Matrix<T>,
    b: Matrix<T>,
    start: Start<T>,
    parts: usize,
    out: &mut [T],
) -> Result<(), OutOfMemory> {
    let (m, k, n) = (a.rows, a.cols, b.cols);
    assert_eq!(k, b.rows, "the inner sizes of a product differ");
    let part_len = k.div_ceil(parts).next_multiple_of(16);
    let mut partials = Scratch::<T>::new(k.div_ceil(part_len) * m * n)?;
    pool::for_each_chunk(&mut partials, m * n, |at, partial| {
        let first = at / (m * n) * part_len;
        let terms = first..k.min(first + part_len);
        let start = if first == 0 { start } else { Start::Zero };
        super::multiply_serial(a.block(0..m, terms.clone()), b.block(terms, 0..n), start, partial, n);
    });
    pool::for_each_chunk(out, (TASK_WORK / ELEMENT_WORK / parts).next_power_of_two(), |at, sums| {
        sums.copy_from_slice(&partials[at..][..sums.len()]);
        for partial in partials.chunks(m * n).skip(1) {
            sums.iter_mut().zip(&partial[at..]).for_each(|(sum, &term)| *sum = *sum + term);
        }
    });
    Ok(())
}

/// The plain loop, for types without a tuned one. `mul_add(sum, x, y)` adds one term to a sum.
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
