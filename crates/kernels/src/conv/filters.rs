//! Weights, packed in the order in which the tiles read them.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::sweep::{Sweep, offset, unravel};
use super::{Weights, product};
use pelton_gemm::{Matrix, StripLayout, Term, WORKSPACE_BYTES, spans, with_workspace};

const PACKED_PER_TASK: usize = 1 << 13;

/// Laid out by group, panel of target channels, block of source channels, tap, source channel and target channel.
/// Depthwise weights are laid out by tap and channel.
pub(super) struct Filters<'a, T> {
    sweep: &'a Sweep,
    packed: &'a [T],
    pub form: StripLayout,
}

impl<'a, T: Term> Filters<'a, T> {
    /// `packed` comes from [`Filters::pack`].
    pub fn new(sweep: &'a Sweep, packed: &'a [T]) -> Self {
        assert_eq!(packed.len(), Self::len(sweep), "packed for another convolution");
        Self { sweep, packed, form: Self::form(sweep) }
    }

    fn len(sweep: &Sweep) -> usize {
        let targets = if sweep.is_depthwise() { 1 } else { T::kernel().padded(sweep.group_targets) };
        product([sweep.groups, targets, sweep.group_sources, sweep.taps.len()])
    }

    fn form(sweep: &Sweep) -> StripLayout {
        let (kernel, piece) = (T::kernel(), T::kernel().piece_lanes());
        let is_narrow =
            sweep.group_targets <= kernel.lanes.min(kernel.panel_cols() / piece) && kernel.has_narrow_tiles();
        if is_narrow && sweep.group_sources.is_multiple_of(piece) { StripLayout::Narrow } else { StripLayout::General }
    }

    pub fn pack(sweep: &Sweep, weights: Weights<T>) -> Result<Scratch<T>, OutOfMemory> {
        let Sweep { groups, group_sources, group_targets, ref taps, .. } = *sweep;
        let [output_stride, input_stride, tap_strides @ ..] = weights.strides;
        let mut packed = Scratch::new(Self::len(sweep))?;
        if sweep.is_depthwise() {
            for (row, &tap) in packed.chunks_mut(groups).zip(taps) {
                let data = &weights.data[offset(tap, tap_strides)..];
                row.iter_mut().enumerate().for_each(|(channel, weight)| *weight = data[channel * output_stride]);
            }
            return Ok(packed);
        }
        let (kernel, form) = (T::kernel(), Self::form(sweep));
        let (group_outputs, row_stride, col_stride) = match sweep.is_backward {
            false => (group_targets, input_stride, output_stride),
            true => (group_sources, output_stride, input_stride),
        };
        let tap_offsets: Vec<_> = taps.iter().map(|&tap| offset(tap, tap_strides)).collect();
        let (panel_cols, block) = (kernel.panel_cols(), sweep.source_block());
        let counts = [groups, group_targets.div_ceil(panel_cols), group_sources.div_ceil(block)];
        let grain = PACKED_PER_TASK.div_ceil(packed.len() / product(counts));
        let shared = DisjointSlice::new(&mut packed);
        pool::for_each_range(product(counts), grain, |tasks| {
            for [group, panel, source] in tasks.map(|task| unravel(task, counts)) {
                let targets = panel * panel_cols..group_targets.min((panel + 1) * panel_cols);
                let sources = source * block..group_sources.min((source + 1) * block);
                // SAFETY: each task has its own block of its own panel.
                let to = unsafe { shared.slice(Self::place(sweep, group, &targets, &sources)) };
                let data = &weights.data[group * group_outputs * output_stride..];
                let all = Matrix { data, rows: group_sources, cols: group_targets, row_stride, col_stride };
                pack_block(all.block(sources, targets), &tap_offsets, form, to);
            }
        });
        Ok(packed)
    }

    fn place(sweep: &Sweep, group: usize, targets: &Range<usize>, sources: &Range<usize>) -> Range<usize> {
        let kernel = T::kernel();
        let panel = (group * kernel.padded(sweep.group_targets) + targets.start) * sweep.group_sources;
        let at = |source: usize| (panel + source * kernel.padded(targets.len())) * sweep.taps.len();
        at(sources.start)..at(sources.end)
    }

    /// What is read after the panel of `cols` and `sources`: the next of `targets`, or else their first for the next
    /// sources, or else what follows them.
    pub fn after(&self, group: usize, targets: &Range<usize>, cols: &Range<usize>, sources: &Range<usize>) -> &'a [T] {
        let Sweep { group_sources, group_targets, .. } = *self.sweep;
        let [col, source] = match (cols.end < targets.end, sources.end < group_sources) {
            (true, _) => [cols.end, sources.start],
            (false, true) => [targets.start, sources.end],
            (false, false) => [cols.end, 0],
        };
        if self.sweep.is_depthwise() || col == group_targets {
            return &[];
        }
        let cols = col..group_targets.min(col + T::kernel().panel_cols());
        let sources = source..group_sources.min(source + self.sweep.source_block());
        &self.packed[Self::place(self.sweep, group, &cols, &sources)]
    }

    /// The panels that take a block of `sources` to `targets` through `taps`: their channels, their data, and the
    /// room that each term has in it.
    pub fn panels(
        &self,
        group: usize,
        targets: Range<usize>,
        sources: &Range<usize>,
        taps: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &[T], usize)> {
        let (sweep, kernel) = (self.sweep, T::kernel());
        let cols = if sweep.is_depthwise() { targets.len() } else { kernel.panel_cols() };
        spans(targets, cols).map(move |targets| {
            let (first, stride) = if sweep.is_depthwise() {
                ((taps.start * sweep.groups + targets.start).min(self.packed.len()), sweep.groups)
            } else {
                let width = kernel.padded(targets.len());
                (Self::place(sweep, group, &targets, sources).start + taps.start * sources.len() * width, width)
            };
            (targets, &self.packed[first..], stride)
        })
    }
}

/// Packs one matrix for each tap. They lie at `tap_offsets` from `first`.
pub(super) fn pack_block<T: Term>(first: Matrix<T>, tap_offsets: &[usize], form: StripLayout, to: &mut [T]) {
    let (kernel, taps) = (T::kernel(), tap_offsets.len());
    let width = kernel.padded(first.cols);
    let taps_are_dense = tap_offsets.iter().all(|&at| at < taps);
    if form == StripLayout::General && taps_are_dense && (2..=WORKSPACE_BYTES / size_of::<T>() / width).contains(&taps)
    {
        // Only the taps lie side by side, so they are what registers can transpose.
        return with_workspace(|turned| {
            let rows = tap_offsets.iter().max().map_or(0, |last| last + 1);
            for source in 0..first.rows {
                kernel.pack(Matrix { rows, row_stride: 1, ..first.shifted(source * first.row_stride) }, turned, width);
                for (to, at) in to.chunks_exact_mut(first.rows * width).zip(tap_offsets) {
                    to[source * width..][..width].copy_from_slice(&turned[at * width..][..width]);
                }
            }
        });
    }
    for (to, &at) in to.chunks_exact_mut(first.rows * width).zip(tap_offsets) {
        let from = first.shifted(at);
        if form == StripLayout::Narrow { pack_narrow(from, to) } else { kernel.pack(from, to, width) }
    }
}

/// Packs for [`StripLayout::Narrow`]: each piece's worth of rows becomes one row, which holds a piece for each column.
fn pack_narrow<T: Term>(from: Matrix<T>, to: &mut [T]) {
    let piece = T::kernel().piece_lanes();
    to.fill(T::zeroed());
    for (step, to) in to.chunks_mut(piece * T::kernel().lanes).enumerate() {
        for (col, to) in to.chunks_exact_mut(piece).take(from.cols).enumerate() {
            let from_piece = &from.data[step * piece * from.row_stride + col * from.col_stride..];
            to.iter_mut().enumerate().for_each(|(row, weight)| *weight = from_piece[row * from.row_stride]);
        }
    }
}
