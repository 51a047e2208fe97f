//! Max pooling of channels-last arrays, many channels at a time.

use std::hint::select_unpredictable;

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
pub fn max_pool<T: Element>(x: &[T], axes: &[Axis; 3], channels: usize, maxima: &mut [T], positions: &mut [i64]) {
    assert_eq!(maxima.len(), positions.len());
    if maxima.is_empty() {
        return;
    }
    let [depth, height, width] = axes;
    let image_len = depth.input * height.input * width.input * channels;
    let work = axes.iter().fold(channels.max(8), |work, axis| work * axis.kernel.min(axis.input).max(1));
    let positions = DisjointSlice::new(positions);
    pool::for_each_chunk(maxima, GRAIN.div_ceil(work) * channels, |first, maxima| {
        // SAFETY: the chunks do not overlap.
        let positions = unsafe { positions.slice(first..first + maxima.len()) };
        let mut results = maxima.chunks_exact_mut(channels).zip(positions.chunks_exact_mut(channels));
        let (mut row, mut first_column) = (first / channels / width.output, first / channels % width.output);
        tuned::<T, _>(
            #[inline(always)]
            || {
                while results.len() > 0 {
                    let (slab, line) = (row / height.output, row % height.output);
                    let image = &x[slab / depth.output * image_len..][..image_len];
                    let (slabs, lines) = (Taps::new(depth, slab % depth.output), Taps::new(height, line));
                    for (column, (maxima, positions)) in (first_column..width.output).zip(&mut results) {
                        let window = Window { image, channels, axes, taps: [slabs, lines, Taps::new(width, column)] };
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
    });
}

struct Window<'a, T> {
    image: &'a [T],
    channels: usize,
    axes: &'a [Axis; 3],
    taps: [Taps; 3],
}

impl<T: Element> Window<'_, T> {
    /// Takes `LANES` channels at a time. The last group overlaps the one before, so that none is partial.
    #[inline(always)]
    fn pool<const LANES: usize>(&self, maxima: &mut [T], positions: &mut [i64]) {
        let ([depth, height, width], [slabs, lines, columns]) = (self.axes, self.taps);
        let is_padding = slabs.count.min(lines.count).min(columns.count) == 0;
        let corner =
            if is_padding { 0 } else { (slabs.first * height.input + lines.first) * width.input + columns.first };
        for group in 0..self.channels.div_ceil(LANES) {
            let channel = (group * LANES).min(self.channels - LANES);
            let (mut best, mut places) = ([T::LOWEST; LANES], [corner as i64; LANES]);
            for slab in 0..slabs.count {
                for line in 0..lines.count {
                    let start = corner + (slab * depth.dilation * height.input + line * height.dilation) * width.input;
                    for column in 0..columns.count {
                        let place = start + column * width.dilation;
                        let values = &self.image[place * self.channels + channel..][..LANES];
                        for lane in 0..LANES {
                            let wins = (values[lane] > best[lane]) | values[lane].is_not_a_number();
                            best[lane] = select_unpredictable(wins, values[lane], best[lane]);
                            places[lane] = select_unpredictable(wins, place as i64, places[lane]);
                        }
                    }
                }
            }
            maxima[channel..][..LANES].copy_from_slice(&best);
            positions[channel..][..LANES].copy_from_slice(&places);
        }
    }
}
