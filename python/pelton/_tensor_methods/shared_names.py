# mypy: disable-error-code="misc"
"""Methods that NumPy and PyTorch both have, with different meanings.

They are PyTorch's, unless they get one of NumPy's keywords or a call that only NumPy takes.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, cast, overload

from pelton import _core
from pelton._array import manipulation, reductions, searching
from pelton._array.arguments import (
    Axes,
    Ints,
    Spellings,
    axis_index,
    axis_indices,
    axis_or_dim,
    integers,
    respelled,
    spread,
    taking_scalars,
)
from pelton._array.searching import ValuesAndIndices
from pelton._array.size import Size
from pelton._core import Tensor
from pelton._tracing.numbers import TracedInt
from pelton.errors import DTypeError, InvalidValueError


class _GivesShape:
    _shape: tuple[int, ...]

    @overload
    def __call__(self) -> Size: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> int | Size:
        return Size(self._shape) if dim is None else self._shape[axis_index("size", dim, len(self._shape))]


class _Count(_GivesShape, int):
    """The number of elements, as in NumPy. Called, it gives the shape or one of its sizes, as in PyTorch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _OpenCount(_GivesShape, TracedInt):
    pass


def _extreme(name: Literal["max", "min"]) -> Callable[..., Any]:
    def method(x: Tensor, dim: Any = None, keepdim: bool = False, /, **options: Any) -> Any:
        if isinstance(other := options.pop("other", dim), Tensor):
            return _core.binary(f"{name}imum", x, other)
        has_indices = options.get("dim") is not None or (
            dim is not None and not isinstance(dim, tuple) and options.keys() <= {"keepdim"}
        )
        axis, keepdims = axis_or_dim(name, options.pop("axis", None), dim, None), options.pop("keepdims", keepdim)
        dim, keepdim = respelled(name, axis, keepdims, cast(Spellings, options))
        if not has_indices:
            return _core.reduce(name, x, dim, keepdim)
        if not x.ndim:
            return method(x[None], dim)
        indices = _core.arg_reduce(name, x, axis_index(name, dim, x.ndim), True)
        pair = _core.take_along_axis(x, indices, dim), indices
        return ValuesAndIndices(*(each if keepdim else manipulation.squeeze(each, dim) for each in pair))

    method.__name__ = name
    method.__doc__ = f"""The {name}imum of all elements, or of each pair with another tensor.

    With `dim`, it gives the values along that axis and their indices. With `axis=`, or `keepdims=` and no `dim=`,
    only the values.
    """
    return method


def _dispersion(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = function.__name__

    def method(
        x: Tensor, dim: Axes = None, unbiased: bool | None = None, keepdim: bool = False, /, **options: Any
    ) -> Tensor:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        corrections = [unbiased, *(options.pop(word, None) for word in ("correction", "ddof", "unbiased"))]
        if len(stated := [each for each in corrections if each is not None]) > 1:
            raise DTypeError(f"{name}: correction, ddof and unbiased say the same thing; give one of them")
        default, dtype = not options or "dim" in options or "keepdim" in options, options.pop("dtype", None)
        axis, keepdims = axis_or_dim(name, options.pop("axis", None), dim, None), options.pop("keepdims", keepdim)
        axis, keepdims = respelled(name, axis, keepdims, cast(Spellings, options))
        x = x if dtype is None else x.astype(dtype, copy=False)
        return function(x, axis, correction=stated[0] if stated else default, keepdims=keepdims)

    method.__name__ = name
    method.__doc__ = f"""`pelton.{name}`, whose `correction`, `ddof` or `unbiased` is 1 by default, as in PyTorch.

    With `axis=` or `keepdims=`, and neither `dim=` nor `keepdim=`, it is 0 as in NumPy.
    """
    return method


def _numpys(call: str, remedy: str) -> DTypeError:
    return DTypeError(f"x.{call} is PyTorch's, and takes dim=; for NumPy's meaning use {remedy}")


class SharedNames:
    var = _dispersion(reductions.var)
    std = _dispersion(reductions.std)
    max, min = _extreme("max"), _extreme("min")

    @property
    def size(self: Tensor) -> _Count:
        """The number of elements. `x.size()` is the shape, and `x.size(0)` its first entry."""
        shape = self.shape
        count: Any = math.prod(shape)
        size = _OpenCount(count._expression) if isinstance(count, TracedInt) else _Count(count)
        size._shape = shape
        return cast(_Count, size)

    def transpose(self: Tensor, *axes: Ints | None, **dims: int) -> Tensor:
        """A view with two axes exchanged. Otherwise as in NumPy: with the axes reversed, or in the given order."""
        given = [each for each in axes if each is not None] + [
            dims.pop(name) for name in ("dim0", "dim1") if name in dims
        ]
        if len(given) == 2 and not dims:
            return self.swapaxes(*cast(list[int], given)) if self.ndim else self[None].transpose(*given)[0]
        return _core.permute_dims(self, spread("transpose", given), **dims) if given or dims else self.T

    def squeeze(self: Tensor, *dims: Axes, dim: Axes = None, axis: Axes = None) -> Tensor:
        """A view without the axes of size 1, or without those among `dim`. With `axis=`, a longer one is an error."""
        dim = axis_or_dim("squeeze", dims[0] if len(dims) == 1 else cast(Axes, dims or None), dim, None)
        axis = axis_or_dim("squeeze", axis, dim, None)
        if dim is not None:
            shape = self.shape
            axis = [each for each in axis_indices("squeeze", dim, len(shape) or 1) if shape and shape[each] == 1]
        return manipulation.squeeze(self, axis)

    def repeat(self: Tensor, *counts: Any, repeats: Any = None, **axis: int | None) -> Tensor:
        """Repeats the whole, so many times along each axis. With `axis=`, each element, as `pelton.repeat`."""
        counts = counts if repeats is None else (*counts, repeats)
        if len(counts) == 1 and list(axis) == ["axis"]:
            return manipulation.repeat(self, counts[0], axis["axis"])
        if len(counts := spread("repeat", counts)) < self.ndim or axis:
            raise InvalidValueError(f"repeat: needs a count for each axis of shape {self.shape}, or one and axis=")
        return manipulation.tile(self, counts)

    def split(self: Tensor, split_size: Ints, dim: int = 0, *, axis: None = None) -> tuple[Tensor, ...]:
        """Views of parts of one size, of which the last may be smaller, or of the listed sizes, as in PyTorch."""
        if axis is not None:
            raise _numpys("split", "pelton.split")
        length, sizes = self.shape[axis_index("split", dim, self.ndim)], integers("split", split_size)
        if isinstance(split_size, Sequence):
            if sum(sizes) == length and all(size >= 0 for size in sizes):
                return tuple(manipulation.split(self, list(accumulate(sizes[:-1])), dim))
        elif sizes[0] > 0 or sizes[0] == length:
            count = -(-length // sizes[0]) if sizes[0] else 1
            manipulation.check_part_count("split", count)
            return tuple(manipulation.split(self, [part * sizes[0] for part in range(1, count)], dim))
        raise InvalidValueError(f"split: cannot cut axis {dim} of shape {self.shape} into parts of size {split_size}")

    @taking_scalars
    def sort(
        self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None, axis: None = None
    ) -> ValuesAndIndices:
        """The values in order along an axis, and their indices. It is always stable."""
        if axis is not None:
            raise _numpys("sort", "pelton.sort")
        indices = _core.argsort(self, dim, descending)
        return ValuesAndIndices(_core.take_along_axis(self, indices, dim), indices)

    def nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
        """The coordinates of the elements that are not zero: a row for each element, or a tensor for each axis."""
        coordinates = searching.nonzero(self if self.ndim else self[None])
        return coordinates if as_tuple else manipulation.stack(coordinates, 1)[:, : self.ndim]
