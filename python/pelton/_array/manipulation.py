"""Rearranging elements."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pelton import _core
from pelton._array.arguments import Axes, Ints, Operand, along, axis_index, axis_indices, integer, integers
from pelton._array.creation import as_tensor
from pelton._array.dtypes import INTEGERS
from pelton._core import Tensor, ops
from pelton._tracing.numbers import TracedInt, known, surely_equal
from pelton.errors import DTypeError, InvalidValueError

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "concatenate", "expand_dims", "flip", "moveaxis",
    "pad", "permute_dims", "repeat", "reshape", "roll", "split", "squeeze", "stack", "swapaxes", "tile", "unstack",
]  # fmt: skip

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_MOST_PARTS = 1 << 24


def reshape(x: Operand, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1.

    The result is a view wherever NumPy's would be; with `copy=False` always, and with `copy=True` never.
    """
    reshaped = as_tensor(x).reshape(shape) if copy is None else as_tensor(x).view(shape)
    return _core.copy(reshaped) if copy else reshaped


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`."""
    return _core.permute_dims(as_tensor(x), axes)


def swapaxes(x: Operand, /, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    return as_tensor(x).swapaxes(axis1, axis2)


def moveaxis(x: Operand, source: Ints, destination: Ints, /) -> Tensor:
    """A view with some axes moved to new places, and the others in their old order."""
    x = as_tensor(x)
    sources, places = axis_indices("moveaxis", source, x.ndim), axis_indices("moveaxis", destination, x.ndim)
    if len(sources) != len(places):
        raise InvalidValueError(f"moveaxis: {source} and {destination} must name equally many axes")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return _core.permute_dims(x, order)


def expand_dims(x: Operand, /, axis: Ints = 0) -> Tensor:
    """A view with axes of size 1 at the given places of the result."""
    x, places = as_tensor(x), integers("expand_dims", axis)
    shape = list(x.shape)
    for place in sorted(axis_indices("expand_dims", places, x.ndim + len(places))):
        shape.insert(place, 1)
    return x.reshape(shape)


def squeeze(x: Operand, /, axis: Axes = None) -> Tensor:
    """A view without the given axes, which must have size 1; by default, without all of that size."""
    x = as_tensor(x)
    shape, axes = x.shape, axis_indices("squeeze", axis, x.ndim)
    if axis is not None and any(shape[each] != 1 for each in axes):
        raise InvalidValueError(f"squeeze: axis {axis} of shape {shape} does not have size 1")
    return x.reshape([size for each, size in enumerate(shape) if each not in axes or size != 1])


def broadcast_shapes(*shapes: Ints) -> tuple[int, ...]:
    """The shape that an elementwise operation on operands of these shapes gives."""
    result: list[int] = []
    for shape in shapes:
        sizes = integers("broadcast_shapes", shape)
        result[:0] = [1] * (len(sizes) - len(result))
        for axis, size in enumerate(sizes, len(result) - len(sizes)):
            if size >= 0 and surely_equal(size, result[axis]):
                continue
            if size >= 0 and surely_equal(result[axis], 1):
                result[axis] = size
            elif size < 0 or (size != 1 and result[axis] not in (1, size)):
                raise InvalidValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast together")
            elif size != 1:
                result[axis] = size
    return tuple(result)


def broadcast_to(x: Operand, /, shape: Ints) -> Tensor:
    """A view that repeats `x` along new leading axes, and along its axes of size 1."""
    return _core.broadcast_to(as_tensor(x), shape)


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Views of all the arrays in one shape."""
    tensors = [as_tensor(array) for array in arrays]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(_core.broadcast_to(x, shape) for x in tensors)


def _listed(operation: str, arrays: Iterable[Operand]) -> list[Operand]:
    if not hasattr(arrays, "__iter__"):
        raise DTypeError(f"{operation}: takes a list of arrays, not {type(arrays).__name__}")
    return list(arrays)


def concat(arrays: Iterable[Operand], /, axis: int | None = 0) -> Tensor:
    """Joins arrays along an axis that they have. With `axis=None` they are flattened first."""
    parts = _listed("concat", arrays)
    if axis is None:
        return _core.concat([as_tensor(part).reshape(-1) for part in parts], 0)
    return _core.concat(parts, axis)


concatenate = concat


def stack(arrays: Iterable[Operand], /, axis: int = 0) -> Tensor:
    """Joins arrays of one shape along a new axis."""
    parts = [as_tensor(array) for array in _listed("stack", arrays)]
    shapes = [part.shape for part in parts]
    if not shapes or known(lambda: shapes.count(shapes[0]) < len(shapes)):
        distinct = ", ".join(dict.fromkeys(map(str, shapes)))
        raise InvalidValueError(f"stack: needs one or more arrays of the same shape, but the shapes are [{distinct}]")
    axis = axis_index("stack", axis, len(shapes[0]) + 1)
    before, after = shapes[0][:axis], shapes[0][axis:]
    if not after or _core.is_tracing():  # There the reshape also checks sizes that depend on data.
        parts = [part.reshape(*before, 1, *after) for part in parts]
    return _core.concat(parts, axis).reshape(*before, len(parts), *after)


def check_part_count(operation: str, count: int) -> None:
    """A tensor that is empty or broadcast can be cut into more views than any memory holds."""
    if count > _MOST_PARTS:
        raise InvalidValueError(f"{operation}: {count} parts are too many; the limit is {_MOST_PARTS}")


def unstack(x: Operand, /, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis, without that axis."""
    x = as_tensor(x)
    axis = axis_index("unstack", axis, x.ndim)
    check_part_count("unstack", x.shape[axis])
    return tuple([x[along(axis, place)] for place in range(x.shape[axis])])


def split(x: Operand, /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Views of so many equal parts, or of the parts between the given positions, as in NumPy."""
    x = as_tensor(x)
    axis = axis_index("split", axis, x.ndim)
    length, cuts = x.shape[axis], integers("split", indices_or_sections)
    if not isinstance(indices_or_sections, Sequence) and getattr(indices_or_sections, "ndim", 0) == 0:
        (count,) = cuts
        if count <= 0 or length % count:
            raise InvalidValueError(f"split: axis {axis} of shape {x.shape} does not divide into {count} equal parts")
        check_part_count("split", count)
        cuts = tuple(part * (length // count) for part in range(1, count))
    return [x[along(axis, slice(start, stop))] for start, stop in pairwise((0, *cuts, length))]


def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    """A view with the order reversed along the given axes; by default, along all."""
    x = as_tensor(x)
    axes = axis_indices("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def roll(x: Operand, /, shift: Ints, axis: Axes = None) -> Tensor:
    """Shifts elements, and brings those that leave at one end in at the other. By default, in row-major order."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = integers("roll", shift), integers("roll", axis)
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise InvalidValueError(f"roll: the shifts {shift} do not match the axes {axis}")
    for steps, each in zip(shifts, axes, strict=True):
        each = axis_index("roll", each, x.ndim)
        length = x.shape[each]
        are_open = isinstance(length, TracedInt) or isinstance(steps, TracedInt)
        x = ops.roll(x, steps if are_open else steps % max(length, 1), each)
    return x if axes else _core.copy(x)


def tile(x: Operand, repetitions: Ints, /) -> Tensor:
    """Repeats the whole of `x`, so many times along each of the last axes."""
    x, counts = as_tensor(x), integers("tile", repetitions)
    if any(count < 0 for count in counts):
        raise InvalidValueError(f"tile: the repetitions {counts} must not be negative")
    return ops.tile(x, counts)


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Repeats each element along an axis; by default, of the flattened `x`. An array of counts is waited for."""
    x = as_tensor(x).reshape(-1) if axis is None else as_tensor(x)
    axis = axis_index("repeat", axis or 0, x.ndim)
    if not isinstance(repeats, int | np.integer | TracedInt):
        return ops.repeat_by(x, _checked_counts(as_tensor(repeats), x.shape[axis]), axis)
    count = integer("repeat", repeats)
    if count < 0:
        raise InvalidValueError(f"repeat: the count {count} must not be negative")
    return ops.repeat(x, count, axis)


def _checked_counts(counts: Tensor, length: int) -> Tensor:
    if counts.dtype not in INTEGERS:
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype.name}")
    if counts.shape not in ((), (length,), (1,)):
        raise InvalidValueError(f"repeat: counts of shape {counts.shape} do not suit an axis of size {length}")
    return counts


def pad(x: Operand, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Tensor:
    """Extends each axis at both ends, as NumPy does. The modes are constant, edge, reflect, symmetric and wrap.

    `pad_width` and `constant_values` are each one number, one pair (before, after), or a pair for every axis.
    """
    x = as_tensor(x)
    if mode not in _PAD_MODES:
        raise InvalidValueError(f"pad: {mode!r} is not one of the modes {', '.join(_PAD_MODES)}")
    if mode != "constant" and constant_values is not None:
        raise InvalidValueError(f"pad: constant_values has no meaning in mode {mode!r}")
    widths = [(integer("pad", a), integer("pad", b)) for a, b in _pair_per_axis("pad_width", pad_width, x)]
    if any(width < 0 for pair in widths for width in pair):
        raise InvalidValueError(f"pad: the widths {widths} must not be negative; slice to crop")
    if constant_values is None or isinstance(constant_values, int | float) or not widths:
        return _core.ops.pad(x, widths, mode, constant_values or 0)
    for axis, (first, last) in enumerate(_pair_per_axis("constant_values", constant_values, x)):
        for width, value in (((widths[axis][0], 0), first), ((0, widths[axis][1]), last)):
            x = _core.ops.pad(x, [width if each == axis else (0, 0) for each in range(x.ndim)], mode, value)
    return x


def _pair_per_axis(name: str, value: Any, x: Tensor) -> list[list[Any]]:
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.array(value, object), (x.ndim, 2)).tolist()
    except ValueError:
        raise InvalidValueError(f"pad: {name} {value} does not give a pair for each axis of shape {x.shape}") from None
    return pairs
