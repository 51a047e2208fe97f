"""Layers that rearrange or pad their input."""

from collections.abc import Sequence
from typing import Any

from pelton import _core
from pelton._array.arguments import along
from pelton._array.manipulation import padded
from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_choice
from pelton.nn._module import Module

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads by (before, after) amounts that start at the last axis. A negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    check_choice("pad", "mode", mode, _PAD_MODES)
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise InvalidValueError(f"pad: {tuple(pad)} must hold two amounts for each padded axis of shape {input.shape}")
    if value and mode != "constant":
        raise InvalidValueError(f"pad: a value can only be given with mode 'constant', not {mode!r}")
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    for size, sides in zip(input.shape, widths, strict=True):
        too_wide = (mode == "reflect" and max(sides) >= max(size, 1)) or (mode == "circular" and max(sides) > size)
        if too_wide or size + sum(side for side in sides if side < 0) < 0:
            raise InvalidValueError(
                f"pad: {sides} in mode {mode!r} is too much for the axis of size {size} in shape {input.shape}"
            )
    if not any(side < 0 for side in pad):
        return padded(input, widths, _PAD_MODES[mode], value or 0)
    # The axes that shrink go first, so that no partial result is larger than both the input and the output.
    y = input
    for axis, (before, after) in sorted(enumerate(widths), key=lambda each: sum(each[1]) > 0):
        growth = [(max(before, 0), max(after, 0)) if each == axis else (0, 0) for each in range(y.ndim)]
        kept = along(axis, slice(max(-before, 0), after if after < 0 else None))
        if before <= 0 and after <= 0:
            y = y[kept]
        elif mode == "circular":  # PyTorch wraps what is left after cropping, but reflects the whole input.
            y = _core.pad(y[kept], growth, "wrap", 0)
        else:
            y = padded(y, growth, _PAD_MODES[mode], value or 0)[kept]
    return _core.copy(y)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return self._settings("start_dim", "end_dim")


class Unflatten(Module):
    """Splits axis `dim` into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return self._settings("dim", "unflattened_size")
