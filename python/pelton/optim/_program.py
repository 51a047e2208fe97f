"""Runs an update of many tensors as one fused program, also in eager code."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from pelton import _core
from pelton._core import Tensor
from pelton._state.modes import autocast, no_grad

_MOST_TRACES = 16

# It takes the tensors and then the options, may change the tensors in place, and may return new ones.
_Function: TypeAlias = Callable[..., list[Tensor] | None]


class _Trace(NamedTuple):
    arity: int
    options: tuple[Any, ...]
    executable: _core.Executable
    # The bases of tensors that overlap. The executable takes them before the function's own.
    bases: list[Tensor]


class Program:
    """`jit` for a function that depends on its arguments alone, so that no state of Python's needs watching.

    A call is off the tape, and whole or not at all: if any operand has failed, every tensor keeps its value.
    """

    def __init__(self, function: _Function) -> None:
        self._function = function
        self._traces: list[_Trace] = []

    def __call__(self, tensors: list[Tensor], *options: Any) -> list[Tensor]:
        if _core.is_tracing():
            return self._compute(tensors, options)
        for trace in self._traces:
            is_alike = trace.arity == len(tensors) and trace.options == options
            if is_alike and isinstance(outcome := _start(trace, tensors), tuple):
                break
        else:
            outcome = _start(trace := self._trace(tensors, options, []), tensors)
            if not isinstance(outcome, tuple):
                raise outcome.error("a tensor to update ")
        self._traces = [trace, *(other for other in self._traces if other is not trace)][:_MOST_TRACES]
        return outcome[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._function,)

    @no_grad()
    @autocast(enabled=False)
    def _compute(self, tensors: list[Tensor], options: tuple[Any, ...]) -> list[Tensor]:
        return self._function(tensors, *options) or []

    def _trace(self, tensors: list[Tensor], options: tuple[Any, ...], bases: list[Tensor]) -> _Trace:
        def run() -> list[tuple[Tensor, int | None]]:
            _core.trace_share_bases(bases)
            stand_ins = [_core.trace_argument(tensor, ())[0] for tensor in tensors]
            return [(result, None) for result in self._compute(stand_ins, options)]

        executable, operands = _core.trace_function(run)
        if not bases and (shared := executable.shared_bases(operands)):
            return self._trace(tensors, options, shared)
        return _Trace(len(tensors), options, executable, operands[: -len(tensors)])


def _start(trace: _Trace, tensors: list[Tensor]) -> tuple[list[Tensor], _core.Token] | _core.Mismatch:
    return trace.executable.call(trace.bases + tensors, (), True, None, None, None)
