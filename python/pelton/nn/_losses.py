"""Loss functions. `reduction` is "mean", "sum" or "none".

They compute half-precision operands in float32, and round the result unless autocast is on.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeAlias

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._core import DType, Tensor, where
from pelton._tracing.numbers import known, larger
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._activations import logsigmoid, relu
from pelton.nn._arguments import (
    INT64,
    along_channels,
    check_choice,
    check_positive,
    check_probability,
    check_shape,
    half_dtype_of,
    in_dtype_of,
    widened,
)
from pelton.nn._distances import pairwise_distance

# It gets a loss, the sum in it, what that was divided by if anything, the shape of the loss's input, and the weights of
# its classes. It returns the tensor to use as the loss. This lets `DataParallel` join the losses of a batch's parts.
Annotate: TypeAlias = Callable[[Tensor, Tensor, Tensor | int | None, tuple[int, ...], Tensor | None], Tensor]
annotate: ContextVar[Annotate | None] = ContextVar("annotate", default=None)


def rounded_dtype(input: Tensor, *others: Tensor | None) -> DType | None:
    """The 16-bit dtype that a loss of these operands is rounded to, if any."""
    dtype = half_dtype_of(input, *others)
    return dtype if dtype is None or _core.get_autocast() is None else None


def _sum(x: Tensor, axis: int | None = None) -> Tensor:
    return _core.reduce("sum", x, axis, False)


def _reduce(
    operation: str,
    losses: Tensor,
    reduction: str,
    operands: tuple[Tensor, *tuple[Tensor | None, ...]],
    divisor: Tensor | int | None = None,
    classes: Tensor | None = None,
) -> Tensor:
    """The operands decide the dtype. A mean divides by the sum of `divisor`, or else by the number of losses."""
    if reduction != "mean":
        check_choice(operation, "reduction", reduction, ("mean", "sum", "none"))
        loss, divisor = losses if reduction == "none" else _sum(losses), None
    elif divisor is None:
        loss = _core.reduce("mean", losses, None, False)
    else:
        divisor = _sum(widened(divisor)) if isinstance(divisor, Tensor) else divisor
        loss = in_dtype_of(_sum(losses) / divisor, losses)
    if (dtype := rounded_dtype(*operands)) is not None:
        loss = _core.astype(loss, dtype)
    if (annotated := annotate.get()) is None or reduction == "none":
        return loss
    divisor = losses.numel() if reduction == "mean" and divisor is None else divisor
    return annotated(loss, _sum(losses), divisor, operands[0].shape, classes)


# Classes.


def _class_axis(operation: str, input: Tensor, weight: Tensor | None) -> int:
    if input.ndim == 0:
        raise InvalidValueError(f"{operation}: the input must be (classes,) or (batch, classes, ...), not a scalar")
    axis = min(1, input.ndim - 1)
    if weight is not None:
        check_shape(operation, "the weight of the classes", weight, (input.shape[axis],))
    return axis


def _labels(operation: str, input: Tensor, target: Tensor, axis: int) -> Tensor:
    expected = input.shape[:axis] + input.shape[axis + 1 :]
    if known(lambda: target.shape != expected):
        check_shape(operation, f"for an input of shape {input.shape}, the target", target, expected)
    if target.dtype is INT64:
        return target
    if target.dtype.is_floating_point:
        raise DTypeError(f"{operation}: class indices must be integers, not {target.dtype.name}; use target.long()")
    return _core.astype(target, INT64)


def _pick(
    log_probabilities: Tensor, labels: Tensor, counted: Tensor, weight: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    """The weighted loss of each label, to be masked by `counted`, and its weight in a mean."""
    labels = _core.check_indices(where(counted, labels, 0), log_probabilities.shape[axis])
    losses = -_core.take_along_axis(log_probabilities, labels.unsqueeze(axis), axis).reshape(labels.shape)
    if weight is None:
        return losses, counted
    weights = _core.take(widened(weight), labels, 0)
    return losses * weights, where(counted, weights, 0)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability that `input`, of (batch, classes, ...), gives to each target class."""
    axis = _class_axis("nll_loss", input, weight)
    labels = _labels("nll_loss", input, as_tensor(target), axis)
    counted = labels != ignore_index
    losses, weights = _pick(widened(input), labels, counted, weight, axis)
    return _reduce("nll_loss", where(counted, losses, 0), reduction, (input, weight), weights, weight)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of logits. The target holds class indices, or probabilities shaped like `input`.

    The mean over no labels, when all are ignored, is NaN with zero gradients.
    """
    axis = _class_axis("cross_entropy", input, weight)
    target = as_tensor(target)
    soft = target.ndim == input.ndim and target.dtype.is_floating_point
    if soft:
        check_shape("cross_entropy", "a target of probabilities", target, input.shape)
        if ignore_index >= 0:
            raise InvalidValueError("cross_entropy: ignore_index needs class indices as the target, not probabilities")
    else:
        target = _labels("cross_entropy", input, target, axis)
        if weight is None and not label_smoothing:
            losses = _fused_cross_entropy(widened(input), target, ignore_index, axis)
            return _reduce("cross_entropy", losses, reduction, (input,), target != ignore_index)

    check_probability("cross_entropy", "label_smoothing", label_smoothing)
    log_probabilities = _core.softmax(widened(input), axis, True)
    classes = None if weight is None else widened(weight)
    weighted = log_probabilities if classes is None else log_probabilities * along_channels(classes, input)
    spread = label_smoothing / larger(input.shape[axis], 1)
    if soft:
        losses = -_sum(weighted * (widened(target) * (1 - label_smoothing) + spread), axis)
        return _reduce("cross_entropy", losses, reduction, (input, target, weight), classes=weight)
    counted = target != ignore_index
    losses, weights = _pick(log_probabilities, target, counted, classes, axis)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - _sum(weighted, axis) * spread
    return _reduce("cross_entropy", where(counted, losses, 0), reduction, (input, weight), weights, weight)


def _fused_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, axis: int) -> Tensor:
    if logits.ndim == 2:
        return _core.cross_entropy(logits, labels, ignore_index)
    flat = labels.reshape(-1)
    rows = logits.movedim(axis, -1).reshape(flat.shape[0], logits.shape[axis])
    return _core.cross_entropy(rows, flat, ignore_index).reshape(labels.shape)


def _probabilities(x: Tensor, role: str, remedy: str) -> Tensor:
    return _core.require(x, (x >= 0) & (x <= 1), f"binary_cross_entropy: {role} must be from 0 to 1; {remedy}")


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities, with logarithms held above -100.

    An input or a target outside 0 to 1 raises `ValueError` when the result is read.
    """
    check_shape("binary_cross_entropy", "the target", target, input.shape)
    x = _probabilities(widened(input), "the input", "apply a sigmoid, or use binary_cross_entropy_with_logits")
    target = _probabilities(widened(target), "the target", "encode the two classes as 0 and 1")
    # Next to 0 and 1 the slope, (x - target) / (x * (1 - x)), has its divisor held at 1e-12.
    fixed = x.detach()
    extreme = fixed * (1 - fixed) < 1e-12
    inner = where(extreme, fixed, x)
    losses = (target - 1) * _held_log("log1p", -inner, -1) - target * _held_log("log", inner, 0)
    losses = losses + where(extreme, (x - fixed) * (fixed - target) * 1e12, 0)
    losses = in_dtype_of(losses if weight is None else losses * weight, x)
    return _reduce("binary_cross_entropy", losses, reduction, (input,))


def _held_log(name: str, x: Tensor, pole: int) -> Tensor:
    """At least -100, with no infinity on the way for `detect_anomaly` to find."""
    return where(x == pole, -100, _core.unary(name, where(x == pole, pole + 1, x)).clamp(min=-100))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive term."""
    check_shape("binary_cross_entropy_with_logits", "the target", target, input.shape)
    x = widened(input)
    target = in_dtype_of(target, x)
    log_positive = logsigmoid(x)
    if pos_weight is not None:
        log_positive = log_positive * (1 + (widened(as_tensor(pos_weight)) - 1) * target)
    losses = (1 - target) * x - log_positive
    losses = losses if weight is None else losses * weight
    return _reduce(
        "binary_cross_entropy_with_logits", losses, reduction, (input, weight, pos_weight), classes=pos_weight
    )


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities `input`.

    The reduction "batchmean", the sum over the batch size, is the mathematical definition.
    """
    check_choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    wanted = widened(target)
    logarithm = wanted if log_target else where(wanted == 0, 1, wanted).log()
    losses = (wanted.exp() if log_target else wanted) * (logarithm - widened(input))
    if reduction == "batchmean":
        return _reduce("kl_div", losses, "mean", (input, target), input.shape[0] if input.ndim else 1)
    return _reduce("kl_div", losses, reduction, (input, target))


# Regression.


def _error(operation: str, input: Tensor, target: Tensor) -> Tensor:
    error = widened(input) - widened(target)
    if known(lambda: input.shape != target.shape):
        warnings.warn(
            f"{operation}: the input {input.shape} and the target {target.shape} were broadcast to {error.shape}, "
            "which is seldom meant; give them the same shape",
            stacklevel=3,
        )
    return error


def _reduce_weighted(
    operation: str, losses: Tensor, reduction: str, operands: tuple[Tensor, Tensor], weight: Tensor | None
) -> Tensor:
    if weight is None:
        return _reduce(operation, losses, reduction, operands)
    check_shape(operation, "the weight", weight, losses.shape)
    return _reduce(operation, losses * weight, reduction, (*operands, weight), as_tensor(weight))


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared error."""
    error = _error("mse_loss", input, target)
    return _reduce_weighted("mse_loss", error * error, reduction, (input, target), weight)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute error."""
    return _reduce_weighted("l1_loss", abs(_error("l1_loss", input, target)), reduction, (input, target), weight)


def _smooth_absolute(error: Tensor, width: float) -> Tensor:
    size = abs(error)
    if width == 0:
        return size
    small = size < width
    inner = where(small, error, 0)
    return where(small, inner * inner * (0.5 / width), size - 0.5 * width)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded to a parabola below `beta`."""
    if not beta >= 0:
        raise InvalidValueError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    losses = _smooth_absolute(_error("smooth_l1_loss", input, target), beta)
    return _reduce("smooth_l1_loss", losses, reduction, (input, target))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    check_positive("huber_loss", delta=delta)
    losses = delta * _smooth_absolute(_error("huber_loss", input, target), delta)
    return _reduce("huber_loss", losses if weight is None else losses * weight, reduction, (input, target, weight))


# Margins.


def _check_same_rank(operation: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = ", ".join(str(tensor.shape) for tensor in tensors)
        raise InvalidValueError(f"{operation}: the shapes {shapes} must have the same number of axes")


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` for pairs whose target is 1, and `max(cosine - margin, 0)` where it is -1."""
    if not (target.ndim <= 1 and input1.ndim == input2.ndim == target.ndim + 1):
        raise InvalidValueError(
            "cosine_embedding_loss: the inputs must be ([batch,] width) and the target ([batch]), "
            f"not {input1.shape}, {input2.shape} and {target.shape}"
        )
    a, b = widened(input1), widened(input2)
    cosine = _sum(a * b, -1) / ((_sum(a * a, -1) + 1e-12) * (_sum(b * b, -1) + 1e-12)).sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, relu(cosine - margin), 0))
    return _reduce("cosine_embedding_loss", losses, reduction, (input1, input2))


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`max(margin - target * (input1 - input2), 0)`, for targets of 1 or -1."""
    _check_same_rank("margin_ranking_loss", input1, input2, target)
    losses = relu(margin - target * (widened(input1) - widened(input2)))
    return _reduce("margin_ranking_loss", losses, reduction, (input1, input2, target))


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """By how much `negative` fails to be `margin` farther from `anchor` than `positive` is.

    With `swap`, its distance from `positive` counts instead where that is smaller.
    """
    check_positive("triplet_margin_loss", margin=margin)
    _check_same_rank("triplet_margin_loss", anchor, positive, negative)
    operands = anchor, positive, negative
    anchor, positive, negative = map(widened, operands)
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = _core.binary("minimum", far, pairwise_distance(positive, negative, p, eps))
    losses = relu(margin + pairwise_distance(anchor, positive, p, eps) - far)
    return _reduce("triplet_margin_loss", losses, reduction, operands)
