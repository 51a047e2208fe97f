//! The totals of a loop's reductions. Each task has its own, and they combine in order, whatever the thread count.

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;
use smallvec::{SmallVec, smallvec};

use crate::reduce::TileFold;
use crate::strided::Strided;

/// A task folds at least so many elements into each of its totals, so that combining them costs little.
const LEAST_DEPTH: usize = 32;
/// A loop with fewer elements gains little from threads.
const SMALL: usize = 1 << 14;

/// Whether reducing inside the loop beats storing the values and reducing them afterwards.
pub fn is_worth_folding(dims: &[usize], order: &[usize], is_reduced: &dyn Fn(usize) -> bool) -> bool {
    let folding = Folding::new(dims, order, is_reduced);
    let elements = folding.results * folding.depth;
    elements <= SMALL || (folding.depth >= LEAST_DEPTH && folding.least_task() <= SMALL.max(elements / 8))
}

/// Which total each position of the loop goes to.
pub(super) struct Folding {
    strides: SmallVec<[isize; 5]>,
    pub results: usize,
    /// The positions that go to one total.
    depth: usize,
    /// The totals along the kept axes inside the outermost reduced one. The loop finishes one slab after the other.
    slab: usize,
}

impl Folding {
    pub fn new(dims: &[usize], order: &[usize], is_reduced: &dyn Fn(usize) -> bool) -> Self {
        let mut folding = Self { strides: smallvec![0; dims.len()], results: 1, depth: 1, slab: 1 };
        for &axis in order.iter().rev().filter(|&&axis| dims[axis] > 1) {
            if is_reduced(axis) {
                (folding.depth, folding.slab) = (folding.depth * dims[axis], folding.results);
            } else {
                folding.strides[axis] = folding.results as isize;
                folding.results *= dims[axis];
            }
        }
        folding
    }

    /// An operand whose addresses are the positions of the totals.
    pub fn operand(&self) -> Strided<'_> {
        Strided { start: std::ptr::null_mut(), element_bytes: 1, strides: &self.strides }
    }

    pub fn least_task(&self) -> usize {
        LEAST_DEPTH * self.slab
    }

    pub fn slab_start(&self, total: usize) -> usize {
        total - total % self.slab
    }
}

pub(super) struct Totals {
    /// The partial totals of each task and fold, and then room for the combined ones of one fold.
    memory: Scratch<f64>,
    tasks: usize,
    folds: usize,
    /// The most totals of one fold that a task reaches.
    span: usize,
}

impl Totals {
    pub fn new(folding: &Folding, tasks: usize, task_len: usize, folds: usize) -> Result<Self, OutOfMemory> {
        let span = folding.results.min((task_len / (folding.slab * folding.depth) + 2) * folding.slab);
        Ok(Self { memory: Scratch::new(tasks * folds * span + folding.results)?, tasks, folds, span })
    }

    pub fn for_each_task(&mut self, work: impl Fn(usize, &mut [f64]) + Sync) {
        let each = self.folds * self.span;
        pool::for_each_chunk(&mut self.memory[..self.tasks * each], each, |first, partials| {
            work(first / each, partials)
        });
    }

    /// Combines those of the fold at this position. `first_total` tells where each task's totals belong.
    pub fn finish(&mut self, position: usize, fold: TileFold, first_total: impl Fn(usize) -> usize, out: &mut [f32]) {
        let (partials, totals) = self.memory.split_at_mut(self.tasks * self.folds * self.span);
        totals.fill(fold.identity);
        for (task, partials) in partials.chunks_exact(self.span).skip(position).step_by(self.folds).enumerate() {
            (fold.merge)(&mut totals[first_total(task)..], partials);
        }
        out.iter_mut().zip(totals).for_each(|(out, total)| *out = *total as f32);
    }
}
