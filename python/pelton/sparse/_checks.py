"""Refusing bad indices. Each check gives them back as int64 tensors that nobody else can change."""

from collections.abc import Sequence
from typing import Any

from pelton import _core
from pelton._array.creation import as_operand
from pelton._array.dtypes import INTEGERS, int64
from pelton._core import Device, Tensor
from pelton._state.devices import moved
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError


class _BadIndexError(OutOfRangeError, InvalidValueError):
    """An IndexError as in indexing, and a ValueError as in SciPy."""


def index_tensor(data: Any, name: str, device: Device) -> Tensor:
    indices = as_operand(data)
    # An empty list says nothing of its dtype.
    if indices.dtype not in INTEGERS and indices.numel() != 0:
        raise DTypeError(f"{name} must be integers, not {indices.dtype.name}")
    return moved(_core.copy(indices.detach().astype(int64)), device)


def within(indices: Tensor, sizes: Sequence[int], name: str) -> Tensor:
    """`indices` has a row for each of the sizes, or is that row."""
    for axis, size in enumerate(sizes):
        row = indices if indices.ndim == 1 else indices[axis]
        fits = (row >= 0) & (row < size)
        if _core.is_tracing():
            indices = _core.require(indices, fits, f"one of the {name} is out of range")
        elif not fits.all():
            at = int((~fits).astype(int64).argmax())
            place = f"{axis}, {at}" if indices.ndim > 1 else at
            raise _BadIndexError(f"{name}[{place}] is {int(row[at])}, which is out of range for size {size}")
    return indices


def pointers(indptr: Tensor, lines: int, count: int) -> Tensor:
    if indptr.shape != (lines + 1,):
        raise InvalidValueError(f"indptr must have shape ({lines + 1},), not {indptr.shape}")
    rules = {
        "start at 0": indptr[0] == 0,
        "end at the number of stored values": indptr[-1] == count,
        "never decrease": indptr[1:] >= indptr[:-1],
    }
    for rule, holds in rules.items():
        if _core.is_tracing():
            indptr = _core.require(indptr, holds, f"indptr must {rule}")
        elif not holds.all():
            raise _BadIndexError(f"indptr must {rule}")
    return indptr
