"""Operators that move elements, and arithmetic on sizes. Layouts are Pelton's to choose, so a clone is nothing."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

import pelton as pt
from pelton import Tensor, _core
from pelton._array.arguments import along
from pelton._dynamo.operators.table import aten, lowers, prims
from pelton._tracing.numbers import larger, smaller, surely_equal

for _name in ("add", "floordiv", "getitem", "mod", "mul", "neg", "pow", "sub", "truediv"):
    lowers(getattr(operator, _name))(getattr(operator, _name))
lowers(torch.sym_float)(lambda size: size * 1.0)
lowers(torch.sym_max)(larger)
lowers(torch.sym_min)(smaller)
lowers(torch.sym_sum)(sum)
lowers(aten.sym_size.int)(lambda x, dim: x.shape[dim])
lowers(aten.sym_numel)(lambda x: math.prod(x.shape))

lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy)(lambda x: x)
lowers(aten.view.default, aten._unsafe_view)(Tensor.reshape)
lowers(aten.permute)(pt.permute_dims)
lowers(aten.unsqueeze)(pt.expand_dims)


@lowers(aten.squeeze.dims)
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A pass has left only the axes that go."""
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dims])


@lowers(aten.expand)
def _expand(x: Tensor, shape: Sequence[int], *, implicit: bool = False) -> Tensor:
    sizes = [x.shape[axis] if surely_equal(size, -1) else size for axis, size in enumerate(shape, -len(shape))]
    return _core.broadcast_to(x, sizes)


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    own = dict(zip(dims, x.shape, strict=True))
    return _core.broadcast_to(x.reshape([own.get(axis, 1) for axis in range(len(shape))]), shape)


@lowers(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _core.broadcast_to(source, target.shape)


def _span(start: int | None, end: int | None, step: int) -> slice:
    """PyTorch writes an open end as the largest integer."""
    return slice(start, None if end is None or surely_equal(end, 2**63 - 1) else end, step)


@lowers(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return x[along(dim % x.ndim, _span(start, end, step))]


@lowers(aten.select.int)
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[along(dim % x.ndim, index)]


def with_part(x: Tensor, key: Any, part: Tensor) -> Tensor:
    changed = Tensor(x)
    changed[key] = part
    return changed


@lowers(aten.slice_scatter)
def _slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return with_part(x, along(dim % x.ndim, _span(start, end, step)), part)


@lowers(aten.select_scatter)
def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return with_part(x, along(dim % x.ndim, index), part)


@lowers(aten.split_with_sizes)
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [_slice(x, dim, start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


@lowers(aten.cat)
def _concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """A tensor of shape (0,) may stand beside those of any shape."""
    kept = [part for part in parts if not (part.ndim == 1 and surely_equal(part.shape[0], 0))]
    return _core.concat(kept, dim) if len(kept) > 1 else (kept or parts)[0]


@lowers(aten.flip)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return pt.flip(x, tuple(dims)) if x.ndim else x


@lowers(aten.constant_pad_nd)
def _pad(x: Tensor, amounts: Sequence[int], value: Any = 0) -> Tensor:
    return pt.nn.functional.pad(x, amounts, value=value)


def _diagonal_places(x: Tensor, offset: int, dims: tuple[int, int]) -> tuple[Tensor, tuple[Any, ...]]:
    """`x` with the two axes last, and the key of their diagonal."""
    x = pt.moveaxis(x, dims, (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = _core.arange(larger(smaller(x.shape[-2] - row, x.shape[-1] - column), 0))
    return x, (..., steps + row, steps + column)


@lowers(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices, key = _diagonal_places(x, offset, (dim1, dim2))
    return matrices[key]


@lowers(aten.diagonal_scatter)
def _diagonal_scatter(x: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices, key = _diagonal_places(x, offset, (dim1, dim2))
    return pt.moveaxis(with_part(matrices, key, part), (-2, -1), (dim1, dim2))


@lowers(aten.unfold)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = _core.arange((x.shape[dim] - size) // step + 1) * step
    return pt.moveaxis(_core.take(x, starts[:, None] + _core.arange(size), dim), dim % x.ndim + 1, -1)
