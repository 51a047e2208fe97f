"""Maxima and means over windows of ([batch,] channels, space...)."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import Sizes, batched_like, per_axis, with_axes, with_batch

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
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
