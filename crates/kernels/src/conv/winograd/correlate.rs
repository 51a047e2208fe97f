//! The forward convolution and the input gradient, which is one with the kernels turned round.

use std::ops::Range;
use std::sync::Mutex;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::sync::lock;
use pelton_runtime::{DisjointSlice, pool};

use super::bounds::{self, LOWER, UPPER, Windows};
use super::tiles::{Points, Tiles};
use super::transforms::{Kernel, Source, Target, Transform};
use crate::conv::Weights;
use crate::conv::correlate::Part;
use crate::conv::filters::pack_block;
use pelton_gemm::{Epilogue, Matrix, Patch, Start, Strip, StripLayout, Term, Upcoming, spans};
use pelton_simd::dispatch;

/// The tiles of one task: enough to repay fetching the weights, and few enough for their points to stay in L2.
const MOST_TILES: usize = 32;
const WIDEST_PANEL: usize = 64;
/// The products beside those of the points: one for each bound.
const BOUNDS: usize = 2;

/// Laid out by panel of target channels, bound or point, source channel and target channel.
pub(super) fn pack(tiles: &Tiles, is_backward: bool, weights: Weights<f32>) -> Result<Scratch<f32>, OutOfMemory> {
    const SOURCES: usize = 16;
    let (kernel, rows, cols) = (f32::kernel(), tiles.source.channels, tiles.target.channels);
    let [output_stride, input_stride, _, down, across] = weights.strides;
    let mut taps: [_; 9] = std::array::from_fn(|tap| tap / 3 * down + tap % 3 * across);
    let mut all = Matrix { data: weights.data, rows, cols, row_stride: input_stride, col_stride: output_stride };
    if is_backward {
        taps.reverse();
        (all.row_stride, all.col_stride) = (output_stride, input_stride);
    }
    let matrices = BOUNDS + tiles.points();
    let mut packed = Scratch::<f32>::new(kernel.padded(cols).saturating_mul(rows).saturating_mul(matrices))?;
    let (shared, blocks, panel_cols) = (DisjointSlice::new(&mut packed), rows.div_ceil(SOURCES), kernel.panel_cols());
    pool::for_each(cols.div_ceil(panel_cols) * blocks, |task| {
        let (col, row) = (task / blocks * panel_cols, task % blocks * SOURCES);
        let block = all.block(row..rows.min(row + SOURCES), col..cols.min(col + panel_cols));
        let width = kernel.padded(block.cols);
        let kernels = &mut [0.0; 9 * SOURCES * WIDEST_PANEL][..9 * block.rows * width];
        pack_block(block, &taps, StripLayout::General, kernels);
        let to = shared.as_ptr().wrapping_add(col * rows * matrices + row * width);
        let transform = if tiles.side == 2 { transform_kernels::<Kernel<2>> } else { transform_kernels::<Kernel<4>> };
        // SAFETY: each task has its own rows of its own panel, at every point.
        unsafe { transform(kernels, to, rows * width) };
    });
    Ok(packed)
}

/// `kernels` has an equal part for each tap, and each bound and each point gets as many numbers.
unsafe fn transform_kernels<T: Transform>(kernels: &[f32], to: *mut f32, point_stride: usize) {
    let len = kernels.len() / 9;
    dispatch!(|V| for lanes in spans(0..len, V::LANES) {
        // SAFETY: the lanes lie within each part, and the caller lends the points.
        T::square::<V>(
            #[inline(always)]
            |tap| unsafe { V::read(kernels.as_ptr().add(tap * len + lanes.start), lanes.len()) },
            #[inline(always)]
            |point, value| unsafe { value.write(to.add((BOUNDS + point) * point_stride + lanes.start), lanes.len()) },
        );
        // SAFETY: the same holds for the bounds.
        let factors = bounds::of_kernel(
            #[inline(always)]
            |tap| unsafe { V::read(kernels.as_ptr().add(tap * len + lanes.start), lanes.len()) },
        );
        for bound in [UPPER, LOWER] {
            // SAFETY: as above.
            unsafe { factors[bound].write(to.add(bound * point_stride + lanes.start), lanes.len()) };
        }
    });
}

/// Gives the parts of the target that are left for the direct sum.
pub(super) fn run(
    tiles: &Tiles,
    source: &[f32],
    packed: &[f32],
    epilogue: Option<Epilogue>,
    target: &mut [f32],
) -> Result<Vec<Part>, OutOfMemory> {
    let (kernel, targets, matrices) = (f32::kernel(), tiles.target.channels, BOUNDS + tiles.points());
    assert_eq!(packed.len(), kernel.padded(targets) * tiles.source.channels * matrices);
    // The cut does not change the order of any sum, so it may follow the threads.
    let (threads, fewest) = (pool::threads(), tiles.count().div_ceil(MOST_TILES));
    let shares_channels = fewest < threads && targets >= 2 * kernel.panel_cols();
    let task_tiles = tiles.count().div_ceil(if shares_channels { fewest } else { fewest.next_multiple_of(threads) });
    let down = tiles.count().div_ceil(task_tiles);
    let task_targets = targets.div_ceil(threads.div_ceil(down)).next_multiple_of(kernel.panel_cols());
    let part = |task: usize| {
        let (tile, channel) = (task % down * task_tiles, task / down * task_targets);
        (tile..tiles.count().min(tile + task_tiles), channel..targets.min(channel + task_targets))
    };
    let factors = Points::new(matrices, tiles.source.channels);
    let products = Points::new(matrices, targets.min(kernel.panel_cols()));
    let job = Job { tiles, source, packed, factors, products, target: DisjointSlice::new(target) };
    let complete = |rows: Range<usize>, cols: Range<usize>| {
        if let Some(epilogue) = epilogue {
            epilogue(Patch {
                start: job.target.as_ptr().wrapping_add(rows.start * targets + cols.start).cast(),
                stride: targets,
                rows,
                cols,
            });
        }
    };

    let remainder = Mutex::new(Vec::new());
    let room = || Scratch::new(task_tiles * (factors.tile_stride + products.tile_stride));
    pool::for_each_range_in(down * targets.div_ceil(task_targets), 1, room, |task, room| {
        let (own, channels) = part(task.start);
        // SAFETY: no other task has these channels of these tiles.
        let refused = unsafe { job.compute(own.clone(), channels.clone(), room) };
        if refused.is_empty() {
            return tiles.for_each_run(own, |rows| complete(rows, channels.clone()));
        }
        for cols in spans(channels, kernel.panel_cols()) {
            let verdicts = refused.iter().find(|(panel, _)| *panel == cols).map_or([true; MOST_TILES], |found| found.1);
            let mut first = own.start;
            for alike in verdicts[..own.len()].chunk_by(|a, b| a == b) {
                let some = first..first + alike.len();
                first = some.end;
                if alike[0] {
                    tiles.for_each_run(some, |rows| complete(rows, cols.clone()));
                } else {
                    lock(&remainder).extend(tiles.regions(some).map(|region| Part { region, channels: cols.clone() }));
                }
            }
        }
    })?;
    let mut remainder = std::mem::take(&mut *lock(&remainder));
    // Parts that read the same weights follow one another.
    remainder.sort_unstable_by_key(|part| (part.channels.start, part.region.first));
    Ok(remainder)
}

/// For each tile of a task, whether its results in one panel are accurate.
type Verdicts = [bool; MOST_TILES];

struct Job<'a> {
    tiles: &'a Tiles,
    source: &'a [f32],
    packed: &'a [f32],
    factors: Points,
    products: Points,
    target: DisjointSlice<'a, f32>,
}

impl Job<'_> {
    /// Computes some channels of some tiles. Gives the panels in which some of those are not accurate.
    ///
    /// # Safety
    /// Nothing else uses that part of the target.
    unsafe fn compute(
        &self,
        own: Range<usize>,
        channels: Range<usize>,
        room: &mut [f32],
    ) -> Vec<(Range<usize>, Verdicts)> {
        let (&Self { tiles, factors, products, .. }, kernel) = (self, f32::kernel());
        let (sources, (a, c)) = (tiles.source.channels, room.split_at_mut(own.len() * factors.tile_stride));
        let gather = if tiles.side == 2 {
            Tiles::gather::<Source<2>, Windows<2>>
        } else {
            Tiles::gather::<Source<4>, Windows<4>>
        };
        let scatter = if tiles.side == 2 { Tiles::scatter::<Target<2>> } else { Tiles::scatter::<Target<4>> };
        gather(tiles, (tiles.source, self.source), own.clone(), 0..sources, (factors, a));

        let [a_rows, c_rows] =
            [factors, products].map(|of| std::array::from_fn::<_, MOST_TILES, _>(|tile| tile * of.tile_stride));
        let mut upcoming = Upcoming::new([tiles.under(tiles.source, self.source, own.end..own.end + own.len()), &[]]);
        let (mut refused, matrices) = (Vec::new(), BOUNDS + tiles.points());
        for cols in spans(channels, kernel.panel_cols()) {
            let width = kernel.padded(cols.len());
            // The weights have their bounds first, as those are needed first. The tiles have them last.
            let mut multiply = |matrix: usize, c: &mut [f32]| {
                let point = matrix.checked_sub(BOUNDS).unwrap_or(tiles.points() + matrix);
                let (b, later) =
                    self.packed[(cols.start * matrices + matrix * width) * sources..].split_at(sources * width);
                upcoming.expect_panel(&later[..b.len().min(later.len())], own.len());
                let strip = Strip {
                    a: a[point * factors.point_stride..].as_ptr(),
                    a_rows: &a_rows[..own.len()],
                    runs: &[0],
                    run_len: sources,
                    a_step: 1,
                    b: b.as_ptr(),
                    b_runs: &[],
                    b_step: width,
                    c: c[point * products.point_stride..].as_mut_ptr(),
                    c_rows: &c_rows,
                    cols: cols.len(),
                    start: Start::Zero,
                    requantizer: None,
                };
                // SAFETY: the room has a row of each matrix for each tile, and the panel one for each source channel.
                unsafe { kernel.multiply_strip(&strip, StripLayout::General, &mut upcoming) };
            };
            (0..BOUNDS).for_each(|bound| multiply(bound, c));
            let mut verdicts = [false; MOST_TILES];
            for (verdict, sums) in verdicts[..own.len()].iter_mut().zip(c.chunks(products.tile_stride)) {
                let bound = |bound: usize| &sums[(tiles.points() + bound) * products.point_stride..][..cols.len()];
                *verdict = bounds::are_within(bound(UPPER), bound(LOWER));
            }
            if verdicts[..own.len()].contains(&false) {
                refused.push((cols.clone(), verdicts));
            }
            if verdicts.contains(&true) {
                (BOUNDS..matrices).for_each(|matrix| multiply(matrix, c));
                // SAFETY: as the caller promises.
                unsafe { scatter(tiles, (products, c), own.clone(), cols, self.target.as_ptr()) };
            }
        }
        refused
    }
}
