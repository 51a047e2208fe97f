//! Convolutions of floats.

use pelton_ir::{Activation, Convolution, Sliding};
use pelton_ops::chunks::Chunked;
use pelton_ops::columns::{self, tap_coordinates};
use pelton_ops::linear::Slidings;
use pelton_ops::sampling::{Padding, Taps, sample};

use super::integer_conv::IntegerConv;
use super::prelude::*;
use super::qdq;
use super::sliding::Geometry;

pub const OPERATORS: &[Operator] = &[
    op("CausalConvWithState", 2..=4, causal).giving(2),
    op("Col2Im", 3..=3, columns_to_image),
    op("Conv", 2..=3, conv),
    op("ConvTranspose", 2..=3, transposed),
    op("DeformConv", 3..=5, deformed),
];

fn conv(a: &Attributes<'_>) -> Lowering {
    let in_integers = IntegerConv::read(a);
    one(move |c| {
        if let Some(sums) = qdq::conv(&in_integers, c)? {
            return Ok(sums);
        }
        let (weight, geometry, groups) = (c.tensor(1)?, &in_integers.geometry, in_integers.groups);
        let (x, axes) = geometry.fit(&c.tensor(0)?, &geometry.kernel_of(&weight)?, Some(0.into()))?;
        Ok(x.conv(&weight, c.optional(2)?.as_ref(), Convolution { axes: axes.into(), groups })?.into())
    })
}

fn plus_bias(x: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    bias.map_or(Ok(x.clone()), |bias| x.add(bias.reshape(&x.shape()[1..2])?.along_axis(1, x.rank())?))
}

fn transposed(a: &Attributes<'_>) -> Lowering {
    let (geometry, groups) = (Geometry::read(a), a.count("group").unwrap_or(1));
    let (extras, wanted) = (a.counts("output_padding", 0).unwrap_or_default(), a.counts("output_shape", 1));
    one(move |c| {
        let (x, weight) = (c.tensor(0)?, c.tensor(1)?);
        let kernel = geometry.kernel_of(&weight)?;
        let (mut axes, rank) = (geometry.axes(kernel.len())?, kernel.len());
        let is_fitting = x.rank() == rank + 2
            && [0, rank].contains(&extras.len())
            && wanted.as_ref().is_none_or(|wanted| wanted.len() >= rank);
        ensure!(
            is_fitting,
            Value,
            "the weight {}, output_padding or output_shape does not suit the input {}",
            weight.shape(),
            x.shape()
        );
        let (mut output_padding, mut beyond) = (Vec::new(), Vec::new());
        for (at, axis) in axes.iter_mut().enumerate() {
            let (len, stride, extra) =
                (&x.shape()[2 + at], axis.stride as i64, extras.get(at).map_or(0, |&extra| extra as i64));
            let natural = (len - 1) * stride + axis.reach(&kernel[at].into()) + extra;
            let target = wanted
                .as_ref()
                .map(|wanted| wanted[wanted.len() - rank + at].into())
                .or_else(|| geometry.auto_pad.is_same().then(|| len * stride));
            let (before, after) = match target {
                Some(target) => {
                    let total = trace::specialize(&(natural - target))?;
                    if total < 0 { (Size::ZERO, total.into()) } else { geometry.auto_pad.share(&total.into()) }
                }
                None => (axis.pad_before.into(), axis.pad_after.into()),
            };
            // No tap reaches past the natural end, so what lies there is zero.
            let after = trace::specialize(&after)? - extra;
            (axis.pad_before, axis.pad_after) = (before.known()?, after.max(0) as usize);
            output_padding.push((-after).clamp(0, stride - 1) as usize);
            beyond.push((-after - (stride - 1)).max(0));
        }
        let y = x.conv_transpose(&weight, None, Convolution { axes: axes.into(), groups }, &output_padding)?;
        plus_bias(
            (2..).zip(beyond).try_fold(y, |y, (axis, len)| y.pad_axis(axis, Size::ZERO, len, 0.into()))?,
            c.optional(2)?,
        )
    })
}

fn causal(a: &Attributes<'_>) -> Lowering {
    let (dilation, has_silu) =
        (a.count("dilation").unwrap_or(1), a.choice("activation", &[("none", false), ("silu", true), ("swish", true)]));
    several(move |c| {
        let (x, weight) = (c.tensor(0)?, c.tensor(1)?);
        let ([batch, channels, len], [.., taps]) = (x.sizes("the input")?, weight.sizes::<3>("the weight")?);
        let (axis, groups) =
            (Sliding { stride: 1, dilation, pad_before: 0, pad_after: 0 }, trace::specialize(&channels)? as usize);
        let kept = axis.reach(&taps) - 1;
        let past = c.optional(3)?.map_or_else(
            || zeros(x.dtype(), [&batch, &channels, &kept]),
            |past| past.reshape([&batch, &channels, &kept]),
        )?;
        let joined = concat(&[past, x.clone()], 2)?;
        let state = joined.part(2, &len, kept)?;
        if len == Size::ZERO {
            return Ok(vec![x, state]);
        }
        let y = joined.conv(
            &weight,
            c.optional(2)?.as_ref(),
            Convolution { axes: [axis].into_iter().collect(), groups },
        )?;
        Ok(vec![if has_silu { y.activation(Activation::Silu)? } else { y }, state])
    })
}

fn deformed(a: &Attributes<'_>) -> Lowering {
    let geometry = Geometry::read(a);
    let [groups, offset_groups] = ["group", "offset_group"].map(|name| Size::from(a.count(name).unwrap_or(1)));
    one(move |c| {
        let (weight, offsets) = (c.tensor(1)?, c.tensor(2)?);
        let kernel = geometry.kernel_of(&weight)?;
        let (x, axes) = geometry.fit(&c.tensor(0)?, &kernel, None)?;
        let (batch, channels, taps) = (&x.shape()[0], &x.shape()[1], &weight.shape()[2..]);
        let positions = Sliding::positions(&axes, &x.shape()[2..], taps)?;
        let (rows, taps, count) = (batch * &offset_groups, Shape::product(taps), positions.element_count());
        let starts = stack(&tap_coordinates(&kernel, &axes, &positions)?, 1)?;
        let points = offsets.reshape([&rows, &taps, &kernel.len().into(), &count])?.add(starts)?;
        let planes = x.split_axis(1, &[offset_groups.clone(), channels.floor_div(&offset_groups)])?.merge_axes(0..2)?;
        let filters = weight
            .merge_axes(1..weight.rank())?
            .split_axis(0, &[groups.clone(), weight.shape()[0].floor_div(&groups)])?;
        let mut operands = vec![planes, filters, points];
        operands.extend(c.optional(4)?.map(|mask| mask.reshape([&rows, &taps, &count])).transpose()?);
        let (chunked, batch) =
            (Chunked { axis: 2, len: &count, elements_each: batch * channels * taps, shortest: 256 }, batch.clone());
        let y = chunked.map(&operands, move |operands, chunk| {
            let (planes, filters, points) = (&operands[0], &operands[1], chunk.of(&operands[2], 3)?);
            let along = |(at, len)| Taps::linear(&points.at(2, at)?.merge_axes(1..3)?, len, Padding::Zeros);
            let taps = planes.shape()[2..].iter().enumerate().map(along).collect::<Result<Vec<_>>>()?;
            let mut columns = sample(planes, &taps, pelton_ir::BinaryOp::Add)?;
            if let Some(mask) = operands.get(3) {
                columns = columns.mul(chunk.of(mask, 2)?.merge_axes(1..3)?.unsqueeze(1)?)?;
            }
            let columns = columns.reshape([&batch, &filters.shape()[0], &filters.shape()[2], &points.shape()[3]])?;
            filters.matmul(&columns)?.merge_axes(1..3)
        })?;
        plus_bias(y.split_axis(2, &positions)?, c.optional(3)?)
    })
}

fn columns_to_image(a: &Attributes<'_>) -> Lowering {
    let geometry = Geometry::read(a);
    one(move |c| {
        let (space, block) = (c.sizes(1)?, c.ints(2)?.into_iter().collect::<Shape>());
        let kernel = block.iter().map(Size::known).collect::<Result<Vec<_>>>()?;
        let slidings = Slidings(geometry.axes(space.len())?.into_iter().collect());
        columns::columns_to_image(&c.tensor(0)?, &space, &kernel, slidings)
    })
}
