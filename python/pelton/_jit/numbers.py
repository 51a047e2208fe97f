"""The numbers that a trace keeps open: dynamic sizes, and the settings of optimizers.

Arithmetic keeps them open, and so does their use in tensor operations. Python can also compare or convert them; it
then gets the present answer, and the trace is used only while that answer holds.
"""

import math
import numbers
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from pelton import _core
from pelton._core import DType, Tensor
from pelton._jit import session
from pelton.errors import ExecutionError

_FLOAT64, _INT64 = _core.DTYPES["float64"], _core.DTYPES["int64"]
_Operation = Callable[[Any, Any], Any]


class TracedInt:
    """A size that depends on dynamic dimensions, dynamic integers or data."""

    __slots__ = ("_expression",)
    # NumPy's scalars give way to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, expression: _core.Expression) -> None:
        self._expression = expression

    def __repr__(self) -> str:
        return repr(self._expression)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __index__(self) -> int:
        return _core.specialize(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not _core.size_holds(self, True)

    def __neg__(self) -> Any:
        return _core.combine_sizes("subtract", 0, self)

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __round__ = __pos__

    def __abs__(self) -> Any:
        return _core.combine_sizes("maximum", self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _apply(operator.floordiv, self, other), _apply(operator.mod, self, other)

    def as_float(self) -> "TracedFloat":
        return TracedFloat(cache(lambda: int(self)), repr(self), lambda: _core.full((), self, _FLOAT64))  # type: ignore[arg-type]


class TracedFloat:
    """A number that Python works out before each call or, if it depends on sizes, that `build` puts into the graph."""

    __slots__ = ("_build", "_source", "value")
    __array_ufunc__ = None

    def __init__(self, value: Callable[[], Any], source: str, build: Callable[[], Tensor] | None = None) -> None:
        self.value, self._source, self._build = value, source, build

    def as_tensor(self, dtype: DType) -> Tensor:
        if self._build is not None:
            return _core.astype(self._build(), dtype)
        return session.computed(lambda: [self.value()], lambda values: _core.full((), values[0], dtype))

    def _read(self, convert: Callable[[Any], Any]) -> Any:
        def question() -> Any:
            return convert(self.value())

        answer, tracing = question(), session.active()
        if tracing is not None:
            tracing.guards.append((question, answer, self._source))
        return answer

    def _map(self, function: Callable[[Any], Any]) -> "TracedFloat":
        build = self._build
        return TracedFloat(lambda: function(self.value()), self._source, build and (lambda: function(build())))

    def __repr__(self) -> str:
        return f"<{self._source}>"

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __float__(self) -> float:
        return float(self._read(float))

    def __int__(self) -> int:
        return int(self._read(int))

    def __index__(self) -> int:
        return int(self._read(operator.index))

    def __bool__(self) -> bool:
        return bool(self._read(bool))

    def __hash__(self) -> int:
        return hash(float(self))

    def __floor__(self) -> int:
        return int(self._read(math.floor))

    def __ceil__(self) -> int:
        return int(self._read(math.ceil))

    def __round__(self, digits: int | None = None) -> Any:
        return self._read(lambda value: round(value, digits))

    def __neg__(self) -> "TracedFloat":
        return self._map(operator.neg)

    def __pos__(self) -> "TracedFloat":
        return self

    def __abs__(self) -> "TracedFloat":
        return self._map(abs)


OPEN_TYPES = (TracedInt, TracedFloat)


def is_number(value: Any) -> bool:
    """Open ones count, too."""
    return isinstance(value, numbers.Real)


def is_open(number: object) -> bool:
    return isinstance(number, OPEN_TYPES)


# Unlike the built-ins and the comparisons, these three leave the trace good for every size.


def larger(a: int, b: int) -> int:
    return _core.combine_sizes("maximum", a, b) if is_open(a) or is_open(b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return _core.combine_sizes("minimum", a, b) if is_open(a) or is_open(b) else min(a, b)


def surely_equal(a: int, b: int) -> bool:
    gap = a - b
    return not is_open(gap) and gap == 0


def known(condition: Callable[[], bool]) -> bool:
    """For checks. A condition on a size that depends on data is false here, and left to the shape rules of the run."""
    try:
        return condition()
    except ExecutionError:
        return False


def present(number: Any) -> Any:
    """A setting's value now, without a guard: for the functions of `session.computed`."""
    return number.value() if isinstance(number, TracedFloat) else number


def as_tensor(number: TracedInt | TracedFloat) -> Tensor:
    return number.as_tensor(_FLOAT64) if isinstance(number, TracedFloat) else _core.full((), number, _INT64)  # type: ignore[arg-type]


_ON_SIZES: dict[_Operation, _Operation] = {
    operator.add: lambda a, b: _core.combine_sizes("add", a, b),
    operator.sub: lambda a, b: _core.combine_sizes("subtract", a, b),
    operator.mul: lambda a, b: _core.combine_sizes("multiply", a, b),
    operator.floordiv: lambda a, b: _core.combine_sizes("floor_divide", a, b),
    operator.mod: lambda a, b: a - a // b * b,
    operator.pow: lambda a, b: math.prod([a] * b) if type(b) is int and b < 8 else int(a) ** int(b),
    operator.eq: lambda a, b: _core.size_holds(a - b, True),
    operator.ne: lambda a, b: not _core.size_holds(a - b, True),
    operator.lt: lambda a, b: _core.size_holds(b - a - 1, False),
    operator.le: lambda a, b: _core.size_holds(b - a, False),
    operator.gt: lambda a, b: _core.size_holds(a - b - 1, False),
    operator.ge: lambda a, b: _core.size_holds(a - b, False),
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _apply(operation: _Operation, a: Any, b: Any) -> Any:
    if not (is_number(a) and is_number(b)):
        return NotImplemented
    is_fraction = operation is operator.truediv or (operation is operator.pow and type(b) is int and b < 0)
    if isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral) and not is_fraction:
        return _ON_SIZES[operation](a, b)
    return _apply_to_floats(operation, *(n.as_float() if isinstance(n, TracedInt) else n for n in (a, b)))


def _apply_to_floats(operation: _Operation, *operands: Any) -> Any:
    traced = [number for number in operands if isinstance(number, TracedFloat)]

    def build() -> Any:
        return operation(*(as_tensor(n) if isinstance(n, TracedFloat) else n for n in operands))

    in_graph = any(number._build for number in traced)
    result = TracedFloat(lambda: operation(*map(present, operands)), traced[0]._source, build if in_graph else None)
    return bool(result) if operation in _COMPARISONS else result


def _install(operation: _Operation) -> None:
    for cls in (TracedInt, TracedFloat):
        setattr(cls, f"__{operation.__name__}__", lambda self, other: _apply(operation, self, other))
        if operation not in _COMPARISONS:
            setattr(cls, f"__r{operation.__name__}__", lambda self, other: _apply(operation, other, self))


for _operation in (*_ON_SIZES, operator.truediv):
    _install(_operation)
numbers.Integral.register(TracedInt)
numbers.Real.register(TracedFloat)
