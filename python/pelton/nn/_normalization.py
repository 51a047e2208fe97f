"""Normalizations. Each gives the dtype of its input, whatever the dtype of its weights."""

import math
from collections.abc import Sequence
from typing import cast

from pelton._array import dtypes
from pelton._core import Tensor, ops
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._arguments import check_positive, check_shape

__all__ = [
    "batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm",
]  # fmt: skip


def _trailing_axes(operation: str, x: Tensor, normalized_shape: Sequence[int]) -> int:
    if not isinstance(normalized_shape, tuple | list):
        raise DTypeError(f"{operation}: normalized_shape must be a tuple of sizes, not {normalized_shape!r}")
    axes = len(normalized_shape)
    if x.shape[-axes:] != tuple(normalized_shape) or not axes:
        raise InvalidValueError(
            f"{operation}: the input's shape {x.shape} must end in normalized_shape, {tuple(normalized_shape)}"
        )
    return axes


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes, of `normalized_shape`, mean 0 and variance 1, then scales and shifts each element."""
    return ops.layer_norm(input, _trailing_axes("layer_norm", input, normalized_shape), weight, bias, eps, False)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides the last axes by their root mean square, then scales. `eps` defaults to that of the arithmetic."""
    axes = _trailing_axes("rms_norm", input, normalized_shape)
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23
    return ops.layer_norm(input, axes, weight, None, eps, True)


def _check_channels(operation: str, x: Tensor, **per_channel: Tensor | None) -> None:
    if x.ndim < 2:
        raise InvalidValueError(f"{operation}: the input must be (batch, channels, ...), but has shape {x.shape}")
    channels = x.shape[1:2]
    for name, values in per_channel.items():
        if values is not None and values.shape != channels:
            check_shape(operation, f"for an input of shape {x.shape}, {name}", values, channels)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalizes each group of channels of each sample, then scales and shifts each channel."""
    _check_channels("group_norm", input, weight=weight, bias=bias)
    return ops.group_norm(input, num_groups, weight, bias, eps)


def _needed(operation: str, mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor]:
    if mean is None or variance is None:
        raise InvalidValueError(f"{operation}: running_mean and running_var are needed outside training")
    return mean, variance


def _sample_size(operation: str, x: Tensor, batch: int) -> int:
    """The number of values from which each channel's statistics are taken."""
    if (count := batch * math.prod(x.shape[2:])) == 1:
        raise InvalidValueError(
            f"{operation}: shape {x.shape} has one value for each channel, which has no variance; "
            "use a larger input, or eval() with running statistics"
        )
    return count


def _track(
    running: Sequence[Tensor | None], observed: Sequence[Tensor], count: int | None, momentum: float | Tensor
) -> None:
    for old, new in zip(running, ops.running_statistics.several(*observed, *running, count, momentum), strict=True):
        if old is not None:
            old.copy_(new)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel by the running statistics, or in training by the batch's, which update them."""
    _check_channels("batch_norm", input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if not training:
        return ops.batch_norm_by(input, *_needed("batch_norm", running_mean, running_var), weight, bias, eps)
    if (count := _sample_size("batch_norm", input, input.shape[0])) == 0:
        return ops.scale_channels(input, weight, bias)
    y, *observed = ops.batch_norm.several(input, weight, bias, eps)
    _track((running_mean, running_var), observed, count, momentum)
    return cast(Tensor, y)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel of each sample by its own statistics, or else by the running ones."""
    _check_channels(
        "instance_norm", input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if not use_input_stats:
        return ops.batch_norm_by(input, *_needed("instance_norm", running_mean, running_var), weight, bias, eps)
    count = _sample_size("instance_norm", input, 1)
    if input.shape[0] * count and (running_mean is not None or running_var is not None):
        _track((running_mean, running_var), ops.instance_statistics.several(input), count, momentum)
    return ops.group_norm(input, input.shape[1], weight, bias, eps)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by `(k + alpha * mean) ** beta`, where the mean is of the squares in `size` neighbouring channels."""
    _check_channels("local_response_norm", input)
    check_positive("local_response_norm", size=size)
    reach = [min(side, input.shape[1]) for side in (size // 2, (size - 1) // 2)]
    return dtypes.cast(ops.local_response_norm(dtypes.widened(input), reach, alpha / size, beta, k), input.dtype)
