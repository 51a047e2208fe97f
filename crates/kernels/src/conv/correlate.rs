//! The forward convolution and the input gradient: rows are positions, and columns are target channels.

use std::ops::Range;

use pelton_runtime::memory::OutOfMemory;
use pelton_runtime::{DisjointSlice, pool};

use super::filters::Filters;
use super::sweep::{Sweep, for_each_run, list_offsets, offset, strides, unravel};
use super::window::{Region, Regions, adjoining_taps};
use super::{Geometry, Weights, product};
use pelton_gemm::{Epilogue, Extras, Float, Patch, Start, Strip, StripLayout, TASK_WORK, Upcoming, finish_rows, spans};

/// A region is long enough to repay fetching the weights, and longer if its positions are cheap.
const REGION_WORK: usize = 8 * TASK_WORK;
const REGION_POSITIONS: Range<usize> = 256..1024;
const MOST_TASK_TARGETS: usize = 256;

/// The convolution or, if `is_backward`, the gradient of its input, which is the transposed convolution.
///
/// # Panics
/// If a slice's length disagrees with the geometry.
pub fn convolve<T: Float>(
    geometry: &Geometry,
    is_backward: bool,
    source: &[T],
    weights: Weights<T>,
    extras: Extras<T>,
    target: &mut [T],
) -> Result<(), OutOfMemory> {
    geometry.assert_lens(is_backward, source, target);
    let bias = extras.bias;
    if target.is_empty() {
        return Ok(());
    }
    if source.is_empty() || geometry.weight_len() == 0 {
        target.iter_mut().zip(bias.unwrap_or(&[T::default()]).iter().cycle()).for_each(|(x, &bias)| *x = bias);
        let group_targets = if is_backward { geometry.group_inputs } else { geometry.group_outputs };
        finish_rows(extras, target, geometry.groups * group_targets);
        return Ok(());
    }
    let sweep = &Sweep::new(geometry, is_backward)?;
    let kernel = T::kernel();
    let (groups, group_targets) = sweep.column_groups();
    let mut task_targets = kernel.padded(group_targets.min(MOST_TASK_TARGETS));
    let position_work = |targets: usize| product([sweep.taps.len(), sweep.group_sources, targets]);
    let positions = (REGION_WORK / position_work(task_targets)).clamp(REGION_POSITIONS.start, REGION_POSITIONS.end);
    let window_channels = if sweep.is_depthwise() { task_targets.min(group_targets) } else { sweep.source_block() };

    // How positions and target channels are cut does not change the order of any sum, so it may follow the threads.
    let all_positions = product(sweep.positions([0; 3]));
    let wanted_tasks = (position_work(group_targets).saturating_mul(all_positions) / TASK_WORK).min(pool::threads());
    let tasks = |positions, targets| groups * all_positions.div_ceil(positions) * group_targets.div_ceil(targets);
    while tasks(positions, task_targets) < wanted_tasks && task_targets > kernel.panel_cols() {
        task_targets = (task_targets / 2).next_multiple_of(kernel.panel_cols());
    }
    let cuts = wanted_tasks.div_ceil(tasks(all_positions, task_targets)).max(1);
    let regions = Regions::new::<T>(sweep, positions.min(all_positions.div_ceil(cuts)), window_channels);

    let counts = [regions.count(), groups, group_targets.div_ceil(task_targets)];
    let grain = TASK_WORK.div_ceil(position_work(task_targets).saturating_mul(regions.most_positions()));
    let task = |task| {
        let [region, group, block] = unravel(task, counts);
        let targets = block * task_targets..group_targets.min((block + 1) * task_targets);
        Task { region: regions.get(region), group, targets, upcoming: regions.source_of(region + 1, source) }
    };
    run_tasks((sweep, &regions), ([product(counts), grain], &task), source, weights, extras, target)
}

/// Some target channels in a region of a convolution that has one group.
pub(super) struct Part {
    pub region: Region,
    /// They begin where a panel does.
    pub channels: Range<usize>,
}

impl Part {
    pub fn len(&self) -> usize {
        product(self.region.sizes) * self.channels.len()
    }
}

/// As [`convolve`], but only for parts of the target, which must not overlap.
pub(super) fn run_parts<T: Float>(
    (geometry, is_backward): (&Geometry, bool),
    parts: &[Part],
    source: &[T],
    weights: Weights<T>,
    extras: Extras<T>,
    target: &mut [T],
) -> Result<(), OutOfMemory> {
    let sweep = &Sweep::new(geometry, is_backward)?;
    let largest = std::array::from_fn(|axis| parts.iter().map(|part| part.region.sizes[axis]).fold(1, usize::max));
    let regions = Regions::of_size(sweep, largest, sweep.source_block());
    let grain =
        TASK_WORK.div_ceil(product([sweep.taps.len(), sweep.group_sources, parts.first().map_or(1, Part::len)]));
    let task =
        |at: usize| Task { region: parts[at].region, group: 0, targets: parts[at].channels.clone(), upcoming: &[] };
    run_tasks((sweep, &regions), ([parts.len(), grain], &task), source, weights, extras, target)
}

/// Some of a group's target channels in a region. A depthwise convolution counts as one group.
struct Task<'a, T> {
    region: Region,
    group: usize,
    targets: Range<usize>,
    /// The part of the source that the next task reads.
    upcoming: &'a [T],
}

/// Runs `count` tasks, `grain` at a time. No two may share a result.
fn run_tasks<'a, T: Float>(
    (sweep, regions): (&Sweep, &Regions),
    ([count, grain], task): ([usize; 2], &(dyn Fn(usize) -> Task<'a, T> + Sync)),
    source: &'a [T],
    weights: Weights<T>,
    Extras { bias, packed, epilogue }: Extras<T>,
    target: &mut [T],
) -> Result<(), OutOfMemory> {
    assert!(bias.is_none_or(|bias| bias.len() == sweep.groups * sweep.group_targets));
    let start = bias.map_or(Start::Zero, Start::Bias);
    let packed_now;
    let packed = match packed {
        Some(packed) => packed,
        None => {
            packed_now = Filters::pack(sweep, weights)?;
            &packed_now[..]
        }
    };
    let filters = Filters::new(sweep, packed);
    let job = Job { sweep, regions, source, filters, start, target: DisjointSlice::new(target) };
    regions.for_each_task([count, grain], 0, |index, _, room| {
        let task = task(index);
        // SAFETY: no other task has these channels of this region.
        unsafe { job.compute(&task, room) };
        if let Some(epilogue) = epilogue {
            let first = task.group * sweep.column_groups().1;
            job.complete(task.region, first + task.targets.start..first + task.targets.end, epilogue);
        }
    })
}

struct Job<'a, T> {
    sweep: &'a Sweep,
    regions: &'a Regions<'a>,
    source: &'a [T],
    filters: Filters<'a, T>,
    start: Start<'a, T>,
    target: DisjointSlice<'a, T>,
}

impl<T: Float> Job<'_, T> {
    /// Hands the epilogue what all phases of a region have written, in as few patches as possible.
    fn complete(&self, region: Region, channels: Range<usize>, epilogue: Epilogue) {
        let Sweep { lines, groups, group_targets, .. } = self.sweep;
        let [depths, rows, cols] = [0, 1, 2].map(|axis| {
            let (line, first, size) = (&lines[axis], region.first[axis + 1], region.sizes[axis + 1]);
            first * line.target_step..line.target.min((first + size).saturating_mul(line.target_step))
        });
        let position_strides = strides(lines.each_ref().map(|line| line.target), 1);
        let counts = [region.sizes[0], depths.len(), rows.len()];
        let positions_in_row = |[image, depth, row]: [usize; 3]| {
            let place = [region.first[0] + image, depths.start + depth, rows.start + row, cols.start];
            let first = offset(place, position_strides);
            first..first + cols.len()
        };
        for_each_run((0..product(counts)).map(|row| unravel(row, counts)).map(positions_in_row), |rows| {
            let start = self.target.as_ptr().wrapping_add(rows.start * groups * group_targets + channels.start);
            epilogue(Patch { rows, cols: channels.clone(), start: start.cast() });
        });
    }

    /// # Safety
    /// Nothing else uses the task's part of the target.
    unsafe fn compute(&self, task: &Task<T>, room: &mut [T]) {
        let &Task { region, group, ref targets, upcoming } = task;
        let (sweep, kernel) = (self.sweep, T::kernel());
        let target_strides @ [image_stride, spatial @ ..] = sweep.target_strides();
        let [depth, row, col] = [0, 1, 2].map(|axis| sweep.lines[axis].target_step.wrapping_mul(spatial[axis]));
        let position_strides = [image_stride, depth, row, col];
        let (first_source, first_target) = (group * sweep.group_sources, group * sweep.group_targets);
        let (mut a_rows, mut c_rows, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        let mut listed = None;
        let mut upcoming = Upcoming::new([upcoming, &[]]);
        let form = self.filters.form;
        let step_terms = if form == StripLayout::Narrow { kernel.piece_lanes() } else { 1 };
        for sources in spans(0..sweep.group_sources, sweep.source_block()) {
            let channels = match sweep.is_depthwise() {
                true => targets.clone(),
                false => first_source + sources.start..first_source + sources.end,
            };
            let window = self.regions.window(self.source, region, channels, room);
            for phase in sweep.phases.iter().filter(|phase| sources.start == 0 || !phase.taps.is_empty()) {
                let ends = sweep.positions(phase.residues);
                let sizes = std::array::from_fn(|axis| region.sizes[axis].min(ends[axis] - region.first[axis]));
                if listed.replace((sizes, window.position_strides)) != listed {
                    list_offsets(&mut a_rows, sizes, window.position_strides);
                    list_offsets(&mut c_rows, sizes, position_strides);
                }
                let taps = &window.taps[phase.taps.clone()];
                let adjoining = adjoining_taps(taps, sources.len());
                runs.clear();
                runs.extend(taps.iter().step_by(adjoining));
                let [depth, row, col] = phase.residues;
                let corner = offset(region.first, position_strides) + offset([0, depth, row, col], target_strides);
                for (cols, panel, width) in self.filters.panels(group, targets.clone(), &sources, &phase.taps) {
                    if sweep.phases.len() == 1 {
                        upcoming.expect_panel(self.filters.after(group, targets, &cols, &sources), a_rows.len());
                    }
                    let strip = Strip {
                        a: window.data.as_ptr(),
                        a_rows: &a_rows,
                        runs: &runs,
                        run_len: adjoining * sources.len() / step_terms,
                        a_step: step_terms,
                        b: panel.as_ptr(),
                        b_runs: &[],
                        b_step: width * step_terms,
                        c: self.target.as_ptr().wrapping_add(corner + first_target + cols.start),
                        c_rows: &c_rows,
                        cols: cols.len(),
                        start: if sources.start == 0 {
                            self.start.skip(first_target + cols.start)
                        } else {
                            Start::Output
                        },
                    };
                    // SAFETY: the window covers every tap of the region, the panel has a row for each term, and the
                    // phase's positions lie within the target.
                    unsafe {
                        if sweep.is_depthwise() {
                            (kernel.columnwise)(&strip)
                        } else {
                            kernel.multiply_strip(&strip, form, &mut upcoming)
                        }
                    }
                }
            }
        }
    }
}
