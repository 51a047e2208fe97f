"""Recognises Python code that runs during a trace without being called by it."""

import dis
import inspect
import weakref
from types import FrameType
from typing import Any

_FINALIZES = weakref.finalize.__call__.__code__
_YIELD, _RESUME = dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]


def is_intrusion(frame: FrameType, has_run: bool) -> bool:
    """Whether the frame that is starting is a finalizer, a signal handler, or a callback of the collector.

    The interpreter leaves no mark on these, so they are known by their arguments. `has_run` tells whether the trace
    has run the same code before.
    """
    code, caller = frame.f_code, frame.f_back
    if code.co_name == "__del__" or (caller is not None and caller.f_code is _FINALIZES):
        return True
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        # A generator that the trace has not started is being closed.
        operation, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
        return not has_run and (operation == _YIELD or (operation == _RESUME and argument & 3 != 0))
    return any(_is_from_the_interpreter(argument, caller) for argument in _positional_arguments(frame))


def _positional_arguments(frame: FrameType) -> list[Any]:
    code, variables = frame.f_code, frame.f_locals
    has_rest = code.co_flags & inspect.CO_VARARGS
    rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount], ()) if has_rest else ()
    return [*map(variables.get, code.co_varnames[: code.co_argcount]), *rest]


def _is_from_the_interpreter(argument: Any, caller: FrameType | None) -> bool:
    """Whether it is the collector's report, the frame that a signal interrupts, or a dead weak reference."""
    cls = type(argument)
    if cls is dict:
        return "generation" in argument and "uncollectable" in argument
    return argument is caller if cls is FrameType else issubclass(cls, weakref.ref) and argument() is None
