"""Callbacks that see the operands and results of every operation, eager or compiled, on all threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pelton import _core
from pelton._core import Tensor
from pelton.errors import UnsupportedError


class Operation(NamedTuple):
    name: str
    is_elementwise: bool
    site: str | None
    # A serialized graph of this one operation, or None if the operation refused its operands.
    graph: bytes | None
    operands: list[Tensor]
    results: list[Tensor]
    error: BaseException | None


# A check may return an error, which fails the operation. Recorders run afterwards, and see that error too.
checks: list[Callable[[Operation], BaseException | None]] = []
recorders: list[Callable[[Operation], None]] = []
_was_blocking = False


@contextmanager
def installed(observers: list[Any], observer: Callable[[Operation], object]) -> Iterator[None]:
    """Adds an observer for the block, in blocking mode, so that an error is raised by the call that caused it."""
    global _was_blocking
    if _core.is_tracing():
        raise UnsupportedError(
            "dump and detect_anomaly cannot begin inside a compiled function; put them around its call"
        )
    _core.sync(None, False)
    if not checks and not recorders:
        _was_blocking = _core.is_blocking()
        _core.set_blocking(True)
        _core.set_observer(_observe)
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
        if not checks and not recorders:
            _core.set_observer(None)
            _core.set_blocking(_was_blocking)


def _observe(*fields: Any) -> None:
    operation = Operation(*fields)
    verdict = next(filter(None, (check(operation) for check in checks.copy())), None)
    for record in recorders.copy():
        record(operation._replace(error=operation.error or verdict))
    if verdict is not None:
        raise verdict
