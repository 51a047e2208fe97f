"""Constants, ranges and random numbers."""

from collections.abc import Sequence
from typing import Any

import pelton as pt
from pelton import DType, Tensor, _core
from pelton._dynamo.operators.table import aten, lowers, prims

lowers(aten.full.default)(pt.full)
lowers(aten.full_like, aten.fill.Scalar)(pt.full_like)
lowers(aten.arange)(pt.arange)


@lowers(aten.scalar_tensor)
def _scalar(value: Any, *, dtype: DType) -> Tensor:
    return pt.full((), value, dtype)


@lowers(aten._efficientzerotensor, aten.empty.memory_format, aten.empty_permuted, aten.empty_strided)
def _empty(shape: Sequence[int], _layout: Any = None, *, dtype: DType) -> Tensor:
    return pt.zeros(shape, dtype)


@lowers(aten.new_empty_strided)
def _new_empty(_x: Tensor, shape: Sequence[int], _strides: Any, *, dtype: DType) -> Tensor:
    return pt.zeros(shape, dtype)


@lowers(prims.iota)
def _iota(length: int, *, start: int, step: int, dtype: DType, requires_grad: bool) -> Tensor:
    return _core.arange(length) * step + start


lowers(aten.rand.default)(_core.uniform)
lowers(aten.randn.default)(_core.normal)
lowers(aten.rand_like.default)(pt.rand_like)
lowers(aten.randn_like.default)(pt.randn_like)
lowers(aten.randint.default, aten.randint.low)(pt.randint)
lowers(aten.randperm.default)(pt.randperm)


@lowers(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float = 0.5) -> Tensor:
    return _core.uniform(x.shape, pt.float32) < p


@lowers(aten.native_dropout, promotion="result")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    factors = pt.ones_like(x) if train is False else _core.ops.dropout(pt.ones_like(x), p)
    return x * factors, factors != 0
