"""The losses that ask for one score or distance to beat another by a margin. `_losses` has the conventions."""

from collections.abc import Callable

from pelton import _core
from pelton._array.dtypes import int64, widened
from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_positive, check_shape
from pelton.nn._distances import pairwise_distance
from pelton.nn._losses import chosen_reduction, reduced

__all__ = [
    "cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "soft_margin_loss", "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]  # fmt: skip


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` for pairs whose target is 1, and `max(cosine - margin, 0)` where it is -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses = ops.cosine_embedding_loss(input1, input2, target, margin)
    return reduced("cosine_embedding_loss", losses, reduction, (input1, input2))


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(margin - target * (input1 - input2), 0)`, for targets of 1 or -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses = ops.margin_ranking_loss(input1, input2, target, margin)
    return reduced("margin_ranking_loss", losses, reduction, (input1, input2, target))


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much `negative` fails to be `margin` farther from `anchor` than `positive` is.

    With `swap`, its distance from `positive` counts instead where that is smaller.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    check_positive("triplet_margin_loss", margin=margin)
    losses = ops.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap)
    return reduced("triplet_margin_loss", losses, reduction, (anchor, positive, negative))


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance `input` where the target is 1, and `max(margin - input, 0)` where it is -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x = widened(input)
    losses = _core.where(target != -1, x, 0) + _core.where(target != 1, ops.relu(margin - x), 0)
    return reduced("hinge_embedding_loss", losses, reduction, (input,))


def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced("soft_margin_loss", ops.softplus(-target * widened(input)), reduction, (input,))


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the last axis."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses = ops.binary_cross_entropy_with_logits(input, _core.broadcast_to(target, input.shape), weight, None)
    return reduced("multilabel_soft_margin_loss", _core.reduce("mean", losses, -1, False), reduction, (input, weight))


def _scores(operation: str, input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise InvalidValueError(f"{operation}: the input must be ([batch,] classes), but has shape {input.shape}")
    return widened(input).reshape((1,) * (2 - input.ndim) + input.shape)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sum of `max(margin - input[target] + input[other], 0) ** p` over the other classes, by the number of all."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    if p not in (1, 2):
        raise InvalidValueError(f"multi_margin_loss: p must be 1 or 2, not {p}")
    x = _scores("multi_margin_loss", input)
    rows, classes = x.shape
    check_shape("multi_margin_loss", "the target", target, (rows,), *([()] if input.ndim < 2 else []))
    labels = _core.check_indices(target, classes).reshape(rows, 1)
    excess = ops.relu(margin - _core.take_along_axis(x, labels, 1) + x) ** p
    if weight is not None:
        check_shape("multi_margin_loss", "the weight", weight, (classes,))
        excess = excess * _core.take(weight, labels, 0)
    losses = _core.reduce("mean", _core.where(_core.arange(classes) == labels, 0, excess), 1, False)
    return reduced("multi_margin_loss", losses.reshape(target.shape), reduction, (input, weight), classes=weight)


def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`multi_margin_loss` with several right classes: those that a row of `target` lists before its first -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x = _scores("multilabel_margin_loss", input)
    check_shape("multilabel_margin_loss", "the target", target, input.shape, *([(1,)] if not input.ndim else []))
    labels = target.reshape(x.shape)
    is_listed = _core.scan("sum", labels < 0, 1) == 0
    labels = _core.check_indices(_core.where(is_listed, labels, 0), x.shape[1])
    is_wrong = _core.put_along_axis(_core.full(x.shape, 0, int64), labels, is_listed.astype(int64), 1, True) == 0
    excess = ops.relu(1 - _core.take_along_axis(x, labels, 1)[:, :, None] + x[:, None])
    losses = _core.reduce("sum", _core.where(is_listed[:, :, None] & is_wrong[:, None], excess, 0), (1, 2), False)
    return reduced("multilabel_margin_loss", losses.reshape(input.shape[:-1]) / x.shape[1], reduction, (input,))


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any distance, which is `pairwise_distance` by default."""
    check_positive("triplet_margin_with_distance_loss", margin=margin)
    distance = distance_function or pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = _core.binary("minimum", far, distance(positive, negative)) if swap else far
    losses = ops.relu(margin + widened(near) - far)
    return reduced("triplet_margin_with_distance_loss", losses, reduction, (anchor, positive, negative))
