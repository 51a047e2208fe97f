//! Max pooling of channels-last arrays, many channels at a time.

use std::hint::select_unpredictable;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use crate::conv::Axis;
use crate::reduce::{Element, tuned};

/// Comparisons in one pool task.
const GRAIN: usize = 1 << 15;

/// The taps of one window that lie inside the input along one axis.
#[derive(Clone, Copy)]
struct Taps {
    first: usize,
    count: usize,
}

impl Taps {
    #[inline(always)]
    fn new(axis: &Axis, window: usize) -> Self {
        let (start, end) = (window * axis.stride, axis.padding + axis.input);
        if start >= axis.padding && start + (axis.kernel - 1) * axis.dilation < end {
            return Self { first: start - axis.padding, count: axis.kernel };
        }
        let before = |border: usize| border.saturating_sub(start).div_ceil(axis.dilation).min(axis.kernel);
        let skipped = before(axis.padding);
        Self { first: (start + skipped * axis.dilation).saturating_sub(axis.padding), count: before(end) - skipped }
    }
}

/// Pools `x: (images, depth, height, width, channels)` into its maxima and their positions within an image.
///
/// The first maximum or the last NaN of a window wins. A window of padding alone gives the lowest value at 0.
pub fn max_pool<T: Element>(
    x: &[T],
    axes: &[Axis; 3],
    channels: usize,
    maxima: &mut [T],
    positions: &mut [i64],
) -> Result<(), OutOfMemory> {
    assert_eq!(maxima.len(), positions.len());
    if maxima.is_empty() {
        return Ok(());
    }
    let [depth, height, width] = axes;
    let image_len = depth.input * height.input * width.input * channels;
    let most_taps: usize = axes.iter().map(|axis| axis.kernel.min(axis.input)).product();
    let (len, grain) = (maxima.len(), GRAIN.div_ceil(most_taps.max(1) * channels.max(8)) * channels);
    let (maxima, positions) = (DisjointSlice::new(maxima), DisjointSlice::new(positions));
    let room = || Scratch::new(most_taps);
    pool::for_each_range_in(len, grain, room, |range, room| {
        let first = range.start;
        // SAFETY: the ranges do not overlap.
        let (maxima, positions) = unsafe { (maxima.slice(range.clone()), positions.slice(range)) };
        let mut results = maxima.chunks_exact_mut(channels).zip(positions.chunks_exact_mut(channels));
        let (mut row, mut first_column) = (first / channels / width.output, first / channels % width.output);
        tuned::<T, _>(
            #[inline(always)]
            || {
                let (mut listed, mut steps) = ([0; 3], &room[..0]);
                while results.len() > 0 {
                    let (slab, line) = (row / height.output, row % height.output);
                    let image = &x[slab / depth.output * image_len..][..image_len];
                    let (slabs, lines) = (Taps::new(depth, slab % depth.output), Taps::new(height, line));
                    for (column, (maxima, positions)) in (first_column..width.output).zip(&mut results) {
                        let columns = Taps::new(width, column);
                        // Only at the borders does a window's shape differ from its neighbour's.
                        if listed[0] != slabs.count || listed[1] != lines.count || listed[2] != columns.count {
                            listed = [slabs.count, lines.count, columns.count];
                            steps = list_steps(axes, listed, room);
                        }
                        let corner = match steps {
                            [] => 0,
                            _ => (slabs.first * height.input + lines.first) * width.input + columns.first,
                        };
                        let window = Window { image, channels, corner, steps };
                        match channels {
                            16.. => window.pool::<16>(maxima, positions),
                            4.. => window.pool::<4>(maxima, positions),
                            _ => window.pool::<1>(maxima, positions),
                        }
                    }
                    (row, first_column) = (row + 1, 0);
                }
            },
        );
    })
}

/// How far each tap of a window lies from its first, given their numbers along each axis.
fn list_steps<'a>([depth, height, width]: &[Axis; 3], counts: [usize; 3], room: &'a mut [usize]) -> &'a [usize] {
    let mut len = 0;
    for slab in 0..counts[0] {
        for line in 0..counts[1] {
            let start = (slab * depth.dilation * height.input + line * height.dilation) * width.input;
            for column in 0..counts[2] {
                room[len] = start + column * width.dilation;
                len += 1;
            }
        }
    }
    &room[..len]
}

struct Window<'a, T> {
    image: &'a [T],
    channels: usize,
    /// The position of the first tap.
    corner: usize,
    steps: &'a [usize],
}

impl<T: Element> Window<'_, T> {
    /// Takes `LANES` channels at a time. The last group overlaps the one before, so that none is partial.
    #[inline(always)]
    fn pool<const LANES: usize>(&self, maxima: &mut [T], positions: &mut [i64]) {
        for group in 0..self.channels.div_ceil(LANES) {
            let channel = (group * LANES).min(self.channels - LANES);
            let (mut best, mut places) = ([T::LOWEST; LANES], [self.corner as i64; LANES]);
            for step in self.steps {
                let place = self.corner + step;
                let values = &self.image[place * self.channels + channel..][..LANES];
                for lane in 0..LANES {
                    let wins = (values[lane] > best[lane]) | values[lane].is_not_a_number();
                    best[lane] = select_unpredictable(wins, values[lane], best[lane]);
                    places[lane] = select_unpredictable(wins, place as i64, places[lane]);
                }
            }
            maxima[channel..][..LANES].copy_from_slice(&best);
            positions[channel..][..LANES].copy_from_slice(&places);
        }
    }
}
