"""Normalizations. Each gives the dtype of its input, whatever the dtype of its weights."""

import math
from collections.abc import Sequence

from pelton import _core
from pelton._array import dtypes, reductions
from pelton._core import Tensor
from pelton._tracing.numbers import is_host_number
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._arguments import along_channels, check_shape, in_dtype_of, widened


def _trailing_axes(operation: str, x: Tensor, normalized_shape: Sequence[int]) -> int:
    if not isinstance(normalized_shape, tuple | list):
        raise DTypeError(f"{operation}: normalized_shape must be a tuple of sizes, not {normalized_shape!r}")
    axes = len(normalized_shape)
    if x.shape[-axes:] != tuple(normalized_shape) or not axes:
        raise InvalidValueError(
            f"{operation}: the input's shape {x.shape} must end in normalized_shape, {tuple(normalized_shape)}"
        )
    return axes


def _normalized(x: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool) -> Tensor:
    if not is_host_number(eps) or not x.dtype.is_floating_point:
        return _core.layer_norm(x, axes, weight, bias, eps, is_rms)
    # The kernel takes a constant, while this `eps` is an input of a trace.
    last, y = tuple(range(-axes, 0)), widened(x)
    y = y if is_rms else y - reductions.mean(y, axis=last, keepdims=True)
    y = y * (reductions.mean(y * y, axis=last, keepdims=True) + eps) ** -0.5
    y = y if weight is None else y * weight
    return in_dtype_of(y if bias is None else y + bias, x)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes, of `normalized_shape`, mean 0 and variance 1, then scales and shifts each element."""
    axes = _trailing_axes("layer_norm", input, normalized_shape)
    return _normalized(input, axes, weight, bias, eps, False)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides the last axes by their root mean square, then scales. `eps` defaults to that of the arithmetic."""
    axes = _trailing_axes("rms_norm", input, normalized_shape)
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23
    return _normalized(input, axes, weight, None, eps, True)


def _check_channels(operation: str, x: Tensor, **per_channel: Tensor | None) -> None:
    if x.ndim < 2:
        raise InvalidValueError(f"{operation}: the input must be (batch, channels, ...), but has shape {x.shape}")
    channels = x.shape[1:2]
    for name, values in per_channel.items():
        if values is not None and values.shape != channels:
            check_shape(operation, f"for an input of shape {x.shape}, {name}", values, channels)


def _scale_and_shift(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        y = y * along_channels(weight, y)
    return y if bias is None else y + along_channels(bias, y)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalizes each group of channels of each sample, then scales and shifts each channel."""
    _check_channels("group_norm", input, weight=weight, bias=bias)
    batch, channels, *space = input.shape
    if num_groups <= 0 or channels % num_groups:
        raise InvalidValueError(f"group_norm: num_groups={num_groups} must divide the channels of shape {input.shape}")
    groups = widened(input).reshape(batch, num_groups, channels // num_groups * math.prod(space))
    y = _normalized(groups, 1, None, None, eps, False).reshape(input.shape)
    return in_dtype_of(_scale_and_shift(y, weight, bias), input)


def _with_running_statistics(
    operation: str,
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if mean is None or variance is None:
        raise InvalidValueError(f"{operation}: running_mean and running_var are needed outside training")
    scale = (widened(variance) + eps) ** -0.5
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return in_dtype_of(_scale_and_shift(x, scale, shift), x)


def _check_sample_size(operation: str, x: Tensor, count: int) -> None:
    if count == 1:
        raise InvalidValueError(
            f"{operation}: shape {x.shape} has one value for each channel, which has no variance; "
            "use a larger input, or eval() with running statistics"
        )


def _track(running: Tensor | None, observed: Tensor, momentum: float | Tensor, correction: float = 1.0) -> None:
    if running is not None:
        running.copy_(widened(running) * (1 - momentum) + widened(observed) * (momentum * correction))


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
        return _with_running_statistics("batch_norm", input, running_mean, running_var, weight, bias, eps)
    count = input.shape[0] * math.prod(input.shape[2:])
    _check_sample_size("batch_norm", input, count)
    if count == 0:
        return in_dtype_of(_scale_and_shift(input, weight, bias), input)
    y, mean, variance = _core.batch_norm(input, weight, bias, eps)
    _track(running_mean, mean, momentum)
    _track(running_var, variance, momentum, count / (count - 1))
    return y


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
        return _with_running_statistics("instance_norm", input, running_mean, running_var, weight, bias, eps)
    batch, channels, *space = input.shape
    count = math.prod(space)
    _check_sample_size("instance_norm", input, count)
    if batch * count and (running_mean is not None or running_var is not None):
        samples = widened(input.detach()).reshape(batch, channels, count)
        _track(running_mean, samples.mean(axis=(0, 2)), momentum)
        _track(
            running_var,
            ((samples - samples.mean(axis=2, keepdims=True)) ** 2).mean(axis=(0, 2)),
            momentum,
            count / (count - 1),
        )
    return group_norm(input, channels, weight, bias, eps)
