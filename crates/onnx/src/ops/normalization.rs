//! The operators that normalize.

use pelton_ir::Norm;
use pelton_ops::normalization::*;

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
            let y = batch_norm_by(&x, &old[0], &old[1], Some(&scale), Some(&bias), epsilon.into())?;
            return Ok([&[y.reshape(given.shape().clone())?], &old[..], &old[..]].concat());
        }
        let [y, statistics @ ..] = x.batch_norm(Some(&scale), Some(&bias), epsilon)?;
        let mut results = vec![y.reshape(given.shape().clone())?];
        let [mean, variance] = &statistics;
        let running = running_statistics(mean, variance, Some(&old[0]), Some(&old[1]), None, (1.0 - momentum).into())?;
        for (input, (old, new)) in (3..).zip(old.iter().zip(running.iter().flatten())) {
            results.push(new.astype(old.dtype())?.reshape(c.value(input)?.shape()?.clone())?);
            c.context.update(input, &results[input - 2])?;
        }
        Ok([results, statistics.into()].concat())
    })
}

fn layer(a: &Attributes<'_>, norm: Norm) -> Lowering {
    let (axis, epsilon, stash) = (a.int_or("axis", -1), epsilon(a), stash(a));
    several(move |c| {
        let (x, weight) = (c.tensor(0)?, c.tensor(1)?);
        let (axis, inner) = (x.axis(axis)?, if stash == DType::F64 { x.astype(stash)? } else { x.clone() });
        let y = broadcasting_layer_norm(&inner, norm, x.rank() - axis, &weight, c.optional(2)?.as_ref(), epsilon)?;
        let mut results = vec![y.astype(if norm == Norm::Rms { weight.dtype() } else { x.dtype() })?];
        if c.context.wants(1) || c.context.wants(2) {
            let statistics = statistics(&inner, norm, (axis..x.rank()).collect(), epsilon.into())?;
            for statistic in &statistics[usize::from(norm == Norm::Rms)..] {
                results.push(statistic.astype(stash)?);
            }
        }
        Ok(results)
    })
}

fn group(a: &Attributes<'_>) -> Lowering {
    let (groups, epsilon, stash) =
        (Size::from(a.required("num_groups", Attributes::count).max(1)), epsilon(a), stash(a));
    one(move |c| {
        let x = c.tensor(0)?;
        x.check_rank_from(2, "the input")?;
        // Before opset 21, the scale and the bias have an element for each group and not for each channel.
        let [scale, bias] = [1, 2].map(|input| match c.tensor(input)? {
            each if each.shape()[..] == [groups.clone()] => each.repeat_each(0, x.shape()[1].floor_div(&groups)),
            each => each.reshape(&x.shape()[1..2]),
        });
        let inner = if stash == DType::F64 { x.astype(stash)? } else { x.clone() };
        group_norm(&inner, &groups, Some(&scale?), Some(&bias?), Epsilon::Fixed(epsilon))?.astype(x.dtype())
    })
}

fn instance(a: &Attributes<'_>) -> Lowering {
    let epsilon = epsilon(a);
    one(move |c| {
        let scale = c.tensor(1)?;
        let (x, [channels]) = (c.tensor(0)?, scale.sizes("the scale")?);
        x.check_rank_from(2, "the input")?;
        let (x, bias) = (x.reshape(x.shape().with(1, channels.clone()))?, c.tensor(2)?.reshape([&channels])?);
        group_norm(&x, &channels, Some(&scale), Some(&bias), Epsilon::Fixed(epsilon))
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
        local_response_norm(&x, [before, after], alpha / size as f64, beta, bias)
    })
}

fn unit_length(a: &Attributes<'_>) -> Lowering {
    let (axis, p) = (a.int_or("axis", -1), a.count("p").unwrap_or(2));
    one(move |c| {
        let x = c.tensor(0)?;
        let length = pelton_ops::reduction::vector_norm(&x, x.axes(&[axis])?, true, p as f64)?;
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
