//! Losses. Each function gives a loss for each element, in at least float32, and [`reduce_loss`] makes one of those.

use crate::activation::{log_sigmoid, relu};
use crate::distance::pairwise_distance;
use crate::elementwise::{clip, log_add_exp};
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(binary_cross_entropy(x, target, weight)),
    operation!(binary_cross_entropy_with_logits(x, target, weight, positive_weight)),
    operation!(cosine_embedding_loss(a, b, target, margin)),
    operation!(cross_entropy(logits, target, weight, ignored, smoothing)),
    operation!(ctc_arrivals(emissions, may_skip)),
    operation!(kl_div(x, target, is_log_target)),
    operation!(margin_ranking_loss(a, b, target, margin)),
    operation!(nll_loss(x, target, weight, ignored)),
    operation!(reduce_loss(losses, reduction, weights)),
    operation!(smooth_l1_loss(x, target, width)),
    operation!(squared_error(x, target)),
    operation!(triplet_margin_loss(anchor, positive, negative, margin, order, eps, swaps)),
];

/// The losses, and how much each one counts in their mean, unless all count the same.
pub type Weighted = (Tensor, Option<Tensor>);

/// The reduction is "none", "sum" or "mean". A mean divides by the sum of `weights`, or else by the number of losses.
pub fn reduce_loss(losses: &Tensor, reduction: &str, weights: Option<&Tensor>) -> Result<Tensor> {
    match (reduction, weights) {
        ("none", _) => Ok(losses.clone()),
        ("sum", _) => losses.sum_all(),
        (_, None) => losses.mean(Axes::all(losses.rank()), false),
        (_, Some(weights)) => losses.sum_all()?.div(weights.widened()?.sum_all()?)?.in_dtype_of(losses),
    }
}

fn class_axis(operation: &str, x: &Tensor, weight: Option<&Tensor>) -> Result<usize> {
    ensure!(x.rank() > 0, Value, "{operation}: the input must be (classes,) or (batch, classes, ...), not a scalar");
    let axis = usize::from(x.rank() > 1);
    weight.map(|it| check_shape(operation, "the weight of the classes", it, &[&x.shape()[axis..=axis]])).transpose()?;
    Ok(axis)
}

fn labels(operation: &str, x: &Tensor, target: &Tensor, axis: usize) -> Result<Tensor> {
    let (expected, dtype) = (x.shape().reduced(Axes::one(axis), false), target.dtype());
    if *target.shape() != expected {
        check_shape(operation, &format!("for an input of shape {}, the target", x.shape()), target, &[&expected])?;
    }
    ensure!(!dtype.is_float(), DType, "{operation}: class indices must be integers, not {dtype}; use target.long()");
    target.astype(DType::I64)
}

/// Minus the log-probability that `x` gives to each label. The label `ignored` has no loss and no weight.
pub fn nll_loss(x: &Tensor, target: &Tensor, weight: Option<&Tensor>, ignored: Option<i64>) -> Result<Weighted> {
    let axis = class_axis("nll_loss", x, weight)?;
    let labels = labels("nll_loss", x, target, axis)?;
    let counts = ignored.map_or_else(|| labels.eq(&labels), |ignored| labels.ne(ignored))?;
    let labels = counts.choose(labels, 0)?.check_indices(x.shape()[axis].clone(), false)?;
    let losses = x.widened()?.take_along_axis(&labels.unsqueeze(axis)?, axis)?.at(axis, Size::ZERO)?.neg()?;
    let Some(weight) = weight else { return Ok((counts.choose(losses, 0)?, Some(counts))) };
    let weights = weight.widened()?.take(&labels, 0)?;
    Ok((counts.choose(losses.mul(&weights)?, 0)?, Some(counts.choose(weights, 0)?)))
}

/// The target holds labels or probabilities. `smoothing` is the share of it that is spread evenly over the classes.
pub fn cross_entropy(
    logits: &Tensor,
    target: &Tensor,
    weight: Option<&Tensor>,
    ignored: i64,
    smoothing: Option<Operand<'_>>,
) -> Result<Weighted> {
    const NAME: &str = "cross_entropy";
    let (axis, x) = (class_axis(NAME, logits, weight)?, logits.widened()?);
    let (classes, is_soft) = (&x.shape()[axis], target.rank() == x.rank() && target.dtype().is_float());
    if is_soft {
        check_shape(NAME, "a target of probabilities", target, &[x.shape()])?;
        ensure!(ignored < 0, Value, "{NAME}: ignore_index needs class indices as the target, not probabilities");
    }
    let target = if is_soft { target.widened()? } else { labels(NAME, &x, target, axis)? };
    if !is_soft && weight.is_none() && smoothing.is_none() {
        let rows = x.move_axis(axis, x.rank() - 1)?.merge_axes(0..x.rank() - 1)?;
        let losses =
            Tensor::composite(pelton_ir::Composite::CrossEntropy { ignore_index: ignored }, &[&rows, &target.flat()?])?;
        return Ok((losses[0].reshape(target.shape().clone())?, Some(target.ne(ignored)?)));
    }
    // An operand is widened only once, so that its gradient is rounded only once.
    let (logs, weight) = (x.softmax(axis as i64, true)?, weight.map(Tensor::widened).transpose()?);
    let weighted = || weight.as_ref().map_or(Ok(logs.clone()), |it| logs.mul(it.along_axis(axis, x.rank())?));
    let smoothed = |own: Tensor, even: &dyn Fn() -> Result<Tensor>| {
        let Some(share) = smoothing else { return Ok(own) };
        let share = share.into_dtype(logs.dtype())?;
        own.mul(share.subtracted_from(1)?)?.add(even()?.mul(share.div(classes.maximum(&Size::ONE))?)?)
    };
    if is_soft {
        return Ok((weighted()?.mul(smoothed(target, &|| logs.number(1))?)?.fold(Reduction::Sum, axis)?.neg()?, None));
    }
    let (losses, weights) = nll_loss(&logs, &target, weight.as_ref(), Some(ignored))?;
    let of_all_classes = || target.ne(ignored)?.choose(weighted()?.fold(Reduction::Sum, axis)?.neg()?, 0);
    Ok((smoothed(losses, &of_all_classes)?, weights))
}

/// The logarithms are held above -100, as in PyTorch.
pub fn binary_cross_entropy(x: &Tensor, target: &Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
    check_shape("binary_cross_entropy", "the target", target, &[x.shape()])?;
    let probabilities = |x: Tensor, role: &str, remedy: &str| {
        x.require(&x.ge(0)?.and(x.le(1)?)?, &format!("binary_cross_entropy: {role} must be from 0 to 1; {remedy}"))
    };
    let x = probabilities(x.widened()?, "the input", "apply a sigmoid, or use binary_cross_entropy_with_logits")?;
    let target = probabilities(target.widened()?, "the target", "encode the two classes as 0 and 1")?;
    // The logarithm is never taken at its pole, so that `detect_anomaly` finds no infinity on the way.
    let held = |x: &Tensor, log: fn(&Tensor) -> Result<Tensor>, pole: i64| {
        let is_pole = x.eq(pole)?;
        clip(&log(&x.unless(&is_pole, pole + 1)?)?, Some((-100).into()), None)?.unless(&is_pole, -100)
    };
    // The slope is (x - target) / (x * (1 - x)). Next to 0 and 1, a linear term gives it with a divisor of 1e-12.
    let fixed = x.detach();
    let is_extreme = fixed.mul(fixed.subtracted_from(1)?)?.lt(1e-12)?;
    let (inner, linear) = (x.unless(&is_extreme, &fixed)?, x.sub(&fixed)?.mul(fixed.sub(&target)?)?.mul(1e12)?);
    let (log_no, log_yes) = (held(&inner.neg()?, Tensor::log1p, -1)?, held(&inner, Tensor::log, 0)?);
    let losses = target.sub(1)?.mul(log_no)?.sub(target.mul(log_yes)?)?.add(is_extreme.choose(linear, 0)?)?;
    losses.affine(weight, None)?.in_dtype_of(&x)
}

pub fn binary_cross_entropy_with_logits(
    x: &Tensor,
    target: &Tensor,
    weight: Option<&Tensor>,
    positive_weight: Option<&Tensor>,
) -> Result<Tensor> {
    check_shape("binary_cross_entropy_with_logits", "the target", target, &[x.shape()])?;
    let x = x.widened()?;
    let target = target.in_dtype_of(&x)?;
    let factor = positive_weight.map(|weight| weight.widened()?.sub(1)?.mul(&target)?.add(1)).transpose()?;
    target.subtracted_from(1)?.mul(&x)?.sub(log_sigmoid(&x)?.affine(factor.as_ref(), None)?)?.affine(weight, None)
}

/// The terms of the Kullback-Leibler divergence of the target from the log-probabilities `x`.
pub fn kl_div(x: &Tensor, target: &Tensor, is_log_target: bool) -> Result<Tensor> {
    let it = target.widened()?;
    let (wanted, log) = if is_log_target { (it.exp()?, it) } else { (it.clone(), it.unless(&it.eq(0)?, 1)?.log()?) };
    wanted.mul(log.sub(x.widened()?)?)
}

pub fn squared_error(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    x.widened()?.sub(target.widened()?).and_then(|error| error.mul(&error))
}

/// The absolute error, which is rounded to a parabola below `width` if there is one.
pub fn smooth_l1_loss(x: &Tensor, target: &Tensor, width: Option<Operand<'_>>) -> Result<Tensor> {
    let error = x.widened()?.sub(target.widened()?)?;
    let Some(width) = width else { return error.abs() };
    let (size, width) = (error.abs()?, width.into_dtype(error.dtype().promote(DType::F32)?)?);
    let is_small = size.lt(&*width)?;
    let inner = is_small.choose(error, 0)?;
    is_small.choose(inner.mul(&inner)?.div(width.mul(2)?)?, size.sub(width.div(2)?)?)
}

fn check_same_rank(operation: &str, tensors: [&Tensor; 3]) -> Result<()> {
    let [a, b, c] = tensors.map(Tensor::shape);
    let is_same = a.len() == b.len() && b.len() == c.len();
    ensure!(is_same, Value, "{operation}: the shapes {a}, {b}, {c} must have the same number of axes");
    Ok(())
}

pub fn cosine_embedding_loss(a: &Tensor, b: &Tensor, target: &Tensor, margin: Operand<'_>) -> Result<Tensor> {
    let ([of_a, of_b, of_target], axis) = ([a, b, target].map(Tensor::shape), target.rank());
    ensure!(
        axis <= 1 && [a.rank(), b.rank()] == [axis + 1; 2],
        Value,
        "cosine_embedding_loss: the inputs must be ([batch,] width) and the target ([batch]), \
         not {of_a}, {of_b} and {of_target}"
    );
    let (a, b, dot) = (a.widened()?, b.widened()?, |a: &Tensor, b: &Tensor| a.mul(b)?.fold(Reduction::Sum, axis));
    let cosine = dot(&a, &b)?.div(dot(&a, &a)?.add(1e-12)?.mul(dot(&b, &b)?.add(1e-12)?)?.sqrt()?)?;
    target.eq(1)?.choose(cosine.subtracted_from(1)?, target.eq(-1)?.choose(relu(&cosine.sub(margin)?)?, 0)?)
}

pub fn margin_ranking_loss(a: &Tensor, b: &Tensor, target: &Tensor, margin: Operand<'_>) -> Result<Tensor> {
    check_same_rank("margin_ranking_loss", [a, b, target])?;
    relu(&target.mul(a.widened()?.sub(b.widened()?)?)?.subtracted_from(margin)?)
}

/// If it `swaps`, the distance of `negative` is that from the nearer of the two others.
pub fn triplet_margin_loss(
    anchor: &Tensor,
    positive: &Tensor,
    negative: &Tensor,
    margin: Operand<'_>,
    order: f64,
    eps: Operand<'_>,
    swaps: bool,
) -> Result<Tensor> {
    check_same_rank("triplet_margin_loss", [anchor, positive, negative])?;
    let (anchor, positive, negative) = (&anchor.widened()?, &positive.widened()?, &negative.widened()?);
    let distance = |a: &Tensor, b: &Tensor| pairwise_distance(a, b, order, eps.clone(), false, None);
    let far = distance(anchor, negative)?;
    let far = if swaps { far.minimum(distance(positive, negative)?)? } else { far };
    relu(&distance(anchor, positive)?.add(margin)?.sub(far)?)
}

/// The recursion of connectionist temporal classification. A path starts in one of the first two states. At each step
/// it stays, moves to the next state, or jumps over one into a state that it `may_skip` to.
///
/// From the log-probabilities of emitting in each state, `(steps, batch, states)`, it gives those of arriving there.
pub fn ctc_arrivals(emissions: &Tensor, may_skip: &Tensor) -> Result<Tensor> {
    let [_, batch, states] = emissions.sizes("the emissions")?;
    let step = |before: &[Tensor], emitted: &[Tensor]| {
        let padded = before[0].pad_axis(1, 2usize, Size::ZERO, f64::NEG_INFINITY.into())?;
        let jumped = may_skip.choose(padded.part(1, Size::ZERO, &states)?, f64::NEG_INFINITY)?;
        let moved = log_add_exp(padded.part(1, Size::ONE, &states)?.into(), jumped.into())?;
        let arrived = log_add_exp((&before[0]).into(), moved.into())?;
        Ok(vec![arrived.add(&emitted[0])?, arrived])
    };
    let start = arange(&states)?
        .eq(0)?
        .choose(emissions.number(0)?, f64::NEG_INFINITY)?
        .broadcast_to(Shape::from([batch, states.clone()]))?;
    Ok(pelton_tensor::control::scan(std::slice::from_ref(emissions), vec![start], &step)?.swap_remove(1))
}
