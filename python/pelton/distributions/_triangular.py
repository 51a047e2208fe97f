"""Cholesky's factorization and triangular systems, for batches of small matrices. Each step does one column."""

from pelton import _core
from pelton._array.creation import eye
from pelton._array.elementwise import sqrt
from pelton._array.products import diagonal
from pelton._core import Tensor, ops


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor. Unless the matrix is positive definite, its diagonal is not all positive."""
    # Reading both halves makes the gradient symmetric.
    rest, columns = (matrix + matrix.mT) / 2, []
    for done in range(matrix.shape[-1]):
        column = rest[..., :1] / sqrt(rest[..., :1, :1])
        below = column[..., 1:, :]
        rest = rest[..., 1:, 1:] - below * below.mT
        columns.append(ops.pad(column, [(0, 0)] * (matrix.ndim - 2) + [(done, 0), (0, 0)], "constant", 0))
    return _core.concat(columns, -1)


def has_positive_diagonal(matrix: Tensor) -> Tensor:
    return _core.reduce("min", diagonal(matrix) > 0, -1, False)


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    """The `x` for which `lower @ x == right`. The batches broadcast, and the upper half of `lower` is not read."""
    rows = []
    for done in range(lower.shape[-1]):
        column = lower[..., done:, done : done + 1]
        rows.append(right[..., :1, :] / column[..., :1, :])
        right = right[..., 1:, :] - column[..., 1:, :] * rows[-1]
    return _core.concat(rows, -2)


def invert_lower(lower: Tensor) -> Tensor:
    return solve_lower(lower, eye(lower.shape[-1], dtype=lower.dtype, device=lower.device))
