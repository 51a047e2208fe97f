"""Finding, picking and ordering elements. NaN is the largest value, and positions are int64."""

from typing import Literal, NamedTuple, overload

from pelton import _core
from pelton._array.arguments import Operand, axis_index, axis_or_dim, integer
from pelton._array.creation import as_tensor
from pelton._array.elementwise import promoted, truth
from pelton._core import Tensor, ops
from pelton._tracing.numbers import known
from pelton.errors import DTypeError, InvalidValueError

__all__ = [
    "argmax", "argmin", "argsort", "nonzero", "searchsorted", "sort", "take", "take_along_axis", "topk", "where",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    """The elements at some positions along an axis; by default, of the flattened `x`."""
    x = as_tensor(x)
    return _core.take(x.reshape(-1), indices, 0) if axis is None else _core.take(x, indices, axis)


def take_along_axis(x: Operand, indices: Operand, /, axis: int = -1) -> Tensor:
    """Picks from each line along an axis by that line's own indices. The other axes broadcast."""
    return _core.take_along_axis(as_tensor(x), as_tensor(indices), axis)


def _position_of(extreme: Literal["max", "min"], x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is not None:
        return _core.arg_reduce(extreme, x, axis, keepdims)
    position = _core.arg_reduce(extreme, x.reshape(-1), 0, False)
    return position.reshape((1,) * x.ndim) if keepdims else position


def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest value or NaN along an axis; by default, in the flattened `x`."""
    return _position_of("max", as_tensor(x), axis, keepdims)


def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest value or NaN along an axis; by default, in the flattened `x`."""
    return _position_of("min", as_tensor(x), axis, keepdims)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the coordinates of the elements that are not zero, in row-major order. It waits for `x`."""
    x = truth(x)
    if x.ndim == 0:
        raise InvalidValueError("nonzero: a 0-d tensor has no coordinates; reshape it to (1,) first")
    return tuple(ops.nonzero.several(x))


@overload
def where(condition: Operand, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor: ...
def where(condition: Operand, x1: Operand | None = None, x2: Operand | None = None, /) -> Tensor | tuple[Tensor, ...]:
    """`x1` where the condition holds, and `x2` elsewhere. Without them it is `nonzero`, as in NumPy and PyTorch."""
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise DTypeError("where: give both x1 and x2 to choose between them, or neither to get coordinates")
    return _core.where(truth(condition), x1, x2)


def searchsorted(x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand | None = None) -> Tensor:
    """Where each of `x2` would go in the vector `x1`, which is ascending or is made so by the positions `sorter`."""
    if side not in ("left", "right"):
        raise InvalidValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    ordered, values = promoted(x1, x2)
    if sorter is not None:
        sorter = as_tensor(sorter)
        if sorter.shape != ordered.shape:
            raise InvalidValueError(f"searchsorted: a sorter of shape {sorter.shape} cannot sort {ordered.shape}")
        ordered = _core.take(ordered, sorter, 0)
    return _core.searchsorted(ordered, values, side == "right")


def argsort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort along an axis. Equal values keep their order, which `stable=False` allows too."""
    return _core.argsort(as_tensor(x), axis, descending)


def sort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The values in order along an axis. Equal values keep their order, which `stable=False` allows too."""
    x = as_tensor(x)
    return _core.take_along_axis(x, argsort(x, axis, descending=descending, stable=stable), axis)


def topk(
    x: Operand,
    /,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: int | None = None,
) -> ValuesAndIndices:
    """The `k` largest or smallest values along an axis, by default the last, and their positions.

    They come in order, which `sorted=False` allows too. Of equal values, the earlier come first.
    """
    x, k = as_tensor(x), integer("topk", k)
    axis = axis_index("topk", axis_or_dim("topk", axis, dim, -1), x.ndim)
    if known(lambda: not 0 <= k <= x.shape[axis]):
        raise InvalidValueError(f"topk: cannot take {k} values from axis {axis} of shape {x.shape}")
    return ValuesAndIndices(*ops.top_k.several(x, k, axis, largest))
