//! Runs a fused loop over operands with any strides, on the pool.

use std::mem::MaybeUninit;
use std::ops::Range;

use pelton_runtime::memory::OutOfMemory;
use pelton_runtime::pool;
use smallvec::SmallVec;

use super::totals::{Folding, Totals};
use super::{Loop, Workspace};
use crate::reduce::TileFold;
use crate::strided::Strided;
use crate::tiling::{Limits, Staged, Tiling};

/// The most inputs and results of a loop together.
pub const MOST_OPERANDS: usize = 16;
/// The elements of a pool task, times the steps that each goes through.
const TASK_WORK: usize = 1 << 16;
const TASK_ELEMENTS: Range<usize> = 1 << 12..1 << 14;
/// Staging rows up to this length costs less than starting each step anew for each row.
const SHORT_ROW: usize = 256;

/// What becomes of a result of the loop.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Store(Strided<'a>),
    /// Its float32 values are reduced into these elements, which are dense in the loop's order.
    Fold(TileFold, *mut f32),
}

/// How a value passes between its register and an operand.
#[derive(Clone, Copy)]
struct Transfer {
    value: usize,
    /// Whether the steps use the operand's own memory, and not the register.
    is_direct: bool,
}

struct TiledLoop<'a> {
    formula: &'a Loop,
    /// Its operands are the inputs, the stores, and then the totals if there are any.
    tiling: Tiling<MOST_OPERANDS>,
    transfers: SmallVec<[Transfer; MOST_OPERANDS]>,
    folds: SmallVec<[(usize, TileFold); 2]>,
}

impl Loop {
    /// Visits the axes in `order`, the outermost first. Folds run along the axes for which `is_reduced` holds.
    ///
    /// # Safety
    /// Every operand must be aligned and valid at each index below `dims`, of which none is 0. No two indices of the
    /// stores may share an element, and nothing else may use a target, except an input that is the very same elements
    /// in the same places as a store.
    pub unsafe fn run(
        &self,
        dims: &[usize],
        order: &[usize],
        is_reduced: &dyn Fn(usize) -> bool,
        inputs: &[Strided<'_>],
        targets: &[Target<'_>],
    ) -> Result<(), OutOfMemory> {
        assert_eq!([inputs.len(), targets.len()], [self.inputs, self.results.len()]);
        let has_folds = targets.iter().any(|target| matches!(target, Target::Fold(..)));
        let folding = has_folds.then(|| Folding::new(dims, order, is_reduced));
        let plan = TiledLoop::new(self, dims, order, inputs, targets, folding.as_ref());
        let (tiles, tile_len) = (plan.tiling.tiles(), plan.tiling.tile_len());
        let task_len =
            (TASK_WORK / (self.values.len() - self.inputs).max(1)).clamp(TASK_ELEMENTS.start, TASK_ELEMENTS.end);
        let Some(folding) = &folding else {
            // SAFETY: as the caller promises; the tiles partition the stores.
            pool::for_each_range(tiles, task_len / tile_len, |tiles| unsafe { plan.run(tiles, 0, &mut []) });
            return Ok(());
        };
        let grain = task_len.max(folding.least_task()).div_ceil(tile_len);
        let first_total = |task: usize| {
            let mut first = 0;
            plan.tiling
                .for_each(task * grain..task * grain + 1, |tile| first = tile.home(plan.transfers.len()).0.addr());
            folding.slab_start(first)
        };
        let mut totals = Totals::new(folding, tiles.div_ceil(grain), grain * tile_len, plan.folds.len())?;
        // SAFETY: as above.
        totals.for_each_task(|task, partials| unsafe {
            plan.run(task * grain..tiles.min((task + 1) * grain), first_total(task), partials);
        });
        let folds = targets.iter().filter_map(|&target| match target {
            Target::Fold(fold, out) => Some((fold, out)),
            Target::Store(_) => None,
        });
        for (at, (fold, out)) in folds.enumerate() {
            // SAFETY: the target has an element for each position along the kept axes.
            totals.finish(at, fold, first_total, unsafe { std::slice::from_raw_parts_mut(out, folding.results) });
        }
        Ok(())
    }

    /// Runs over a matrix on this thread alone.
    ///
    /// # Safety
    /// As for [`Loop::run`].
    pub unsafe fn run_here(&self, dims: [usize; 2], inputs: &[Strided<'_>], stores: &[Target<'_>]) {
        assert_eq!([inputs.len(), stores.len()], [self.inputs, self.results.len()]);
        let plan = TiledLoop::new(self, &dims, &[0, 1], inputs, stores, None);
        assert!(plan.folds.is_empty());
        // SAFETY: as the caller promises.
        unsafe { plan.run(0..plan.tiling.tiles(), 0, &mut []) }
    }
}

impl<'a> TiledLoop<'a> {
    #[inline(always)]
    fn new(
        formula: &'a Loop,
        dims: &[usize],
        order: &[usize],
        inputs: &[Strided<'_>],
        targets: &[Target<'_>],
        folding: Option<&Folding>,
    ) -> Self {
        let mut operands = SmallVec::<[_; MOST_OPERANDS]>::from_slice(inputs);
        let mut transfers: SmallVec<[_; MOST_OPERANDS]> =
            (0..inputs.len()).map(|value| Transfer { value, is_direct: true }).collect();
        let mut folds = SmallVec::new();
        for (result, &target) in targets.iter().enumerate() {
            let value = usize::from(formula.results[result]);
            match target {
                Target::Fold(fold, _) => folds.push((value, fold)),
                Target::Store(store) => {
                    for input in (0..inputs.len()).filter(|&input| inputs[input].start == store.start) {
                        transfers[input].is_direct &= formula.is_done_with(input, result);
                    }
                    let is_direct = formula.is_step(value) && transfers.iter().all(|other| other.value != value);
                    transfers.push(Transfer { value, is_direct });
                    operands.push(store);
                }
            }
        }
        let bytes = |value: usize| usize::from(formula.values[value].bytes);
        assert!(
            transfers.iter().zip(&operands).all(|(transfer, operand)| bytes(transfer.value) == operand.element_bytes)
        );
        assert!(folds.iter().all(|&(value, _)| bytes(value) == size_of::<f32>()));
        operands.extend(folding.map(Folding::operand));
        let limits =
            Limits { elements: formula.tile, short_row: SHORT_ROW.min(formula.tile), may_transpose: folds.is_empty() };
        let tiling = Tiling::new(dims, order, &operands, limits);
        transfers
            .iter_mut()
            .enumerate()
            .for_each(|(operand, transfer)| transfer.is_direct &= tiling.is_contiguous(operand));
        Self { formula, tiling, transfers, folds }
    }

    /// `partials` has an equal part for each fold, with the totals from position `first_total` on.
    unsafe fn run(&self, tiles: Range<usize>, first_total: usize, partials: &mut [f64]) {
        let span = partials.len().checked_div(self.folds.len()).unwrap_or(1);
        partials.chunks_mut(span).zip(&self.folds).for_each(|(totals, (_, fold))| totals.fill(fold.identity));
        let mut workspace = Workspace(MaybeUninit::uninit());
        let mut places = self.formula.registers(&mut workspace, self.tiling.tile_len());
        let mut staged = [Staged::default(); MOST_OPERANDS];
        let (transfers, inputs) = (self.transfers.as_slice(), self.formula.inputs);
        self.tiling.for_each(tiles, |tile| {
            for (operand, &Transfer { value, is_direct }) in transfers.iter().enumerate() {
                if is_direct {
                    places[value] = tile.home(operand).0;
                } else if operand < inputs {
                    // SAFETY: the tile lies within the operand, and fits a register.
                    unsafe { tile.gather(operand, places[value], &mut staged[operand]) };
                }
            }
            self.formula.compute(&places, tile.len());
            for (operand, transfer) in transfers.iter().enumerate().skip(inputs).filter(|(_, store)| !store.is_direct) {
                // SAFETY: the tile lies within the store, and an input that shares its memory has been set aside.
                unsafe { tile.scatter(operand, places[transfer.value]) };
            }
            for (totals, &(value, fold)) in partials.chunks_mut(span).zip(&self.folds) {
                let (corner, strides) = tile.home(transfers.len());
                // SAFETY: the value is float32, and its tile has just been computed.
                let x = unsafe { std::slice::from_raw_parts(places[value].cast(), tile.len()) };
                (fold.absorb)(
                    &mut totals[corner.addr() - first_total..],
                    x,
                    tile.shape,
                    strides.map(isize::unsigned_abs),
                );
            }
        });
    }
}
