//! The weight gradient: rows are input channels and taps, columns are output channels, and positions are summed.

use std::ops::Range;

use half::bf16;
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::lanes::{Source, TermShape, paired_images};
use super::sweep::{Sweep, list_offsets, offset, unravel};
use super::window::{Region, Regions, adjoining_taps};
use super::{Geometry, product};
use pelton_gemm::{
    self as gemm, Float, Matrix, Start, Strip, StripLayout, TASK_WORK, Term, Upcoming, spans, with_workspace,
};

/// A region's inputs and output gradients should stay in L1 together.
const REGION_BYTES: usize = 32 << 10;
const REGION_POSITIONS: Range<usize> = 64..512;
const TASK_OUTPUTS: usize = 128;
/// Where the weights alone make fewer tasks than this, the positions are cut into parts that are summed apart.
pub(super) const WANTED_TASKS: usize = 32;
const LEAST_PART_POSITIONS: usize = 512;

/// The gradient of [`convolve`](super::convolve) with respect to its weights, dense and in their order of axes.
///
/// # Panics
/// If a slice's length disagrees with the geometry.
pub fn weight_gradient<T: Term<Lhs = T, Sum: Float>>(
    geometry: &Geometry,
    input: &[T],
    output_gradient: &[T],
    gradient: &mut [T::Sum],
) -> Result<(), OutOfMemory> {
    let lens = [input.len(), output_gradient.len(), gradient.len()];
    assert_eq!(lens, [geometry.input_len(), geometry.output_len(), geometry.weight_len()]);
    if lens.contains(&0) {
        gradient.fill(Default::default());
        return Ok(());
    }
    if geometry.is_pointwise() {
        let rows = |data, channels| Matrix::row_major(data, lens[0] / geometry.group_inputs, channels, channels);
        let (x, g) = (rows(input, geometry.group_inputs), rows(output_gradient, geometry.group_outputs));
        return gemm::multiply(g.transposed(), x, &[], gemm::Extras::default(), Some(gradient));
    }
    let widest = geometry.group_inputs.max(geometry.group_outputs);
    let mut mergers = (2..=T::kernel().lanes / widest).rev();
    if let Some(merged) = mergers.find(|merged| widest > 1 && geometry.groups.is_multiple_of(*merged)) {
        return by_merging_groups(geometry, merged, input, output_gradient, gradient);
    }
    let (sweep, kernel) = (&Sweep::new(geometry, false, TermShape::SINGLE)?, T::kernel());
    let (groups, group_outputs) = sweep.column_groups();
    let (task_inputs, input) = (sweep.source_block(), Source::plain(input));
    let (task_outputs, regions) = if sweep.is_depthwise() {
        // Copying windows is most of the work, so they are large and overlap little.
        let channels = group_outputs.min(2 * TASK_OUTPUTS);
        (channels, Regions::new(sweep, input, REGION_POSITIONS.end, channels))
    } else {
        let outputs = group_outputs.min(TASK_OUTPUTS);
        let fitting = REGION_BYTES / size_of::<T>() / (task_inputs + kernel.padded(outputs));
        (outputs, Regions::new(sweep, input, fitting.clamp(REGION_POSITIONS.start, REGION_POSITIONS.end), task_inputs))
    };

    let [across, down] = [group_outputs.div_ceil(task_outputs), sweep.group_sources.div_ceil(task_inputs)];
    let positions = product(sweep.positions([0; 3]));
    let parts = WANTED_TASKS.div_ceil(groups * across * down).min(positions / LEAST_PART_POSITIONS).max(1);
    let part_regions = regions.count().div_ceil(parts);
    let counts = [regions.count().div_ceil(part_regions), groups, across, down];
    let mut partials = Scratch::<T::Sum>::new(counts[0].saturating_mul(gradient.len()))?;

    let job = Job { sweep, regions: &regions, output_gradient };
    let task_work = product([positions / counts[0], sweep.taps.len(), task_inputs, kernel.padded(task_outputs)]);
    let is_narrow = group_outputs <= kernel.lanes && sweep.group_sources.is_multiple_of(kernel.lanes);
    let extra = match is_narrow {
        true => product([group_outputs, sweep.taps.len(), task_inputs]),
        false => regions.most_positions() * kernel.panel_cols(),
    };
    let shared = DisjointSlice::new(&mut partials);
    regions.for_each_task([product(counts), TASK_WORK.div_ceil(task_work)], extra, |task, extra, room| {
        let [part, group, across, down] = unravel(task, counts);
        let block = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        let (inputs, outputs) =
            (block(down, task_inputs, sweep.group_sources), block(across, task_outputs, group_outputs));
        let part_regions = block(part, part_regions, regions.count());
        // SAFETY: the part's sums lie within `partials`, and no other task has this block of them.
        unsafe {
            let sums = shared.as_ptr().add(part * lens[2]);
            let compute = if is_narrow { Job::compute_narrow } else { Job::compute };
            compute(&job, part_regions, Block { group, inputs, outputs }, sums, [extra, room]);
        }
    })?;
    add_transposed(&partials, sweep.groups * sweep.group_targets, gradient);
    Ok(())
}

/// [`weight_gradient`] by the bfloat16 dot product. The batch is summed over, so each two images make one of pairs.
pub fn weight_gradient_in_pairs(
    geometry: &Geometry,
    input: &[bf16],
    output_gradient: &[bf16],
    gradient: &mut [f32],
) -> Result<(), OutOfMemory> {
    let [input, output_gradient] = [input, output_gradient].map(|images| paired_images(images, geometry.batch.max(1)));
    weight_gradient(&Geometry { batch: geometry.batch.div_ceil(2), ..*geometry }, &input?, &output_gradient?, gradient)
}

/// Tiny groups leave vectors mostly empty. It is faster to treat `merged` of them as one, and to keep only the sums
/// that stay within a group.
fn by_merging_groups<T: Term<Lhs = T, Sum: Float>>(
    geometry: &Geometry,
    merged: usize,
    input: &[T],
    output_gradient: &[T],
    gradient: &mut [T::Sum],
) -> Result<(), OutOfMemory> {
    let Geometry { groups, group_inputs, group_outputs, .. } = *geometry;
    let (group_inputs, wide_outputs) = (group_inputs * merged, group_outputs * merged);
    let wide = Geometry { groups: groups / merged, group_inputs, group_outputs: wide_outputs, ..*geometry };
    let mut all = Scratch::new(wide.weight_len())?;
    weight_gradient(&wide, input, output_gradient, &mut all)?;
    let row_len = gradient.len() / (groups * group_outputs);
    for (output, row) in gradient.chunks_mut(row_len).enumerate() {
        row.copy_from_slice(&all[(output * merged + output / group_outputs % merged) * row_len..][..row_len]);
    }
    Ok(())
}

/// Some channels of one group. A depthwise convolution counts as one group with one input.
struct Block {
    group: usize,
    inputs: Range<usize>,
    outputs: Range<usize>,
}

struct Job<'a, T> {
    sweep: &'a Sweep,
    regions: &'a Regions<'a, T>,
    output_gradient: &'a [T],
}

impl<T: Term<Lhs = T, Sum: Float>> Job<'_, T> {
    /// A region, and what the one after it reads.
    fn region(&self, index: usize) -> (Region, Upcoming<'_>) {
        let (region, strides) = (self.regions.get(index), self.sweep.target_strides());
        let len = product(region.sizes) * strides[3];
        let later = &self.output_gradient[offset(region.first, strides) + len..];
        let later = bytemuck::cast_slice(&later[..len.min(later.len())]);
        (region, Upcoming::new([self.regions.source_of(index + 1), later]))
    }

    /// Sums a block of the gradient over `regions`.
    ///
    /// # Safety
    /// `sums` has room for the transposed gradient, and nothing else uses this block of it.
    unsafe fn compute(
        &self,
        regions: Range<usize>,
        Block { group, inputs, outputs }: Block,
        sums: *mut T::Sum,
        [panel, room]: [&mut [T]; 2],
    ) {
        let (sweep, kernel) = (self.sweep, T::kernel());
        let (taps, output_strides @ [.., all_outputs]) = (sweep.taps.len(), sweep.target_strides());
        let shift = |range: &Range<usize>, by: usize| range.start + by..range.end + by;
        let outputs = shift(&outputs, group * sweep.group_targets);
        let channels = if sweep.is_depthwise() { outputs.clone() } else { inputs.clone() };
        let (mut a_rows, mut c_rows, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        list_offsets(&mut c_rows, [1, 1, taps, inputs.len()], [0, 0, all_outputs, taps * all_outputs]);
        let mut start = Start::Zero;
        for (region, mut upcoming) in regions.map(|index| self.region(index)) {
            let window = self.regions.window(region, group, channels.clone(), room);
            a_rows.clear();
            window.taps.iter().for_each(|&tap| a_rows.extend(tap..tap + inputs.len()));
            let [images, depth, height, width] = region.sizes;
            list_offsets(&mut runs, [images, depth, height, 1], window.position_strides);
            // Short stretches of adjacent rows would make short tiles.
            let stretch = adjoining_taps(&window.taps, inputs.len()) * inputs.len();
            let (form, strip_rows) =
                if stretch >= 16 { (StripLayout::Adjacent, stretch) } else { (StripLayout::General, a_rows.len()) };
            let gradients = &self.output_gradient[offset(region.first, output_strides)..];
            let gradients = Matrix::row_major(gradients, product(region.sizes), all_outputs, all_outputs);
            for cols in spans(outputs.clone(), if sweep.is_depthwise() { outputs.len() } else { kernel.panel_cols() }) {
                let (mut b, padded) = (gradients.block(0..gradients.rows, cols.clone()), kernel.padded(cols.len()));
                if !sweep.is_depthwise() && (padded != all_outputs || padded != cols.len()) {
                    kernel.pack(b, panel, padded);
                    b = Matrix::row_major(panel, b.rows, b.cols, padded);
                }
                for (a_rows, c_rows) in a_rows.chunks(strip_rows).zip(c_rows.chunks(strip_rows)) {
                    let strip = Strip {
                        a: window.data.as_ptr(),
                        a_rows,
                        runs: &runs,
                        run_len: width,
                        a_step: window.position_strides[3],
                        b: b.data.as_ptr(),
                        b_runs: &[],
                        b_step: b.row_stride,
                        c: sums.wrapping_add(inputs.start * taps * all_outputs + cols.start),
                        c_rows,
                        cols: cols.len(),
                        start,
                        requantizer: None,
                    };
                    // SAFETY: the window covers every tap of the region, `b` has a row for each position, and the
                    // caller lends this block of the sums.
                    unsafe {
                        if sweep.is_depthwise() {
                            (kernel.columnwise)(&strip)
                        } else {
                            kernel.multiply_strip(&strip, form, &mut upcoming)
                        }
                    }
                }
            }
            start = Start::Output;
        }
    }

    /// The same for outputs that fit one vector and inputs that fill whole ones. The operands trade places, so that
    /// tiles are as wide as adjoining taps.
    ///
    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn compute_narrow(
        &self,
        regions: Range<usize>,
        Block { group, inputs, outputs }: Block,
        sums: *mut T::Sum,
        [by_output, room]: [&mut [T]; 2],
    ) {
        let (sweep, kernel) = (self.sweep, T::kernel());
        let (taps, output_strides @ [.., all_outputs]) = (sweep.taps.len(), sweep.target_strides());
        let (by_output, row_len): (&mut [T::Sum], _) = (bytemuck::cast_slice_mut(by_output), taps * inputs.len());
        let a_rows: Vec<_> = outputs.map(|output| group * sweep.group_targets + output).collect();
        let c_rows: Vec<_> = (0..a_rows.len()).map(|row| row * row_len).collect();
        let (mut runs, mut b_runs, mut start) = (Vec::new(), Vec::new(), Start::Zero);
        for (region, mut upcoming) in regions.map(|index| self.region(index)) {
            let window = self.regions.window(region, group, inputs.clone(), room);
            let [images, depth, height, width] = region.sizes;
            list_offsets(&mut runs, [images, depth, height, 1], output_strides);
            list_offsets(&mut b_runs, [images, depth, height, 1], window.position_strides);
            let adjoining = adjoining_taps(&window.taps, inputs.len());
            for tap in (0..taps).step_by(adjoining) {
                for cols in spans(0..adjoining * inputs.len(), kernel.panel_cols()) {
                    let strip = Strip {
                        a: self.output_gradient[offset(region.first, output_strides)..].as_ptr(),
                        a_rows: &a_rows,
                        runs: &runs,
                        run_len: width,
                        a_step: all_outputs,
                        b: window.data[window.taps[tap] + cols.start..].as_ptr(),
                        b_runs: &b_runs,
                        b_step: window.position_strides[3],
                        c: by_output[tap * inputs.len() + cols.start..].as_mut_ptr(),
                        c_rows: &c_rows,
                        cols: cols.len(),
                        start,
                        requantizer: None,
                    };
                    // SAFETY: the window covers every tap of the region in whole vectors, and `by_output` has a row
                    // for each output.
                    unsafe { kernel.multiply_strip(&strip, StripLayout::Adjacent, &mut upcoming) };
                }
            }
            start = Start::Output;
        }
        for (output, row) in a_rows.into_iter().zip(by_output.chunks(row_len)) {
            for (tap, values) in row.chunks(inputs.len()).enumerate() {
                for (input, &value) in inputs.clone().zip(values) {
                    // SAFETY: this lies in the block that the caller lends.
                    unsafe { *sums.add((input * taps + tap) * all_outputs + output) = value };
                }
            }
        }
    }
}

/// Adds, in order, partial sums that have a column for each of the gradient's `outputs` rows.
pub(super) fn add_transposed<T: Float>(partials: &[T], outputs: usize, gradient: &mut [T]) {
    const SIDE: usize = 64;
    const TERMS_PER_TASK: usize = 1 << 14;
    let (len, row_len) = (gradient.len(), gradient.len() / outputs);
    let counts = [outputs.div_ceil(SIDE), row_len.div_ceil(SIDE)];
    let grain = TERMS_PER_TASK.div_ceil(partials.len() / product(counts));
    let gradient = DisjointSlice::new(gradient);
    pool::for_each_range(product(counts), grain, |tasks| {
        with_workspace(|workspace: &mut [T]| {
            let (sums, transposed) = workspace.split_at_mut(SIDE * SIDE);
            for [output, col] in tasks.map(|task| unravel(task, counts).map(|index| index * SIDE)) {
                let (height, width) = (SIDE.min(outputs - output), SIDE.min(row_len - col));
                sums.fill(T::default());
                for partial in partials.chunks(len) {
                    let rows = partial[col * outputs + output..].chunks(outputs);
                    for (sums, terms) in sums.chunks_mut(SIDE).take(width).zip(rows) {
                        sums[..height].iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + term);
                    }
                }
                let padded_height = T::kernel().padded(height);
                let sums = Matrix::row_major(sums, T::kernel().padded(width), padded_height, SIDE);
                T::kernel().pack(sums.transposed(), transposed, SIDE);
                for (row, values) in (output..output + height).zip(transposed.chunks(SIDE)) {
                    let first = row * row_len + col;
                    // SAFETY: each task has its own square of the gradient.
                    unsafe { gradient.slice(first..first + width) }.copy_from_slice(&values[..width]);
                }
            }
        });
    });
}
