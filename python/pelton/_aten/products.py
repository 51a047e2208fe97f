"""Products and distances."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pelton import _core, linalg
from pelton._array import products
from pelton._array.arguments import Ints, Number
from pelton._array.dtypes import cast, float64, result_type
from pelton._array.manipulation import broadcast_arrays
from pelton._aten.table import TABLE, aten, named
from pelton._core import Tensor
from pelton._utils.lacking import unsupported
from pelton.errors import InvalidValueError

# Above so many rows, Euclidean distances come from a matrix product, as in PyTorch.
_MOST_ROWS_BY_DIFFERENCES = 25


def _check_ranks(operation: str, *wanted: tuple[Tensor, int]) -> None:
    if any(x.ndim != rank for x, rank in wanted):
        ranks, shapes = [rank for _, rank in wanted], [x.shape for x, _ in wanted]
        raise InvalidValueError(
            f"{operation}: the operands must have {ranks} dimensions, but their shapes are {shapes}"
        )


@named("dot", "vdot")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The product of two vectors."""
    _check_ranks("dot", (input, 1), (tensor, 1))
    return input @ tensor


@aten
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _check_ranks("mv", (input, 2), (vec, 1))
    return input @ vec


@named("outer", "ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of the products of each element of one vector with each of another."""
    _check_ranks("outer", (input, 1), (vec2, 1))
    return products.outer(input, vec2)


@aten
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Contracts the last axes of the two."""
    return products.tensordot(input, other, (-1, -1)) if input.ndim and other.ndim else input * other


def _added(product: Callable[[Tensor, Tensor], Tensor], doc: str) -> Callable[..., Tensor]:
    def added(input: Tensor, left: Tensor, right: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        result = product(left, right)
        result = result if alpha == 1 else result * alpha
        # With a factor of zero, not even a NaN of the input counts.
        return result if beta == 0 else result.add(input.to(result.dtype).expand(result.shape), alpha=beta)

    added.__doc__ = f"`beta * input + alpha * {doc}`."
    return added


TABLE.update(
    addmm=_added(Tensor.mm, "mm(left, right)"),
    addmv=_added(mv, "mv(left, right)"),
    addr=_added(outer, "outer(left, right)"),
    baddbmm=_added(Tensor.bmm, "bmm(left, right)"),
    addbmm=_added(lambda left, right: left.bmm(right).sum(0), "bmm(left, right).sum(0)"),
)


@aten
def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums of products in Einstein's notation. The operands may come as one list."""
    if isinstance(equation, Tensor):
        raise unsupported("einsum with lists of axes in place of an equation")
    return products.einsum(
        equation, *(operands[0] if len(operands) == 1 and isinstance(operands[0], Sequence) else operands)
    )


@aten
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Ints] | Tensor = 2) -> Tensor:
    """Contracts the last `dims` axes of `a` with the first of `b`, or the two lists of axes that are given."""
    return products.tensordot(a, b, dims.tolist() if isinstance(dims, Tensor) else dims)


@aten
def chain_matmul(*matrices: Tensor) -> Tensor:
    """The product of all the matrices."""
    product: Tensor = functools.reduce(operator.matmul, matrices)
    return product


@aten
def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of each square matrix."""
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise InvalidValueError(f"matrix_power: needs square matrices, not shape {input.shape}")
    if n < 0:
        raise unsupported("matrix_power with a negative exponent")
    if n == 0:
        return cast(_core.ops.eye(*input.shape[-2:], 0), input.dtype).expand(input.shape).clone()
    if n == 1:
        return input.clone()
    even = matrix_power(input @ input, n // 2)
    return even @ input if n % 2 else even


@aten
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block for each element of `input`, which is `other` times that element."""
    rank = max(input.ndim, other.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    left = input.reshape([size for block in blocks for size in (block, 1)])
    right = other.reshape([size for each in within for size in (1, each)])
    return (left * right).reshape([*map(operator.mul, blocks, within)])


@aten
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross products along an axis of size 3; by default, the first such."""
    a, b = broadcast_arrays(input, other)
    dim = a.shape.index(3) if dim is None and 3 in a.shape else dim
    if dim is None or not input.size(dim) == other.size(dim) == 3:
        raise InvalidValueError(f"cross: needs an axis of size 3 in the shapes {input.shape} and {other.shape}")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@aten
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    _check_ranks("trace", (input, 2))
    return products.diagonal(input).sum()


@aten
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The distance of order `p` between each row of `x1` and each of `x2`."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise InvalidValueError(f"cdist: no distances of order {p} between the rows of {x1.shape} and {x2.shape}")
    is_large = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_BY_DIFFERENCES
    if p != 2 or not is_large or compute_mode == "donot_use_mm_for_euclid_dist":
        return linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), axis=-1, ord=p)
    # The terms nearly cancel for close rows, so they are taken in float64 where the device surely has that.
    a, b = (cast(x, float64) if x.device.type == "cpu" else x for x in (x1, x2))
    squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    is_zero = squares <= 0
    return cast(squares.masked_fill(is_zero, math.inf).sqrt().masked_fill(is_zero, 0), result_type(x1, x2))
