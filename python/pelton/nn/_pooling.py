"""Maxima and means over windows of ([batch,] channels, space...)."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from pelton import _core
from pelton._core import Tensor, where
from pelton._tracing.numbers import is_open, larger, surely_equal
from pelton.errors import InvalidValueError
from pelton.nn._arguments import Sizes, batched_like, in_dtype_of, per_axis, widened, with_batch

# None keeps the size of an axis.
OutputSize: TypeAlias = int | Sequence[int | None]


def _windows(
    name: str, axes: int, kernel: Sizes, stride: Sizes | None, padding: Sizes
) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
    kernel, padding = per_axis(name, "kernel_size", kernel, axes), per_axis(name, "padding", padding, axes)
    if any(not 0 <= 2 * amount <= size for amount, size in zip(padding, kernel, strict=True)):
        raise InvalidValueError(f"{name}: the padding {padding} must be from 0 to half of the kernel_size {kernel}")
    stride = kernel if stride in (None, (), []) else per_axis(name, "stride", stride, axes)
    return kernel, stride, [(amount, amount) for amount in padding]


def _maxima(values: Tensor, indices: Tensor, x: Tensor, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
    return (batched_like(values, x), batched_like(indices, x)) if return_indices else batched_like(values, x)


def _max_pool(
    axes: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    name = f"max_pool{axes}d"
    windows, dilation = _windows(name, axes, kernel, stride, padding), per_axis(name, "dilation", dilation, axes)
    return _maxima(*_core.max_pool(with_batch(name, x, axes), *windows, dilation, ceil_mode), x, return_indices)


def _avg_pool(
    axes: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    name = f"avg_pool{axes}d"
    if divisor == 0:
        raise InvalidValueError(f"{name}: divisor_override must not be 0")
    windows = _windows(name, axes, kernel, stride, padding)
    return batched_like(_core.avg_pool(with_batch(name, x, axes), *windows, ceil_mode, count_include_pad, divisor), x)


def _output_sizes(name: str, x: Tensor, output_size: OutputSize) -> tuple[int, ...]:
    space = x.shape[2:]
    wanted: Any = output_size
    if isinstance(wanted, Sequence) and len(wanted) == len(space):
        wanted = [old if new is None else new for old, new in zip(space, wanted, strict=True)]
    sizes = per_axis(name, "output_size", wanted, len(space))
    if 0 in space or any(size < 0 for size in sizes):
        raise InvalidValueError(f"{name}: an input of shape {x.shape} cannot be pooled to {sizes}")
    return sizes


def _adaptive_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """The positions in each of `count` windows over an axis, and each one's end, which the positions may pass."""
    window, parts = _core.arange(count)[:, None], larger(count, 1)
    longest = size // parts + (0 if surely_equal(size % parts, 0) else 2)
    return window * size // parts + _core.arange(longest), ((window + 1) * size + parts - 1) // parts


def _pooling_order(x: Tensor, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Each axis with its new size, from the last, but those that grow at the end. So no step gives much more than
    the input or the result holds."""
    is_known = not any(map(is_open, (*x.shape[2:], *sizes)))
    return sorted(enumerate(sizes, 2), key=lambda new: (is_known and new[1] > x.shape[new[0]], -new[0]))


def _adaptive_avg_pool(axes: int, x: Tensor, output_size: OutputSize) -> Tensor:
    name = f"adaptive_avg_pool{axes}d"
    y = with_batch(name, x, axes)
    sizes = _output_sizes(name, y, output_size)
    if all(surely_equal(size, 1) for size in sizes):
        return batched_like(_core.reduce("mean", y, tuple(range(2, y.ndim)), True), x)
    is_known = not any(map(is_open, y.shape[2:] + sizes))
    if is_known and all(new and old % new == 0 for old, new in zip(y.shape[2:], sizes, strict=True)):
        return _avg_pool(
            axes, x, [old // new for old, new in zip(y.shape[2:], sizes, strict=True)], None, 0, False, True, None
        )
    y = widened(y)
    for axis, count in _pooling_order(y, sizes):
        positions, ends = _adaptive_windows(y.shape[axis], count)
        inside = (positions < ends).reshape(positions.shape + (1,) * (y.ndim - 1 - axis))
        windows = where(inside, _core.take(y, _core.binary("minimum", positions, ends - 1), axis), 0)
        y = _core.reduce("sum", windows, axis + 1, False) / _core.reduce("sum", inside, 1, False)
    return batched_like(in_dtype_of(y, x), x)


def _adaptive_max_pool(
    axes: int, x: Tensor, output_size: OutputSize, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]:
    name = f"adaptive_max_pool{axes}d"
    y = with_batch(name, x, axes)
    sizes = _output_sizes(name, y, output_size)
    indices = _core.broadcast_to(_core.arange(math.prod(y.shape[2:])).reshape(y.shape[2:]), y.shape)
    order = _pooling_order(y, sizes)
    for axis, count in order:
        positions, ends = _adaptive_windows(y.shape[axis], count)
        positions = _core.binary("minimum", positions, ends - 1)
        y, indices = _core.take(y, positions, axis), _core.take(indices, positions, axis)
        # A tie goes to the first element in row-major order, which comes by itself if the axes go from the last.
        if [axis for axis, _ in order] == list(range(axes + 1, 1, -1)):
            best = _core.arg_reduce("max", y, axis + 1, True)
        else:
            is_best = (y == _core.reduce("max", y.detach(), axis + 1, True)) | (y != y)
            best = _core.arg_reduce("min", where(is_best, indices, math.prod(x.shape[-axes:])), axis + 1, True)
        y, indices = (_core.take_along_axis(windows, best, axis + 1).squeeze(axis + 1) for windows in (y, indices))
    return _maxima(y, indices, x, return_indices)


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over (length), and on request its flat index within the channel."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over (height, width), and on request its flat index within the channel."""
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over (depth, height, width), and on request its flat index within the channel."""
    return _max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window over (length)."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over (height, width)."""
    return _avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over (depth, height, width)."""
    return _avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool1d` with windows chosen to give `output_size`."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool2d` with windows chosen to give `output_size`."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool3d` with windows chosen to give `output_size`."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool1d` with windows chosen to give `output_size`."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with windows chosen to give `output_size`."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool3d` with windows chosen to give `output_size`."""
    return _adaptive_avg_pool(3, input, output_size)
