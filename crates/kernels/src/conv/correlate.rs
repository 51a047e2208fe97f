//! The forward convolution and the input gradient: rows are positions, and columns are target channels.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use super::filters::Filters;
use super::lanes::{Source, TermShape};
use super::sweep::{Sweep, for_each_run, list_offsets, offset, strides, unravel};
use super::window::{Region, Regions, adjoining_taps};
use super::{Geometry, product};
use pelton_gemm::{
    Epilogue, Extras, Patch, Requantizer, Start, Strip, StripLayout, TASK_WORK, Term, Upcoming, finish_rows, spans,
};

/// A region is long enough to repay fetching the weights, and longer if its positions are cheap.
const REGION_WORK: usize = 8 * TASK_WORK;
const REGION_POSITIONS: Range<usize> = 256..1024;
const MOST_TASK_TARGETS: usize = 256;
/// A task may have more of them if each result is a single byte.
const MOST_BYTE_TARGETS: usize = 4 * MOST_TASK_TARGETS;
/// Finishing and storing a sum costs about as much as this many multiply-adds.
const SUM_WORK: usize = 8;

/// The most sums of a task that keeps them in its own room, where they should stay near the core.
const MOST_TRANSIENT_SUMS: usize = 1 << 15;
/// So many positions repay fetching narrow weights.
const FEWEST_NARROW_POSITIONS: usize = 16;

/// What becomes of a convolution's sums.
pub enum Target<'a, S> {
    /// They are stored, channels-last.
    Sums(&'a mut [S]),
    /// The epilogue sees each task's, and they are never stored.
    Transient,
    /// They are int32, start from a bias, and are stored as bytes. There is no epilogue.
    Bytes(Requantizer<'a>, &'a mut [u8]),
}

/// The convolution or, if `is_backward`, the gradient of its input, which is the transposed convolution. `filters` come
/// from [`pack`](super::pack) or [`pack_narrow`](super::pack_narrow).
///
/// # Panics
/// If a slice's length disagrees with the geometry.
pub fn convolve<T: Term>(
    geometry: &Geometry,
    is_backward: bool,
    source: Source<T::Lhs>,
    filters: &[T],
    extras: Extras<T::Sum, ()>,
    target: Target<T::Sum>,
) -> Result<(), OutOfMemory> {
    let [source_len, target_len] = geometry.activation_lens(is_backward);
    let channels = geometry.groups * if is_backward { geometry.group_inputs } else { geometry.group_outputs };
    assert_eq!(source.len(), source_len);
    match &target {
        Target::Sums(sums) => assert_eq!(sums.len(), target_len),
        Target::Transient => {}
        Target::Bytes(requantizer, bytes) => {
            assert_eq!([requantizer.cols(), bytes.len(), size_of::<T::Sum>()], [channels, target_len, 4]);
            assert!(extras.bias.is_some() && extras.epilogue.is_none());
        }
    }
    if target_len == 0 {
        return Ok(());
    }
    let is_empty = source_len == 0 || geometry.weight_len() == 0;
    let sweep = (!is_empty).then(|| Sweep::new(&geometry.flattened(), is_backward, source.term)).transpose()?;
    // Tiles can round their own sums only if they add up all terms at once.
    let rounds_in_tiles =
        |sweep: &Sweep| T::kernel().requantizes && !is_backward && sweep.source_block() == sweep.group_sources;
    match (target, sweep) {
        (Target::Bytes(requantizer, bytes), sweep) if !sweep.as_ref().is_some_and(rounds_in_tiles) => {
            let bytes = DisjointSlice::new(bytes);
            // SAFETY: the sums are int32, and their patches lie within the target and do not overlap.
            let round = |patch| unsafe { requantizer.run(&patch, bytes.as_ptr()) };
            convolve(
                geometry,
                is_backward,
                source,
                filters,
                Extras { epilogue: Some(&round), ..extras },
                Target::Transient,
            )
        }
        (Target::Sums(sums), None) => {
            let zero = [Default::default()];
            sums.iter_mut().zip(extras.bias.unwrap_or(&zero).iter().cycle()).for_each(|(x, &bias)| *x = bias);
            finish_rows(extras, sums, channels);
            Ok(())
        }
        // A task of the transposed convolution writes positions that do not follow one another, so it needs them stored.
        (target, Some(sweep)) if !is_backward || matches!(target, Target::Sums(_)) => {
            share_out(&sweep, source, filters, extras, target)
        }
        _ => convolve(geometry, is_backward, source, filters, extras, Target::Sums(&mut Scratch::new(target_len)?)),
    }
}

/// Cuts the convolution into tasks, and runs them.
fn share_out<T: Term>(
    sweep: &Sweep,
    source: Source<T::Lhs>,
    filters: &[T],
    extras: Extras<T::Sum, ()>,
    target: Target<T::Sum>,
) -> Result<(), OutOfMemory> {
    let (kernel, is_transient) = (T::kernel(), matches!(target, Target::Transient));
    let (groups, group_targets) = sweep.column_groups();
    let is_narrow = source.channel_bytes < size_of::<T::Lhs>();
    let most_targets = if matches!(target, Target::Bytes(..)) { MOST_BYTE_TARGETS } else { MOST_TASK_TARGETS };
    let mut task_targets = kernel.padded(group_targets.min(most_targets));
    let position_work = |targets: usize| product([sweep.taps.len(), sweep.group_sources, targets]);
    let mut positions = (REGION_WORK / position_work(task_targets)).clamp(REGION_POSITIONS.start, REGION_POSITIONS.end);
    if is_transient {
        positions = positions.min((MOST_TRANSIENT_SUMS / task_targets).max(REGION_POSITIONS.start));
    }
    let window_terms = if sweep.is_depthwise() { task_targets.min(group_targets) } else { sweep.source_block() };

    // How positions and target channels are cut does not change the order of any sum, so it may follow the threads.
    let all_positions = product(sweep.positions([0; 3]));
    let work = position_work(group_targets).saturating_add(group_targets * SUM_WORK).saturating_mul(all_positions);
    let wanted_tasks = (work / TASK_WORK).clamp(1, pool::threads());
    if is_narrow && all_positions >= wanted_tasks * FEWEST_NARROW_POSITIONS {
        // Narrow weights are cheaper to fetch than what another core has written. With an equal number of regions for
        // each thread, a layer finds its source where the layer before has left it.
        positions = all_positions.div_ceil(all_positions.div_ceil(positions).next_multiple_of(wanted_tasks));
    }
    let tasks = |positions, targets| groups * all_positions.div_ceil(positions) * group_targets.div_ceil(targets);
    while tasks(positions, task_targets) < wanted_tasks && task_targets > kernel.panel_cols() {
        task_targets = (task_targets / 2).next_multiple_of(kernel.panel_cols());
    }
    let cuts = wanted_tasks.div_ceil(tasks(all_positions, task_targets)).max(1);
    let regions = Regions::new(sweep, source, positions.min(all_positions.div_ceil(cuts)), window_terms);

    let counts = [regions.count(), groups, group_targets.div_ceil(task_targets)];
    let grain = (TASK_WORK / 4).div_ceil(position_work(task_targets).saturating_mul(regions.most_positions()));
    let task = |task| {
        let [region, group, block] = unravel(task, counts);
        let targets = block * task_targets..group_targets.min((block + 1) * task_targets);
        Task { region: regions.get(region), group, targets, upcoming: regions.source_of(region + 1) }
    };
    let room = if is_transient { regions.most_positions() * task_targets } else { 0 };
    Job::new(sweep, &regions, filters, extras, target).run([product(counts), grain, room], &task)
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
pub(super) fn run_parts(
    (geometry, is_backward): (&Geometry, bool),
    parts: &[Part],
    [source, filters]: [&[f32]; 2],
    extras: Extras<f32, ()>,
    target: &mut [f32],
) -> Result<(), OutOfMemory> {
    let sweep = &Sweep::new(geometry, is_backward, TermShape::SINGLE)?;
    let largest = std::array::from_fn(|axis| parts.iter().map(|part| part.region.sizes[axis]).fold(1, usize::max));
    let regions = Regions::of_size(sweep, Source::plain(source), largest, sweep.source_block());
    let grain =
        TASK_WORK.div_ceil(product([sweep.taps.len(), sweep.group_sources, parts.first().map_or(1, Part::len)]));
    let task =
        |at: usize| Task { region: parts[at].region, group: 0, targets: parts[at].channels.clone(), upcoming: &[] };
    Job::new(sweep, &regions, filters, extras, Target::Sums(target)).run([parts.len(), grain, 0], &task)
}

/// Some of a group's target channels in a region. A depthwise convolution counts as one group.
struct Task<'a> {
    region: Region,
    group: usize,
    targets: Range<usize>,
    /// The part of the source that the next task reads.
    upcoming: &'a [u8],
}

/// Where a task's sums go: the place of its first target channel at the region's first position, and the strides of
/// the batch and the spatial axes.
type Sums<S> = (*mut S, [usize; 4]);

struct Job<'a, T: Term> {
    sweep: &'a Sweep,
    regions: &'a Regions<'a, T::Lhs>,
    filters: Filters<'a, T>,
    start: Start<'a, T::Sum>,
    epilogue: Option<Epilogue<'a>>,
    /// The bytes of the target, unless the sums are transient.
    target: Option<DisjointSlice<'a, u8>>,
    requantizer: Option<Requantizer<'a>>,
}

impl<'a, T: Term> Job<'a, T> {
    fn new(
        sweep: &'a Sweep,
        regions: &'a Regions<'a, T::Lhs>,
        filters: &'a [T],
        Extras { bias, epilogue, .. }: Extras<'a, T::Sum, ()>,
        target: Target<'a, T::Sum>,
    ) -> Self {
        assert!(bias.is_none_or(|bias| bias.len() == sweep.groups * sweep.group_targets));
        let (filters, start) = (Filters::new(sweep, filters), bias.map_or(Start::Zero, Start::Bias));
        let (target, requantizer) = match target {
            Target::Sums(sums) => (Some(cast_slice_mut(sums)), None),
            Target::Transient => (None, None),
            Target::Bytes(requantizer, bytes) => (Some(bytes), Some(requantizer)),
        };
        Self { sweep, regions, filters, start, epilogue, target: target.map(DisjointSlice::new), requantizer }
    }

    /// The place of the result that lies `offset` after another.
    fn after(&self, first: *mut T::Sum, offset: usize) -> *mut T::Sum {
        if self.requantizer.is_some() { first.wrapping_byte_add(offset) } else { first.wrapping_add(offset) }
    }

    /// Runs `count` tasks, `grain` at a time. No two may share a result. Transient sums need `room` elements.
    fn run(
        &self,
        [count, grain, room]: [usize; 3],
        task: &(dyn Fn(usize) -> Task<'a> + Sync),
    ) -> Result<(), OutOfMemory> {
        self.regions.for_each_task([count, grain], room, |index, own_sums, window_room| {
            let task @ Task { region, group, targets, .. } = &task(index);
            let first = group * self.sweep.column_groups().1;
            let channels = first + targets.start..first + targets.end;
            let sums = if let Some(target) = &self.target {
                let strides @ [image_stride, ..] = self.sweep.target_strides();
                let [image, place @ ..] = region.first;
                let corner = (0..3).map(|axis| place[axis] * self.sweep.lines[axis].target_step * strides[axis + 1]);
                (
                    self.after(target.as_ptr().cast(), image * image_stride + corner.sum::<usize>() + channels.start),
                    strides,
                )
            } else {
                let [_, space @ ..] = region.sizes;
                (own_sums[..product(region.sizes) * channels.len()].as_mut_ptr().cast(), strides(space, channels.len()))
            };
            // SAFETY: no other task has these channels of this region, or this room.
            unsafe { self.compute(task, sums, window_room) };
            if let Some(epilogue) = self.epilogue {
                self.complete(*region, channels, sums, epilogue);
            }
        })
    }

    /// Hands the epilogue what all phases of a region have written, in as few patches as possible.
    fn complete(&self, region: Region, channels: Range<usize>, (sums, [.., stride]): Sums<T::Sum>, epilogue: Epilogue) {
        let lines = &self.sweep.lines;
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
        let corner = positions_in_row([0; 3]).start;
        for_each_run((0..product(counts)).map(|row| unravel(row, counts)).map(positions_in_row), |rows| {
            let start = sums.wrapping_add((rows.start - corner) * stride).cast();
            epilogue(Patch { rows, cols: channels.clone(), start, stride });
        });
    }

    /// # Safety
    /// The task's sums are writable, and nothing else uses them.
    unsafe fn compute(&self, task: &Task, (sums, target_strides): Sums<T::Sum>, room: &mut [T::Lhs]) {
        let &Task { region, group, ref targets, upcoming } = task;
        let (sweep, kernel) = (self.sweep, T::kernel());
        let [image_stride, spatial @ ..] = target_strides;
        let [depth, row, col] = [0, 1, 2].map(|axis| sweep.lines[axis].target_step.wrapping_mul(spatial[axis]));
        let position_strides = [image_stride, depth, row, col];
        let first_target = group * sweep.group_targets;
        let (mut a_rows, mut c_rows, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        let mut listed = None;
        let mut upcoming = Upcoming::new([upcoming, &[]]);
        let form = self.filters.form;
        let step_terms = if form == StripLayout::Narrow { kernel.piece_lanes() } else { 1 };
        for sources in spans(0..sweep.group_sources, sweep.source_block()) {
            let terms = if sweep.is_depthwise() { targets.clone() } else { sources.clone() };
            let window = self.regions.window(region, group, terms, room);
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
                let corner = offset([0, depth, row, col], target_strides);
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
                        c: self.after(sums, corner + cols.start - targets.start),
                        c_rows: &c_rows,
                        cols: cols.len(),
                        start: if sources.start == 0 {
                            self.start.skip(first_target + cols.start)
                        } else {
                            Start::Output
                        },
                        requantizer: self.requantizer.map(|all| all.skip(first_target + cols.start)),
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
