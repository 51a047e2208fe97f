"""Lengths of vectors, and the distances and angles between them."""

import math
from collections.abc import Sequence

import pelton as pt
from pelton import _core
from pelton._core import Tensor
from pelton.nn._arguments import in_dtype_of, widened
from pelton.nn._module import Module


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
    return in_dtype_of(input / norm(input, p, dim, True).clamp(min=eps), input)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`. A vector counts as at least `eps` long."""
    x1, x2 = pt.broadcast_arrays(x1, x2)
    cosine = _core.reduce("sum", normalize(widened(x1), 2, dim, eps) * normalize(widened(x2), 2, dim, eps), dim, False)
    return in_dtype_of(cosine, x1) if x1.dtype is x2.dtype else cosine


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last axis."""
    difference = x1 - x2 + eps
    return in_dtype_of(norm(difference, p, -1, keepdim), difference)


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
