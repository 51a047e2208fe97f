//! Reading and writing at positions that an array of indices gives. A negative index counts from the end.

use std::ops::Range;

use pelton_runtime::{DisjointSlice, pool};

use crate::grid::{Axis, Grid};
use crate::reduce::{Element, tuned};
use pelton_simd::vectorized;

/// Elements in one pool task, where each has an index of its own, and where whole rows move.
const ELEMENT_GRAIN: usize = 1 << 13;
const ROW_GRAIN: usize = 1 << 15;
/// Threads share a row only in pieces of at least so many elements.
const PIECE: usize = 32;

/// The first index outside `allowed`.
pub fn first_outside(indices: &[i64], allowed: Range<i64>) -> Option<i64> {
    let count = allowed.end.abs_diff(allowed.start);
    let is_outside = move |index: i64| index.wrapping_sub(allowed.start) as u64 >= count;
    let any = vectorized(
        #[inline(always)]
        || indices.iter().fold(0, |any, &index| any | u64::from(is_outside(index))),
    );
    if any == 0 { None } else { indices.iter().copied().find(|&index| is_outside(index)) }
}

/// The offset of an index along the indexed axis.
#[inline(always)]
fn locate(index: i64, indexed: Axis<1>) -> usize {
    let position = (index as usize).wrapping_add(if index < 0 { indexed.len } else { 0 });
    assert!(position < indexed.len, "indices are checked beforehand");
    position * indexed.strides[0]
}

/// Fills `out`, in the order of `grid`, which has the strides of `x` (0 along the indexed axis) and of the indices.
pub fn gather<T: Element>(x: &[T], indexed: Axis<1>, indices: &[i64], grid: &Grid<2>, out: &mut [T]) {
    assert_eq!(out.len(), grid.positions());
    let [x_stride, index_stride] = grid.inner().strides;
    let moves_rows = [x_stride, index_stride] == [1, 0];
    pool::for_each_chunk(out, if moves_rows { ROW_GRAIN } else { ELEMENT_GRAIN }, |first, mut out| {
        for ([from, index], len) in grid.runs(first..first + out.len()) {
            let run = out.split_off_mut(..len).expect("the runs cover the chunk");
            if moves_rows {
                run.copy_from_slice(&x[from + locate(indices[index], indexed)..][..len]);
            } else {
                for (at, out) in run.iter_mut().enumerate() {
                    *out = x[from + at * x_stride + locate(indices[index + at * index_stride], indexed)];
                }
            }
        }
    });
}

/// A scatter, waiting for its target. Strides come in threes: of the target, the indices and the updates.
pub struct Scatter<'a, T> {
    pub indices: &'a [i64],
    pub updates: &'a [T],
    /// The target's indexed axis.
    pub indexed: Axis<1>,
    /// That axis in the indices and updates; its stride in the target is 0.
    pub along: Axis<3>,
    /// All other axes.
    pub across: Grid<3>,
}

impl<T: Element> Scatter<'_, T> {
    /// Replaces elements of `target` by `combine(element, update)`. Each gets its updates in order along the axis.
    ///
    /// # Safety
    /// No two pairs of a position in `across` and one that the indices name may share an element of the target.
    pub unsafe fn apply(mut self, target: &mut [T], combine: impl Fn(T, T) -> T + Sync) {
        if self.across.positions() == 0 || self.along.len == 0 {
            return;
        }
        let last = self.along.advance(self.across.last(), self.along.len - 1);
        assert!(last[0] + locate(-1, self.indexed) < target.len());
        assert!(last[1] < self.indices.len() && last[2] < self.updates.len());
        let inner = self.across.inner();
        let has_rows = inner.spacing(0) < self.indexed.spacing(0) || inner.spacing(2) < self.along.spacing(2);
        let row = if has_rows { self.across.pop() } else { Axis::UNIT };
        let whole_rows = row.strides == [1, 0, 1];

        // Any cut that gives each element of the target to one task leaves the same bits, so it may follow the threads.
        let (planes, plane_work) = (self.across.positions(), self.along.len * row.len);
        let grain = if whole_rows { ROW_GRAIN } else { ELEMENT_GRAIN };
        let most_parts = (plane_work / grain).min(if whole_rows && row.len >= PIECE { 64 } else { row.len / PIECE });
        let parts = 1 << most_parts.clamp(1, pool::threads().div_ceil(planes)).ilog2();
        let target = DisjointSlice::new(target);
        pool::for_each_range(planes * parts, if parts > 1 { 1 } else { grain / plane_work }, |tasks| {
            for task in tasks {
                let (corner, part) = (self.across.offsets(task / parts), task % parts);
                // SAFETY: the offsets were checked above. Tasks differ in their planes, or else in the target's rows
                // or columns that they take.
                unsafe {
                    if whole_rows {
                        self.update_rows(&target, corner, row.len, [part, parts], &combine);
                    } else {
                        let [start, end] = [part, part + 1].map(|border| border * row.len / parts);
                        let piece = Axis { len: end - start, ..row };
                        self.update_elements(target.as_ptr(), row.advance(corner, start), piece, &combine);
                    }
                }
            }
        });
    }

    /// Takes the target's rows whose number is `part` modulo `parts`, a power of two. No other thread may use them.
    unsafe fn update_rows(
        &self,
        target: &DisjointSlice<'_, T>,
        corner: [usize; 3],
        width: usize,
        [part, parts]: [usize; 2],
        combine: impl Fn(T, T) -> T,
    ) {
        tuned::<T, _>(
            #[inline(always)]
            || {
                for step in 0..self.along.len {
                    let [to, index, from] = self.along.advance(corner, step);
                    let number = locate(self.indices[index], Axis { strides: [1], ..self.indexed });
                    if number & (parts - 1) == part {
                        let to = to + number * self.indexed.strides[0];
                        // SAFETY: as the caller promises.
                        let row = unsafe { target.slice(to..to + width) };
                        for (element, &update) in row.iter_mut().zip(&self.updates[from..from + width]) {
                            *element = combine(*element, update);
                        }
                    }
                }
            },
        );
    }

    /// All offsets must be in bounds, and no other thread may use these columns of the target.
    unsafe fn update_elements(&self, target: *mut T, corner: [usize; 3], row: Axis<3>, combine: impl Fn(T, T) -> T) {
        let Self { indices, updates, indexed, along, .. } = *self;
        let (outer, inner) = if row.len == 1 { (row, along) } else { (along, row) };
        for start in (0..outer.len).map(|step| outer.advance(corner, step)) {
            for [to, index, from] in (0..inner.len).map(|step| inner.advance(start, step)) {
                // SAFETY: as the caller promises; `locate` keeps to the indexed axis.
                unsafe {
                    let element = target.add(to + locate(*indices.get_unchecked(index), indexed));
                    *element = combine(*element, *updates.get_unchecked(from));
                }
            }
        }
    }
}

/// Counts the true elements of a mask, and writes their positions if `out` has room for exactly those.
pub fn nonzero(mask: &[u8], out: &mut [i64]) -> usize {
    let count = mask.chunks(255).map(|chunk| usize::from(chunk.iter().map(|&set| set.min(1)).sum::<u8>())).sum();
    if count == out.len() {
        // Every position is written, and a false one is written over: a branch on the mask would be mispredicted.
        let (mut filled, mut position) = (0, 0);
        while filled < count {
            out[filled] = position as i64;
            (filled, position) = (filled + usize::from(mask[position] != 0), position + 1);
        }
    }
    count
}
