//! Normalizations.

use pelton_ir::Norm;

use super::limits::check_steps;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("BatchNormalization", 5..=5, batch).giving(5),
    op("GroupNormalization", 3..=3, group),
    op("InstanceNormalization", 3..=3, instance),
    op("LRN", 1..=1, local_response),
    op("LayerNormalization", 2..=3, |a| layer(a, Norm::Layer)).giving(3),
    op("LpNormalization", 1..=1, unit_length),
    op("MeanVarianceNormalization", 1..=1, mean_variance),
    op("RMSNormalization", 2..=2, |a| layer(a, Norm::Rms)),
    // It is ONNX Runtime's, but files have it in the default domain.
    op("SimplifiedLayerNormalization", 2..=2, |a| layer(a, Norm::Rms)).giving(2),
];

pub fn epsilon(a: &Attributes<'_>) -> f64 {
    a.float_or("epsilon", 1e-5)
}

/// The dtype of the statistics. They are worked out in at least float32 whatever it says.
fn stash(a: &Attributes<'_>) -> DType {
    a.dtype("stash_type").unwrap_or(DType::F32)
}

fn batch(a: &Attributes<'_>) -> Lowering {
    a.support(a.opset >= 7, "BatchNormalization before opset 7");
    let (epsilon, momentum, is_spatial) = (epsilon(a), a.float_or("momentum", 0.9), a.flag_or("spatial", true));
    let trains = if a.opset >= 14 { a.flag("training_mode") } else { (1..5).any(|output| a.has_output(output)) };
    several(move |c| {
        let given = c.tensor(0)?;
        let x = match given.rank() {
            0 | 1 => given.flat()?.unsqueeze(1)?,
            rank if !is_spatial => given.merge_axes(1..rank)?,
            _ => given.clone(),
        };
        let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|input| c.tensor(input)?.reshape(&x.shape()[1..2]));
        let (scale, bias, old) = (scale?, bias?, [mean?, variance?]);
        if !c.context.training().unwrap_or(trains) {
            let factor = scale.div(old[1].add(epsilon)?.sqrt()?)?;
            let shift = bias.sub(old[0].mul(&factor)?)?;
            let y = x.mul(factor.along_axis(1, x.rank())?)?.add(shift.along_axis(1, x.rank())?)?;
            return Ok([&[y.astype(x.dtype())?.reshape(given.shape().clone())?], &old[..], &old[..]].concat());
        }
        let [y, statistics @ ..] = x.batch_norm(Some(&scale), Some(&bias), epsilon)?;
        let mut results = vec![y.reshape(given.shape().clone())?];
        for (input, (old, new)) in (3..).zip(old.iter().zip(&statistics)) {
            let running = old.mul(momentum)?.add(new.detach().mul(1.0 - momentum)?)?.astype(old.dtype())?;
            results.push(running.reshape(c.value(input)?.shape()?.clone())?);
            c.context.update(input, &results[input - 2])?;
        }
        Ok([results, statistics.into()].concat())
    })
}

/// Over the last `axes` axes. The weight and the bias need only broadcast.
pub fn normalized(
    x: &Tensor,
    norm: Norm,
    axes: usize,
    weight: &Tensor,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let features = &x.shape()[x.rank() - axes..];
    let is_exact =
        |parameter: &Tensor| parameter.shape().may_equal(features) && !parameter.shape().contains(&Size::ONE);
    if is_exact(weight) && bias.is_none_or(is_exact) {
        return x.layer_norm(norm, axes, Some(weight), bias, epsilon);
    }
    [weight].into_iter().chain(bias).try_for_each(|parameter| parameter.shape().check_broadcasts_to(x.shape()))?;
    let scaled = x.layer_norm(norm, axes, None, None, epsilon)?.mul(weight)?;
    bias.map_or(Ok(scaled.clone()), |bias| scaled.add(bias))?.astype(x.dtype())
}

/// The mean, and the reciprocal of the deviation.
pub fn statistics(x: &Tensor, norm: Norm, axes: Axes, epsilon: f64) -> Result<[Tensor; 2]> {
    let mean = x.mean(axes, true)?;
    let centered = if norm == Norm::Rms { x.clone() } else { x.sub(&mean)? };
    Ok([mean, centered.mul(&centered)?.mean(axes, true)?.add(epsilon)?.sqrt()?.reciprocal()?])
}

fn layer(a: &Attributes<'_>, norm: Norm) -> Lowering {
    let (axis, epsilon, stash) = (a.int_or("axis", -1), epsilon(a), stash(a));
    several(move |c| {
        let (x, weight) = (c.tensor(0)?, c.tensor(1)?);
        let (axis, inner) = (x.axis(axis)?, if stash == DType::F64 { x.astype(stash)? } else { x.clone() });
        let y = normalized(&inner, norm, x.rank() - axis, &weight, c.optional(2)?.as_ref(), epsilon)?;
        let mut results = vec![y.astype(if norm == Norm::Rms { weight.dtype() } else { x.dtype() })?];
        if c.context.wants(1) || c.context.wants(2) {
            let statistics = statistics(&inner, norm, (axis..x.rank()).collect(), epsilon)?;
            for statistic in &statistics[usize::from(norm == Norm::Rms)..] {
                results.push(statistic.astype(stash)?);
            }
        }
        Ok(results)
    })
}

/// Normalizes groups of channels. The scale and the bias have an element for each channel, or for each group.
pub fn by_groups(x: &Tensor, groups: &Size, scale: &Tensor, bias: &Tensor, epsilon: f64) -> Result<Tensor> {
    x.check_rank_from(2, "the input")?;
    let channels = &x.shape()[1];
    let each = channels.floor_div(groups);
    let rows = x.split_axis(1, &[groups.clone(), each.clone()])?.merge_axes(2..x.rank() + 1)?;
    let per_channel = |parameter: &Tensor| {
        let is_per_group = parameter.shape()[..] == [groups.clone()];
        if is_per_group { parameter.repeat_each(0, &each)? } else { parameter.reshape([channels])? }
            .along_axis(1, x.rank())
    };
    let y = rows.layer_norm(Norm::Layer, 1, None, None, epsilon)?.reshape(x.shape().clone())?;
    y.mul(per_channel(scale)?)?.add(per_channel(bias)?)?.astype(x.dtype())
}

fn group(a: &Attributes<'_>) -> Lowering {
    let (groups, epsilon, stash) = (a.required("num_groups", Attributes::count).max(1).into(), epsilon(a), stash(a));
    one(move |c| {
        let x = c.tensor(0)?;
        by_groups(
            &if stash == DType::F64 { x.astype(stash)? } else { x.clone() },
            &groups,
            &c.tensor(1)?,
            &c.tensor(2)?,
            epsilon,
        )?
        .astype(x.dtype())
    })
}

fn instance(a: &Attributes<'_>) -> Lowering {
    let epsilon = epsilon(a);
    one(move |c| {
        let scale = c.tensor(1)?;
        let (x, [channels]) = (c.tensor(0)?, scale.sizes("the scale")?);
        x.check_rank_from(2, "the input")?;
        by_groups(&x.reshape(x.shape().with(1, channels.clone()))?, &channels, &scale, &c.tensor(2)?, epsilon)
    })
}

fn local_response(a: &Attributes<'_>) -> Lowering {
    let size = a.required("size", Attributes::count).max(1);
    let (alpha, beta, bias) = (a.float_or("alpha", 1e-4), a.float_or("beta", 0.75), a.float_or("bias", 1.0));
    one(move |c| {
        let x = c.tensor(0)?;
        x.check_rank_from(2, "the input")?;
        let channels = trace::specialize(&x.shape()[1])? as usize;
        let (before, after) = (((size - 1) / 2).min(channels), (size / 2).min(channels));
        check_steps(&(before + after).into(), "neighbouring channels")?;
        let squares = x.mul(&x)?.pad_axis(1, before, after, 0.into())?;
        let sums = (1..=before + after)
            .try_fold(squares.part(1, Size::ZERO, channels)?, |sums, at| sums.add(squares.part(1, at, channels)?))?;
        x.div(sums.mul(alpha / size as f64)?.add(bias)?.pow(beta)?)
    })
}

fn unit_length(a: &Attributes<'_>) -> Lowering {
    let (axis, p) = (a.int_or("axis", -1), a.count("p").unwrap_or(2));
    one(move |c| {
        let x = c.tensor(0)?;
        let length = super::pooling::norm(&x, p, |powers| powers.reduce(Reduction::Sum, x.axes(&[axis])?, true))?;
        x.div(length.unless(&length.eq(0)?, 1)?)
    })
}

fn mean_variance(a: &Attributes<'_>) -> Lowering {
    // Before opset 9 it was an experimental operator with other attributes.
    let (axes, divides) = match a.opset {
        ..9 => (
            if a.flag("across_channels") { vec![0, 1, 2, 3] } else { vec![0, 2, 3] },
            a.flag_or("normalize_variance", true),
        ),
        _ => (a.ints("axes").unwrap_or_else(|| vec![0, 2, 3]), true),
    };
    let epsilon = a.float_or("epsilon", 1e-9);
    one(move |c| {
        let x = c.tensor(0)?;
        let axes = if axes.is_empty() { Axes::all(x.rank()) } else { x.axes(&axes)? };
        let centered = x.sub(x.mean(axes, true)?)?;
        if !divides {
            return Ok(centered);
        }
        centered.div(pelton_ops::reduction::root(&centered.mul(&centered)?.mean(axes, true)?)?.add(epsilon)?)
    })
}
