//! The positions and taps of a convolution, in one form for both directions.
//!
//! Going backward with a stride, each kernel element reaches only the inputs of one residue modulo the stride: its
//! phase. Each phase is then a convolution of stride one with its own taps, so no inserted zero is ever multiplied.

use std::ops::Range;

use pelton_runtime::memory::OutOfMemory;

use super::lanes::TermShape;
use super::{Axis, Geometry, product};

/// At position `p`, kernel element `k` reads the source at `p * source_step + shifts[k]`, and adds to the target at
/// `p * target_step + phases[k]`.
pub(super) struct Line {
    pub source: usize,
    pub source_step: usize,
    pub target: usize,
    pub target_step: usize,
    pub shifts: Vec<isize>,
    phases: Vec<usize>,
}

impl Line {
    fn forward(axis: Axis) -> Self {
        let shifts = (0..axis.kernel).map(|k| Self::reach(axis, k)).collect();
        let phases = vec![0; axis.kernel];
        Self { source: axis.input, source_step: axis.stride, target: axis.output, target_step: 1, shifts, phases }
    }

    fn backward(axis: Axis) -> Self {
        let stride = axis.stride as isize;
        let reaches = (0..axis.kernel).map(|k| Self::reach(axis, k));
        let (shifts, phases) = reaches.map(|at| (-at.div_euclid(stride), at.rem_euclid(stride) as usize)).unzip();
        Self { source: axis.output, source_step: 1, target: axis.input, target_step: axis.stride, shifts, phases }
    }

    /// The input position that the first output reads through kernel element `k`.
    fn reach(axis: Axis, k: usize) -> isize {
        (k * axis.dilation) as isize - axis.padding as isize
    }

    pub fn positions(&self, phase: usize) -> usize {
        (self.target - phase).div_ceil(self.target_step)
    }

    /// The least and the greatest shift.
    pub fn shift_bounds(&self) -> (isize, isize) {
        let (first, last) = (self.shifts[0], self.shifts[self.shifts.len() - 1]);
        (first.min(last), first.max(last))
    }
}

pub(super) struct Phase {
    pub residues: [usize; 3],
    /// Its part of [`Sweep::taps`].
    pub taps: Range<usize>,
}

/// Made only for convolutions in which no size is zero.
pub(super) struct Sweep {
    pub batch: usize,
    pub lines: [Line; 3],
    pub groups: usize,
    /// The terms that a group's source channels make, and those channels.
    pub group_sources: usize,
    pub group_channels: usize,
    pub group_targets: usize,
    /// Whether the source channels are the weights' first axis.
    pub is_backward: bool,
    /// Kernel elements by phase, and within one by the address that they read.
    pub taps: Vec<[usize; 3]>,
    pub phases: Vec<Phase>,
}

impl Sweep {
    pub fn new(geometry: &Geometry, is_backward: bool, term: TermShape) -> Result<Self, OutOfMemory> {
        let Geometry { batch, groups, group_inputs, group_outputs, axes } = geometry.in_terms(is_backward, term);
        let group_channels = if is_backward { geometry.group_outputs } else { geometry.group_inputs };
        // The largest table comes first: weights that are a broadcast can have any number of taps.
        let mut taps = table(indices(axes.map(|axis| axis.kernel)))?;
        let (lines, group_sources, group_targets) = match is_backward {
            false => (axes.map(Line::forward), group_inputs, group_outputs),
            true => (axes.map(Line::backward), group_outputs, group_inputs),
        };
        let residues_of = |tap: &[usize; 3]| [0, 1, 2].map(|axis| lines[axis].phases[tap[axis]]);
        if is_backward {
            taps.reverse();
            taps.sort_by_key(residues_of);
        }
        let phases = indices(lines.each_ref().map(|line| line.target_step.min(line.target))).map(|residues| {
            let first = taps.partition_point(|tap| residues_of(tap) < residues);
            Phase { residues, taps: first..taps.partition_point(|tap| residues_of(tap) <= residues) }
        });
        let phases = table(phases)?;
        Ok(Self { batch, lines, groups, group_sources, group_channels, group_targets, is_backward, taps, phases })
    }

    /// Whether each channel is convolved alone, so that vectors must run across groups.
    pub fn is_depthwise(&self) -> bool {
        self.group_channels == 1 && self.group_targets == 1
    }

    /// The groups that tiles see, and the columns in each. A depthwise convolution counts as one group.
    pub fn column_groups(&self) -> (usize, usize) {
        if self.is_depthwise() { (1, self.groups) } else { (self.groups, self.group_targets) }
    }

    /// The number of images, and of positions along each axis, in the phase that has `residues`.
    pub fn positions(&self, residues: [usize; 3]) -> [usize; 4] {
        let [depth, height, width] = [0, 1, 2].map(|axis| self.lines[axis].positions(residues[axis]));
        [self.batch, depth, height, width]
    }

    /// They count positions.
    pub fn source_strides(&self) -> [usize; 4] {
        strides(self.lines.each_ref().map(|line| line.source), 1)
    }

    pub fn target_strides(&self) -> [usize; 4] {
        strides(self.lines.each_ref().map(|line| line.target), self.groups * self.group_targets)
    }

    /// How many of a group's source channels are summed at a time, so that their window and weights stay in cache.
    pub fn source_block(&self) -> usize {
        const TERMS: usize = 640;
        (TERMS / self.taps.len() / 16 * 16).max(16).min(self.group_sources)
    }
}

/// The strides of the batch and the spatial axes in a dense channels-last array.
pub(super) fn strides([depth, height, width]: [usize; 3], channels: usize) -> [usize; 4] {
    let row = width.saturating_mul(channels);
    [product([depth, height, row]), height.saturating_mul(row), row, channels]
}

/// The `index`th position of a box, in row-major order.
pub(super) fn unravel<const N: usize>(mut index: usize, sizes: [usize; N]) -> [usize; N] {
    let mut position = [0; N];
    for (at, size) in position.iter_mut().zip(sizes).rev() {
        (*at, index) = (index % size, index / size);
    }
    position
}

pub(super) fn table<T>(rows: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>, OutOfMemory> {
    let mut table = Vec::new();
    table
        .try_reserve_exact(rows.len())
        .map_err(|_| OutOfMemory { bytes: rows.len().saturating_mul(size_of::<T>()) })?;
    table.extend(rows);
    Ok(table)
}

pub(super) fn indices(sizes: [usize; 3]) -> impl ExactSizeIterator<Item = [usize; 3]> {
    (0..product(sizes)).map(move |index| unravel(index, sizes))
}

pub(super) fn offset<const N: usize>(position: [usize; N], strides: [usize; N]) -> usize {
    position.iter().zip(strides).map(|(at, stride)| at * stride).sum()
}

/// Joins the ranges that continue one another, and visits each run that this gives, unless it is empty.
pub(super) fn for_each_run(ranges: impl Iterator<Item = Range<usize>>, mut visit: impl FnMut(Range<usize>)) {
    let mut ranges = ranges.filter(|range| !range.is_empty()).peekable();
    while let Some(mut run) = ranges.next() {
        while let Some(next) = ranges.next_if(|next| next.start == run.end) {
            run.end = next.end;
        }
        visit(run);
    }
}

/// Replaces `table` by the offset of each position of a box, in row-major order.
pub(super) fn list_offsets(table: &mut Vec<usize>, sizes: [usize; 4], strides: [usize; 4]) {
    table.clear();
    table.reserve(product(sizes));
    for image in 0..sizes[0] {
        for depth in 0..sizes[1] {
            for row in 0..sizes[2] {
                let mut next = offset([image, depth, row, 0], strides);
                table.extend((0..sizes[3]).map(|_| {
                    let own = next;
                    next = own.wrapping_add(strides[3]);
                    own
                }));
            }
        }
    }
}
