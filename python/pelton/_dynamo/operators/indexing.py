"""Reading and writing at indices that are data. Only `x[indices]` counts negative ones from the end."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pelton as pt
from pelton import Tensor, _core
from pelton._dynamo.operators.shapes import with_part
from pelton._dynamo.operators.table import aten, linear_gradient, lowers, with_an_axis
from pelton._tracing.numbers import surely_equal
from pelton.errors import UnsupportedError


@lowers(aten.index_select)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    selected = with_an_axis(x).index_select(dim, index)
    return selected if x.ndim else selected.reshape(())


@lowers(aten.embedding)
def _embedding(weight: Tensor, indices: Tensor, *_for_the_gradient: Any) -> Tensor:
    return _core.ops.embedding(weight, indices, None, False)


@lowers(aten.embedding_dense_backward)
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    options = padding if padding >= 0 else None, by_frequency
    return linear_gradient(lambda weight: _core.ops.embedding(weight, indices, *options), (rows, grad.shape[-1]), grad)


def _reach(index: Tensor, dim: int | None = None) -> tuple[slice, ...]:
    """The corner of a tensor that an index of its rank covers, with all of the axis `dim`."""
    whole = None if dim is None else dim % index.ndim
    return tuple(slice(None if axis == whole else size) for axis, size in enumerate(index.shape))


@lowers(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, places = with_an_axis(x), with_an_axis(index)
    places = _core.check_indices(places, x.shape[dim])
    return _core.take_along_axis(x[_reach(places, dim)], places, dim).reshape(index.shape)


@lowers(aten.scatter.src, aten.scatter.value)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, add: bool = False) -> Tensor:
    target, index = with_an_axis(x), with_an_axis(index)
    index, corner = _core.check_indices(index, target.shape[dim]), _reach(index, dim)
    values = with_an_axis(source)[_reach(index)] if isinstance(source, Tensor) else pt.full((), source, x.dtype)
    part = _core.put_along_axis(target[corner], index, values, dim, add)
    is_whole = all(map(surely_equal, part.shape, target.shape))
    return (part if is_whole else with_part(target, corner, part)).reshape(x.shape)


_scatter_add = lowers(aten.scatter_add)(partial(_scatter, add=True))


@lowers(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "mean"):
        raise UnsupportedError(f"the reduction {reduce!r}")
    total = _scatter_add(x if include_self else _scatter(x, dim, index, 0), dim, index, source)
    if reduce == "sum":
        return total
    count = pt.maximum(_scatter_add(pt.full(x.shape, int(include_self)), dim, index, 1), 1)
    return total / count if x.dtype.is_floating_point else total // count


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (pt.bool, pt.uint8) for index in indices):
        raise UnsupportedError("a mask that selects a number of elements which depends on data")
    return tuple(slice(None) if index is None else index for index in indices)


@lowers(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@lowers(aten.index_put.default)
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    *leading, mask = indices
    if mask is not None and mask.dtype is pt.bool and all(index is None for index in leading) and not values.ndim:
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(leading) - mask.ndim))
        return pt.where(mask, x + values if accumulate else values, x)
    key = _key(indices)
    if not accumulate:
        return with_part(x, key, values)
    if not x.dtype.is_floating_point:
        places = _core.arange(math.prod(x.shape)).reshape(x.shape)[key]
        addends = _core.broadcast_to(values, places.shape).reshape(-1)
        return _core.put_along_axis(x.reshape(-1), places.reshape(-1), addends, 0, True).reshape(x.shape)
    return x + linear_gradient(lambda whole: whole[key], x.shape, _core.broadcast_to(values, x[key].shape))


@lowers(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = pt.broadcast_arrays(x, mask)
    # The nth selected element reads at n, and the others read the zero in front.
    places = pt.cumsum(mask.reshape(-1)).reshape(mask.shape) * mask
    values = _core.concat([pt.zeros(1, x.dtype), source.reshape(-1)], 0)
    return pt.where(mask, _core.take(values, places, 0), x)


@lowers(aten.masked_scatter_backward)
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    return linear_gradient(lambda source: _masked_scatter(pt.zeros_like(grad), mask, source), shape, grad)
