//! Batch normalization of short planes, channels-last above all.
//!
//! The data is read as a table in which each column stays within one channel. A row of the table repeats the channels
//! until it is some whole vectors long, so that 3 or 16 channels go as fast as 64. Its last row may be short.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};

use super::batch::{gradient_terms, input_grad, normalize};
use super::{BatchNorm, Gradients, Moments, rows_per_summing_task};
use crate::rows::{add_terms, for_each_block, row, row_mut, rows_per_task};
use pelton_gemm::spans;
use pelton_simd::{MOST_LANES, Vector, dispatch, for_lanes};

const NARROWEST: usize = 64;
/// The rows that are summed in registers before a column's sums go back to memory.
const GROUP: usize = 16;

#[derive(Clone, Copy)]
struct Table {
    len: usize,
    width: usize,
    plane: usize,
    /// The columns after which the channels repeat.
    period: usize,
}

impl Table {
    fn new(norm: BatchNorm) -> Self {
        let period = norm.weight.len() * norm.plane;
        let suits = |&width: &usize| width >= NARROWEST && (width % MOST_LANES == 0 || width > 4 * NARROWEST);
        let width = (1..).map(|repeats| repeats * period).find(suits).unwrap_or(period).min(norm.x.len());
        Self { len: norm.x.len(), width, plane: norm.plane, period }
    }

    fn rows(self) -> usize {
        self.len.div_ceil(self.width)
    }

    fn elements(self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.width..self.len.min(rows.end * self.width)
    }

    fn columns(self, channel: usize) -> impl Iterator<Item = usize> {
        (channel * self.plane..self.width).step_by(self.period).flat_map(move |first| first..first + self.plane)
    }

    /// Has `work` fill `lines` rows of sums from the elements of each block of rows.
    fn summarize(
        self,
        lines: usize,
        work: impl Fn(Range<usize>, &mut [f32]) + Sync,
    ) -> Result<Scratch<f32>, OutOfMemory> {
        let (block, part) = (rows_per_summing_task(self.rows(), self.width), lines * self.width);
        let mut sums = Scratch::new(self.rows().div_ceil(block) * part)?;
        for_each_block(self.rows(), block, [(&mut sums, part)], |rows, [sums]| work(self.elements(rows), sums));
        Ok(sums)
    }

    /// Has `work` fill the output of each block of rows, from the given first element.
    fn transform(self, out: &mut [f32], work: impl Fn(usize, &mut [f32]) + Sync) {
        pelton_runtime::pool::for_each_chunk(out, rows_per_task(self.width) * self.width, work);
    }

    /// Writes a channel's numbers into its columns, one to each row of `lines`.
    fn spread(self, channel: usize, numbers: &[f32], lines: &mut [f32]) {
        for column in self.columns(channel) {
            numbers.iter().enumerate().for_each(|(line, &number)| lines[line * self.width + column] = number);
        }
    }
}

/// The groups of whole rows in `len` elements, and then the short row: the elements of each, and its width.
#[inline(always)]
fn groups(len: usize, width: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let rest = len % width;
    spans(0..len - rest, GROUP * width)
        .map(move |group| (group, width))
        .chain((rest > 0).then_some((len - rest..len, rest)))
}

pub fn forward(
    norm: BatchNorm,
    bias: Option<&[f32]>,
    y: &mut [f32],
    mean: &mut [f32],
    variance: &mut [f32],
) -> Result<(), OutOfMemory> {
    let table @ Table { width, .. } = Table::new(norm);
    let blocks = table.summarize(4, |elements, sums| dispatch!(|V| block_moments::<V>(&norm.x[elements], sums)))?;
    let mut lines = Scratch::new(3 * width)?;
    for channel in 0..norm.weight.len() {
        let mut moments = Moments::default();
        for column in table.columns(channel) {
            for block in blocks.chunks_exact(4 * width) {
                let [count, pivot, sum, squares] = [0, 1, 2, 3].map(|line| block[line * width + column]);
                moments.merge(Moments { count: count.into(), pivot, sum: sum.into(), squares: squares.into() });
            }
        }
        let coefficients;
        (mean[channel], variance[channel], coefficients) = norm.settle_forward(channel, moments, bias);
        table.spread(channel, &coefficients, &mut lines);
    }
    let [center, scale, shift] = [0, 1, 2].map(|line| row(&lines, line, width));
    table.transform(y, |first, y| {
        dispatch!(|V| for (x, y) in norm.x[first..].chunks(width).zip(y.chunks_mut(width)) {
            for_lanes!(V, 0..y.len(), |at| {
                at.store(y, normalize(at.load(x), [at.load(center), at.load(scale), at.load(shift)]));
            });
        });
    });
    Ok(())
}

/// Fills four rows with each column's count, pivot, sum and squares. The pivot is the mean of the first group of rows.
#[inline(always)]
fn block_moments<V: Vector>(x: &[f32], lines: &mut [f32]) {
    let width = lines.len() / 4;
    lines.fill(0.0);
    let (keys, totals) = lines.split_at_mut(2 * width);
    let ((counts, pivots), (sums, squares)) = (keys.split_at_mut(width), totals.split_at_mut(width));
    counts.fill((x.len() / width) as f32);
    counts[..x.len() % width].iter_mut().for_each(|count| *count += 1.0);
    for (group, width) in groups(x.len(), width) {
        let (is_first, rows) = (group.start == 0, x[group].chunks_exact(width));
        for_lanes!(V, 0..width, |at| {
            if is_first {
                let mut sum = V::zero();
                for x in rows.clone() {
                    sum = sum + at.load(x);
                }
                at.store(pivots, sum / V::splat(rows.len() as f32));
            }
            let (pivot, mut sum, mut square) = (at.load(pivots), V::zero(), V::zero());
            for x in rows.clone() {
                let offset = at.load(x) - pivot;
                (sum, square) = (sum + offset, offset.mul_add(offset, square));
            }
            at.store(sums, at.load(sums) + sum);
            at.store(squares, at.load(squares) + square);
        });
    }
}

pub fn backward(
    norm: BatchNorm,
    grad: Option<&[f32]>,
    mean: &[f32],
    variance: &[f32],
    out: Gradients,
) -> Result<(), OutOfMemory> {
    let table @ Table { width, .. } = Table::new(norm);
    let mut lines = Scratch::new(4 * width)?;
    mean.iter().enumerate().for_each(|(channel, &mean)| table.spread(channel, &[mean], &mut lines));
    let blocks = table.summarize(3, |elements, sums| {
        let (grad, x) = (&grad.unwrap_or(out.x)[elements.clone()], &norm.x[elements]);
        dispatch!(|V| block_gradient_sums::<V>(grad, x, &lines[..width], sums));
    })?;
    for channel in 0..norm.weight.len() {
        let mut totals = [0.0; 3];
        for column in table.columns(channel) {
            for block in blocks.chunks_exact(3 * width) {
                totals = [0, 1, 2].map(|line| totals[line] + f64::from(block[line * width + column]));
            }
        }
        let coefficients;
        (out.weight[channel], out.bias[channel], coefficients) =
            norm.settle_backward(channel, mean[channel], variance[channel], totals);
        table.spread(channel, &coefficients, &mut lines);
    }
    let [center, scale, slope, level] = [0, 1, 2, 3].map(|line| row(&lines, line, width));
    table.transform(out.x, |first, x_grad| {
        dispatch!(|V| for (first, x_grad) in (first..).step_by(width).zip(x_grad.chunks_mut(width)) {
            let (x, grad) = (&norm.x[first..], grad.map(|grad| &grad[first..]));
            for_lanes!(V, 0..x_grad.len(), |at| {
                let coefficients = [at.load(center), at.load(scale), at.load(slope), at.load(level)];
                at.store(x_grad, input_grad(at.load(grad.unwrap_or(x_grad)), at.load(x), coefficients));
            });
        });
    });
    Ok(())
}

/// Fills three rows with each column's sums of `gradient_terms`.
#[inline(always)]
fn block_gradient_sums<V: Vector>(grad: &[f32], x: &[f32], means: &[f32], lines: &mut [f32]) {
    lines.fill(0.0);
    for (group, width) in groups(x.len(), means.len()) {
        let rows = grad[group.clone()].chunks_exact(width).zip(x[group].chunks_exact(width));
        for_lanes!(V, 0..width, |at| {
            let (mean, mut sums) = (at.load(means), [V::zero(); 3]);
            for (grad, x) in rows.clone() {
                sums = add_terms(at, sums, gradient_terms(at.load(grad), at.load(x), mean));
            }
            for (line, &sum) in sums.iter().enumerate() {
                let line = row_mut(lines, line, means.len());
                at.store(line, at.load(line) + sum);
            }
        });
    }
}
