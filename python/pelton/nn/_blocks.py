"""Moves the elements of images between their pixels and their channels."""

import math
from typing import Any

from pelton import _core
from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import Sizes, check_positive, per_axis, with_batch
from pelton.nn._module import Module


def _windows(operation: str, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> tuple[Any, Any]:
    given = {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}
    kernel, dilation, padding, stride = (per_axis(operation, name, value, 2) for name, value in given.items())
    return kernel, (stride, dilation, padding, padding)


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Each window of ([batch,] channels, height, width) as a column of ([batch,] channels * taps, windows)."""
    windows = _windows("unfold", kernel_size, dilation, padding, stride)
    columns = ops.image_to_columns(with_batch("unfold", input, 2), *windows)
    return columns if input.ndim == 4 else columns[0]


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Puts the columns of `unfold` back into an image of `output_size`. Where windows overlap, they add up."""
    windows = _windows("fold", kernel_size, dilation, padding, stride)
    image = ops.columns_to_image(
        with_batch("fold", input, 1), per_axis("fold", "output_size", output_size, 2), *windows
    )
    return image if input.ndim == 3 else image[0]


def _shuffle(operation: _core.Operation, x: Tensor, factor: int) -> Tensor:
    y = operation(x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), factor, False)
    # It may be a view, which an in-place activation would write through.
    return _core.copy(y.reshape(*x.shape[:-3], *y.shape[1:]))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turns (..., channels * factor**2, height, width) into (..., channels, height * factor, width * factor)."""
    check_positive("pixel_shuffle", upscale_factor=upscale_factor)
    if input.ndim < 3 or input.shape[-3] % upscale_factor**2:
        raise InvalidValueError(f"pixel_shuffle: {upscale_factor**2} must divide the channels of shape {input.shape}")
    return _shuffle(ops.depth_to_space, input, upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Undoes `pixel_shuffle`."""
    check_positive("pixel_unshuffle", downscale_factor=downscale_factor)
    if input.ndim < 3 or any(size % downscale_factor for size in input.shape[-2:]):
        raise InvalidValueError(
            f"pixel_unshuffle: {downscale_factor} must divide the height and the width of shape {input.shape}"
        )
    return _shuffle(ops.space_to_depth, input, downscale_factor)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Cuts the channels of (batch, channels, ...) into `groups`, and takes one from each group in turn."""
    check_positive("channel_shuffle", groups=groups)
    if input.ndim < 3 or input.shape[1] % groups:
        raise InvalidValueError(f"channel_shuffle: {groups} groups must divide the channels of shape {input.shape}")
    batch, channels, *space = input.shape
    return _core.copy(input.reshape(batch, groups, channels // groups, *space).swapaxes(1, 2).reshape(input.shape))


class _Windows(Module):
    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "dilation", "padding", "stride")


class Unfold(_Windows):
    """`functional.unfold` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(_Windows):
    """`functional.fold` as a layer."""

    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)

    def extra_repr(self) -> str:
        return f"{self._settings('output_size')}, {super().extra_repr()}"


class PixelShuffle(Module):
    """`functional.pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)

    def extra_repr(self) -> str:
        return self._settings("upscale_factor")


class PixelUnshuffle(Module):
    """`functional.pixel_unshuffle` as a layer."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)

    def extra_repr(self) -> str:
        return self._settings("downscale_factor")


class ChannelShuffle(Module):
    """`functional.channel_shuffle` as a layer."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return channel_shuffle(input, self.groups)

    def extra_repr(self) -> str:
        return self._settings("groups")
