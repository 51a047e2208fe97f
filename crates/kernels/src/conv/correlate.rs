//! The forward convolution and the input gradient: rows are positions, and columns are target channels.

use std::ops::Range;

use pelton_runtime::memory::OutOfMemory;
use pelton_runtime::{DisjointSlice, pool};

use super::filters::Filters;
use super::sweep::{Sweep, list_offsets, offset, strides, unravel};
use super::window::{Region, Regions, adjoining_taps};
use super::{Geometry, Weights, product};
use crate::gemm::{Epilogue, Extras, Float, Form, Patch, Start, Strip, TASK_WORK, Upcoming, finish_rows, spans};

/// A region is long enough to repay fetching the weights, and longer if its positions are cheap.
const REGION_WORK: usize = 8 * TASK_WORK;
const REGION_POSITIONS: Range<usize> = 256..1024;
const MOST_TASK_TARGETS: usize = 256;

pub(super) fn run<T: Float>(
    geometry: &Geometry,
    is_backward: bool,
    source: &[T],
    weights: Weights<T>,
    extras: Extras<T>,
    target: &mut [T],
) -> Result<(), OutOfMemory> {
    let Extras { bias, packed, epilogue } = extras;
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
    assert!(bias.is_none_or(|bias| bias.len() == sweep.groups * sweep.group_targets));
    let routines = T::routines();
    let (groups, group_targets) = sweep.column_groups();
    let mut task_targets = routines.padded(group_targets.min(MOST_TASK_TARGETS));
    let position_work = |targets: usize| product([sweep.taps.len(), sweep.group_sources, targets]);
    let positions = (REGION_WORK / position_work(task_targets)).clamp(REGION_POSITIONS.start, REGION_POSITIONS.end);
    let window_channels = if sweep.is_depthwise() { task_targets.min(group_targets) } else { sweep.source_block() };

    // How positions and target channels are cut does not change the order of any sum, so it may follow the threads.
    let all_positions = product(sweep.positions([0; 3]));
    let wanted_tasks = (position_work(group_targets).saturating_mul(all_positions) / TASK_WORK).min(pool::threads());
    let tasks = |positions, targets| groups * all_positions.div_ceil(positions) * group_targets.div_ceil(targets);
    while tasks(positions, task_targets) < wanted_tasks && task_targets > routines.panel_cols() {
        task_targets = (task_targets / 2).next_multiple_of(routines.panel_cols());
    }
    let cuts = wanted_tasks.div_ceil(tasks(all_positions, task_targets)).max(1);
    let regions = Regions::new::<T>(sweep, positions.min(all_positions.div_ceil(cuts)), window_channels);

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
    let job = Job { sweep, regions: &regions, source, filters, start, target: DisjointSlice::new(target) };
    let counts = [regions.count(), groups, group_targets.div_ceil(task_targets)];
    let grain = TASK_WORK.div_ceil(position_work(task_targets).saturating_mul(regions.most_positions()));
    regions.for_each_task([product(counts), grain], 0, |task, _, room| {
        let [region, group, block] = unravel(task, counts);
        let targets = block * task_targets..group_targets.min((block + 1) * task_targets);
        // SAFETY: no other task has these channels of this region.
        unsafe { job.compute(region, group, targets.clone(), room) };
        if let Some(epilogue) = epilogue {
            let first = group * group_targets;
            job.complete(regions.get(region), first + targets.start..first + targets.end, epilogue);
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
        let report = |rows: Range<usize>| {
            let start = self.target.as_ptr().wrapping_add(rows.start * groups * group_targets + channels.start);
            if !rows.is_empty() {
                epilogue(Patch { rows, cols: channels.clone(), start: start.cast() });
            }
        };
        let position_strides = strides(lines.each_ref().map(|line| line.target), 1);
        let mut run = 0..0;
        for image in region.first[0]..region.first[0] + region.sizes[0] {
            for (depth, row) in depths.clone().flat_map(|depth| rows.clone().map(move |row| (depth, row))) {
                let first = offset([image, depth, row, cols.start], position_strides);
                if first != run.end {
                    report(std::mem::replace(&mut run, first..first));
                }
                run.end += cols.len();
            }
        }
        report(run);
    }

    /// Computes some of a group's target channels in region `index`. A depthwise convolution counts as one group.
    ///
    /// # Safety
    /// Nothing else uses that part of the target.
    unsafe fn compute(&self, index: usize, group: usize, targets: Range<usize>, room: &mut [T]) {
        let (sweep, routines) = (self.sweep, T::routines());
        let target_strides @ [image_stride, spatial @ ..] = sweep.target_strides();
        let [depth, row, col] = [0, 1, 2].map(|axis| sweep.lines[axis].target_step.wrapping_mul(spatial[axis]));
        let position_strides = [image_stride, depth, row, col];
        let (first_source, first_target) = (group * sweep.group_sources, group * sweep.group_targets);
        let (mut a_rows, mut c_rows, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        let mut listed = None;
        let region = self.regions.get(index);
        let mut upcoming = Upcoming::new([self.regions.source_of(index + 1, self.source), &[]]);
        let form = self.filters.form;
        let step_terms = if form == Form::Narrow { routines.piece_lanes() } else { 1 };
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
                        upcoming.expect_panel(self.filters.after(group, &targets, &cols, &sources), a_rows.len());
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
                            (routines.columnwise)(&strip)
                        } else {
                            routines.multiply(&strip, form, &mut upcoming)
                        }
                    }
                }
            }
        }
    }
}
