"""Norms and products. There are no factorizations."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pelton import linalg
from pelton._array.arguments import Axes, all_if_empty, taking_scalars
from pelton._aten import TABLE, products, shapes
from pelton._core import DType, Tensor
from pelton._utils.lacking import lacking
from pelton.torch._functions import public


@taking_scalars
def vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of an order over some axes; by default, over all."""
    return linalg.vector_norm(x.to(dtype), axis=all_if_empty(dim), keepdims=keepdim, ord=ord)


def matrix_norm(
    A: Tensor, ord: float | str = "fro", dim: Axes = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`pelton.linalg.matrix_norm` over two axes."""
    return linalg.norm(A.to(dtype), ord, dim, keepdim)


def norm(
    A: Tensor, ord: float | str | None = None, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A vector norm over one axis, a matrix norm over two, and by default the 2-norm of all."""
    return linalg.norm(A.to(dtype), ord, dim, keepdim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross products along an axis of size 3."""
    return products.cross(input, other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonal of two axes."""
    return shapes.diagonal(A, offset, dim1, dim2)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Dot products along an axis, while the others broadcast."""
    return linalg.vecdot(x, y, axis=dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of all the matrices, from left to right."""
    return products.chain_matmul(*tensors)


_OWN: dict[str, Callable[..., Tensor]] = {
    function.__name__: function for function in (vector_norm, matrix_norm, norm, cross, diagonal, vecdot, multi_dot)
}
_OWN |= {"matmul": Tensor.matmul, "matrix_power": TABLE["matrix_power"]}
globals().update({name: public(function, name) for name, function in _OWN.items()})

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.linalg")
