"""Joining tensors, and cutting one into parts."""

from collections.abc import Sequence
from itertools import accumulate

from pelton import _core
from pelton._array import creation, manipulation
from pelton._array.arguments import Ints, integer
from pelton._array.dtypes import result_type
from pelton._aten.shapes import atleast_1d, atleast_2d, atleast_3d
from pelton._aten.table import aten, named
from pelton._core import Tensor
from pelton._tracing.numbers import surely_equal
from pelton.errors import InvalidValueError


@named("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis that they have. One of shape `(0,)` goes with any."""
    if any(x.ndim == 1 and surely_equal(x.shape[0], 0) for x in tensors):
        if not (parts := [x for x in tensors if x.shape != (0,)]):
            return _core.concat(tensors, 0)
        return _core.concat(parts, dim).to(result_type(*tensors))
    return _core.concat(tensors, dim)


@aten
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return manipulation.stack(tensors, dim)


@aten
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins vectors end to end, and other tensors along axis 1."""
    return cat(atleast_1d(tensors), int(tensors[0].ndim > 1))


@named("vstack", "row_stack")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 0. A vector is one row."""
    return cat(atleast_2d(tensors))


@aten
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 2."""
    return cat(atleast_3d(tensors), 2)


@aten
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 1. A vector is one column."""
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


@aten
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix of zeros with these matrices along its diagonal."""
    blocks = atleast_2d(tensors)
    edges = [0, *accumulate(block.shape[1] for block in blocks)]
    widths = [((0, 0), (edges[at], edges[-1] - edges[at + 1])) for at in range(len(blocks))]
    return cat([*map(manipulation.pad, blocks, widths)]) if blocks else creation.zeros((1, 0))


@aten
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    """Coordinate grids from coordinate vectors. The default indexing is "ij"."""
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    return creation.meshgrid(*vectors, indexing=indexing or "ij")


@aten
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to choose one element of each vector."""
    return tensors[0] if len(tensors) == 1 else stack([grid.flatten() for grid in meshgrid(*tensors)], 1)


@aten
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector."""
    if r < 1:
        return input[:0]
    choices = cartesian_prod(*[_core.arange(len(input))] * r).reshape(len(input) ** r, r)
    return input[choices[(choices[:, 1:] - choices[:, :-1] >= (not with_replacement)).all(1)]]


@aten
def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of parts of one size, of which the last may be smaller, or of the listed sizes."""
    return tensor.split(split_size_or_sections, dim)


@aten
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of parts of the listed sizes."""
    return input.split(split_sizes, dim)


@aten
def tensor_split(input: Tensor, indices_or_sections: Ints | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of so many parts of nearly equal size, or of the parts between the given positions."""
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if not isinstance(cuts, Sequence):
        if (count := integer("tensor_split", cuts)) < 1:
            raise InvalidValueError(f"tensor_split: cannot make {count} parts")
        manipulation.check_part_count("tensor_split", count)
        size, longer = divmod(input.size(dim), count)
        cuts = [part * size + min(part, longer) for part in range(1, count)]
    return tuple(manipulation.split(input, cuts, dim))


@aten
def hsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`pelton.split` of a vector, or along axis 1."""
    return tuple(manipulation.split(input, indices_or_sections, int(input.ndim > 1)))


@aten
def vsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`pelton.split` along axis 0."""
    return tuple(manipulation.split(input, indices_or_sections, 0))


@aten
def dsplit(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
    """`pelton.split` along axis 2."""
    return tuple(manipulation.split(input, indices_or_sections, 2))
