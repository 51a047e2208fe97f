"""Tensors as sets. NaN equals nothing, not even itself. The `unique` functions wait for their operand."""

from typing import NamedTuple

from pelton import _core
from pelton._array import dtypes
from pelton._array.arguments import Operand
from pelton._array.creation import as_tensor
from pelton._array.elementwise import promoted
from pelton._array.reductions import diff
from pelton._array.searching import sort
from pelton._core import Tensor
from pelton._tracing.numbers import smaller

__all__ = ["isin", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal values in a tensor, once it is flattened and sorted."""

    def __init__(self, x: Tensor) -> None:
        flat = x.reshape(-1)
        self._shape, self._size = x.shape, flat.shape[0]
        self._order = _core.argsort(flat, 0, False)
        ordered = _core.take(flat.detach(), self._order, 0)
        first = _core.full(smaller(self._size, 1), True, dtypes.bool)
        self._is_start = _core.concat([first, ordered[1:] != ordered[:-1]], 0)
        self._starts = _core.flat_nonzero(self._is_start)
        self.indices = _core.take(self._order, self._starts, 0)
        self.values = _core.take(flat, self.indices, 0)

    def counts(self) -> Tensor:
        return diff(self._starts, append=self._size)

    def inverse(self) -> Tensor:
        runs = _core.scan("sum", self._is_start, 0) - 1
        return _core.put_along_axis(runs, self._order, runs, 0, False).reshape(self._shape)


def unique_values(x: Operand, /) -> Tensor:
    """The distinct values, ascending."""
    return _Runs(as_tensor(x)).values


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct values, ascending, and how often each occurs."""
    runs = _Runs(as_tensor(x))
    return UniqueCounts(runs.values, runs.counts())


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct values, ascending, and each element's place among them."""
    runs = _Runs(as_tensor(x))
    return UniqueInverse(runs.values, runs.inverse())


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct values, their first positions in the flattened `x`, each element's place among them, and counts."""
    runs = _Runs(as_tensor(x))
    return UniqueAll(runs.values, runs.indices, runs.inverse(), runs.counts())


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is somewhere in `x2`; with `invert`, whether it is not."""
    elements, members = promoted(x1, x2)
    members = sort(members.detach().reshape(-1))
    places = _core.searchsorted(members, elements, False)
    nearest = _core.take(_core.pad(members, [(0, 1)], "constant", False), places, 0)
    is_member = (nearest == elements) & (places < members.shape[0])
    return ~is_member if invert else is_member
