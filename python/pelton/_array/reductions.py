"""Reductions and running totals. NaN wins every one of them."""

import builtins
from typing import Literal, Unpack

from pelton import _core
from pelton._array.arguments import (
    Axes,
    Operand,
    Spellings,
    along,
    axis_index,
    axis_indices,
    axis_or_dim,
    integer,
    may_be_empty,
    respelled,
)
from pelton._array.creation import as_tensor
from pelton._array.dtypes import as_dtype, cast, widened
from pelton._array.elementwise import isclose, promoted, truth
from pelton._core import DType, Tensor, ops
from pelton._tracing.numbers import is_open
from pelton.errors import DTypeError, InvalidValueError

__all__ = [
    "all", "allclose", "any", "count_nonzero", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "logsumexp",
    "max", "mean", "min", "prod", "softmax", "std", "sum", "var",
]  # fmt: skip


def _reduce_as(
    name: Literal["sum", "prod", "mean"], x: Operand, axis: Axes, dtype: DType | None, keepdims: bool
) -> Tensor:
    if dtype is None:
        return _core.reduce(name, as_tensor(x), axis, keepdims)
    dtype = as_dtype(dtype)
    return cast(_core.reduce(name, cast(as_tensor(x), dtype), axis, keepdims), dtype)


def sum(x: Operand, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes; by default, over all. Bools and integers give 64 bits unless a dtype is named."""
    return _reduce_as("sum", x, axis, dtype, keepdims)


def prod(x: Operand, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The product over some axes; by default, over all. Bools and integers give 64 bits unless a dtype is named."""
    return _reduce_as("prod", x, axis, dtype, keepdims)


def mean(x: Operand, /, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes; by default, over all. Bools and integers give float32."""
    return _reduce_as("mean", x, axis, dtype, keepdims)


def _extreme(name: Literal["max", "min"], x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    if isinstance(axis, Tensor):
        raise DTypeError(f"{name}: the second argument is an axis, not a tensor; to compare two, use {name}imum(x, y)")
    return _core.reduce(name, as_tensor(x), axis, keepdims)


def max(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value over some axes. Ties share the gradient equally."""
    return _extreme("max", x, axis, keepdims)


def min(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value over some axes. Ties share the gradient equally."""
    return _extreme("min", x, axis, keepdims)


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return _core.reduce("sum", truth(x), axis, keepdims)


def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero. False where there are none."""
    x = truth(x)
    return truth(_core.reduce("sum" if may_be_empty(x) else "max", x, axis, keepdims))


def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero. True where there are none."""
    x = truth(x)
    return truth(_core.reduce("prod" if may_be_empty(x) else "min", x, axis, keepdims))


def allclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere. It waits for the answer."""
    return bool(all(isclose(a, b, rtol, atol, equal_nan)).item())


def var(x: Operand, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations from the mean, divided by their number less `correction`.

    It is NaN where that divisor is not positive.
    """
    x = as_tensor(x)
    return ops.variance(x, axis_indices("var", axis, x.ndim), keepdims, correction)


def std(x: Operand, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. The gradient is zero where all values are equal."""
    x = as_tensor(x)
    return ops.standard_deviation(x, axis_indices("std", axis, x.ndim), keepdims, correction)


def logsumexp(x: Operand, /, axis: Axes = None, keepdims: bool = False, **spellings: Unpack[Spellings]) -> Tensor:
    """`log(sum(exp(x)))`, without overflow on the way."""
    axis, keepdims = respelled("logsumexp", axis, keepdims, spellings)
    x = as_tensor(x)
    return ops.log_sum_exp(x, axis_indices("logsumexp", axis, x.ndim), keepdims)


def softmax(x: Operand, /, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along an axis; by default, along the last."""
    return ops.softmax(as_tensor(x), axis_or_dim("softmax", axis, dim, -1), False)


def _scan(name: Literal["sum", "prod"], x: Tensor, axis: int | None, dtype: DType | None, initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        raise InvalidValueError(f"cumulative_{name}: name an axis of shape {x.shape}")
    x = x.reshape(-1) if axis is None else x
    axis = axis_index(f"cumulative_{name}", axis or 0, x.ndim)
    if dtype is None:
        totals = _core.scan(name, x, axis)
    else:
        totals = cast(_core.scan(name, cast(x, as_dtype(dtype)), axis), as_dtype(dtype))
    if not initial:
        return totals
    return _core.ops.pad(totals, [(int(each == axis), 0) for each in range(x.ndim)], "constant", name == "prod")


def cumulative_sum(
    x: Operand, /, axis: int | None = None, *, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Running sums along an axis, after a zero if `include_initial`. Only a vector needs no axis."""
    return _scan("sum", as_tensor(x), axis, dtype, include_initial)


def cumulative_prod(
    x: Operand, /, axis: int | None = None, *, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Running products along an axis, after a one if `include_initial`. Only a vector needs no axis."""
    return _scan("prod", as_tensor(x), axis, dtype, include_initial)


def cumsum(x: Operand, /, axis: int | None = None, *, dtype: DType | None = None, dim: int | None = None) -> Tensor:
    """Running sums along an axis; by default, of the flattened `x`."""
    axis = axis_or_dim("cumsum", axis, dim, None)
    return _scan("sum", as_tensor(x).reshape(-1) if axis is None else as_tensor(x), axis, dtype, False)


def diff(
    x: Operand, /, n: int = 1, axis: int = -1, *, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """The differences of neighbours along an axis, taken `n` times. For bools, whether they differ."""
    x = as_tensor(x)
    axis = axis_index("diff", axis, x.ndim)
    if integer("diff", n) < 0:
        raise InvalidValueError(f"diff: the order {n} must not be negative")
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [promoted(part, x)[0] for part in (prepend, x, append) if part is not None]
    if len(parts) > 1 or n == 0:
        x = _core.concat([part if part.ndim else _core.broadcast_to(part, edge) for part in parts], axis)
    difference = "not_equal" if x.dtype.name == "bool" else "subtract"
    dtype = x.dtype
    if n > 1:
        x = widened(x)
    for _ in range(n if is_open(x.shape[axis]) else builtins.min(n, x.shape[axis] + 1)):
        x = _core.binary(difference, x[along(axis, slice(1, None))], x[along(axis, slice(-1))])
    return cast(x, dtype)
