//! Boxes: choosing among them, and pooling what lies in them.

use pelton_ir::{BinaryOp, Extreme};
use pelton_ops::sampling::{Padding, Taps, sample};
use pelton_tensor::control;

use pelton_ops::chunks::Chunked;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MaxRoiPool", 2..=2, max_roi_pool),
    op("NonMaxSuppression", 2..=5, non_max_suppression),
    op("RoiAlign", 3..=3, roi_align),
];

fn any(flags: &Tensor) -> Result<Tensor> {
    flags.sum_all()?.gt(0)
}

/// The largest of some counts, or zero if there are none.
fn most(counts: &Tensor) -> Result<Size> {
    counts.flat()?.astype(DType::I64)?.pad_axis(0, 1usize, 0usize, 0.into())?.fold(Reduction::Max, 0)?.to_size()
}

/// All classes of all images choose their next box in one step.
fn non_max_suppression(a: &Attributes<'_>) -> Lowering {
    let has_centers = a.flag("center_point_box");
    one(move |c| {
        let (boxes, scores) = (c.tensor(0)?.detach(), c.tensor(1)?.detach());
        let [batch, classes, count] = scores.sizes("the scores")?;
        let setting = |input, default: Tensor| c.optional(input)?.map_or(Ok(default), |given| given.detach().scalar());
        let (limit, overlap_limit) = (setting(2, integer(0usize)?)?, setting(3, boxes.number(0)?)?);
        let passes = c.optional(4)?.map_or_else(|| scores.eq(&scores), |least| scores.gt(least.scalar()?))?;

        let kept = most(&passes.fold(Reduction::Sum, 2)?)?;
        let order = scores.unless(&passes.not()?, f64::NEG_INFINITY)?.argsort(2, true)?.part(2, Size::ZERO, &kept)?;
        // A box more, which is never alive, keeps the axis from being empty.
        let with_spare = |x: Tensor| x.pad_axis(2, 0usize, 1usize, 0.into());
        let boxes = with_spare(
            boxes.reshape([batch, Size::ONE, count, 4usize.into()])?.take_along_axis(&order.unsqueeze(3)?, 2)?,
        )?;
        let (first, second) = (boxes.part(3, 0usize, 2usize)?, boxes.part(3, 2usize, 2usize)?);
        let (first, second) =
            if has_centers { (first.sub(second.div(2)?)?, first.add(second.div(2)?)?) } else { (first, second) };
        let (low, high) = (first.minimum(&second)?, first.maximum(&second)?);
        let area = |low: &Tensor, high: &Tensor| high.sub(low)?.maximum(0)?.fold(Reduction::Prod, 3);
        let (areas, places) = (area(&low, &high)?, arange(&kept + 1)?);

        let alive = with_spare(passes.take_along_axis(&order, 2)?)?;
        let state = vec![integer(0usize)?, zeros(DType::Bool, alive.shape().clone())?, alive];
        let state = control::while_loop(
            &|state| state[0].lt(&limit)?.and(any(&state[2])?),
            &|state| {
                let best = state[2].arg_reduce(Extreme::Max, 2, true)?;
                let (is_best, corner) = (places.eq(&best)?, |x: &Tensor| x.take_along_axis(&best.unsqueeze(3)?, 2));
                let shared = area(&low.maximum(corner(&low)?)?, &high.minimum(corner(&high)?)?)?;
                let overlap = shared.div(areas.add(areas.take_along_axis(&best, 2)?)?.sub(&shared)?)?;
                let goes = is_best.or(overlap.gt(&overlap_limit)?)?;
                Ok(vec![state[0].add(1)?, state[1].or(is_best.and(&state[2])?)?, state[2].and(goes.not()?)?])
            },
            state,
        )?;
        let chosen = state[1].flat_nonzero()?;
        let (rows, classes) = (chosen.floor_div(kept + 1)?, classes.maximum(&Size::ONE));
        stack(&[rows.floor_div(classes.clone())?, rows.rem(classes)?, with_spare(order)?.flat()?.take(&chosen, 0)?], 1)
    })
}

#[derive(Clone, Copy)]
struct RoiAlign {
    bins: [usize; 2],
    /// The samples along each side of a bin. Unless it is positive, there is one for each pixel.
    ratio: i64,
    /// What is taken off each coordinate.
    shift: f64,
    takes_maxima: bool,
}

fn roi_align(a: &Attributes<'_>) -> Lowering {
    let shifts = [("half_pixel", 0.5), ("output_half_pixel", 0.0)];
    let is_old = a.opset < 16 && !a.has("coordinate_transformation_mode");
    let align = RoiAlign {
        bins: ["output_height", "output_width"].map(|name| a.count(name).unwrap_or(1)),
        ratio: a.int_or("sampling_ratio", 0),
        shift: if is_old { 0.0 } else { a.choice("coordinate_transformation_mode", &shifts) },
        takes_maxima: a.choice("mode", &[("avg", false), ("max", true)]),
    };
    let scale = a.float_or("spatial_scale", 1.0);
    one(move |c| {
        let (x, corners) = (c.tensor(0)?, c.tensor(1)?.mul(scale)?.sub(align.shift)?);
        let ([batch, channels, height, width], [regions, _]) =
            (x.sizes::<4>("the input")?, corners.sizes("the regions")?);
        let images = c.tensor(2)?.check_indices(batch, false)?.broadcast_to([&regions].into())?;
        let [rows, columns] = [(0, height), (1, width)].map(|(axis, pixels)| align.bins_along(&corners, axis, &pixels));
        let elements_each =
            channels * rows?.most_samples * columns?.most_samples * align.bins[0] as i64 * align.bins[1] as i64;
        // The images of a channel lie side by side, so that one number names a pixel of any of them.
        let planes = x.swap_axes(0, 1)?;
        let planes = planes.merge_axes(1..4)?.reshape(planes.with_rank(5)?.shape().clone())?;
        let chunked = Chunked { axis: 0, len: &regions, elements_each, shortest: 1 };
        chunked.map(&[planes, corners, images], move |operands, chunk| {
            align.pool(&operands[0], &chunk.of(&operands[1], 0)?, &chunk.of(&operands[2], 0)?)
        })
    })
}

/// How regions are divided along one axis. Each tensor has an element for each region.
struct Bins {
    start: Tensor,
    len: Tensor,
    samples: Tensor,
    /// Of the samples of a bin, how many are looked at. The others lie outside the image, and so are zero.
    taken: Tensor,
    most_samples: Size,
}

impl RoiAlign {
    /// So many samples are taken on either side of the image, which covers rounding and gives a maximum its zero.
    const MARGIN: i64 = 4;

    fn bins_along(self, corners: &Tensor, axis: usize, pixels: &Size) -> Result<Bins> {
        let (start, end) = (corners.at(1, 1 - axis)?.along_axis(0, 5)?, corners.at(1, 3 - axis)?.along_axis(0, 5)?);
        let extent = if self.shift == 0.0 { end.sub(&start)?.maximum(1)? } else { end.sub(&start)? };
        let len = extent.div(self.bins[axis] as i64)?;
        let samples = if self.ratio > 0 { len.number(self.ratio)? } else { len.detach().ceil()? };
        let taken = if self.ratio > 0 { samples.clone() } else { samples.minimum(pixels + 3 * Self::MARGIN)? };
        let most_samples = if self.ratio > 0 { self.ratio.into() } else { most(&taken)?.maximum(&Size::ONE) };
        Ok(Bins { start, len, samples, taken, most_samples })
    }

    /// From `(1, channels, images, height, width)` to `(regions, channels, rows, columns)`.
    fn pool(self, planes: &Tensor, corners: &Tensor, images: &Tensor) -> Result<Tensor> {
        // The points lie along (region, row, column, sample of the row, sample of the column).
        let (mut axes, mut is_used, mut counts) =
            (Vec::new(), integer(1usize)?.astype(DType::Bool)?, corners.number(1)?);
        let mut grid = Shape::from([corners.shape()[0].clone(), self.bins[0].into(), self.bins[1].into()]);
        for axis in 0..2 {
            let Bins { start, len, samples, taken, most_samples } =
                self.bins_along(corners, axis, &planes.shape()[3 + axis])?;
            let numbers = arange(&most_samples)?.along_axis(3 + axis, 5)?;
            let starts = start.add(arange(self.bins[axis])?.along_axis(1 + axis, 5)?.mul(&len)?)?;
            let before_image = starts.detach().neg()?.mul(&samples)?.div(len.detach())?.floor()?.sub(Self::MARGIN)?;
            let skipped = samples.gt(&taken)?.choose(before_image.clamp(0, samples.sub(&taken)?)?, 0)?;
            axes.push(starts.add(skipped.add(&numbers)?.add(0.5)?.mul(&len)?.div(samples.maximum(1)?)?)?);
            (is_used, counts) = (is_used.and(numbers.lt(&taken)?)?, counts.mul(samples)?);
            grid.push(most_samples);
        }
        let row = |x: &Tensor| x.broadcast_to(grid.clone())?.flat()?.unsqueeze(0);
        let mut taps = vec![Taps(vec![(row(&images.along_axis(0, 5)?)?, corners.number(1)?)])];
        for (at, len) in axes.iter().zip(&planes.shape()[3..]) {
            let (at, Taps(mut pair)) = (row(at)?, Taps::linear(&row(at)?, len, Padding::Border)?);
            let is_outside = at.lt(-1)?.or(at.gt(len.clone())?)?;
            pair.iter_mut().try_for_each(|(_, weight)| weight.unless(&is_outside, 0).map(|kept| *weight = kept))?;
            taps.push(Taps(pair));
        }
        let combine = if self.takes_maxima { BinaryOp::Max } else { BinaryOp::Add };
        let (points, in_bin) = (sample(planes, &taps, combine)?.at(0, 0usize)?.split_axis(1, &grid)?, (4..6).collect());
        let pooled = if self.takes_maxima {
            is_used
                .choose(points, f64::NEG_INFINITY)?
                .reduce(Reduction::Max, in_bin, true)?
                .unless(&counts.le(0)?, 0)?
        } else {
            is_used.choose(points, 0)?.reduce(Reduction::Sum, in_bin, true)?.div(counts.maximum(1)?)?
        };
        pooled.merge_axes(3..6)?.swap_axes(0, 1)
    }
}

fn max_roi_pool(a: &Attributes<'_>) -> Lowering {
    let (bins, scale) = (a.counts("pooled_shape", 1).unwrap_or_default(), a.float_or("spatial_scale", 1.0));
    a.require(bins.len() == 2, "the attribute \"pooled_shape\" must have 2 elements");
    one(move |c| {
        let (x, regions) = (c.tensor(0)?, c.tensor(1)?.detach());
        let [batch, ..] = x.sizes::<4>("the input")?;
        let one_region = |_: &[Tensor], region: &[Tensor]| {
            let mut pooled =
                x.take(&region[0].at(0, 0usize)?.astype(DType::I64)?.check_indices(batch.clone(), false)?, 0)?;
            let scaled = region[0].mul(scale)?;
            let corners = scaled.abs()?.add(0.5)?.floor()?.binary(BinaryOp::CopySign, scaled)?;
            // The columns go first, so that the gradient of a tie goes to the first maximum in row-major order.
            for axis in [2, 1] {
                let (count, len) = (bins[axis - 1], pooled.shape()[axis].clone());
                let (start, end) = (corners.at(0, 3 - axis)?, corners.at(0, 5 - axis)?);
                let bin = end.sub(&start)?.add(1)?.maximum(1)?.div(count as i64)?;
                let numbers = arange(count)?.unsqueeze(1)?;
                let edge = |offsets: Tensor| offsets.add(&start)?.clamp(0, len.clone())?.astype(DType::I64);
                let (firsts, ends) = (edge(numbers.mul(&bin)?.floor()?)?, edge(numbers.add(1)?.mul(&bin)?.ceil()?)?);
                // A bin that is shorter than the longest repeats its last pixel.
                let places = firsts.add(arange(most(&ends.sub(&firsts)?)?.maximum(&Size::ONE))?)?;
                let pixels = pooled.take(&places.minimum(ends.sub(1)?)?.maximum(0)?, axis)?;
                let best = pixels.take_along_axis(&pixels.arg_reduce(Extreme::Max, axis + 1, true)?, axis + 1)?;
                pooled = best.at(axis + 1, 0usize)?.unless(&ends.le(firsts)?.along_axis(axis, 3)?, 0)?;
            }
            Ok(vec![pooled])
        };
        Ok(control::scan(&[regions], Vec::new(), &one_region)?.remove(0))
    })
}
