"""The types of arguments that many functions share, and their checks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypedDict, TypeVar, cast

import numpy as np

from pelton._core import Tensor
from pelton._tracing.numbers import TracedInt
from pelton.errors import AxisError, DTypeError, InvalidValueError

# `numpy.typing` has such a name, but takes a millisecond to import.
Array: TypeAlias = np.ndarray[Any, Any]
Number: TypeAlias = bool | int | float
Operand: TypeAlias = Tensor | Number | Array | np.generic | list[Any] | tuple[Any, ...]
Ints: TypeAlias = int | Sequence[int]
Axes: TypeAlias = Ints | None

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Spellings(TypedDict, total=False):
    """PyTorch's names for `axis` and `keepdims`, and the `out=None` with which `numpy.sum(x)` calls `x.sum`."""

    dim: Axes
    keepdim: bool
    out: None


def respelled(operation: str, axis: Any, keepdims: bool, spellings: Spellings) -> tuple[Any, bool]:
    """`axis` and `keepdims`, under whichever names they were given."""
    for name, value in spellings.items():
        if name not in ("dim", "keepdim") and (name != "out" or value is not None):
            raise DTypeError(f"{operation}: unexpected keyword argument {name!r}")
    # The reductions of bools take an empty list as it is, in PyTorch too.
    dim = spellings.get("dim") if operation in ("all", "any") else all_if_empty(spellings.get("dim"))
    return axis_or_dim(operation, axis, dim, None), keepdims or spellings.get("keepdim", False)


def all_if_empty(dim: Axes) -> Axes:
    """In PyTorch an empty list of axes stands for all of them, as None does."""
    return None if isinstance(dim, list | tuple) and not dim else dim


def axis_or_dim(operation: str, axis: _Value | None, dim: _Value | None, default: _Value) -> _Value:
    if dim is None:
        return default if axis is None else axis
    if axis is not None:
        raise DTypeError(f"{operation}: axis and dim are two names for one argument; give one of them")
    return dim


def integer(operation: str, value: Any) -> int:
    """A size that a trace keeps open stays so."""
    try:
        return cast(int, value) if isinstance(value, TracedInt) else operator.index(value)
    except TypeError:
        raise DTypeError(f"{operation}: expected an integer, not {value!r}") from None


def integers(operation: str, values: Any) -> tuple[int, ...]:
    """One integer, or several, as a tuple."""
    if isinstance(values, tuple | list | range) or getattr(values, "ndim", 0) == 1:
        return tuple([integer(operation, value) for value in values])
    return (integer(operation, values),)


def spread(operation: str, arguments: Sequence[SupportsIndex | Sequence[int]]) -> tuple[int, ...]:
    """The integers of a call that may be written `f(2, 3)` or `f((2, 3))`."""
    return integers(operation, arguments[0] if len(arguments) == 1 else arguments)


def axis_index(operation: str, axis: Any, ndim: int) -> int:
    """An axis, counted from the front."""
    index = int(integer(operation, axis))
    if not -ndim <= index < ndim:
        raise AxisError(f"{operation}: axis {index} is out of range for {ndim} dimensions")
    return index % ndim


def axis_indices(operation: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    indices = tuple([axis_index(operation, axis, ndim) for axis in integers(operation, axes)])
    if len(set(indices)) < len(indices):
        raise InvalidValueError(f"{operation}: {axes} names an axis twice")
    return indices


def taking_scalars(function: _Function) -> _Function:
    """Lets a function that works along an axis take a 0-d tensor, which in PyTorch has the axes 0 and -1."""

    def as_vector(value: Any) -> Any:
        return value[None] if isinstance(value, Tensor) and not value.ndim else value

    @functools.wraps(function)
    def lifted(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        result = function(x[None], *map(as_vector, args), **{name: as_vector(value) for name, value in kwargs.items()})
        if isinstance(result, Tensor):
            return result.squeeze()
        parts = [part.squeeze() for part in result]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)

    return cast(_Function, lifted)


def may_be_empty(x: Tensor) -> bool:
    return any(isinstance(size, TracedInt) or size == 0 for size in x.shape)


def require_matrices(operation: str, x: Tensor) -> None:
    if x.ndim < 2:
        raise InvalidValueError(f"{operation}: needs at least 2 dimensions, but the shape is {x.shape}")


def along(axis: int, key: int | slice) -> tuple[int | slice, ...]:
    """The index that applies `key` to one axis, which is counted from the front."""
    return (*(slice(None),) * axis, key)
