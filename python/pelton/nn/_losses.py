"""Loss functions. `reduction` is "mean", "sum" or "none".

They compute half-precision operands in float32, and round the result unless autocast is on.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeAlias

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._array.dtypes import HALVES, float32, int64, widened
from pelton._core import DType, Tensor, ops
from pelton._tracing.numbers import known
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_choice, check_positive, check_probability, check_shape

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "cross_entropy", "huber_loss",
    "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "nll_loss", "smooth_l1_loss", "triplet_margin_loss",
]  # fmt: skip

# `DataParallel` sets `annotate`, so that it can join the losses of a batch's parts. The callback gets a loss, its sum,
# its divisor if any, the shape of its input and the weights of its classes, and returns the tensor to use as the loss.
Annotate: TypeAlias = Callable[[Tensor, Tensor, Tensor | int | None, tuple[int, ...], Tensor | None], Tensor]
annotate: ContextVar[Annotate | None] = ContextVar("annotate", default=None)


def rounded_dtype(input: Tensor, *others: Tensor | None) -> DType | None:
    """The dtype that a loss is rounded to: outside autocast, the 16-bit one that all float operands have, if any."""
    if input.dtype is float32 or _core.get_autocast() is not None:
        return None
    floats = {x.dtype for x in (input, *others) if isinstance(x, Tensor) and x.dtype.is_floating_point}
    return floats.pop() if len(floats) == 1 and floats.issubset(HALVES) else None


def _reduce(
    operation: str,
    losses: Tensor,
    reduction: str,
    operands: tuple[Tensor, *tuple[Tensor | None, ...]],
    weights: Tensor | None = None,
    classes: Tensor | None = None,
) -> Tensor:
    """Rounds to the operands' `rounded_dtype`. A mean divides by the sum of `weights`, or by the number of losses."""
    check_choice(operation, "reduction", reduction, ("mean", "sum", "none"))
    loss = ops.reduce_loss(losses, reduction, weights)
    if (dtype := rounded_dtype(*operands)) is not None:
        loss = _core.astype(loss, dtype)
    if (annotated := annotate.get()) is None or reduction == "none":
        return loss
    divisor = None if reduction == "sum" else losses.numel() if weights is None else widened(weights).sum()
    return annotated(loss, losses.sum(), divisor, operands[0].shape, classes)


# Classes.


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability that `input`, of (batch, classes, ...), gives to each target class."""
    losses, weights = ops.nll_loss.several(input, target, weight, ignore_index)
    return _reduce("nll_loss", losses, reduction, (input, weight), weights, weight)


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
    check_probability("cross_entropy", "label_smoothing", label_smoothing)
    losses, weights = ops.cross_entropy.several(input, target, weight, ignore_index, label_smoothing or None)
    return _reduce("cross_entropy", losses, reduction, (input, target, weight), weights, weight)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities, with logarithms held above -100.

    An input or a target outside 0 to 1 raises `ValueError` when the result is read.
    """
    return _reduce("binary_cross_entropy", ops.binary_cross_entropy(input, target, weight), reduction, (input,))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive term."""
    losses = ops.binary_cross_entropy_with_logits(input, target, weight, pos_weight)
    operands = input, weight, pos_weight
    return _reduce("binary_cross_entropy_with_logits", losses, reduction, operands, classes=pos_weight)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities `input`.

    The reduction "batchmean", the sum over the batch size, is the mathematical definition.
    """
    check_choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    losses = ops.kl_div(input, target, log_target)
    rows = _core.full((), input.shape[0] if input.ndim else 1, int64) if reduction == "batchmean" else None
    return _reduce("kl_div", losses, reduction.removeprefix("batch"), (input, target), rows)


# Regression.


def _reduce_errors(
    operation: str, losses: Tensor, reduction: str, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> Tensor:
    if known(lambda: input.shape != target.shape):
        warnings.warn(
            f"{operation}: the input {input.shape} and the target {target.shape} were broadcast to {losses.shape}, "
            "which is seldom meant; give them the same shape",
            stacklevel=3,
        )
    # In PyTorch, the weight of `huber_loss` alone may broadcast, and does not divide the mean.
    weights = None if weight is None or operation == "huber_loss" else as_tensor(weight)
    if weights is not None:
        check_shape(operation, "the weight", weights, losses.shape)
    return _reduce(
        operation, losses if weight is None else losses * weight, reduction, (input, target, weight), weights
    )


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared error."""
    return _reduce_errors("mse_loss", ops.squared_error(input, target), reduction, input, target, weight)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute error."""
    return _reduce_errors("l1_loss", ops.smooth_l1_loss(input, target, None), reduction, input, target, weight)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded to a parabola below `beta`."""
    if not beta >= 0:
        raise InvalidValueError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    return _reduce_errors("smooth_l1_loss", ops.smooth_l1_loss(input, target, beta or None), reduction, input, target)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    check_positive("huber_loss", delta=delta)
    losses = delta * ops.smooth_l1_loss(input, target, delta)
    return _reduce_errors("huber_loss", losses, reduction, input, target, weight)


# Margins.


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` for pairs whose target is 1, and `max(cosine - margin, 0)` where it is -1."""
    losses = ops.cosine_embedding_loss(input1, input2, target, margin)
    return _reduce("cosine_embedding_loss", losses, reduction, (input1, input2))


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`max(margin - target * (input1 - input2), 0)`, for targets of 1 or -1."""
    losses = ops.margin_ranking_loss(input1, input2, target, margin)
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
    losses = ops.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap)
    return _reduce("triplet_margin_loss", losses, reduction, (anchor, positive, negative))
