"""Errors that say where among several threads' work they arose, and can still be caught as what they were."""

from functools import lru_cache
from typing import Any

from pelton.errors import Error, ExecutionError

_IMMUTABLE_TYPE = 1 << 8


def restated(cause: BaseException, message: str) -> BaseException:
    """An error of the cause's class and of `pelton.Error`. Ctrl-C and the like stay as they are."""
    if not isinstance(cause, Exception):
        return cause
    try:
        original: type = type(cause)
        kind = _also_ours(original)
        error: Exception = _builtin_base(kind).__new__(kind)
        vars(error).update(vars(cause))
        for name in ("errno", "strerror", "filename") * isinstance(cause, OSError):
            setattr(error, name, getattr(cause, name))
    except TypeError:
        error = ExecutionError()
    error.args, error.__cause__ = (message,), cause
    return error


def _builtin_base(kind: Any) -> Any:
    """The class that lays out its instances. The inherited `__new__` may be another's, as it is for a MemoryError."""
    return kind if kind.__flags__ & _IMMUTABLE_TYPE else _builtin_base(kind.__base__)


@lru_cache(64)
def _also_ours(kind: type) -> type[Exception]:
    if issubclass(kind, Error):
        return kind
    if issubclass(kind, StopIteration):
        # It would end the caller's own loop.
        return ExecutionError
    bases = (Error,) if issubclass(Error, kind) else (kind, Error)
    members = {"__str__": BaseException.__str__, "__module__": kind.__module__, "__reduce__": _reduce}
    return type(kind.__name__, bases, members)


def _reduce(error: Exception) -> tuple[object, ...]:
    return restated, (error.__cause__ or ExecutionError(), str(error))
