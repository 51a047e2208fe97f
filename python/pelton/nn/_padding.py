"""Padding, as a function and as layers. A layer's `padding` is one amount for all sides, or one for each."""

from collections.abc import Sequence
from typing import ClassVar

from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import Sizes, check_choice
from pelton.nn._module import Module

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d",
    "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads by (before, after) amounts that start at the last axis. A negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    check_choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise InvalidValueError(f"pad: {tuple(pad)} must hold two amounts for each padded axis of shape {input.shape}")
    if value and mode != "constant":
        raise InvalidValueError(f"pad: a value can only be given with mode 'constant', not {mode!r}")
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return ops.pad_as_torch(input, widths, mode, value or 0)


class _Pad(Module):
    _axes: ClassVar[int]
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * (2 * self._axes)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return self._settings("padding", "value")


class ConstantPad1d(_ConstantPad):
    """Pads (left, right) with `value`."""

    _axes = 1


class ConstantPad2d(_ConstantPad):
    """Pads (left, right, top, bottom) with `value`."""

    _axes = 2


class ConstantPad3d(_ConstantPad):
    """Pads (left, right, top, bottom, front, back) with `value`."""

    _axes = 3


class ZeroPad1d(_Pad):
    """Pads (left, right) with zeros."""

    _axes, value = 1, 0.0


class ZeroPad2d(_Pad):
    """Pads (left, right, top, bottom) with zeros."""

    _axes, value = 2, 0.0


class ZeroPad3d(_Pad):
    """Pads (left, right, top, bottom, front, back) with zeros."""

    _axes, value = 3, 0.0


class ReflectionPad1d(_Pad):
    """Pads (left, right) with the mirror image of the input."""

    _axes, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads (left, right, top, bottom) with the mirror image of the input."""

    _axes, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads (left, right, top, bottom, front, back) with the mirror image of the input."""

    _axes, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads (left, right) with copies of the edge."""

    _axes, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads (left, right, top, bottom) with copies of the edge."""

    _axes, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads (left, right, top, bottom, front, back) with copies of the edge."""

    _axes, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads (left, right) with what lies at the opposite edge."""

    _axes, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads (left, right, top, bottom) with what lies at the opposite edge."""

    _axes, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads (left, right, top, bottom, front, back) with what lies at the opposite edge."""

    _axes, _mode = 3, "circular"
