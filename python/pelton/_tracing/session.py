"""What the trace in progress collects from code that runs inside it: optimizers, numbers and callbacks."""

import threading
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton.errors import ExecutionError


class Session:
    """The state of one trace. The `Explorer` in `_jit` overrides the methods that need to know of Python's state."""

    def __init__(self) -> None:
        # Hidden inputs that Python makes anew for each call, by position.
        self.computed: dict[int, Callable[[], Tensor]] = {}
        # Each guard is a function to call before a run, the result that the trace relies on, and a description.
        self.guards: list[tuple[Callable[[], Any], Any, str]] = []
        # The calls of cached functions that have a guard.
        self.cached_calls: set[Hashable] = set()
        self.callbacks: list[Callable[..., list[Tensor]]] = []
        # The tensors that must not change while sizes are open, each with the value that it had.
        self.unchanging: list[tuple[Tensor, Tensor]] = []
        # The results of indexing by 0-d tensors, which are views outside a trace, each with the value that it had.
        self.picks: dict[Tensor, Tensor] = {}
        # How many branches and loops are being traced.
        self.open_regions = 0
        self.fault: Exception | None = None

    def refuse(self, reason: str) -> Exception:
        """Makes the trace fail at its end, even if the function catches the exception that this returns."""
        self.fault = self.fault or ExecutionError(f"jit: {reason}")
        return self.fault

    def is_new(self, owner: object) -> bool:
        """Whether an owner of tensors, such as a module or an optimizer, was made during the trace."""
        raise NotImplementedError

    def refresh(self, owner: object) -> None:
        """Reads an owner's attributes again, because they have changed outside the trace."""
        raise NotImplementedError

    def is_side_effect(self, frame: Any) -> bool:
        """Whether this frame works for a logger, a progress bar or the like."""
        raise NotImplementedError

    def is_reporting(self, frame: Any) -> bool:
        """Whether this frame is a side effect, or is in a statement that only prints or logs."""
        raise NotImplementedError

    def adopt(self, value: object) -> None:
        """Starts to watch an object from outside the trace that was not reached through a variable or attribute."""
        raise NotImplementedError

    def watch_region(self) -> Callable[[], None]:
        """Gives a function that raises if Python's state has changed since."""
        raise NotImplementedError


class _Current(threading.local):
    session: Session | None = None
    is_in_callback = False


current = _Current()


def active() -> Session | None:
    return current.session if _core.is_tracing() else None


def in_place_of_view(copy: Tensor, base: Tensor) -> Tensor:
    """Lets `copy` stand for a view that symbolic sizes cannot describe. A later write to either fixes the sizes."""
    if session := active():
        session.unchanging += [(tensor, _core.snapshot(tensor)) for tensor in (copy, base)]
    return copy


def note_pick(x: Tensor, is_stored: bool) -> None:
    """A change of a pick is not lost if the pick is assigned back, as `x[i] += 1` does."""
    if (session := active()) and (x in session.picks or not is_stored):
        session.picks[x] = _core.snapshot(x)


def computed(numbers: Callable[[], Iterable[Any]], make: Callable[[list[float]], Tensor]) -> Tensor:
    """`make(numbers())`. In a trace it is a hidden input, which is made again for a call if the numbers differ."""
    session = active()
    if session is None:
        return make([*map(float, numbers())])
    latest: dict[bytes, Tensor] = {}

    def present() -> Tensor:
        values = [*map(float, numbers())]
        bits = array("d", values).tobytes()
        if (tensor := latest.get(bits)) is None:
            latest.clear()
            tensor = latest[bits] = make(values)
        return tensor

    tensor, position = _core.trace_argument(_core.outside_trace(present), ())
    session.computed[position] = present
    return tensor


@contextmanager
def region() -> Iterator[None]:
    """Wraps a branch or a loop body, which is traced once but may run any number of times."""
    session = active()
    if session is None:
        yield
        return
    check = session.watch_region()
    session.open_regions += 1
    try:
        yield
        check()
    finally:
        session.open_regions -= 1


def create_state(owner: object, create: Callable[[], None]) -> None:
    """Calls `create`, which gives `owner` new tensors. To a trace they are as old as their owner."""
    session = active()
    if session is None or session.is_new(owner):
        create()
    else:
        _core.outside_trace(create)
        session.refresh(owner)
