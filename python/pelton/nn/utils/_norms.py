"""The arithmetic of weight norm and spectral norm, which PyTorch offers both as hooks and as parametrizations."""

from pelton._array.arguments import axis_index
from pelton._array.manipulation import moveaxis
from pelton._array.random import randn
from pelton._core import Tensor
from pelton._state.modes import no_grad
from pelton.errors import InvalidValueError
from pelton.linalg import vector_norm
from pelton.nn._arguments import check_positive
from pelton.nn._distances import normalize
from pelton.nn._module import Module


def lengths(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, both None and -1 stand for the norm of the whole."""
    if dim is None or dim == -1:
        return vector_norm(weight)
    kept = axis_index("weight_norm", dim, weight.ndim)
    others = tuple(axis for axis in range(weight.ndim) if axis != kept)
    return vector_norm(weight, axis=others, keepdims=True) if others else abs(weight)


def with_lengths(direction: Tensor, length: Tensor, dim: int | None) -> Tensor:
    return direction * (length / lengths(direction, dim))


def weight_of(operation: str, module: Module, name: str) -> Tensor:
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise InvalidValueError(f"{operation}: {type(module).__name__} has no tensor {name!r}")
    return weight


class PowerIteration:
    """Estimates a weight's largest singular value from two vectors, which each use in training improves."""

    def __init__(self, module: Module, steps: int, eps: float, dim: int | None) -> None:
        check_positive("spectral_norm", n_power_iterations=steps)
        self.steps, self.eps = steps, eps
        # The outputs of a transposed convolution lie along the second axis of its weight.
        self.dim = int(getattr(module, "transposed", False) is True) if dim is None else dim

    def matrix(self, weight: Tensor) -> Tensor:
        rows = moveaxis(weight, self.dim, 0)
        return rows.reshape(rows.shape[0], -1)

    def unit(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def first_vectors(self, weight: Tensor) -> list[Tensor]:
        return [self.unit(randn(size, dtype=weight.dtype, device=weight.device)) for size in self.matrix(weight).shape]

    @no_grad()
    def improve(self, matrix: Tensor, left: Tensor, right: Tensor, steps: int) -> None:
        for _ in range(steps):
            left.copy_(self.unit(matrix @ right))
            right.copy_(self.unit(left @ matrix))

    def normalized(self, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return weight / (left @ (self.matrix(weight) @ right))
