//! Regions of positions, and the padded copy of the source that a region reads.

use std::ops::Range;

use bytemuck::Pod;
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::lanes::Source;
use super::product;
use super::sweep::{Line, Sweep, offset, strides, unravel};
use pelton_gemm::{WORKSPACE_BYTES, with_workspace};

/// A box of images and positions that are consecutive in row-major order.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub first: [usize; 4],
    pub sizes: [usize; 4],
}

/// A cut of all positions into regions whose windows fit in cache.
pub(super) struct Regions<'a, L> {
    sweep: &'a Sweep,
    source: Source<'a, L>,
    /// The source, if it needs neither padding nor converting, and so is read where it lies.
    in_place: Option<&'a [L]>,
    all: [usize; 4],
    largest: [usize; 4],
    /// The most terms that a window has at each position.
    terms: usize,
}

impl<'a, L: Pod + Send + Sync> Regions<'a, L> {
    /// Regions of at most `most_positions`, whose windows hold up to `terms` terms at each position.
    pub fn new(sweep: &'a Sweep, source: Source<'a, L>, most_positions: usize, terms: usize) -> Self {
        let mut regions = Self::of_size(sweep, source, sweep.positions([0; 3]), terms);
        for (axis, all) in regions.all.into_iter().enumerate() {
            regions.largest[axis] = 1;
            regions.largest[axis] = (most_positions / product(regions.largest)).clamp(1, all);
            while regions.largest[axis] > 1 && regions.window_len() > WORKSPACE_BYTES / 2 / size_of::<L>() {
                regions.largest[axis] = regions.largest[axis].div_ceil(2);
            }
            regions.largest[axis] = all.div_ceil(all.div_ceil(regions.largest[axis]));
            if regions.largest[axis] > 1 {
                break;
            }
        }
        regions
    }

    /// Regions of these sizes. Their windows have room for any other region that is no larger.
    pub fn of_size(sweep: &'a Sweep, source: Source<'a, L>, largest: [usize; 4], terms: usize) -> Self {
        let stays_inside = sweep.lines.iter().all(|line| {
            let (least, greatest) = line.shift_bounds();
            least >= 0 && (line.positions(0) - 1) * line.source_step + (greatest as usize) < line.source
        });
        let in_place = source.in_place(sweep.group_channels).filter(|_| stays_inside);
        Self { sweep, source, in_place, all: sweep.positions([0; 3]), largest, terms }
    }

    /// The length of the largest window.
    fn window_len(&self) -> usize {
        let extent = |axis: usize| Extent::new(&self.sweep.lines[axis], self.largest[axis + 1]).len;
        self.in_place.map_or_else(|| product([self.largest[0], extent(0), extent(1), extent(2), self.terms]), |_| 0)
    }

    fn counts(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.all[axis].div_ceil(self.largest[axis]))
    }

    pub fn count(&self) -> usize {
        product(self.counts())
    }

    pub fn most_positions(&self) -> usize {
        product(self.largest)
    }

    pub fn get(&self, index: usize) -> Region {
        let place = unravel(index, self.counts());
        let first: [_; 4] = std::array::from_fn(|axis| place[axis] * self.largest[axis]);
        Region { first, sizes: std::array::from_fn(|axis| self.largest[axis].min(self.all[axis] - first[axis])) }
    }

    /// Roughly the part of the source that region `index` reads, or nothing if there is no such region.
    pub fn source_of(&self, index: usize) -> &'a [u8] {
        let (source, position_bytes) = (self.source.bytes, self.position_channels() * self.source.channel_bytes);
        let start = |index: usize| {
            if index >= self.count() {
                return source.len();
            }
            let [image, first @ ..] = self.get(index).first;
            let [depth, row, col] = [0, 1, 2].map(|axis| {
                let line = &self.sweep.lines[axis];
                (first[axis] * line.source_step).min(line.source - 1)
            });
            offset([image, depth, row, col], self.sweep.source_strides()) * position_bytes
        };
        source.get(start(index)..start(index + 1)).unwrap_or_default()
    }

    /// Runs tasks on the pool, `grain` at a time, lending each `extra` elements and the room for a window.
    pub fn for_each_task(
        &self,
        [tasks, grain]: [usize; 2],
        extra: usize,
        work: impl Fn(usize, &mut [L], &mut [L]) + Sync,
    ) -> Result<(), OutOfMemory> {
        let len = self.window_len().saturating_add(extra);
        let run = |tasks: Range<usize>, memory: &mut [L]| {
            let (extra, room) = memory.split_at_mut(extra);
            tasks.for_each(|task| work(task, extra, room));
        };
        if len > WORKSPACE_BYTES / size_of::<L>() {
            return pool::for_each_range_in(tasks, grain, || Scratch::new(len), |tasks, memory| run(tasks, memory));
        }
        pool::for_each_range(tasks, grain, |tasks| with_workspace(|memory| run(tasks, memory)));
        Ok(())
    }

    fn position_channels(&self) -> usize {
        self.sweep.groups * self.sweep.group_channels
    }

    /// What `region` reads of some terms of a group, copied to `room` if it needs padding or converting. A depthwise
    /// convolution counts as one group.
    pub fn window<'w>(&'w self, region: Region, group: usize, terms: Range<usize>, room: &'w mut [L]) -> Window<'w, L> {
        let Sweep { lines, taps, groups, group_sources, group_channels, .. } = self.sweep;
        if let Some(source) = self.in_place {
            let [image_stride, spatial @ ..] =
                self.sweep.source_strides().map(|stride| stride * groups * group_sources);
            let [depth, row, col] = [0, 1, 2].map(|axis| lines[axis].source_step.wrapping_mul(spatial[axis]));
            let shifts = |tap: &[usize; 3]| [0, 1, 2].map(|axis| lines[axis].shifts[tap[axis]] as usize);
            let position_strides = [image_stride, depth, row, col];
            return Window {
                data: &source[offset(region.first, position_strides) + group * group_sources + terms.start..],
                position_strides,
                taps: taps.iter().map(|tap| offset(shifts(tap), spatial)).collect(),
            };
        }
        let extents = [0, 1, 2].map(|axis| Extent::new(&lines[axis], region.sizes[axis + 1]));
        let [window_stride, spatial @ ..] = strides(extents.map(|extent| extent.len), terms.len());
        let coordinates = [0, 1, 2].map(|axis| extents[axis].coordinates(region.first[axis + 1]));
        let most = if self.sweep.is_depthwise() { *groups } else { *group_channels };
        let [first, end] =
            [terms.start, terms.end].map(|term| group * group_channels + most.min(term * self.source.term.channels));
        self.gather(region.first[0]..region.first[0] + region.sizes[0], &coordinates, first..end, room);
        let [depth, row, col] = [0, 1, 2].map(|axis| extents[axis].position_step() * spatial[axis]);
        let places = |tap: &[usize; 3]| [0, 1, 2].map(|axis| extents[axis].place(tap[axis]));
        Window {
            data: room,
            position_strides: [window_stride, depth, row, col],
            taps: taps.iter().map(|tap| offset(places(tap), spatial)).collect(),
        }
    }

    /// Writes some channels at the listed coordinates of some images to the start of `room`.
    fn gather(
        &self,
        images: Range<usize>,
        [depths, rows, cols]: &[Vec<usize>; 3],
        channels: Range<usize>,
        mut room: &mut [L],
    ) {
        let [deep, high, wide] =
            self.sweep.lines.each_ref().map(|line| move |at: usize| (at < line.source).then_some(at));
        let continues = |&col: &usize, &next: &usize| wide(col).map(|col| col + 1) == wide(next);
        let pieces: Vec<_> = cols.chunk_by(continues).map(|piece| (wide(piece[0]), piece.len())).collect();
        let lines = images.flat_map(|image| depths.iter().flat_map(move |&d| rows.iter().map(move |&r| (image, d, r))));
        let (strides, stride) = (self.sweep.source_strides(), self.position_channels());
        let terms = channels.len().div_ceil(self.source.term.channels);
        for (image, depth, row) in lines {
            let starts =
                self.source.rows_from(row).map(|row| Some(offset([image, deep(depth)?, high(row?)?, 0], strides)));
            for &(col, count) in &pieces {
                let to;
                (to, room) = room.split_at_mut(count * terms);
                let firsts = starts.map(|start| Some((start? + col?) * stride + channels.start));
                self.source.copy((firsts, stride), [count, channels.len()], to);
            }
        }
    }
}

/// At a position of the region, tap `t` finds its channels side by side from `offset(position) + taps[t]` on.
pub(super) struct Window<'a, T> {
    pub data: &'a [T],
    pub position_strides: [usize; 4],
    pub taps: Vec<usize>,
}

/// How many taps at a time continue one another in memory, when each has `channels` elements.
pub(super) fn adjoining_taps(taps: &[usize], channels: usize) -> usize {
    let adjoin = |tap: &usize, next: &usize| tap + channels == *next;
    let mut lens = taps.chunk_by(adjoin).map(<[usize]>::len);
    lens.next().filter(|&first| lens.all(|len| len == first)).unwrap_or(1)
}

/// One axis of a window. It is a plain stretch of the source, unless a large stride or dilation makes it shorter to
/// list each position's taps apart.
#[derive(Clone, Copy)]
struct Extent<'a> {
    line: &'a Line,
    len: usize,
    is_stretch: bool,
}

impl<'a> Extent<'a> {
    fn new(line: &'a Line, positions: usize) -> Self {
        let (least, greatest) = line.shift_bounds();
        let stretch = (positions - 1).saturating_mul(line.source_step).saturating_add(greatest.abs_diff(least) + 1);
        let len = stretch.min(positions.saturating_mul(line.shifts.len()));
        Self { line, len, is_stretch: len == stretch }
    }

    fn position_step(&self) -> usize {
        if self.is_stretch { self.line.source_step.min(self.len) } else { self.line.shifts.len() }
    }

    /// Where the first position finds kernel element `k`.
    fn place(&self, k: usize) -> usize {
        if self.is_stretch { self.line.shifts[k].abs_diff(self.line.shift_bounds().0) } else { k }
    }

    /// The source coordinate of each place. One before the source wraps around, so all padding lies past its end.
    fn coordinates(&self, first_position: usize) -> Vec<usize> {
        let Line { source_step, shifts, .. } = self.line;
        let least = self.line.shift_bounds().0;
        let coordinate = |place: usize| match self.is_stretch {
            true => (first_position * source_step + place).wrapping_add_signed(least),
            false => ((first_position + place / shifts.len()) * source_step)
                .wrapping_add_signed(shifts[place % shifts.len()]),
        };
        (0..self.len).map(coordinate).collect()
    }
}
