"""Lengths of vectors, and the distances and angles between them."""

import math
from collections.abc import Callable, Sequence

from pelton import _core
from pelton._array.arguments import axis_index
from pelton._array.creation import as_tensor
from pelton._array.manipulation import broadcast_shapes
from pelton._array.products import vecdot
from pelton._core import Tensor
from pelton._transforms import checkpoint
from pelton.nn._arguments import half_dtype_of, in_dtype_of, narrowed, widened
from pelton.nn._module import Module

# Smaller pieces would cost more in calls than they save in memory.
_LEAST_PIECE_ELEMENTS = 1 << 20


def norm(x: Tensor, p: float, axes: int | Sequence[int] | None, keepdims: bool) -> Tensor:
    """The p-norm, in at least float32. Its gradient at zero is zero."""
    x = widened(x)
    if math.isinf(p):
        return _core.reduce("max" if p > 0 else "min", abs(x), axes, keepdims)
    if p == 0:
        return in_dtype_of(_core.reduce("sum", x != 0, axes, keepdims), x)
    total = _core.reduce("sum", x * x if p == 2 else abs(x) ** p, axes, keepdims)
    zero = total == 0
    return _core.where(zero, 0, _core.where(zero, 1, total) ** (1 / p))


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along `dim`, or by `eps` where that is larger."""
    x = widened(input)
    return in_dtype_of(x / norm(x, p, dim, True).clamp(min=eps), input)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`. A vector counts as at least `eps` long."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    shape = broadcast_shapes(x1.shape, x2.shape)
    axis = axis_index("cosine_similarity", dim, max(len(shape), 1)) - max(len(shape), 1)

    def direction(x: Tensor) -> Tensor:
        """Broadcast along the axis alone, since the others may pair each vector with each."""
        along_axis = (*shape[axis:][:1], *(1,) * (-axis - 1)) or (1,)
        return normalize(_core.broadcast_to(widened(x), broadcast_shapes(x.shape, along_axis)), 2, axis, eps)

    return narrowed(vecdot(direction(x1), direction(x2), axis=axis), half_dtype_of(x1, x2))


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last axis."""

    def distance(a: Tensor, b: Tensor) -> Tensor:
        return norm(a - b + eps, p, -1, True)

    result = _in_pieces(distance, as_tensor(widened(x1)), as_tensor(widened(x2)))
    return narrowed(result if keepdim else result.reshape(result.shape[:-1]), half_dtype_of(x1, x2))


def _in_pieces(reduction: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Reduces the last axis of two operands. Where they pair each vector with each, it takes a few pairs at a time."""
    if any(type(size) is not int for size in (*a.shape, *b.shape)) or a.shape == b.shape:
        return reduction(a, b)
    shape = broadcast_shapes(a.shape, b.shape)
    budget = max(a.size + b.size + math.prod(shape[:-1]), _LEAST_PIECE_ELEMENTS)
    if math.prod(shape) <= budget:
        return reduction(a, b)
    axis = max(range(-len(shape), -1), key=shape.__getitem__)
    step = max(shape[axis] * budget // math.prod(shape), 1)

    def piece(x: Tensor, start: int) -> Tensor:
        is_broadcast = x.ndim < -axis or x.shape[axis] == 1
        return x if is_broadcast else x[(..., slice(start, start + step), *[slice(None)] * (-axis - 1))]

    pieces = [checkpoint(reduction, piece(a, at), piece(b, at)) for at in range(0, shape[axis], step)]
    return _core.concat(pieces, len(shape) + axis)


class CosineSimilarity(Module):
    """`functional.cosine_similarity` as a layer."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """`functional.pairwise_distance` as a layer."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
