"""Loss functions. `reduction` is "mean", "sum" or "none". `size_average` and `reduce` are the old way to choose it.

They compute half-precision operands in float32, and round the result unless autocast is on.
"""

import math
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
from pelton.nn._linear import linear

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "gaussian_nll_loss", "huber_loss",
    "kl_div", "l1_loss", "linear_cross_entropy", "mse_loss", "nll_loss", "poisson_nll_loss", "smooth_l1_loss",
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


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"


def reduced(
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
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input`, of (batch, classes, ...), gives to each target class."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses, weights = ops.nll_loss.several(input, target, weight, ignore_index)
    return reduced("nll_loss", losses, reduction, (input, weight), weights, weight)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of logits. The target holds class indices, or probabilities shaped like `input`.

    The mean over no labels, when all are ignored, is NaN with zero gradients.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    check_probability("cross_entropy", "label_smoothing", label_smoothing)
    losses, weights = ops.cross_entropy.several(input, target, weight, ignore_index, label_smoothing or None)
    return reduced("cross_entropy", losses, reduction, (input, target, weight), weights, weight)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy` of `linear`, whose weight is (classes, ..., features). `options` has no effect."""
    outputs = linear_weight.shape[:-1]
    matrix = linear_weight.reshape(math.prod(outputs), *linear_weight.shape[-1:])
    logits = linear(input, matrix, None if linear_bias is None else linear_bias.reshape(matrix.shape[0]))
    return cross_entropy(
        logits.reshape(*input.shape[:-1], *outputs),
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of probabilities, with logarithms held above -100.

    An input or a target outside 0 to 1 raises `ValueError` when the result is read.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced("binary_cross_entropy", ops.binary_cross_entropy(input, target, weight), reduction, (input,))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive term."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses = ops.binary_cross_entropy_with_logits(input, target, weight, pos_weight)
    operands = input, weight, pos_weight
    return reduced("binary_cross_entropy_with_logits", losses, reduction, operands, classes=pos_weight)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities `input`.

    The reduction "batchmean", the sum over the batch size, is the mathematical definition.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    check_choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    losses = ops.kl_div(input, target, log_target)
    rows = _core.full((), input.shape[0] if input.ndim else 1, int64) if reduction == "batchmean" else None
    return reduced("kl_div", losses, reduction.removeprefix("batch"), (input, target), rows)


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
    return reduced(
        operation, losses if weight is None else losses * weight, reduction, (input, target, weight), weights
    )


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _reduce_errors("mse_loss", ops.squared_error(input, target), reduction, input, target, weight)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _reduce_errors("l1_loss", ops.smooth_l1_loss(input, target, None), reduction, input, target, weight)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded to a parabola below `beta`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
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


# Likelihoods.


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, given rates or their logarithms. `full` adds Stirling's `log(target!)`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, counts = widened(input), widened(target)
    losses = x.exp() - counts * x if log_input else x - counts * (x + eps).log()
    if full:
        n = _core.where(counts > 1, counts, 1)
        losses = losses + _core.where(counts > 1, n * n.log() - n + (2 * math.pi * n).log() / 2, 0)
    return reduced("poisson_nll_loss", losses, reduction, (input, target))


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Minus the log-likelihood of `target`, given means and variances of at least `eps`. `full` adds the constant.

    `var` may lack the input's last axis. A negative variance raises `ValueError` when the result is read.
    """
    errors = ops.squared_error(input, target)
    variance = widened(var) if isinstance(var, Tensor) else _core.full((1,) * input.ndim, var, errors.dtype)
    if variance.ndim != input.ndim:
        check_shape("gaussian_nll_loss", "var", variance, input.shape, input.shape[:-1])
        variance = variance[..., None]
    variance = _core.require(variance, variance >= 0, "gaussian_nll_loss: var must not be negative")
    # The gradient passes through the lower bound.
    variance = variance.detach().clamp(min=eps) + (variance - variance.detach())
    losses = (variance.log() + errors / variance + (math.log(2 * math.pi) if full else 0)) / 2
    return reduced("gaussian_nll_loss", losses, reduction, (input, target))
