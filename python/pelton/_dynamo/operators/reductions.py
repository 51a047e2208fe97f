"""Reductions, scans and sorting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import pelton as pt
from pelton import DType, Tensor, _core
from pelton._array.dtypes import widened
from pelton._dynamo.operators.table import aten, converted, lowers, prims, with_an_axis, with_defaults

_Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, dims: _Dims) -> Any:
    """To PyTorch an empty list of axes means all of them, as None does."""
    if dims is None or not x.ndim:
        return None
    return dims if isinstance(dims, int) else tuple(dims) or None


def _reduce(
    function: Callable[..., Tensor], x: Tensor, dims: _Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return function(converted(x, dtype or x.dtype), _axes(x, dims), keepdims=keepdim)


lowers(aten.sum)(partial(_reduce, pt.sum))
lowers(aten.mean)(partial(_reduce, pt.mean))
lowers(aten.prod)(partial(_reduce, pt.prod))
lowers(aten.amax, aten.max.default)(partial(_reduce, pt.max))
lowers(aten.amin, aten.min.default)(partial(_reduce, pt.min))
lowers(aten.argmax)(partial(_reduce, pt.argmax))
lowers(aten.argmin)(partial(_reduce, pt.argmin))
lowers(aten.topk)(with_defaults(pt.topk, aten.topk))


@lowers(aten.any)
def _any(x: Tensor, dims: _Dims = None, keepdim: bool = False) -> Tensor:
    """Unlike the other reductions, `any` takes an empty list to mean no axis."""
    return x != 0 if dims == [] else _reduce(pt.any, x, dims, keepdim)


@lowers(prims.sum)
def _sum_over(x: Tensor, dims: Sequence[int]) -> Tensor:
    return pt.sum(x, tuple(dims))


@lowers(aten.var.correction)
def _variance(x: Tensor, dims: _Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return pt.var(widened(x), _axes(x, dims), correction=1 if correction is None else correction, keepdims=keepdim)


@lowers(aten.var_mean.correction)
def _variance_and_mean(
    x: Tensor, dims: _Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _variance(x, dims, correction=correction, keepdim=keepdim), _reduce(pt.mean, x, dims, keepdim)


def _extreme(find: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    places = find(with_an_axis(x), dim, keepdims=True)
    both = [_core.take_along_axis(with_an_axis(x), places, dim), places]
    return both if keepdim and x.ndim else [pt.squeeze(each, dim) for each in both]


lowers(aten.max.dim)(partial(_extreme, pt.argmax))
lowers(aten.min.dim)(partial(_extreme, pt.argmin))


def _scan(name: Any, x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return _core.scan(name, with_an_axis(converted(x, dtype)), dim).reshape(x.shape)


lowers(aten.cumsum)(partial(_scan, "sum"))
lowers(aten.cumprod)(partial(_scan, "prod"))


@lowers(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    order = _core.argsort(with_an_axis(x), dim, descending)
    return _core.take_along_axis(with_an_axis(x), order, dim).reshape(x.shape), order.reshape(x.shape)


@lowers(aten.bucketize.Tensor)
def _bucketize(x: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _core.searchsorted(boundaries, x, right)
