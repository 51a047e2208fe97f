"""Layers that rearrange or pad their input."""

from collections.abc import Sequence
from typing import Any

from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_choice
from pelton.nn._module import Module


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
