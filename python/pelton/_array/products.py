"""Matrix products and contractions."""

import math
import operator
import re
from collections.abc import Sequence

from pelton import _core
from pelton._array.arguments import Ints, Operand, axis_indices, integer, require_matrices
from pelton._array.creation import as_tensor
from pelton._array.elementwise import promoted
from pelton._array.manipulation import moveaxis
from pelton._core import Tensor
from pelton._messages import type_name
from pelton._tracing.numbers import is_open, larger, smaller, surely_equal
from pelton._tracing.session import in_place_of_view
from pelton.errors import DTypeError, InvalidValueError

__all__ = ["einsum", "matmul", "matrix_transpose", "outer", "tensordot", "vecdot"]


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 @ x2`: products over the last two axes, while the others broadcast."""
    is_sparse = getattr(x1, "is_sparse", False) or getattr(x2, "is_sparse", False)
    return operator.matmul(x1, x2) if is_sparse else _core.matmul(x1, x2)


def einsum(equation: str, /, *operands: Operand) -> Tensor:
    """Sums of products in Einstein's notation, such as `"bij,bjk->bik"`, as in NumPy.

    With one tensor and nothing to sum, as in `"ii->i"`, the result is a view.
    """
    if not isinstance(equation, str):
        raise DTypeError(f"einsum: expected an equation such as 'ij,jk->ik', not {type_name(equation)}")
    if len(operands) == 1 and isinstance(x := operands[0], Tensor) and (view := _einsum_view(equation, x)) is not None:
        return view
    return _core.ops.einsum(equation, operands)


def _einsum_view(equation: str, x: Tensor) -> Tensor | None:
    """None unless the equation only reorders axes and takes diagonals. `_core.ops.einsum` explains a faulty one."""
    given, arrow, wanted = "".join(equation.split()).partition("->")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", side) for side in (given, wanted)):
        return None
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter != "." and given.count(letter) == 1))
    # The axes of the ellipsis get characters that are no subscripts.
    dots = "".join(chr(128 + axis) for axis in range(x.ndim - len(given.replace("...", ""))))
    labels, wanted = given.replace("...", dots), wanted.replace("...", dots)
    if len(labels) != x.ndim or sorted(wanted) != sorted({*labels}):
        return None
    for label in wanted:
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            if not surely_equal(x.shape[first], x.shape[last]):
                return None
            x = diagonal(moveaxis(x, (first, last), (-2, -1)))
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return _core.permute_dims(x, [*map(labels.index, wanted)])


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A view of each matrix: the diagonal that is `offset` above the main one."""
    x, offset = as_tensor(x), integer("diagonal", offset)
    require_matrices("diagonal", x)
    corner = x[..., larger(-offset, 0) :, larger(offset, 0) :]
    (*batch, rows, columns), count = x.shape, smaller(*corner.shape[-2:])
    if any(map(is_open, (rows, columns, offset))):  # The step of a slice cannot stay open.
        return in_place_of_view(corner[..., _core.arange(count), _core.arange(count)], x)
    start = offset if offset >= 0 else -offset * columns
    return x.view(*batch, rows * columns)[..., start : start + count * (columns + 1) : columns + 1]


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view with the last two axes exchanged."""
    x = as_tensor(x)
    require_matrices("matrix_transpose", x)
    return x.swapaxes(-1, -2)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of the products of each element of `x1` with each of `x2`."""
    return as_tensor(x1).reshape(-1)[:, None] * as_tensor(x2).reshape(-1)


def tensordot(x1: Operand, x2: Operand, /, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Contracts the last `axes` axes of `x1` with the first of `x2`, or the two lists of axes that are given."""
    a, b = as_tensor(x1), as_tensor(x2)
    if not isinstance(axes, Sequence):
        count = integer("tensordot", axes)
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise InvalidValueError(f"tensordot: cannot contract {count} axes of shapes {a.shape} and {b.shape}")
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise InvalidValueError(f"tensordot: axes must be a number or two lists of axes, not {axes}")
    of_a, of_b = axis_indices("tensordot", axes[0], a.ndim), axis_indices("tensordot", axes[1], b.ndim)
    inner = [a.shape[axis] for axis in of_a]
    if inner != [b.shape[axis] for axis in of_b]:
        raise InvalidValueError(f"tensordot: axes {of_a} of shape {a.shape} do not match axes {of_b} of {b.shape}")
    a, b = moveaxis(a, of_a, range(-len(inner), 0)), moveaxis(b, of_b, range(len(inner)))
    rows, columns, depth = a.shape[: a.ndim - len(inner)], b.shape[len(inner) :], math.prod(inner)
    return (a.reshape(math.prod(rows), depth) @ b.reshape(depth, math.prod(columns))).reshape(rows + columns)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """Dot products along an axis, while the others broadcast."""
    return _core.ops.vecdot(*promoted(x1, x2), axis)
