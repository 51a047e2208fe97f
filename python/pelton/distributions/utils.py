"""Helpers for writing a distribution."""

from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from pelton import _core
from pelton._array.creation import full
from pelton._array.dtypes import PYTHON_NUMBERS, finfo, get_default_dtype
from pelton._array.elementwise import log, log1p
from pelton._array.manipulation import broadcast_shapes
from pelton._core import Tensor, ops
from pelton._messages import type_name
from pelton._state.modes import enable_grad
from pelton._tracing import session
from pelton._tracing.numbers import is_number
from pelton._utils.caching import cached_property
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]

_T = TypeVar("_T")


class lazy_property(cached_property[_T]):
    """An attribute that is computed on first use. It is put on the tape, even if that use is under `no_grad`."""

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> _T: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        # A traced value must not outlive its trace, nor its branch.
        tracing = session.active() if instance is not None else None
        with enable_grad():
            if tracing is not None and (tracing.open_regions or not tracing.is_new(instance)):
                return self.func(instance)
            return super().__get__(instance, owner)


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors and numbers, as tensors of one shape. A number gets the dtype of the first float tensor."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    shapes = [x.shape for x in tensors]
    is_settled = shapes and not _core.is_tracing() and shapes.count(shapes[0]) == len(shapes)
    shape = shapes[0] if is_settled else broadcast_shapes(*shapes)

    def spread(value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value if is_settled else _core.broadcast_to(value, shape)
        if not isinstance(value, PYTHON_NUMBERS) and not is_number(value):
            raise InvalidValueError(f"a distribution takes tensors and numbers, not {type_name(value)}")
        dtype = next((x.dtype for x in tensors if x.dtype.is_floating_point), get_default_dtype())
        return full(shape, value, dtype, device=tensors[0].device if tensors else None)

    return tuple(map(spread, values))


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid of log-odds if `is_binary`, and else the softmax along the last axis."""
    return ops.sigmoid(logits) if is_binary else ops.softmax(logits, -1, False)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keeps probabilities one machine epsilon away from 0 and 1. Those on a limit keep their gradient."""
    eps = finfo(probs.dtype).eps
    return _core.where(probs < eps, eps, _core.where(probs > 1 - eps, 1 - eps, probs))


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The log-odds if `is_binary`, and else the logarithm, of `clamp_probs(probs)`."""
    probs = clamp_probs(probs)
    return log(probs) - log1p(-probs) if is_binary else log(probs)


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return _core.reduce("sum", value, range(-dim, 0), False) if dim else value


def _standard_normal(shape: tuple[int, ...], dtype: _core.DType, device: _core.Device | None) -> Tensor:
    return _core.normal(shape, dtype, device)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.distributions.utils")
