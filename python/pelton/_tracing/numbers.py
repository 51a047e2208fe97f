"""The numbers that a trace keeps open: dynamic sizes, the settings of optimizers, and numbers that keep changing.

An open number is symbolic: its value is not built into the trace. Arithmetic and tensor operations keep it open. When
Python compares or converts one, it gets the present answer, and the trace is used only while that answer holds.
"""

import dis
import math
import numbers
import operator
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import DType, Tensor
from pelton._tracing import session
from pelton._utils import pytree
from pelton.errors import ExecutionError

_FLOAT64, _INT64 = _core.DTYPES["float64"], _core.DTYPES["int64"]
_Operation = Callable[[Any, Any], Any]
# A call works out each use of a number anew, so a long calculation costs more than a guard on its result.
_MOST_STEPS = 500
# NumPy's functions that schedules use, and that are not ufuncs.
_OF_ONE_NUMBER = (np.clip, np.interp, np.round)
_BINARY_OPERATOR = dis.opmap["BINARY_OP"]


class TracedInt:
    """A size that depends on dynamic dimensions, dynamic integers or data."""

    __slots__ = ("_expression",)
    # NumPy's scalars give way to the reflected operators.
    __array_ufunc__: Any = None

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


class _HostNumber:
    """A number that Python works out before each call. It passes for the type of its value."""

    __slots__ = ()
    value: Callable[[], Any]
    _source: str
    _kind: type
    _steps: int
    # Computes the number in the graph. Only a float that depends on sizes has this.
    _build: Callable[[], Tensor] | None = None

    def as_tensor(self, dtype: DType) -> Tensor:
        if self._build is not None:
            return _core.astype(self._build(), dtype)
        value = self.value
        return session.computed(lambda: [value()], lambda values: _core.full((), values[0], dtype))

    def _map(self, function: Callable[[Any], Any]) -> Any:
        if (build := self._build) is None:
            return lift(function, self)
        return TracedFloat(lambda: function(self.value()), self._source, lambda: function(build()))

    def __neg__(self) -> Any:
        return self._map(operator.neg)

    def __abs__(self) -> Any:
        return self._map(abs)

    def _read(self, convert: Callable[[Any], Any] = lambda value: value) -> Any:
        value = self.value

        def question() -> Any:
            return convert(value())

        answer, tracing = question(), session.active()
        if tracing is not None:
            tracing.guards.append((question, answer, self._source))
        return answer

    def _read_for_text(self, convert: Callable[[Any], Any], is_formatted: bool = False) -> Any:
        """A message is written only while tracing, so a number that goes into one needs no guard."""
        caller, tracing = sys._getframe(1), session.active()
        while caller.f_back is not None and caller.f_globals is globals():
            caller = caller.f_back
        # `"%d" % number` asks for an int.
        is_formatted |= caller.f_code.co_code[caller.f_lasti] == _BINARY_OPERATOR
        if tracing is not None and (tracing.is_reporting if is_formatted else tracing.is_side_effect)(caller):
            return convert(self.value())
        return self._read(convert)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        if callable(member := getattr(self._kind, name)):
            return partial(lift, member, self)
        return lift(operator.attrgetter(name), self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._read(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(is_number, operands)):
            # A NumPy scalar's operators arrive here too, and must leave open what depends on sizes.
            is_operator = ufunc in _OPERATORS and not is_host_number(self)
            return _apply(_OPERATORS[ufunc], *operands) if is_operator else lift(ufunc, *operands)
        return getattr(ufunc, method)(*map(fixed, operands), **options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function in _OF_ONE_NUMBER and operands and operands[0] is self and is_host_number(self):
            others, options = deepcopy(pytree.map_leaves(fixed, (operands[1:], options)))
            if function is np.interp or all(each is None or is_number(each) for each in (*others, *options.values())):
                return lift(lambda number: function(number, *others, **options), self)
        operands, options = pytree.map_leaves(fixed, (operands, options))
        return function(*operands, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._kind, (self._read(),)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __pos__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<{self._source}>"

    def __format__(self, spec: str) -> str:
        return str(self._read_for_text(lambda value: format(value, spec), is_formatted=True))

    def __str__(self) -> str:
        return format(self)

    def __float__(self) -> float:
        return float(self._read_for_text(float))

    def __int__(self) -> int:
        return int(self._read_for_text(int))

    __trunc__ = __int__

    def __index__(self) -> int:
        return int(self._read_for_text(operator.index))

    def __bool__(self) -> bool:
        return bool(self._read(bool))

    def __hash__(self) -> int:
        return hash(self._read())

    def __floor__(self) -> int:
        return int(self._read(math.floor))

    def __ceil__(self) -> int:
        return int(self._read(math.ceil))

    def __round__(self, digits: int | None = None) -> Any:
        return lift(round, self, digits)

    __divmod__ = TracedInt.__divmod__


class TracedFloat(_HostNumber):
    """A float that Python works out before each call or, if it depends on sizes, that `build` puts into the graph."""

    __slots__ = ("_build", "_kind", "_source", "_steps", "value")

    def __init__(
        self,
        value: Callable[[], Any],
        source: str,
        build: Callable[[], Tensor] | None = None,
        kind: type = float,
        steps: int = 1,
    ) -> None:
        self.value, self._source, self._build, self._kind, self._steps = value, source, build, kind, steps


class HostInt(_HostNumber, TracedInt):
    """An int that keeps changing, such as a count of steps. Using it as a size or with integer tensors fixes it."""

    __slots__ = ("_kind", "_source", "_steps", "value")

    def __init__(self, value: Callable[[], Any], source: str, kind: type, steps: int = 1) -> None:
        self.value, self._source, self._kind, self._steps = value, source, kind, steps

    @property
    def _expression(self) -> int:  # type: ignore[override]
        return int(self)

    def as_float(self) -> TracedFloat:
        return TracedFloat(self.value, self._source, steps=self._steps)

    def __invert__(self) -> Any:
        return lift(operator.invert, self)


OPEN_TYPES = (TracedInt, TracedFloat)


def is_number(value: Any) -> bool:
    """Whether it is a real number, plain or open."""
    return isinstance(value, numbers.Real)


def is_open(number: object) -> bool:
    return isinstance(number, OPEN_TYPES)


def is_host_number(number: object) -> bool:
    """Whether it is open, and depends on no size."""
    return type(number) is HostInt or (type(number) is TracedFloat and number._build is None)


def variable(holder: Any, source: str) -> Any:
    """The stand-in for a number that each call finds in `holder.value`, always of one type."""
    return _host_number(lambda: holder.value, source, type(holder.value), 1)


def for_this_trace(number: Any, source: str, fault: str) -> Any:
    """The stand-in for a number that no call can work out again. Any use but in a message makes the trace fail."""
    tracing = session.active()
    assert tracing is not None

    def value() -> Any:
        if session.active() is not tracing:
            raise tracing.refuse(f"{source} {fault}")
        return number

    return _host_number(value, source, type(number), 1)


def _host_number(value: Callable[[], Any], source: str, kind: type, steps: int) -> Any:
    if issubclass(kind, numbers.Integral):
        return HostInt(value, source, kind, steps)
    return TracedFloat(value, source, None, kind, steps)


def lift(function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
    """Calls a pure function of numbers. A number that it returns stays open, and any other answer becomes a guard."""
    opened = [number for number in operands if is_host_number(number)]
    if not opened or options or not all(each is None or is_number(each) for each in operands):
        return function(*map(fixed, operands), **options)
    parts = [evaluator(operand) for operand in operands]

    def value() -> Any:
        return function(*[part() for part in parts])

    steps, kind = 1 + sum(number._steps for number in opened), type(value())
    result = _host_number(value, opened[0]._source, kind, steps)
    if steps > _MOST_STEPS or not (kind in (int, float) or issubclass(kind, np.floating | np.integer)):
        return result._read()
    # The type of a power depends on the signs, and a setting that is an int now may be a float later.
    if function is operator.pow or (kind is int and any(type(number) is TracedFloat for number in opened)):
        result._read(type)
    return result


def evaluator(number: Any) -> Callable[[], Any]:
    """A function that gives the number's value for the call at hand."""
    if is_host_number(number):
        return number.value  # type: ignore[no-any-return]
    constant = fixed(number)
    return lambda: constant


def fixed(number: Any) -> Any:
    """An open number's present value, with a guard that limits the trace to it. Anything else is returned as is."""
    return number._read() if isinstance(number, _HostNumber) else int(number) if is_open(number) else number


# Unlike `max`, `min` and `==`, the next three functions add no guard, so the trace stays valid for every size.


def larger(a: int, b: int) -> int:
    return _core.combine_sizes("maximum", a, b) if is_open(a) or is_open(b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return _core.combine_sizes("minimum", a, b) if is_open(a) or is_open(b) else min(a, b)


def surely_equal(a: int, b: int) -> bool:
    gap = a - b
    return not is_open(gap) and gap == 0


def known(condition: Callable[[], bool]) -> bool:
    """For argument checks. A condition on a data-dependent size counts as false, and is checked at run time instead."""
    try:
        return condition()
    except ExecutionError:
        return False


def present(number: Any) -> Any:
    """A number's value now, without a guard: for the functions of `session.computed`."""
    return number.value() if isinstance(number, _HostNumber) else number


def as_tensor(number: TracedInt | TracedFloat) -> Tensor:
    if type(number) is HostInt and abs(number) < 1 << 53:
        return number.as_tensor(_INT64)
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
_OPERATORS: dict[Any, _Operation] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _apply(operation: _Operation, a: Any, b: Any) -> Any:
    if not (is_number(a) and is_number(b)):
        is_numeric = any(isinstance(each, complex | np.ndarray | np.bool_) for each in (a, b))
        return operation(fixed(a), fixed(b)) if is_numeric else NotImplemented
    if operation not in (*_ON_SIZES, operator.truediv) or all(is_host_number(n) or not is_open(n) for n in (a, b)):
        return lift(operation, a, b)
    is_fraction = operation is operator.truediv or (operation is operator.pow and type(b) is int and b < 0)
    if isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral) and not is_fraction:
        return _ON_SIZES[operation](*(fixed(n) if is_host_number(n) else n for n in (a, b)))
    return _apply_to_floats(operation, *(n.as_float() if isinstance(n, TracedInt) else n for n in (a, b)))


def _apply_to_floats(operation: _Operation, *operands: Any) -> Any:
    """Arithmetic in floats where an operand depends on a size, so that the result is computed in the graph."""
    traced = [number for number in operands if isinstance(number, TracedFloat)]

    def build() -> Any:
        return operation(*(as_tensor(n) if isinstance(n, TracedFloat) else n for n in operands))

    result = TracedFloat(lambda: operation(*map(present, operands)), traced[0]._source, build)
    return bool(result) if operation in _COMPARISONS else result


def _install(operation: _Operation, *classes: type) -> None:
    name = operation.__name__.rstrip("_")
    for cls in classes:
        setattr(cls, f"__{name}__", lambda self, other: _apply(operation, self, other))
        if operation not in _COMPARISONS:
            setattr(cls, f"__r{name}__", lambda self, other: _apply(operation, other, self))


for _operation in (*_ON_SIZES, operator.truediv):
    _install(_operation, TracedInt, _HostNumber)
for _operation in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift):
    _install(_operation, HostInt)
numbers.Integral.register(TracedInt)
numbers.Real.register(TracedFloat)
