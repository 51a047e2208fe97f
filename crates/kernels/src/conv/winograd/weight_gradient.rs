//! The weight gradient. At each point, rows are input channels, columns are output channels, and tiles are summed.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch, unplanned};
use pelton_runtime::{DisjointSlice, pool};

use super::bounds::{self, LOWER, Measure, SampledGradients, SampledInputs, UPPER};
use super::tiles::{Points, Tiles};
use super::transforms::{KernelGradient, Source, TargetGradient, Transform};
use crate::conv::sweep::unravel;
use crate::conv::weight_gradient::{WANTED_TASKS, add_transposed};
use crate::conv::{self, Geometry};
use pelton_gemm::{Start, Strip, StripLayout, Term, Upcoming, spans};
use pelton_simd::{dispatch, vectorized};

const POINTS: usize = 36;
/// A task's sums, and the points of the tiles that it adds at a time, stay in L2 together.
const TASK_INPUTS: usize = 32;
const TASK_OUTPUTS: usize = 64;
const TILES_AT_ONCE: usize = 32;
/// A part of the tiles is long enough to repay transforming its sums.
const LEAST_PART_TILES: usize = 64;
/// The lower bound samples at least this many tiles where there are so many, and at least one tile in five.
const FEWEST_SAMPLES: usize = 128;
const WIDEST_SAMPLE_STEP: usize = 5;

pub(super) fn run(
    geometry: &Geometry,
    input: &[f32],
    output_gradient: &[f32],
    gradient: &mut [f32],
) -> Result<(), OutOfMemory> {
    let accurate = by_tiles(&Tiles::new(geometry, false, 4), input, output_gradient, gradient)?;
    let outputs = geometry.group_outputs;
    let refusals = |input: &usize| accurate[input * outputs..][..outputs].iter().filter(|&&holds| !holds).count();
    // One bad input spoils its kernels for all outputs, and one bad output for all inputs. Taking the two kinds apart
    // keeps a few of each from costing the whole direct sum.
    let (bad, others): (Vec<_>, Vec<_>) =
        (0..geometry.group_inputs).filter(|input| refusals(input) > 0).partition(|input| refusals(input) > outputs / 2);
    for inputs in [bad, others].iter().filter(|inputs| !inputs.is_empty()) {
        let is_refused = |output: &usize| inputs.iter().any(|input| !accurate[input * outputs + output]);
        let outputs: Vec<_> = (0..outputs).filter(is_refused).collect();
        // Its scratch space depends on the data, and would spoil a program's plan of memory.
        unplanned(|| sum_directly(geometry, (input, inputs), (output_gradient, &outputs), gradient))?;
    }
    Ok(())
}

/// Replaces the gradients of the kernels between some input channels and some output channels.
fn sum_directly(
    geometry: &Geometry,
    (input, inputs): (&[f32], &[usize]),
    (output_gradient, outputs): (&[f32], &[usize]),
    gradient: &mut [f32],
) -> Result<(), OutOfMemory> {
    let narrow = Geometry { group_inputs: inputs.len(), group_outputs: outputs.len(), ..*geometry };
    let x = select_channels(input, geometry.group_inputs, inputs)?;
    let g = select_channels(output_gradient, geometry.group_outputs, outputs)?;
    let mut sums = Scratch::new(narrow.weight_len())?;
    conv::weight_gradient(&narrow, x.as_deref().unwrap_or(input), g.as_deref().unwrap_or(output_gradient), &mut sums)?;
    let places =
        outputs.iter().flat_map(|output| inputs.iter().map(move |input| output * geometry.group_inputs + input));
    places.zip(sums.chunks(9)).for_each(|(place, kernel)| gradient[9 * place..][..9].copy_from_slice(kernel));
    Ok(())
}

/// A copy of the chosen channels, unless those are all.
fn select_channels(images: &[f32], channels: usize, chosen: &[usize]) -> Result<Option<Scratch<f32>>, OutOfMemory> {
    if chosen.len() == channels {
        return Ok(None);
    }
    let mut selected = Scratch::new(images.len() / channels * chosen.len())?;
    for (to, from) in selected.chunks_mut(chosen.len()).zip(images.chunks(channels)) {
        to.iter_mut().zip(chosen).for_each(|(to, &channel)| *to = from[channel]);
    }
    Ok(Some(selected))
}

/// Writes the gradient. Tells for each input and output whether that of their kernel is accurate.
fn by_tiles(
    tiles: &Tiles,
    input: &[f32],
    output_gradient: &[f32],
    gradient: &mut [f32],
) -> Result<Vec<bool>, OutOfMemory> {
    let (inputs, outputs, len) = (tiles.source.channels, tiles.target.channels, gradient.len());
    let [across, down] = [outputs.div_ceil(TASK_OUTPUTS), inputs.div_ceil(TASK_INPUTS)];
    let parts = WANTED_TASKS.div_ceil(across * down).min(tiles.count() / LEAST_PART_TILES).max(1);
    let part_tiles = tiles.count().div_ceil(parts);
    let counts = [tiles.count().div_ceil(part_tiles), across, down];
    let mut partials = Scratch::<f32>::new(counts[0].saturating_mul(len))?;
    let mut margins = Scratch::<f32>::new(partials.len())?;

    let left = Points::new(POINTS + SampledInputs::OUTPUTS, inputs.min(TASK_INPUTS));
    let right = Points::new(POINTS + SampledGradients::OUTPUTS, outputs.min(TASK_OUTPUTS));
    let products = Points::new(POINTS + SampledInputs::OUTPUTS, outputs.min(TASK_OUTPUTS));
    // An odd step does not keep to the same columns of an image whose width is a power of two.
    let sample_step = ((tiles.count() / FEWEST_SAMPLES).clamp(1, WIDEST_SAMPLE_STEP) - 1) | 1;
    let job = Job { tiles, input, output_gradient, left, right, products, sample_step };
    let room =
        || Scratch::new(TILES_AT_ONCE * (left.tile_stride + right.tile_stride) + TASK_INPUTS * products.tile_stride);
    let (shared, shared_margins) = (DisjointSlice::new(&mut partials), DisjointSlice::new(&mut margins));
    pool::for_each_range_in(counts.iter().product(), 1, room, |task, room| {
        let [part, across, down] = unravel(task.start, counts);
        let block = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        let (own_inputs, own_outputs) = (block(down, TASK_INPUTS, inputs), block(across, TASK_OUTPUTS, outputs));
        let sums = job.sum(block(part, part_tiles, tiles.count()), own_inputs.clone(), own_outputs.clone(), room);
        dispatch!(|V| for (input, sums) in own_inputs.zip(sums.chunks_exact(products.tile_stride)) {
            let first = part * len + input * 9 * outputs + own_outputs.start;
            for lanes in spans(0..own_outputs.len(), V::LANES) {
                let (sums, stride, count) = (sums[lanes.start..].as_ptr(), products.point_stride, lanes.len());
                // SAFETY: each point and each bound has these outputs, and no other task has this block of this part.
                unsafe {
                    let upper = V::read(sums.add((POINTS + UPPER) * stride), count);
                    KernelGradient::square::<V>(
                        #[inline(always)]
                        |point| V::read(sums.add(point * stride), count),
                        #[inline(always)]
                        |tap, value| {
                            let lower = V::read(sums.add((POINTS + LOWER + tap) * stride), count);
                            // The product with zero makes the margin NaN if the value is not finite.
                            let margin = value.mul_add(V::zero(), bounds::margin(upper, lower));
                            let at = first + tap * outputs + lanes.start;
                            value.write(shared.as_ptr().add(at), count);
                            margin.write(shared_margins.as_ptr().add(at), count);
                        },
                    );
                }
            }
        });
    })?;
    add_transposed(&partials, outputs, gradient);
    Ok(judge(&margins, inputs, outputs))
}

/// For each input and output, whether the margins of all parts add up to zero or more at every tap.
fn judge(margins: &[f32], inputs: usize, outputs: usize) -> Vec<bool> {
    const MARGINS_PER_TASK: usize = 1 << 15;
    let (mut accurate, row_len) = (vec![true; inputs * outputs], 9 * outputs);
    let task_inputs = MARGINS_PER_TASK.div_ceil(margins.len() / inputs);
    pool::for_each_chunk(&mut accurate, task_inputs * outputs, |first, accurate| {
        let mut totals = vec![0.0; row_len];
        vectorized(
            #[inline(always)]
            || {
                for (input, accurate) in (first / outputs..).zip(accurate.chunks_mut(outputs)) {
                    totals.fill(0.0);
                    for part in margins.chunks(inputs * row_len) {
                        totals.iter_mut().zip(&part[input * row_len..]).for_each(|(total, margin)| *total += margin);
                    }
                    for tap in totals.chunks(outputs) {
                        accurate.iter_mut().zip(tap).for_each(|(accurate, &total)| *accurate &= total >= 0.0);
                    }
                }
            },
        );
    });
    accurate
}

struct Job<'a> {
    tiles: &'a Tiles,
    input: &'a [f32],
    output_gradient: &'a [f32],
    left: Points,
    right: Points,
    products: Points,
    /// The lower bound samples one in so many tiles.
    sample_step: usize,
}

impl Job<'_> {
    /// The sums over some tiles, laid out as `products` with a row for each input channel.
    fn sum<'r>(
        &self,
        own: Range<usize>,
        inputs: Range<usize>,
        outputs: Range<usize>,
        room: &'r mut [f32],
    ) -> &'r [f32] {
        let (&Self { tiles, left, right, products, .. }, kernel) = (self, f32::kernel());
        let (a, rest) = room.split_at_mut(TILES_AT_ONCE * left.tile_stride);
        let (b, sums) = rest.split_at_mut(TILES_AT_ONCE * right.tile_stride);
        let [a_rows, c_rows] =
            [1, products.tile_stride].map(|stride| std::array::from_fn::<_, TASK_INPUTS, _>(|input| input * stride));
        let operands = [(tiles.source, self.input), (tiles.target, self.output_gradient)];
        for some in spans(own.clone(), own.len().div_ceil(own.len().div_ceil(TILES_AT_ONCE))) {
            tiles.gather::<Source<4>, SampledInputs>(operands[0], some.clone(), inputs.clone(), (left, a));
            tiles.gather::<TargetGradient, SampledGradients>(operands[1], some.clone(), outputs.clone(), (right, b));
            let next = some.end..some.end + some.len();
            let mut upcoming = Upcoming::new(operands.map(|(images, data)| tiles.under(images, data, next.clone())));
            for point in 0..POINTS + SampledInputs::OUTPUTS {
                // The lower bounds of all taps share one right factor.
                let (right_point, step) =
                    if point < POINTS + LOWER { (point, 1) } else { (POINTS + LOWER, self.sample_step) };
                for cols in spans(0..outputs.len(), kernel.panel_cols()) {
                    let strip = Strip {
                        a: a[point * left.point_stride..].as_ptr(),
                        a_rows: &a_rows[..inputs.len()],
                        runs: &[0],
                        run_len: some.len().div_ceil(step),
                        a_step: step * left.tile_stride,
                        b: b[right_point * right.point_stride + cols.start..].as_ptr(),
                        b_runs: &[],
                        b_step: step * right.tile_stride,
                        c: sums[point * products.point_stride + cols.start..].as_mut_ptr(),
                        c_rows: &c_rows,
                        cols: cols.len(),
                        start: if some.start == own.start { Start::Zero } else { Start::Output },
                        requantizer: None,
                    };
                    // SAFETY: the room has a row of both factors for each tile, and one of sums for each input.
                    unsafe { kernel.multiply_strip(&strip, StripLayout::General, &mut upcoming) };
                }
            }
        }
        sums
    }
}
