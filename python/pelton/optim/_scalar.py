"""The numbers of an update rule, which may change from step to step without a new trace."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from pelton._array import elementwise
from pelton._array.dtypes import cast, float64
from pelton._core import Tensor
from pelton._state.devices import CPU, moved

_Operation: TypeAlias = Callable[[Any, Any], Any]


def _lifted(operation: _Operation) -> _Operation:
    """The operation for a `Scalar` and a tensor, which gives a tensor, or for a `Scalar` and any number."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor):
            return operation(a, b.like(a))
        if isinstance(b, Tensor):
            return operation(a.like(b), b)
        return Scalar(operation(*(each.exact if isinstance(each, Scalar) else each for each in (a, b))))

    return apply


def _operators(operation: _Operation) -> tuple[_Operation, _Operation]:
    return _lifted(operation), _lifted(lambda a, b: operation(b, a))


class Scalar:
    """A 0-d tensor that acts as a Python float does: it computes in float64 on the CPU, and yields to any tensor.

    `1 - beta2**step` needs that precision, which not every device has.
    """

    def __init__(self, value: Tensor) -> None:
        self.exact = cast(moved(value, CPU), float64)

    def like(self, x: Tensor) -> Tensor:
        """Its value in the dtype and on the device of `x`."""
        return moved(cast(self.exact, x.dtype), x.device)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __pow__, __rpow__ = _operators(operator.pow)


larger, smaller = _lifted(elementwise.maximum), _lifted(elementwise.minimum)
