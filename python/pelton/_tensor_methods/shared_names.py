# mypy: disable-error-code="misc"
"""Methods that NumPy and PyTorch both have, with different meanings.

A call that only one of them would be given has that one's meaning, and a call that could be either raises. The one
exception is `x.var()` and `x.std()` without arguments, which are NumPy's, like `pelton.var(x)`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, Unpack, cast, overload

from pelton import _core
from pelton._array import manipulation, reductions, searching
from pelton._array.arguments import Axes, Ints, Spellings, axis_index, axis_indices, integers, respelled, spread
from pelton._array.searching import ValuesAndIndices
from pelton._core import DType, Tensor
from pelton._tracing.numbers import TracedInt
from pelton.errors import DTypeError, InvalidValueError


class _GivesShape:
    _shape: tuple[int, ...]

    @overload
    def __call__(self) -> tuple[int, ...]: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> int | tuple[int, ...]:
        return self._shape if dim is None else self._shape[axis_index("size", dim, len(self._shape))]


class Size(_GivesShape, int):
    """The number of elements, as in NumPy. Called, it gives the shape or one of its sizes, as in PyTorch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _OpenSize(_GivesShape, TracedInt):
    pass


def _ambiguous(call: str, remedy: str) -> DTypeError:
    return DTypeError(f"x.{call} means different things in NumPy and PyTorch; use {remedy}")


def _extreme(
    name: Literal["max", "min"], x: Tensor, unnamed: tuple[Any, ...], axis: Axes, keepdims: bool, spellings: Spellings
) -> Any:
    if len(unnamed) == 1 and axis is None and list(spellings) == ["keepdim"]:
        unnamed, spellings = (), Spellings(dim=unnamed[0], keepdim=spellings["keepdim"])
    if unnamed:
        if len(unnamed) > 1 or axis is not None or not isinstance(unnamed[0], tuple | None):
            remedy = f"{name}(axis=) for values, {name}(dim=) for values and indices, or pelton.{name}imum(x, y)"
            raise _ambiguous(f"{name}(a)", remedy)
        axis = unnamed[0]
    along, keepdims = respelled(name, axis, keepdims, spellings)
    if spellings.get("dim") is None:
        return _core.reduce(name, x, along, keepdims)
    indices = _core.arg_reduce(name, x, axis_index(name, along, x.ndim), True)
    pair = _core.take_along_axis(x, indices, along), indices
    return ValuesAndIndices(*(each if keepdims else manipulation.squeeze(each, along) for each in pair))


def _dispersion(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = function.__name__

    def method(
        x: Tensor,
        /,
        *unnamed: Axes,
        axis: Axes = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        correction: float | None = None,
        ddof: float | None = None,
        unbiased: bool | None = None,
        **spellings: Unpack[Spellings],
    ) -> Tensor:
        stated = [each for each in (correction, ddof, unbiased) if each is not None]
        if len(stated) > 1:
            raise DTypeError(f"{name}: correction, ddof and unbiased say the same thing; give one of them")
        is_torch_call = "dim" in spellings or "keepdim" in spellings
        if unnamed:
            if len(unnamed) > 1 or axis is not None or not (stated or is_torch_call or keepdims):
                raise _ambiguous(f"{name}(a)", f"{name}(axis=) to divide by n, {name}(dim=) by n - 1, or correction=")
            axis = unnamed[0]
        axis, keepdims = respelled(name, axis, keepdims, spellings)
        x = x if dtype is None else x.astype(dtype, copy=False)
        return function(x, axis, correction=stated[0] if stated else is_torch_call, keepdims=keepdims)

    method.__name__ = name
    method.__doc__ = f"`pelton.{name}`. The correction is 0 as in NumPy, but with `dim=` or `keepdim=` 1 as in PyTorch."
    return method


class SharedNames:
    var = _dispersion(reductions.var)
    std = _dispersion(reductions.std)

    @property
    def size(self: Tensor) -> Size:
        """The number of elements. `x.size()` is the shape, and `x.size(0)` its first entry."""
        shape = self.shape
        count: Any = math.prod(shape)
        size = _OpenSize(count._expression) if isinstance(count, TracedInt) else Size(count)
        size._shape = shape
        return cast(Size, size)

    def max(
        self: Tensor, *unnamed: Axes, axis: Axes = None, keepdims: bool = False, **others: Unpack[Spellings]
    ) -> Any:
        """The largest value, overall or along `axis=`. With `dim=`, the values and their indices."""
        return _extreme("max", self, unnamed, axis, keepdims, others)

    def min(
        self: Tensor, *unnamed: Axes, axis: Axes = None, keepdims: bool = False, **others: Unpack[Spellings]
    ) -> Any:
        """The smallest value, overall or along `axis=`. With `dim=`, the values and their indices."""
        return _extreme("min", self, unnamed, axis, keepdims, others)

    def transpose(self: Tensor, *axes: Ints | None) -> Tensor:
        """A view with the axes reversed, or in the given order. To exchange two axes, use `swapaxes`."""
        given = [each for each in axes if each is not None]
        if not given:
            return self.T
        order = spread("transpose", given)
        if len(axes) == 2 and not (self.ndim == 2 and axis_indices("transpose", order, 2) == (1, 0)):
            raise _ambiguous(f"transpose{order}", f"swapaxes{order} to exchange two axes, or permute to order all")
        return _core.permute_dims(self, order)

    def squeeze(self: Tensor, axis: Axes = None, *, dim: Axes = None) -> Tensor:
        """A view without axes of size 1. Naming a longer one is an error, but with `dim=` it stays, as in PyTorch."""
        axis, _ = respelled("squeeze", axis, False, {"dim": dim})
        if dim is not None:
            axis = [each for each in axis_indices("squeeze", dim, self.ndim) if self.shape[each] == 1]
        return manipulation.squeeze(self, axis)

    def repeat(self: Tensor, *repeats: Any, **axis: int | None) -> Tensor:
        """With `axis=`, `pelton.repeat`. With three counts or more, which only PyTorch takes, `pelton.tile`."""
        if len(repeats) == 1 and list(axis) == ["axis"]:
            return manipulation.repeat(self, repeats[0], axis["axis"])
        if len(repeats) >= max(3, self.ndim) and not axis:
            return manipulation.tile(self, repeats)
        raise _ambiguous("repeat(...)", "tile(...) to repeat the whole, or repeat(n, axis=) to repeat each element")

    def split(self: Tensor, split_size: Ints, dim: int = 0, *, axis: None = None) -> tuple[Tensor, ...]:
        """Views of parts of one size, of which the last may be smaller, or of the listed sizes, as in PyTorch."""
        if axis is not None:
            raise _ambiguous("split(n, axis=)", "pelton.split(x, n, axis=) for n parts, or x.split(n, dim=) for size n")
        length, sizes = self.shape[axis_index("split", dim, self.ndim)], integers("split", split_size)
        if isinstance(split_size, Sequence):
            if sum(sizes) == length and all(size >= 0 for size in sizes):
                return tuple(manipulation.split(self, list(accumulate(sizes[:-1])), dim))
        elif sizes[0] > 0 or sizes[0] == length:
            count = -(-length // sizes[0]) if sizes[0] else 1
            manipulation.check_part_count("split", count)
            return tuple(manipulation.split(self, [part * sizes[0] for part in range(1, count)], dim))
        raise InvalidValueError(f"split: cannot cut axis {dim} of shape {self.shape} into parts of size {split_size}")

    def sort(
        self: Tensor,
        *unnamed: int,
        axis: None = None,
        dim: int | None = None,
        descending: bool | None = None,
        stable: bool = True,
    ) -> ValuesAndIndices:
        """With `dim=` or `descending=`, the sorted values and their indices, as in PyTorch."""
        places = unnamed if dim is None else (*unnamed, dim)
        if len(places) > 1 or axis is not None or (dim is None and descending is None):
            raise _ambiguous("sort()", "pelton.sort(x) for the values, or x.sort(dim=) for values and indices")
        along = places[0] if places else -1
        indices = searching.argsort(self, along, descending=bool(descending), stable=stable)
        return ValuesAndIndices(_core.take_along_axis(self, indices, along), indices)

    def nonzero(self: Tensor, *, as_tuple: bool | None = None) -> Any:
        """The coordinates of the elements that are not zero: a tensor for each axis, or else a row for each element."""
        if as_tuple is None:
            raise _ambiguous("nonzero()", "pelton.nonzero(x) for a tuple, or x.nonzero(as_tuple=False) for a matrix")
        coordinates = searching.nonzero(self)
        return coordinates if as_tuple else manipulation.stack(coordinates, 1)
