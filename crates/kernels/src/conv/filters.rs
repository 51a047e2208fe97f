//! Weights, packed in the order in which the tiles read them.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::sweep::{Sweep, offset, unravel};
use super::{Weights, product};
use crate::gemm::{Float, Matrix, spans};

const PACKED_PER_TASK: usize = 1 << 13;

/// Laid out by group, panel of target channels, block of source channels, tap, source channel and target channel.
/// Depthwise weights are laid out by tap and channel.
pub(super) struct Filters<'a, T> {
    sweep: &'a Sweep,
    packed: Scratch<T>,
}

impl<'a, T: Float> Filters<'a, T> {
    pub fn pack(sweep: &'a Sweep, weights: Weights<T>) -> Result<Self, OutOfMemory> {
        let Sweep { groups, group_sources, group_targets, ref taps, .. } = *sweep;
        let [output_stride, input_stride, tap_strides @ ..] = weights.strides;
        if sweep.is_depthwise() {
            let mut packed = Scratch::new(groups.saturating_mul(taps.len()))?;
            for (row, &tap) in packed.chunks_mut(groups).zip(taps) {
                let data = &weights.data[offset(tap, tap_strides)..];
                row.iter_mut().enumerate().for_each(|(channel, weight)| *weight = data[channel * output_stride]);
            }
            return Ok(Self { sweep, packed });
        }
        let (group_outputs, row_stride, col_stride) = match sweep.is_backward {
            false => (group_targets, input_stride, output_stride),
            true => (group_sources, output_stride, input_stride),
        };
        let routines = T::routines();
        let mut packed = Scratch::new(product([groups, routines.padded(group_targets), group_sources, taps.len()]))?;
        let (panel_cols, block) = (routines.panel_cols(), sweep.source_block());
        let counts = [groups, group_targets.div_ceil(panel_cols), group_sources.div_ceil(block)];
        let grain = PACKED_PER_TASK.div_ceil(packed.len() / product(counts));
        let shared = DisjointSlice::new(&mut packed);
        pool::for_each_range(product(counts), grain, |tasks| {
            for [group, panel, source] in tasks.map(|task| unravel(task, counts)) {
                let targets = panel * panel_cols..group_targets.min((panel + 1) * panel_cols);
                let sources = source * block..group_sources.min((source + 1) * block);
                let width = routines.padded(targets.len());
                // SAFETY: each task has its own block of its own panel.
                let to = unsafe { shared.slice(Self::place(sweep, group, &targets, &sources)) };
                for (to, &tap) in to.chunks_mut(sources.len() * width).zip(taps) {
                    let data = &weights.data[group * group_outputs * output_stride + offset(tap, tap_strides)..];
                    let all = Matrix { data, rows: group_sources, cols: group_targets, row_stride, col_stride };
                    routines.pack(all.block(sources.clone(), targets.clone()), to, width);
                }
            }
        });
        Ok(Self { sweep, packed })
    }

    fn place(sweep: &Sweep, group: usize, targets: &Range<usize>, sources: &Range<usize>) -> Range<usize> {
        let routines = T::routines();
        let panel = (group * routines.padded(sweep.group_targets) + targets.start) * sweep.group_sources;
        let at = |source: usize| (panel + source * routines.padded(targets.len())) * sweep.taps.len();
        at(sources.start)..at(sources.end)
    }

    /// The panels that take a block of `sources` to `targets` through `taps`: their channels, data and row stride.
    pub fn panels(
        &self,
        group: usize,
        targets: Range<usize>,
        sources: &Range<usize>,
        taps: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &[T], usize)> {
        let (sweep, routines) = (self.sweep, T::routines());
        let cols = if sweep.is_depthwise() { targets.len() } else { routines.panel_cols() };
        spans(targets, cols).map(move |targets| {
            let (first, stride) = if sweep.is_depthwise() {
                ((taps.start * sweep.groups + targets.start).min(self.packed.len()), sweep.groups)
            } else {
                let width = routines.padded(targets.len());
                (Self::place(sweep, group, &targets, sources).start + taps.start * sources.len() * width, width)
            };
            (targets, &self.packed[first..], stride)
        })
    }
}
