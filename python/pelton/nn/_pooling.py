"""Maxima and means over windows of ([batch,] channels, space...)."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pelton import _core
from pelton._array.dtypes import cast, int64, widened
from pelton._array.random import rand
from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import Sizes, batched_like, check_shape, per_axis, with_axes, with_batch

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d", "adaptive_max_pool3d_with_indices", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "fractional_max_pool2d", "fractional_max_pool3d", "lp_pool1d", "lp_pool2d", "lp_pool3d", "max_pool1d",
    "max_pool1d_with_indices", "max_pool2d", "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip

# None keeps the size of an axis.
OutputSize: TypeAlias = int | Sequence[int | None]


def _windows(name: str, axes: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes) -> Any:
    """The kernel and how it slides, as the pooling operations take them."""
    kernel, padding = per_axis(name, "kernel_size", kernel, axes), per_axis(name, "padding", padding, axes)
    if any(not 0 <= 2 * amount <= size for amount, size in zip(padding, kernel, strict=True)):
        raise InvalidValueError(f"{name}: the padding {padding} must be from 0 to half of the kernel_size {kernel}")
    stride = kernel if stride in (None, (), []) else per_axis(name, "stride", stride, axes)
    return kernel, (stride, per_axis(name, "dilation", dilation, axes), padding, padding)


def _maxima(results: list[Tensor], x: Tensor, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
    values = batched_like(results[0], x)
    return (values, batched_like(results[1], x)) if return_indices else values


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over ({space}), and on request its flat index within the channel."""
    name = f"max_pool{axes}d"
    windows = _windows(name, axes, kernel_size, stride, padding, dilation)
    return _maxima(ops.max_pool.several(with_batch(name, input, axes), *windows, ceil_mode), input, return_indices)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over ({space})."""
    name = f"avg_pool{axes}d"
    if divisor_override == 0:
        raise InvalidValueError(f"{name}: divisor_override must not be 0")
    windows = _windows(name, axes, kernel_size, stride, padding, (1,) * axes)
    means = ops.avg_pool(with_batch(name, input, axes), *windows, ceil_mode, count_include_pad, divisor_override)
    return batched_like(means, input)


def _with_sizes(name: str, axes: int, x: Tensor, output_size: Any) -> tuple[Tensor, tuple[int, ...]]:
    """The input with a batch axis, and the output's size along each spatial axis."""
    x = with_batch(name, x, axes)
    if isinstance(output_size, Sequence) and len(output_size) == axes:
        output_size = [old if new is None else new for old, new in zip(x.shape[2:], output_size, strict=True)]
    return x, per_axis(name, "output_size", output_size, axes)


def _adaptive_avg_pool(axes: int, input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool{axes}d` with windows chosen to give `output_size`."""
    means = ops.adaptive_avg_pool(*_with_sizes(f"adaptive_avg_pool{axes}d", axes, input, output_size))
    return batched_like(means, input)


def _adaptive_max_pool(axes: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool{axes}d` with windows chosen to give `output_size`."""
    results = ops.adaptive_max_pool.several(*_with_sizes(f"adaptive_max_pool{axes}d", axes, input, output_size))
    return _maxima(results, input, return_indices)


def _lp_pool(
    axes: int, input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """`sum(x ** norm_type) ** (1 / norm_type)` of each window over ({space})."""
    name = f"lp_pool{axes}d"
    if norm_type == 0:
        raise InvalidValueError(f"{name}: norm_type must not be 0")
    x, (kernel, slidings) = widened(with_batch(name, input, axes)), _windows(name, axes, kernel_size, stride, 0, 1)
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        norms = sign * ops.max_pool(sign * abs(x), kernel, slidings, ceil_mode)
    else:
        # As in PyTorch, a window that hangs over the end is scaled up to a whole one.
        norms = ops.power_pool(x, kernel, slidings, ceil_mode, norm_type, None) * math.prod(kernel) ** (1 / norm_type)
    return batched_like(cast(norms, input.dtype), input)


def _max_unpool(
    axes: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts the maxima of `max_pool{axes}d` back at their indices, among zeros."""
    name = f"max_unpool{axes}d"
    check_shape(name, "the indices", indices, input.shape)
    x, kernel = with_batch(name, input, axes), per_axis(name, "kernel_size", kernel_size, axes)
    stride = kernel if stride is None else per_axis(name, "stride", stride, axes)
    geometry = zip(x.shape[2:], stride, kernel, per_axis(name, "padding", padding, axes), strict=True)
    usual = tuple((size - 1) * step + taps - 2 * trim for size, step, taps, trim in geometry)
    space = usual if output_size is None else per_axis(name, "output_size", output_size[-axes:], axes)
    if any(abs(size - near) >= step for size, near, step in zip(space, usual, stride, strict=True)):
        raise InvalidValueError(f"{name}: output_size must be less than a stride from {usual}, but is {space}")
    area, channels = math.prod(space), _core.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *(1,) * axes)
    places = _core.check_indices(indices, area) + area * channels
    return batched_like(ops.max_unpool(x, places, (*x.shape[:2], *space)), input)


def _fractional_max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """`max_pool{axes}d` with random strides, chosen to give `output_size` or to scale by `output_ratio`."""
    name = f"fractional_max_pool{axes}d"
    x = with_batch(name, input, axes)
    if output_size is None:
        if output_ratio is None:
            raise InvalidValueError(f"{name}: give output_size or output_ratio")
        ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * axes
        output_size = [int(size * ratio) for size, ratio in zip(x.shape[2:], ratios, strict=False)]
    phases = widened(rand(*x.shape[:2], axes, device=x.device) if _random_samples is None else _random_samples)
    # Each output picks one of all the windows there are.
    results = ops.max_pool.several(x, *_windows(name, axes, kernel_size, 1, 0, 1), False)
    for at, count in enumerate(per_axis(name, "output_size", output_size, axes)):
        last = results[0].shape[2 + at] - 1
        if not 0 < count <= last + 1:
            raise InvalidValueError(f"{name}: shape {input.shape} has no room for an output of {output_size}")
        # In two dimensions, PyTorch lists the width's phase first.
        phase, step = phases[..., 1 - at if axes == 2 else at, None], last / max(count - 1, 1)
        starts = cast((_core.arange(count) + phase) * step, int64) - cast(phase * step, int64)
        starts = _core.where(_core.arange(count) == count - 1, last, starts)
        starts = starts.reshape(*x.shape[:2], *(count if axis == at else 1 for axis in range(axes)))
        results = [_core.take_along_axis(result, starts, 2 + at) for result in results]
    return _maxima(results, input, return_indices)


def _with_indices(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        return function(**inspect.signature(function).bind(*args, **kwargs).arguments | {"return_indices": True})

    public.__name__ = public.__qualname__ = f"{function.__name__}_with_indices"
    public.__doc__ = f"`{function.__name__}`, always with the indices."
    return public


# As in PyTorch, this one has no `divisor_override`.
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window over (length)."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


avg_pool2d = with_axes(_avg_pool, 2)
avg_pool3d = with_axes(_avg_pool, 3)
max_pool1d = with_axes(_max_pool, 1)
max_pool2d = with_axes(_max_pool, 2)
max_pool3d = with_axes(_max_pool, 3)
adaptive_avg_pool1d = with_axes(_adaptive_avg_pool, 1)
adaptive_avg_pool2d = with_axes(_adaptive_avg_pool, 2)
adaptive_avg_pool3d = with_axes(_adaptive_avg_pool, 3)
adaptive_max_pool1d = with_axes(_adaptive_max_pool, 1)
adaptive_max_pool2d = with_axes(_adaptive_max_pool, 2)
adaptive_max_pool3d = with_axes(_adaptive_max_pool, 3)
lp_pool1d = with_axes(_lp_pool, 1)
lp_pool2d = with_axes(_lp_pool, 2)
lp_pool3d = with_axes(_lp_pool, 3)
max_unpool1d = with_axes(_max_unpool, 1)
max_unpool2d = with_axes(_max_unpool, 2)
max_unpool3d = with_axes(_max_unpool, 3)
fractional_max_pool2d = with_axes(_fractional_max_pool, 2)
fractional_max_pool3d = with_axes(_fractional_max_pool, 3)
max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
