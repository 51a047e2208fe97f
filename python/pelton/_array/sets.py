"""Tensors as sets. NaN equals nothing, not even itself. The `unique` functions wait for their operand."""

from typing import NamedTuple

from pelton._array.arguments import Operand
from pelton._core import Tensor, ops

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


def unique_values(x: Operand, /) -> Tensor:
    """The distinct values, ascending."""
    return ops.unique(x, False, False)


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct values, ascending, and how often each occurs."""
    values, _, _, counts = ops.unique.several(x, False, True)
    return UniqueCounts(values, counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct values, ascending, and each element's place among them."""
    values, _, inverse, _ = ops.unique.several(x, True, False)
    return UniqueInverse(values, inverse)


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct values, their first positions in the flattened `x`, each element's place among them, and counts."""
    return UniqueAll(*ops.unique.several(x, True, True))


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is somewhere in `x2`; with `invert`, whether it is not."""
    is_member = ops.is_in(x1, x2)
    return ~is_member if invert else is_member
