"""Norms, products and diagonals. There are no factorizations."""

import math
from typing import Literal

from pelton import _core
from pelton._array.arguments import Axes, Operand, axis_indices, may_be_empty, require_matrices
from pelton._array.creation import as_tensor
from pelton._array.dtypes import as_real, cast, widened
from pelton._array.manipulation import expand_dims, moveaxis, pad
from pelton._array.products import diagonal, matmul, matrix_transpose, outer, tensordot, vecdot
from pelton._core import Tensor, ops
from pelton.errors import InvalidValueError

__all__ = [
    "diagonal", "matmul", "matrix_norm", "matrix_transpose", "norm", "outer", "tensordot", "vecdot", "vector_norm",
]  # fmt: skip

# The matrix norms that are a reduction of the singular values.
_OF_SINGULAR_VALUES: dict[float | str, Literal["max", "min", "sum"]] = {2: "max", -2: "min", "nuc": "sum"}


def vector_norm(x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over some axes; by default, over all. The gradient at zero is zero.

    Order 0 counts the elements that are not zero, and the infinite orders give the largest and smallest magnitude.
    """
    if isinstance(ord, str):
        raise InvalidValueError(f"vector_norm: the order must be a number, not {ord!r}")
    x = as_tensor(x)
    return ops.vector_norm(x, axis_indices("vector_norm", axis, x.ndim), keepdims, ord)


def _matrix_norm(x: Tensor, axes: tuple[int, ...], keepdims: bool, ord: float | str) -> Tensor:
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    x = as_real(x)
    x, dtype = widened(x), x.dtype
    if ord in _OF_SINGULAR_VALUES:
        from pelton._array.singular import singular_values  # `import pelton` does without callbacks.

        values = singular_values(moveaxis(x, axes, (-2, -1)))
        if ord == 2 and may_be_empty(values):
            values = pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])
        norms = _core.reduce(_OF_SINGULAR_VALUES[ord], values, -1, False)
        return cast(expand_dims(norms, axes) if keepdims else norms, dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise InvalidValueError(f"matrix_norm: the order must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    sums = vector_norm(x, axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True, ord=1)
    return cast(vector_norm(sums, axis=axes, keepdims=keepdims, ord=ord * math.inf), dtype)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Over the last two axes: the Frobenius norm, or the extreme sum of magnitudes of a column (±1) or a row (±inf).

    Order ±2 is the extreme singular value, and "nuc" the sum of all. NumPy finds those, in a `host_callback`.
    """
    x = as_tensor(x)
    require_matrices("matrix_norm", x)
    return _matrix_norm(x, (-2, -1), keepdims, ord)


def norm(x: Operand, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """NumPy's `norm`: a vector norm over one axis, a matrix norm over two, and by default the 2-norm of all."""
    x = as_tensor(x)
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = axis_indices("norm", axis, x.ndim)
    if len(axes) == 2:
        return _matrix_norm(x, axes, keepdims, ord)
    if len(axes) != 1 or isinstance(ord, str):
        raise InvalidValueError(f"norm: order {ord!r} has no meaning over axes {axes} of shape {x.shape}")
    return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
