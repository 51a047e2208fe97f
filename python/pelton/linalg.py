"""Norms and products. There are no factorizations, and so no norms that need singular values."""

import math

from pelton import _core
from pelton._array.arguments import Axes, Operand, axis_indices, require_matrices
from pelton._array.creation import as_tensor
from pelton._array.dtypes import cast, widened
from pelton._array.products import matmul, matrix_transpose, outer, tensordot, vecdot
from pelton._array.reductions import never_empty, power_flat_at_zero
from pelton._core import Tensor
from pelton.errors import InvalidValueError, UnsupportedError

__all__ = ["matmul", "matrix_norm", "matrix_transpose", "norm", "outer", "tensordot", "vecdot", "vector_norm"]


def vector_norm(x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over some axes; by default, over all. The gradient at zero is zero.

    Order 0 counts the elements that are not zero, and the infinite orders give the largest and smallest magnitude.
    """
    if isinstance(ord, str):
        raise InvalidValueError(f"vector_norm: the order must be a number, not {ord!r}")
    x, dtype = widened(as_tensor(x))
    axes = axis_indices("vector_norm", axis, x.ndim)
    if ord == 2:
        result = power_flat_at_zero(_core.reduce("sum", x * x, axes, keepdims), 0.5)
    elif ord == 0:
        result = _core.reduce("sum", x != 0, axes, keepdims)
    elif ord == 1:
        result = _core.reduce("sum", abs(x), axes, keepdims)
    elif ord == math.inf:
        result = _core.reduce("max", never_empty(abs(x), axes, 0.0), axes, keepdims)
    elif ord == -math.inf:
        result = _core.reduce("min", abs(x), axes, keepdims)
    else:
        result = power_flat_at_zero(_core.reduce("sum", power_flat_at_zero(abs(x), ord), axes, keepdims), 1 / ord)
    return cast(result, dtype)


def _matrix_norm(x: Tensor, axes: tuple[int, ...], keepdims: bool, ord: float | str) -> Tensor:
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise UnsupportedError(f"matrix_norm: order {ord!r} needs singular values, which Pelton does not compute")
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise InvalidValueError(f"matrix_norm: the order must be 'fro', 1, -1, inf or -inf, not {ord!r}")
    x, dtype = widened(x)
    sums = vector_norm(x, axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True, ord=1)
    return cast(vector_norm(sums, axis=axes, keepdims=keepdims, ord=ord * math.inf), dtype)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Over the last two axes: the Frobenius norm, or the extreme sum of magnitudes of a column (±1) or a row (±inf)."""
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
