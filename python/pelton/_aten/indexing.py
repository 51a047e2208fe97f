"""Reading and writing by index or by mask. Those that write give a changed copy."""

from collections.abc import Sequence

from pelton import _core
from pelton._array import dtypes, manipulation, searching
from pelton._array.arguments import Ints, Operand, along, axis_index, integers, taking_scalars
from pelton._array.creation import zeros
from pelton._array.dtypes import cast, int64
from pelton._aten.shapes import diagonal, positions_along
from pelton._aten.table import aten
from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError


def _checked_mask(operation: str, mask: Tensor) -> Tensor:
    if mask.dtype is not dtypes.bool:
        raise DTypeError(f"{operation}: the mask must be bool, not {mask.dtype.name}")
    return mask


@aten
def argwhere(input: Tensor) -> Tensor:
    """A row of coordinates for each element that is not zero."""
    rows: Tensor = input.nonzero()
    return rows


@aten
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at some positions of the flattened tensor."""
    return searching.take(input, index)


@aten
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Picks from each line along an axis by that line's own indices; by default, from the flattened tensor."""
    return take(input, indices.flatten()) if dim is None else _core.take_along_axis(input, indices, dim)


@aten
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where the mask is true. The two broadcast."""
    input, mask = manipulation.broadcast_arrays(input, _checked_mask("masked_select", mask))
    return input.flatten()[mask.flatten()]


@aten
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Puts the elements of `source`, in their order, where the mask is true."""
    input, mask = manipulation.broadcast_arrays(input, _checked_mask("masked_scatter", mask))
    # A filler comes first, for the places that the mask leaves.
    places, supply = mask.flatten().cumsum(0).reshape(mask.shape), manipulation.pad(source.flatten(), (1, 0))
    places = _core.require(places, places <= source.numel(), "masked_scatter: the source has too few elements")
    return _core.where(mask, cast(_core.take(supply, places, 0), input.dtype), input)


def _spread(operation: str, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The index with which `scatter` writes whole slices along an axis."""
    if index.ndim > 1:
        raise InvalidValueError(f"{operation}: the index must be a vector, but its shape is {index.shape}")
    axis = axis_index(operation, dim, x.ndim)
    return index.reshape(index.numel(), *[1] * (x.ndim - 1 - axis)).expand(
        *x.shape[:axis], index.numel(), *x.shape[axis + 1 :]
    )


def _whole_slices(operation: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if (places := _spread(operation, x, dim, index)).shape != source.shape:
        raise InvalidValueError(f"{operation}: the source must have shape {places.shape}, not {source.shape}")
    return places


@aten
@taking_scalars
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Replaces the slices that `index_select` would read."""
    return input.scatter(dim, _whole_slices("index_copy", input, dim, index, source), source)


@aten
@taking_scalars
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` into the slices that `index_select` would read."""
    places = _whole_slices("index_reduce", input, dim, index, source)
    return input.scatter_reduce(dim, places, source, reduce, include_self=include_self)


@aten
@taking_scalars
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Sets the slices that `index_select` would read to one value."""
    is_chosen = zeros(input.size(dim), dtypes.bool, device=input.device)
    is_chosen[index] = True
    return input.masked_fill(is_chosen[positions_along(input, dim)], value)


@aten
def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """Assigns to `input[indices]`, or adds to it, where repeated positions accumulate."""
    key = tuple(slice(None) if index is None else index for index in indices)
    if not accumulate:
        return _assigned(input, key, values)
    places = _core.arange(input.numel()).reshape(input.shape)[key]
    return put(input, places, values.expand(places.shape), accumulate=True)


@aten
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Assigns or adds to the elements that `take` would read."""
    updates = cast(source, input.dtype).reshape(index.numel())
    return _core.put_along_axis(input.flatten(), index.flatten(), updates, 0, accumulate).reshape(input.shape)


def _assigned(x: Tensor, key: object, values: Tensor) -> Tensor:
    result = x.clone()
    result[key] = values
    return result


@aten
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Replaces what `select` would read."""
    return _assigned(input, along(axis_index("select_scatter", dim, input.ndim), index), src)


@aten
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Replaces a slice along an axis."""
    return _assigned(input, along(axis_index("slice_scatter", dim, input.ndim), slice(start, end, step)), src)


@aten
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Replaces what `diagonal` would read."""
    result = input.clone()
    diagonal(result, offset, dim1, dim2).copy_(src)
    return result


@aten
def unravel_index(indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    """For each axis of the shape, the coordinates of these row-major positions."""
    coordinates, rest = [], cast(indices, int64)
    for size in reversed(integers("unravel_index", shape)):
        coordinates.append(rest % size)
        rest = rest // size
    return tuple(reversed(coordinates))
