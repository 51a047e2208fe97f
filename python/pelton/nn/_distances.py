"""Lengths of vectors, and the distances and angles between them."""

import operator
from collections.abc import Sequence

import numpy as np

from pelton._array.arguments import axis_indices
from pelton._array.creation import as_tensor
from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._module import Module

# Tests set this to have small operands worked through in pieces. None leaves the size of a piece to the operation.
_LEAST_PIECE_ELEMENTS: int | None = None


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divides by the p-norm along `dim`, or by `eps` where that is larger."""
    rank = as_tensor(input).ndim
    axes = axis_indices("normalize", dim, max(rank, 1))
    result = ops.normalize(input, p, axes if rank else None, eps)
    return result if out is None else out.copy_(result)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`. A vector counts as at least `eps` long."""
    return ops.cosine_similarity(x1, x2, dim, eps)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last axis."""
    return ops.pairwise_distance(x1, x2, p, eps, keepdim, _LEAST_PIECE_ELEMENTS)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The p-norm of the difference between each row of a matrix and each later row, in a vector."""
    if input.ndim != 2 or not p >= 0:
        raise InvalidValueError(f"pdist: needs a matrix and a p that is not negative, not shape {input.shape} and {p}")
    first, second = np.triu_indices(operator.index(input.shape[0]), 1)
    return pairwise_distance(input[first], input[second], p, 0.0)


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
