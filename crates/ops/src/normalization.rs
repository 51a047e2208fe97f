//! Normalizations. Each gives the dtype of its input, whatever the dtype of its weights.
//!
//! The running statistics of a layer are moving averages of the mean and the variance that it has seen in training.
//! A function here returns their new values, and its caller stores them.

use pelton_ir::Norm;

use crate::prelude::*;
use crate::table::{Argument, Parameter};

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(batch_norm(x, weight, bias, eps)),
    operation!(batch_norm_by(x, mean, variance, weight, bias, eps)),
    operation!(group_norm(x, groups, weight, bias, eps)),
    operation!(instance_statistics(x)),
    operation!(layer_norm(x, axes, weight, bias, eps, is_rms)),
    operation!(local_response_norm(x, reach, alpha, beta, bias)),
    operation!(running_statistics(mean, variance, running_mean, running_variance, count, momentum)),
    operation!(scale_channels(x, weight, bias)),
];

/// What is added to a variance. The kernels take only a constant, so one that a trace keeps open needs the formula.
pub enum Epsilon {
    Fixed(f64),
    Open(Tensor),
}

impl Parameter for Epsilon {
    fn read(argument: &dyn Argument) -> Result<Self> {
        if let Ok(Operand::WeakFloat(open)) = argument.operand() {
            Ok(Self::Open(open))
        } else {
            argument.real().map(Self::Fixed)
        }
    }
}

/// The mean along the axes, and the reciprocal of the deviation from it. RMS norm takes the deviation from zero.
pub fn statistics(x: &Tensor, norm: Norm, axes: Axes, eps: Operand<'_>) -> Result<[Tensor; 2]> {
    let mean = x.mean(axes, true)?;
    let centered = if norm == Norm::Rms { x.clone() } else { x.sub(&mean)? };
    Ok([mean, centered.mul(&centered)?.mean(axes, true)?.add(eps)?.sqrt()?.reciprocal()?])
}

/// Normalizes the last `axes` axes, whose shape the weight and the bias have.
pub fn layer_norm(
    x: &Tensor,
    axes: usize,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: Epsilon,
    is_rms: bool,
) -> Result<Tensor> {
    let (norm, last) = (if is_rms { Norm::Rms } else { Norm::Layer }, (0..x.rank()).rev().take(axes));
    match eps {
        Epsilon::Fixed(eps) => x.layer_norm(norm, axes, weight, bias, eps),
        Epsilon::Open(eps) => x.rounded_once(|x| {
            let [mean, scale] = statistics(x, norm, last.collect(), Operand::WeakFloat(eps))?;
            if is_rms { x.clone() } else { x.sub(mean)? }.mul(scale)?.affine(weight, bias)?.in_dtype_of(x)
        }),
    }
}

/// The same with a weight and a bias that need only broadcast to the input.
pub fn broadcasting_layer_norm(
    x: &Tensor,
    norm: Norm,
    axes: usize,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
) -> Result<Tensor> {
    let (features, mut shapes) = (&x.shape()[x.rank() - axes..], [weight].into_iter().chain(bias).map(Tensor::shape));
    if shapes.clone().all(|shape| shape.may_equal(features) && !shape.contains(&Size::ONE)) {
        return x.layer_norm(norm, axes, Some(weight), bias, eps);
    }
    shapes.try_for_each(|shape| shape.check_broadcasts_to(x.shape()))?;
    x.layer_norm(norm, axes, None, None, eps)?.affine(Some(weight), bias)?.astype(x.dtype())
}

/// Scales and shifts each channel, which is axis 1.
pub fn scale_channels(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
    let lined_up = |values: Option<&Tensor>| values.map(|it| it.along_axis(0, x.rank().saturating_sub(1))).transpose();
    x.affine(lined_up(weight)?.as_ref(), lined_up(bias)?.as_ref())?.in_dtype_of(x)
}

/// Normalizes each group of channels of each sample. Instance norm has a group for each channel.
pub fn group_norm(
    x: &Tensor,
    groups: &Size,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: Epsilon,
) -> Result<Tensor> {
    x.check_rank_from(2, "the input")?;
    let (shape, each) = (x.shape(), x.shape()[1].floor_div(&groups.maximum(&Size::ONE)));
    let divides = !is_less(groups, &Size::ONE) && trace::are_equal(&[&each * groups], &shape[1..2]);
    ensure!(divides, Value, "group_norm: num_groups={groups} must divide the channels of shape {shape}");
    let rows = x.widened()?.reshape([&shape[0], groups, &(each * Shape::product(&shape[2..]))])?;
    scale_channels(&layer_norm(&rows, 1, None, None, eps, false)?.reshape(shape.clone())?, weight, bias)?.in_dtype_of(x)
}

/// The mean and the biased variance of each channel of a sample, averaged over the samples.
pub fn instance_statistics(x: &Tensor) -> Result<[Tensor; 2]> {
    x.check_rank_from(2, "the input")?;
    let (samples, others) = (x.detach().widened()?.merge_axes(2..x.rank())?, [0, 2].into_iter().collect());
    let deviations = samples.sub(samples.mean(Axes::one(2), true)?)?;
    Ok([samples.mean(others, false)?, deviations.mul(&deviations)?.mean(others, false)?])
}

/// Normalizes each channel by the batch's own mean and biased variance, which follow the result.
pub fn batch_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Result<[Tensor; 3]> {
    x.batch_norm(weight, bias, eps)
}

/// Normalizes each channel by the given statistics.
pub fn batch_norm_by(
    x: &Tensor,
    mean: &Tensor,
    variance: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: Operand<'_>,
) -> Result<Tensor> {
    let deviation = variance.widened()?.add(eps)?.sqrt()?;
    let scale = weight.map_or_else(|| deviation.reciprocal(), |weight| weight.div(&deviation))?;
    let shift = bias.map_or_else(|| mean.neg()?.mul(&scale), |bias| bias.sub(mean.mul(&scale)?))?;
    scale_channels(x, Some(&scale), Some(&shift))
}

/// Moves each running statistic towards the observed one by the share `momentum`.
///
/// If a `count` of observed values is given, the variance is first made unbiased, as in PyTorch.
pub fn running_statistics(
    mean: &Tensor,
    variance: &Tensor,
    running_mean: Option<&Tensor>,
    running_variance: Option<&Tensor>,
    count: Option<Size>,
    momentum: Operand<'_>,
) -> Result<[Option<Tensor>; 2]> {
    let (mean, variance) = (mean.detach().widened()?, variance.detach().widened()?);
    let momentum = momentum.into_dtype(mean.dtype())?;
    let rest = momentum.subtracted_from(1)?;
    let unbiased =
        count.map_or(Ok(variance.clone()), |count| variance.mul(mean.number(count.clone())?.div(count - 1)?))?;
    let moved = |old: Option<&Tensor>, new: Tensor| old.map(|old| old.widened()?.mul(&rest)?.add(new.mul(&*momentum)?));
    Ok([moved(running_mean, mean).transpose()?, moved(running_variance, unbiased).transpose()?])
}

/// Divides by `(bias + alpha * sum) ** beta`, where the sum is of the squares in so many channels before and after.
pub fn local_response_norm(
    x: &Tensor,
    [before, after]: [usize; 2],
    alpha: f64,
    beta: f64,
    bias: f64,
) -> Result<Tensor> {
    let squares = x.mul(x)?.pad_axis(1, before, after, 0.into())?;
    let shifted = |at: usize| squares.part(1, at, &x.shape()[1]);
    let sums = (1..=before + after).try_fold(shifted(0)?, |sums, at| sums.add(shifted(at)?))?;
    x.div(sums.mul(alpha)?.add(bias)?.pow(beta)?)
}
