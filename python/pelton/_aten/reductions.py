"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pelton import _core, linalg
from pelton._array import dtypes, elementwise, reductions, searching
from pelton._array.arguments import Axes, all_if_empty, along, axis_index, axis_indices, taking_scalars
from pelton._array.creation import as_tensor
from pelton._array.dtypes import cast
from pelton._array.searching import ValuesAndIndices
from pelton._aten.pointwise import ranked
from pelton._aten.shapes import positions_along
from pelton._aten.table import TABLE, aten, named
from pelton._core import DType, Tensor, ops
from pelton._tracing.numbers import known


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def _total_dtype(x: Tensor, dtype: DType | None) -> DType | None:
    """Integers add up in int64, also the unsigned ones."""
    return dtype or (None if x.dtype.is_floating_point else dtypes.int64)


def _total(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def total(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        return function(input, all_if_empty(dim), dtype=_total_dtype(input, dtype), keepdims=keepdim)

    total.__doc__ = function.__doc__
    return taking_scalars(total)


def _plain(function: Callable[..., Tensor], empty_is_all: bool = True) -> Callable[..., Tensor]:
    def reduction(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return function(input, all_if_empty(dim) if empty_is_all else dim, keepdims=keepdim)

    reduction.__doc__ = function.__doc__
    return taking_scalars(reduction)


def _extreme(method: Callable[..., Any], pairwise: Callable[..., Tensor]) -> Callable[..., Any]:
    def extreme(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        """The extreme of all elements; with `dim`, the values along it and their indices; or that of each pair."""
        if other is not None or isinstance(dim, Tensor):
            return pairwise(*ranked(input, dim if other is None else other))
        return method(input, dim, keepdim)

    return extreme


def _dispersion(function: Callable[..., Tensor], with_mean: bool) -> Callable[..., Any]:
    def dispersion(
        input: Tensor,
        dim: Axes = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        axes, correction = (
            axis_indices(function.__name__, all_if_empty(dim), input.ndim),
            unbiased is not False if correction is None else correction,
        )
        if known(lambda: math.prod(input.shape[axis] for axis in axes) <= correction):
            result = function(input, axes, keepdims=keepdim) / 0.0
        else:
            result = function(input, axes, correction=correction, keepdims=keepdim)
        return (result, reductions.mean(input, axes, keepdims=keepdim)) if with_mean else result

    dispersion.__doc__ = (
        f"`pelton.{function.__name__}` with a correction of 1 by default{', and the mean' * with_mean}."
    )
    return taking_scalars(dispersion)


sum, amax, amin = _total(reductions.sum), _plain(reductions.max), _plain(reductions.min)
TABLE.update(
    sum=sum,
    prod=_total(reductions.prod),
    amax=amax,
    amin=amin,
    any=_plain(reductions.any, empty_is_all=False),
    all=_plain(reductions.all, empty_is_all=False),
    argmax=_plain(searching.argmax),
    argmin=_plain(searching.argmin),
    count_nonzero=_plain(reductions.count_nonzero),
    logsumexp=_plain(reductions.logsumexp),
    max=_extreme(Tensor.max, elementwise.maximum),
    min=_extreme(Tensor.min, elementwise.minimum),
    var=_dispersion(reductions.var, with_mean=False),
    std=_dispersion(reductions.std, with_mean=False),
    var_mean=_dispersion(reductions.var, with_mean=True),
    std_mean=_dispersion(reductions.std, with_mean=True),
)


@aten
@taking_scalars
def mean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean over some axes; by default, over all."""
    return reductions.mean(input, all_if_empty(dim), dtype=dtype, keepdims=keepdim)


@aten
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """`amin` and `amax`."""
    return MinAndMax(amin(input, dim, keepdim), amax(input, dim, keepdim))


@aten
def nansum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`sum` without the NaNs."""
    return sum(input.masked_fill(input != input, 0), dim, keepdim, dtype=dtype)


@aten
def nanmean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`mean` without the NaNs."""
    return nansum(input, dim, keepdim, dtype=dtype) / sum(input == input, dim, keepdim)


@aten
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The norm of order `p` of the difference."""
    return linalg.vector_norm(input - other, ord=p)


@aten
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales down each slice along an axis whose norm of order `p` exceeds `maxnorm`."""
    others = [axis for axis in range(input.ndim) if axis != axis_index("renorm", dim, input.ndim)]
    norms = linalg.vector_norm(input, axis=others, keepdims=True, ord=p)
    return input * _core.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@aten
@taking_scalars
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Running sums along an axis."""
    return reductions.cumulative_sum(input, dim, dtype=_total_dtype(input, dtype))


@aten
@taking_scalars
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Running products along an axis."""
    return reductions.cumulative_prod(input, dim, dtype=_total_dtype(input, dtype))


@aten
@taking_scalars
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow on the way."""
    return ops.running_log_sum_exp(input, dim)


def _running(extreme: Literal["max", "min"]) -> Callable[[Tensor, int], ValuesAndIndices]:
    def running(input: Tensor, dim: int) -> ValuesAndIndices:
        """The running extreme along an axis, and the latest position that has it."""
        is_record = (input == _core.scan(extreme, input.detach(), dim)) | (input != input)
        indices = _core.scan("max", is_record * positions_along(input, dim), dim)
        return ValuesAndIndices(_core.take_along_axis(input, indices, dim), indices)

    return taking_scalars(running)


TABLE.update(cummax=_running("max"), cummin=_running("min"))


@aten
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences of neighbours along an axis, taken `n` times."""
    return reductions.diff(input, n=n, axis=dim, prepend=prepend, append=append) if n else input.clone()


def _trapezoids(y: Tensor, x: Tensor | None, dx: float, dim: int) -> tuple[Tensor, int]:
    """The area between each two neighbours, and the axis that they lie along, counted from the end."""
    axis = axis_index("trapezoid", dim, y.ndim)
    heights, axis = (y[along(axis, slice(1, None))] + y[along(axis, slice(-1))]) / 2, axis - y.ndim
    if x is None:
        return heights * dx, axis
    return heights * reductions.diff(x.reshape(-1, *[1] * (-1 - axis)) if x.ndim == 1 else x, axis=axis), axis


@named("trapezoid", "trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The integral along an axis by the trapezoidal rule, at the points `x` or at steps of `dx`."""
    return reductions.sum(*_trapezoids(y, x, dx, dim))


@aten
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The running `trapezoid`."""
    return reductions.cumulative_sum(*_trapezoids(y, x, dx, dim))


@aten
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows. The columns may have frequencies, and weights for their reliability."""
    rows = dtypes.as_real(input if input.ndim == 2 else input.reshape(1, -1))
    reliability = as_tensor(1) if aweights is None else aweights
    weights = cast(reliability * (1 if fweights is None else fweights), rows.dtype).expand(rows.shape[1])
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdims=True) / total
    freedom = total - correction * cast((weights * reliability).sum(), rows.dtype) / total.clamp(min=1e-30)
    return ((centred * weights) @ centred.T / freedom.clamp(min=0)).squeeze()


@aten
def corrcoef(input: Tensor) -> Tensor:
    """The correlations of the rows."""
    covariances = cov(input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = linalg.diagonal(covariances).sqrt()
    return (covariances / deviations[:, None] / deviations).clamp(-1, 1)
