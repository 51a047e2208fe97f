"""Views and rearrangements of one tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from pelton import _core
from pelton._array import manipulation, products
from pelton._array.arguments import Ints, along, axis_index, spread, taking_scalars
from pelton._array.creation import zeros
from pelton._aten.table import TABLE, aten, named
from pelton._core import Tensor
from pelton.errors import InvalidValueError, OutOfRangeError

TABLE.update(
    moveaxis=manipulation.moveaxis,
    broadcast_shapes=manipulation.broadcast_shapes,
    flip=taking_scalars(Tensor.flip),
    adjoint=products.matrix_transpose,
)


def positions_along(x: Tensor, dim: int) -> Tensor:
    """0, 1, 2 and so on, in a shape that broadcasts along an axis of `x`."""
    axis = axis_index("positions", dim, x.ndim)
    return _core.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


@aten
def reshape(input: Tensor, shape: Ints) -> Tensor:
    """The same elements in another shape, of which one size may be -1."""
    return input.reshape(shape)


@aten
def broadcast_to(input: Tensor, size: Ints) -> Tensor:
    """The same as `expand`."""
    return input.expand(size)


@aten
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of all the tensors in one shape."""
    return manipulation.broadcast_arrays(*tensors)


@named("transpose", "swapaxes", "swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two axes exchanged."""
    return input.transpose(dim0, dim1)


@aten
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position along an axis, without that axis."""
    return input[along(axis_index("select", dim, input.ndim), index)]


@aten
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` along an axis, `step` apart. Their elements lie along a new last axis. It is no view."""
    if not input.ndim:
        return unfold(input[None], dimension, size, step)[0]
    axis = axis_index("unfold", dimension, input.ndim)
    if not (0 <= size <= input.shape[axis] and step > 0):
        raise InvalidValueError(
            f"unfold: axis {dimension} of {input.shape} has no windows of {size} at steps of {step}"
        )
    starts = _core.arange((input.shape[axis] - size) // step + 1) * step
    return _core.take(input, starts[:, None] + _core.arange(size), axis).movedim(axis + 1, -1)


@aten
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of two axes, which becomes the last axis."""
    return products.diagonal(input.movedim((dim1, dim2), (-2, -1)), offset=offset)


@aten
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices of zeros, with the last axis of `input` as a diagonal."""
    size = input.shape[-1] + abs(offset)
    matrices = zeros((*input.shape[:-1], size, size), input.dtype, device=input.device)
    products.diagonal(matrices, offset=offset).copy_(input)
    return matrices.movedim((-2, -1), (dim1, dim2))


@aten
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix that has a vector as a diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise InvalidValueError(f"diag: needs a vector or a matrix, not shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else products.diagonal(input, offset=diagonal).clone()


@aten
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """`diag` of the flattened tensor."""
    return diag_embed(input.flatten(), offset)


@aten
def fliplr(input: Tensor) -> Tensor:
    """`flip` along axis 1."""
    return input.flip(1)


@aten
def flipud(input: Tensor) -> Tensor:
    """`flip` along axis 0."""
    return input.flip(0)


@aten
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turns `k` times by a right angle, from the first axis toward the second."""
    if len(dims) != 2 or len({axis_index("rot90", dim, input.ndim) for dim in dims}) != 2:
        raise OutOfRangeError(f"rot90: needs two different axes, not {dims}")
    flipped = input.flip([(), dims[1:], dims, dims[:1]][k % 4])
    return flipped.swapaxes(*dims) if k % 2 else flipped


@aten
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeats each element along an axis. With one argument, each index is repeated as often as that says."""
    if repeats is None:
        input, repeats = _core.arange(len(input)), input
    return input.repeat_interleave(repeats, dim, output_size=output_size)


@aten
def sum_to_size(input: Tensor, *size: Ints) -> Tensor:
    """Sums over the axes along which a tensor of this size would be broadcast."""
    shape = spread("sum_to_size", size)
    if manipulation.broadcast_shapes(shape, input.shape) != input.shape:
        raise InvalidValueError(f"sum_to_size: {shape} does not broadcast to {input.shape}")
    padded = (1,) * (input.ndim - len(shape)) + shape
    return input.sum([axis for axis, size in enumerate(padded) if size == 1], keepdims=True).reshape(shape)


def _at_least(indices: Sequence[Any]) -> Callable[..., Any]:
    """`indices` has the index that gives a tensor its new axes, for each rank that is too small."""

    def at_least(*tensors: Any) -> Any:
        """Each tensor, as a view with more axes of size 1 if it has too few."""
        if len(tensors) == 1 and isinstance(x := tensors[0], Tensor):
            return x[indices[x.ndim]] if x.ndim < len(indices) else x
        return tuple(map(at_least, tensors[0] if len(tensors) == 1 else tensors))

    return at_least


atleast_1d = named("atleast_1d")(_at_least([None]))
atleast_2d = named("atleast_2d")(_at_least([(None, None), None]))
atleast_3d = named("atleast_3d")(_at_least([(None, None, None), (None, ..., None), (..., None)]))
