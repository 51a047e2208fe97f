//! Regions of positions, and the zero-padded copy of the source that a region reads.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::product;
use super::sweep::{Line, Sweep, offset, strides, unravel};
use pelton_gemm::{Float, Matrix, WORKSPACE_BYTES, with_workspace};

/// A box of images and positions that are consecutive in row-major order.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub first: [usize; 4],
    pub sizes: [usize; 4],
}

/// A cut of all positions into regions whose windows fit in cache.
pub(super) struct Regions<'a> {
    sweep: &'a Sweep,
    all: [usize; 4],
    largest: [usize; 4],
    /// The length of the largest window; zero if no tap leaves the source, which is then read in place.
    window_len: usize,
}

impl<'a> Regions<'a> {
    /// Regions of at most `most_positions`, whose windows hold up to `channels` channels.
    pub fn new<T>(sweep: &'a Sweep, most_positions: usize, channels: usize) -> Self {
        let all = sweep.positions([0; 3]);
        let mut largest = all;
        for axis in 0..4 {
            largest[axis] = 1;
            largest[axis] = (most_positions / product(largest)).clamp(1, all[axis]);
            while largest[axis] > 1 && window_len(sweep, largest, channels) > WORKSPACE_BYTES / 2 / size_of::<T>() {
                largest[axis] = largest[axis].div_ceil(2);
            }
            largest[axis] = all[axis].div_ceil(all[axis].div_ceil(largest[axis]));
            if largest[axis] > 1 {
                break;
            }
        }
        Self::of_size(sweep, largest, channels)
    }

    /// Regions of these sizes. Their windows have room for any other region that is no larger.
    pub fn of_size(sweep: &'a Sweep, largest: [usize; 4], channels: usize) -> Self {
        Self { sweep, all: sweep.positions([0; 3]), largest, window_len: window_len(sweep, largest, channels) }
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
    pub fn source_of<'s, T>(&self, index: usize, source: &'s [T]) -> &'s [T] {
        let start = |index: usize| {
            if index >= self.count() {
                return source.len();
            }
            let [image, first @ ..] = self.get(index).first;
            let [depth, row, col] = [0, 1, 2].map(|axis| {
                let line = &self.sweep.lines[axis];
                (first[axis] * line.source_step).min(line.source - 1)
            });
            offset([image, depth, row, col], self.sweep.source_strides())
        };
        source.get(start(index)..start(index + 1)).unwrap_or_default()
    }

    /// Runs tasks on the pool, `grain` at a time, lending each `extra` elements and the room for a window.
    pub fn for_each_task<T: Float>(
        &self,
        [tasks, grain]: [usize; 2],
        extra: usize,
        work: impl Fn(usize, &mut [T], &mut [T]) + Sync,
    ) -> Result<(), OutOfMemory> {
        let len = self.window_len.saturating_add(extra + T::kernel().lanes);
        let run = |tasks: Range<usize>, memory: &mut [T]| {
            let (extra, room) = memory.split_at_mut(extra);
            tasks.for_each(|task| work(task, extra, room));
        };
        if len > WORKSPACE_BYTES / size_of::<T>() {
            return pool::for_each_range_in(tasks, grain, || Scratch::new(len), |tasks, memory| run(tasks, memory));
        }
        pool::for_each_range(tasks, grain, |tasks| with_workspace(|memory| run(tasks, memory)));
        Ok(())
    }

    /// What `region` reads of the given channels, copied to `room` if it needs padding.
    pub fn window<'w, T: Float>(
        &self,
        source: &'w [T],
        region: Region,
        channels: Range<usize>,
        room: &'w mut [T],
    ) -> Window<'w, T> {
        let Sweep { lines, taps, .. } = self.sweep;
        let source_strides @ [image_stride, spatial @ ..] = self.sweep.source_strides();
        let source = &source[region.first[0] * image_stride + channels.start..];
        if self.window_len == 0 {
            let [depth, row, col] = [0, 1, 2].map(|axis| lines[axis].source_step.wrapping_mul(spatial[axis]));
            let shifts = |tap: &[usize; 3]| [0, 1, 2].map(|axis| lines[axis].shifts[tap[axis]] as usize);
            return Window {
                data: &source[offset(region.first, [0, depth, row, col])..],
                position_strides: [image_stride, depth, row, col],
                taps: taps.iter().map(|tap| offset(shifts(tap), spatial)).collect(),
            };
        }
        let extents = [0, 1, 2].map(|axis| Extent::new(&lines[axis], region.sizes[axis + 1]));
        let [window_stride, spatial @ ..] = strides(extents.map(|extent| extent.len), channels.len());
        let coordinates = [0, 1, 2].map(|axis| extents[axis].coordinates(region.first[axis + 1]));
        gather(source, source_strides, (region.sizes[0], &coordinates), channels.len(), room);
        let [depth, row, col] = [0, 1, 2].map(|axis| extents[axis].position_step() * spatial[axis]);
        let places = |tap: &[usize; 3]| [0, 1, 2].map(|axis| extents[axis].place(tap[axis]));
        Window {
            data: room,
            position_strides: [window_stride, depth, row, col],
            taps: taps.iter().map(|tap| offset(places(tap), spatial)).collect(),
        }
    }
}

fn window_len(sweep: &Sweep, sizes: [usize; 4], channels: usize) -> usize {
    let in_place = sweep.lines.iter().all(|line| {
        let (least, greatest) = line.shift_bounds();
        least >= 0 && (line.positions(0) - 1) * line.source_step + (greatest as usize) < line.source
    });
    let [depth, height, width] = [0, 1, 2].map(|axis| Extent::new(&sweep.lines[axis], sizes[axis + 1]).len);
    if in_place { 0 } else { product([sizes[0], depth, height, width, channels]) }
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

    /// The source coordinate of each place, or `None` for padding.
    fn coordinates(&self, first_position: usize) -> Vec<Option<usize>> {
        let Line { source, source_step, shifts, .. } = self.line;
        let least = self.line.shift_bounds().0;
        let coordinate = |place: usize| match self.is_stretch {
            true => (first_position * source_step + place).checked_add_signed(least),
            false => {
                ((first_position + place / shifts.len()) * source_step).checked_add_signed(shifts[place % shifts.len()])
            }
        };
        (0..self.len).map(|place| coordinate(place).filter(|at| at < source)).collect()
    }
}

/// Writes the listed coordinates of `images` images to the start of `room`, and may spill up to a vector beyond them.
fn gather<T: Float>(
    source: &[T],
    source_strides: [usize; 4],
    (images, [depths, rows, cols]): (usize, &[Vec<Option<usize>>; 3]),
    channels: usize,
    mut room: &mut [T],
) {
    let continues = |col: &Option<usize>, next: &Option<usize>| col.map(|col| col + 1) == *next;
    let pieces: Vec<_> = cols.chunk_by(continues).map(|piece| (piece[0], piece.len())).collect();
    let lines =
        (0..images).flat_map(|image| depths.iter().flat_map(move |&d| rows.iter().map(move |&r| (image, d, r))));
    for (image, depth, row) in lines {
        for &(col, count) in &pieces {
            let len = count * channels;
            if let (Some(depth), Some(row), Some(col)) = (depth, row, col) {
                let from = &source[offset([image, depth, row, col], source_strides)..];
                if channels == source_strides[3] {
                    room[..len].copy_from_slice(&from[..len]);
                } else {
                    T::kernel().pack(Matrix::row_major(from, count, channels, source_strides[3]), room, channels);
                }
            } else {
                room[..len].fill(T::default());
            }
            room = &mut room[len..];
        }
    }
}
