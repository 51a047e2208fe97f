//! Work along one axis of a dense array: scans, and the search for known extremes.

use std::ops::Range;

use pelton_runtime::{DisjointSlice, pool};

use crate::reduce::{Element, Fold, tuned};

/// Elements that one pool task reads.
const GRAIN: usize = 1 << 14;
/// The most lines that are worked on side by side.
const STRIP: usize = 256;

/// A dense array seen as (planes, len, columns), whose lines run along the middle axis.
#[derive(Debug, Clone, Copy)]
pub struct Lines {
    pub planes: usize,
    pub len: usize,
    pub columns: usize,
}

impl Lines {
    pub(crate) fn count(self) -> usize {
        self.planes * self.columns
    }

    pub(crate) fn elements(self) -> usize {
        self.count() * self.len
    }

    /// The offset of a line's first element.
    pub(crate) fn start(self, line: usize) -> usize {
        line / self.columns * self.columns * self.len + line % self.columns
    }

    /// The lines in one pool task.
    fn grain(self) -> usize {
        (GRAIN / self.len).max(self.columns.min(STRIP))
    }

    /// Cuts some lines into strips of neighbours in memory.
    fn strips(self, mut lines: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let first = lines.start;
            lines.start += lines.len().min(self.columns - first % self.columns).min(STRIP);
            (first < lines.start).then_some(first..lines.start)
        })
    }
}

/// The running totals of each line, laid out like `x`.
pub fn scan<T: Element, F: Fold<T>>(x: &[T], shape: Lines, out: &mut [T]) {
    assert_eq!([x.len(), out.len()], [shape.elements(); 2]);
    if x.is_empty() {
        return;
    }
    let Lines { len, columns, .. } = shape;
    if columns == 1 {
        return pool::for_each_chunk(out, shape.grain() * len, |first, out| {
            for (out, line) in out.chunks_exact_mut(len).zip(x[first..].chunks_exact(len)) {
                let mut total = F::start(line[0]);
                out[0] = line[0];
                for (out, &element) in out[1..].iter_mut().zip(&line[1..]) {
                    total = F::combine(total, F::start(element));
                    *out = F::finish(total);
                }
            }
        });
    }
    let out = DisjointSlice::new(out);
    pool::for_each_range(shape.count(), shape.grain(), |lines| {
        let mut totals = [F::IDENTITY; STRIP];
        for strip in shape.strips(lines) {
            for (step, start) in (shape.start(strip.start)..).step_by(columns).take(len).enumerate() {
                // SAFETY: these elements belong to the task's own lines.
                let out = unsafe { out.slice(start..start + strip.len()) };
                for ((out, total), &element) in out.iter_mut().zip(&mut totals).zip(&x[start..]) {
                    *total = if step == 0 { F::start(element) } else { F::combine(*total, F::start(element)) };
                    *out = F::finish(*total);
                }
            }
        }
    });
}

/// The first position in each line of its element of `wanted`, which must be there. NaN matches NaN.
pub fn find<T: Element>(x: &[T], shape: Lines, wanted: &[T], out: &mut [i64]) {
    assert_eq!([x.len(), wanted.len(), out.len()], [shape.elements(), shape.count(), shape.count()]);
    if x.is_empty() {
        return;
    }
    pool::for_each_chunk(out, shape.grain(), |first, out| {
        tuned::<T, _>(
            #[inline(always)]
            || {
                if shape.columns == 1 {
                    let lines = x[first * shape.len..].chunks_exact(shape.len);
                    for ((out, &wanted), line) in out.iter_mut().zip(&wanted[first..]).zip(lines) {
                        *out = find_in_run(line, wanted) as i64;
                    }
                    return;
                }
                for strip in shape.strips(first..first + out.len()) {
                    let (x, out) = (&x[shape.start(strip.start)..], &mut out[strip.start - first..strip.end - first]);
                    // Going backwards leaves the first match.
                    for step in (0..shape.len).rev() {
                        let pairs = x[step * shape.columns..].iter().zip(&wanted[strip.clone()]);
                        for (out, (&element, &wanted)) in out.iter_mut().zip(pairs) {
                            *out = std::hint::select_unpredictable(matches(element, wanted), step as i64, *out);
                        }
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn matches<T: Element>(element: T, wanted: T) -> bool {
    (element == wanted) | (element.is_not_a_number() & wanted.is_not_a_number())
}

#[inline(always)]
fn find_in_run<T: Element>(run: &[T], wanted: T) -> usize {
    let mut skipped = 0;
    // Whole chunks are tested without branching, so that the test is vectorized.
    for chunk in run.as_chunks::<64>().0 {
        let mut any = false;
        for &element in chunk {
            any |= matches(element, wanted);
        }
        if any {
            break;
        }
        skipped += chunk.len();
    }
    run[skipped..].iter().position(|&element| matches(element, wanted)).map_or(0, |at| skipped + at)
}
