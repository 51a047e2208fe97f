//! Long sums with a small result: ranges of the inner index are summed apart, and then added in order, in `f64`.

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::method::Method;
use super::serial::Product;
use crate::formats::Accumulator;
use crate::{Kernel, Lhs, Matrix, Panels, Start, Sum, WeightFormat, spans};

/// A result up to this size has too few tiles to share, so a long sum is split instead.
const SMALL_RESULT: usize = 128 * 256;
const SHORTEST_PART: usize = 1024;
const MOST_PARTS: usize = 64;
/// From so many terms on, rounding would pile up within a part, which is therefore summed in blocks too.
const VERY_LONG: usize = 1 << 16;
/// The terms that each lane sums in a block, for each element of the result. Larger results need longer blocks to
/// repay their conversion.
const BLOCK_TERMS: usize = 32;
const LONGEST_BLOCK: usize = 2048;
const COMBINED_PER_TASK: usize = 1 << 15;

/// How many parts each of `items` products of this shape is cut into, if any.
pub(crate) fn count([m, k, n]: [usize; 3], items: usize, affordable_tasks: usize) -> Option<usize> {
    let parts = (k / SHORTEST_PART).min(affordable_tasks / items).min(MOST_PARTS);
    (parts >= 2 && m * n <= SMALL_RESULT && (items == 1 || k >= VERY_LONG)).then_some(parts)
}

pub(crate) fn multiply<F: WeightFormat>(
    kernel: &'static Kernel<F::Decoded>,
    a: Matrix<Lhs<F>>,
    b: Matrix<F>,
    panels: Option<Panels<F>>,
    start: Start<Sum<F>>,
    parts: usize,
    out: &mut [Sum<F>],
) -> Result<(), OutOfMemory> {
    let (m, k, n) = (a.rows, a.cols, b.cols);
    assert_eq!(k, b.rows, "the inner sizes of a product differ");
    let part_len = k.div_ceil(parts).next_multiple_of(16);
    let lanes = if panels.is_none() && matches!(Method::choose(kernel, a, b), Method::Dots) { kernel.lanes } else { 1 };
    let mut partials = Scratch::<Sum<F>>::new(k.div_ceil(part_len) * m * n)?;
    pool::for_each_chunk(&mut partials, m * n, |at, partial| {
        let sum = |terms: std::ops::Range<usize>, out: &mut [Sum<F>]| {
            let start = if terms.start == 0 { start } else { Start::Zero };
            let panels = panels.map(|panels| panels.skip(terms.start, 0));
            let (a, b, c) = (a.block(0..m, terms.clone()), b.block(terms, 0..n), out.as_mut_ptr());
            let part = Product { kernel, a, b, panels, start, c, c_stride: n, completed: None };
            // SAFETY: the partial holds `m` rows of `n` elements, and is this task's alone.
            unsafe { Method::choose(kernel, a, b).run(part) };
        };
        let first = at / (m * n) * part_len;
        let terms = first..k.min(first + part_len);
        if k < VERY_LONG {
            return sum(terms, partial);
        }
        let mut totals = vec![0.0; m * n];
        for block in spans(terms, (BLOCK_TERMS * m * n).min(LONGEST_BLOCK) * lanes) {
            sum(block, partial);
            add(&mut totals, partial);
        }
        round(&totals, partial);
    });
    pool::for_each_chunk(out, (COMBINED_PER_TASK / parts).next_power_of_two(), |at, sums| {
        let mut totals = vec![0.0; sums.len()];
        partials.chunks(m * n).for_each(|partial| add(&mut totals, &partial[at..]));
        round(&totals, sums);
    });
    Ok(())
}

fn add<T: Accumulator>(totals: &mut [f64], terms: &[T]) {
    totals.iter_mut().zip(terms).for_each(|(total, &term)| *total += term.widened());
}

fn round<T: Accumulator>(totals: &[f64], out: &mut [T]) {
    out.iter_mut().zip(totals).for_each(|(out, &total)| *out = T::rounded(total));
}
