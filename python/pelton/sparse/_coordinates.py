"""From one way of saying where values lie to another."""

from pelton import _core
from pelton._array.creation import arange, ones
from pelton._array.dtypes import bool as bool_
from pelton._array.dtypes import int64
from pelton._array.searching import nonzero
from pelton._core import Tensor


def expanded(indptr: Tensor, count: int) -> Tensor:
    """The line of each stored value."""
    return _core.searchsorted(indptr, arange(count, device=indptr.device), True) - 1


def compressed(lines: Tensor, size: int) -> Tensor:
    """The inverse. The lines are in order."""
    return _core.searchsorted(lines, arange(size + 1, device=lines.device), False)


def sorted_order(major: Tensor, minor: Tensor) -> Tensor:
    """Two stable sorts, since one key for both could overflow."""
    order = _core.argsort(minor, 0, False)
    return order[_core.argsort(major[order], 0, False)]


def groups(major: Tensor, minor: Tensor) -> tuple[Tensor, Tensor]:
    """Of pairs in order: where each distinct one first comes, and the number of each among the distinct. It waits."""
    differs = (major[1:] != major[:-1]) | (minor[1:] != minor[:-1])
    is_first = _core.concat([ones(min(1, major.shape[0]), bool_, device=major.device), differs], 0)
    return nonzero(is_first)[0], _core.scan("sum", is_first.astype(int64), 0) - 1
