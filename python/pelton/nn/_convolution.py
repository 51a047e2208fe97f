"""Convolutions and their transposes, over one to three spatial axes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pelton._core import Device, DType, Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn import _adapters, init
from pelton.nn._arguments import Sizes, batched_like, check_choice, check_positive, per_axis, with_axes, with_batch
from pelton.nn._module import Module
from pelton.nn._padding import pad
from pelton.nn._parameter import Parameter, new_parameter


def _sides(
    name: str, padding: Sizes | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """The padding before each spatial axis, and the padding after each."""
    if not isinstance(padding, str):
        return (per_axis(name, "padding", padding, len(stride)),) * 2
    check_choice(name, "padding", padding, ("same", "valid"))
    if padding == "valid":
        return ([0] * len(stride),) * 2
    if any(step != 1 for step in stride):
        raise InvalidValueError(
            f"{name}: padding='same' needs a stride of 1, not {stride}; give the padding in numbers"
        )
    totals = [(size - 1) * spacing for size, spacing in zip(kernel, dilation, strict=False)]
    return [total // 2 for total in totals], [total - total // 2 for total in totals]


def _convolve(name: str, axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """`geometry` is the stride, the padding, the dilation, the groups, and for a transpose the output padding."""
    stride, padding, dilation, groups, *transpose = geometry
    stride, dilation = per_axis(name, "stride", stride, axes), per_axis(name, "dilation", dilation, axes)
    extra = None
    if transpose:
        padding, extra = per_axis(name, "padding", padding, axes), per_axis(name, "output_padding", transpose[0], axes)
    slidings = stride, dilation, *_sides(name, padding, weight.shape[2:], stride, dilation)
    return batched_like(ops.conv(with_batch(name, x, axes), weight, bias, slidings, groups, extra), x)


def _conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates ([batch,] channels, {space}) with a weight of (out, channels / groups, window...)."""
    return _convolve(f"conv{axes}d", axes, input, weight, bias, stride, padding, dilation, groups)


def _conv_transpose(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv{axes}d`, with a weight of (channels, out / groups, window...)."""
    geometry = stride, padding, dilation, groups, output_padding
    return _convolve(f"conv_transpose{axes}d", axes, input, weight, bias, *geometry)


conv1d = with_axes(_conv, 1)
conv2d = with_axes(_conv, 2)
conv3d = with_axes(_conv, 3)
conv_transpose1d = with_axes(_conv_transpose, 1)
conv_transpose2d = with_axes(_conv_transpose, 2)
conv_transpose3d = with_axes(_conv_transpose, 3)


class _Convolution(Module):
    _axes: ClassVar[int]
    bias: Parameter | None
    transposed = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_positive(name, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise InvalidValueError(
                f"{name}: groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._axes)
        self.stride = per_axis(name, "stride", stride, self._axes)
        self.dilation = per_axis(name, "dilation", dilation, self._axes)
        self.output_padding = (0,) * self._axes

    def _add_parameters(
        self, channels: tuple[int, int], bias: bool, device: Device | str | None, dtype: DType | None
    ) -> None:
        self.weight = new_parameter((channels[0], channels[1] // self.groups, *self.kernel_size), device, dtype)
        self.register_parameter("bias", new_parameter((self.out_channels,), device, dtype) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly within `1 / sqrt(fan_in)`."""
        init._reset_affine(self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._axes, (1,) * self._axes
        return (
            f"{self.in_channels}, {self.out_channels}, {self._settings('kernel_size', 'stride')}"
            + self._changed(padding=zeros, dilation=ones, output_padding=zeros, groups=1)
            + (", bias=False" if self.bias is None else "")
            + self._changed(padding_mode="zeros")
        )


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        check_choice(name, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        _sides(name, padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else per_axis(name, "padding", padding, self._axes)
        self.padding_mode = padding_mode
        self._add_parameters((out_channels, in_channels), bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight = _adapters.merged(self, "weight") if self._lora_scales else self.weight
        return self._conv_forward(input, weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses written for PyTorch call this with weights of their own making."""
        name = type(self).__name__
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            sides = list(zip(*_sides(name, padding, self.kernel_size, self.stride, self.dilation), strict=True))
            input, padding = pad(input, [amount for pair in reversed(sides) for amount in pair], self.padding_mode), 0
        return _convolve(name, self._axes, input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _matrices(self) -> list[_adapters.Matrix]:
        return _adapters.matrices(self, "weight")


class _ConvTranspose(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        check_choice(name, "padding_mode", padding_mode, ("zeros",))
        self.padding, self.padding_mode = per_axis(name, "padding", padding, self._axes), padding_mode
        self.output_padding = per_axis(name, "output_padding", output_padding, self._axes)
        self._add_parameters((in_channels, out_channels), bias, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        name = type(self).__name__
        extra = self.output_padding if output_size is None else self._padding_to_reach(output_size, input)
        geometry = self.stride, self.padding, self.dilation, self.groups, extra
        return _convolve(name, self._axes, input, self.weight, self.bias, *geometry)

    def _padding_to_reach(self, output_size: Sequence[int], input: Tensor) -> tuple[int, ...]:
        name = type(self).__name__
        space = with_batch(name, input, self._axes).shape[2:]
        wanted = output_size[-self._axes :] if len(output_size) == input.ndim else output_size
        wanted = per_axis(name, "output_size", wanted, self._axes)
        geometry = zip(space, self.stride, self.padding, self.dilation, self.kernel_size, strict=True)
        least = tuple(
            (size - 1) * step - 2 * trim + gap * (kernel - 1) + 1 for size, step, trim, gap, kernel in geometry
        )
        most = tuple(size + step - 1 for size, step in zip(least, self.stride, strict=True))
        if not all(low <= size <= high for low, size, high in zip(least, wanted, most, strict=True)):
            raise InvalidValueError(
                f"{name}: an input of shape {input.shape} gives an output_size from {least} to {most}, not {wanted}"
            )
        return tuple(size - low for size, low in zip(wanted, least, strict=True))


class Conv1d(_Conv):
    """A learned convolution of ([batch,] channels, length). `padding` may be "same" or "valid"."""

    _axes = 1


class Conv2d(_Conv):
    """A learned convolution of ([batch,] channels, height, width). `padding` may be "same" or "valid"."""

    _axes = 2


class Conv3d(_Conv):
    """A learned convolution of ([batch,] channels, depth, height, width). `padding` may be "same" or "valid"."""

    _axes = 3


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`. A call may give `output_size` in place of `output_padding`."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`. A call may give `output_size` in place of `output_padding`."""

    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`. A call may give `output_size` in place of `output_padding`."""

    _axes = 3
