"""`jit`: a function with a bounded cache of traces."""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, overload

from pelton import _core
from pelton._jit.arguments import Dynamic, Parameters, flatten_call
from pelton._jit.executable import Executable
from pelton._jit.history import History
from pelton._jit.locks import Locks
from pelton._jit.retirement import Retirement
from pelton._jit.trace import Started, Trace
from pelton._jit.tracer import trace_call
from pelton._messages import type_name
from pelton._tracing import session
from pelton._utils import log, pickling, pytree
from pelton.errors import DTypeError, ExecutionError
from pelton.nn import Module

MOST_CACHED_TRACES = 32
TRACES_BEFORE_WARNING = 10
# A new trace may not suit its own call, if another thread has changed what it read meanwhile.
_MOST_TRIES = 3


class _AnotherIsTracing(Exception):
    pass


@contextmanager
def _without_waiting() -> Iterator[None]:
    if not (lock := Locks.tracing).acquire(blocking=False):
        raise _AnotherIsTracing
    try:
        yield
    finally:
        lock.release()


class CompiledFunction:
    """What `jit` returns. It is called like the function, whose other attributes it also shows."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic | None) -> None:
        if not callable(function):
            raise DTypeError(f"jit: needs a function or a Module, not {type_name(function)}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._parameters = Parameters(function, dynamic)
        self._cache: list[Executable] = []
        self._history, self._retirement = History(), Retirement()
        self._reasons: deque[str] = deque(maxlen=100)
        self._traces = 0

    @property
    def traces(self) -> int:
        """How often the function has been traced."""
        return self._traces

    def explain(self) -> str:
        """Why each trace was made, a line each."""
        return "\n".join(self._reasons) or "not traced yet"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _core.is_tracing():
            return self._function(*args, **kwargs)
        leaves, structure = flatten_call(args, kwargs)
        may_wait = not session.current.is_in_callback

        def start(trace: Trace) -> Started | Exception:
            return trace.start(leaves, True, [])

        try:
            trace, (results, _) = self._find(leaves, structure, start, True, may_wait=may_wait)
        except _AnotherIsTracing:
            # That thread may be waiting for this very callback.
            return self._function(*args, **kwargs)
        return trace.results.assemble(results)

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        """The executable for arguments like these. It runs no step, and changes no weight."""
        if _core.is_tracing():
            raise ExecutionError("jit: compile() cannot be called during a trace; call the function itself")
        leaves, structure = flatten_call(args, kwargs)

        def check(trace: Trace) -> Exception | None:
            if trace.signature.has_inputs:
                return ExecutionError("an executable has its Python arguments fixed")
            counters = (one.place for one in trace.rebindings if self._history.inputs(one.place.key))
            if place := next((it for it in counters if it in trace.moving and not it.has_inputs), None):
                return ExecutionError(f"each call changes {place.label}, which is not an input yet")
            return trace.check(leaves)

        return Executable(self._find(leaves, structure, check, listed=False, opens_arguments=False)[0])

    def _find(
        self,
        leaves: list[Any],
        structure: pytree.Structure,
        use: Callable[[Trace], Any],
        listed: bool,
        may_wait: bool = True,
        opens_arguments: bool = True,
    ) -> tuple[Trace, Any]:
        """A trace that `use` accepts by returning no exception, from the cache or new, and what `use` returned."""
        has_waited, tries = False, 0
        while not isinstance(found := self._search(leaves, structure, use), tuple):
            with Locks.tracing if may_wait else _without_waiting():
                # Another thread may have made it meanwhile.
                if not has_waited and isinstance(self._search(leaves, structure, lambda it: it.check(leaves)), tuple):
                    has_waited = True
                    continue
                trace, has_waited = self._trace(leaves, structure, listed, opens_arguments), True
                self._count(found)
            if not isinstance(outcome := use(trace), Exception):
                return trace, outcome
            if (tries := tries + 1) == _MOST_TRIES or type(outcome) is not ExecutionError:
                raise outcome
        return found

    def _trace(self, leaves: list[Any], structure: pytree.Structure, listed: bool, opens_arguments: bool) -> Trace:
        traces = {entry: trace for entry in self._cache if (trace := entry._trace) is not None}
        for trace in traces.values():
            for name in trace.signature.changed_numbers(leaves, structure):
                self._history.note_change(name, 0)
            for place in trace.place_guards.suspects():
                for leaf in place.changed_numbers():
                    self._history.note_change(place.key, leaf)
        new = trace_call(self._function, self._parameters, self._history, leaves, structure, opens_arguments)
        retired = self._retirement.choose([*traces.values()], new)
        kept = [entry for entry, trace in traces.items() if id(trace) not in retired]
        self._cache = [*([Executable(new, listed)] if new.is_reusable else ()), *kept][:MOST_CACHED_TRACES]
        return new

    def _search(
        self, leaves: list[Any], structure: pytree.Structure, use: Callable[[Trace], Any]
    ) -> tuple[Trace, Any] | str:
        """On a miss, the reason: that of the closest trace, or of the latest among equally close ones."""
        cache, far, near = self._cache, list[list[str]](), None
        for entry in cache:
            if (trace := entry._trace) is None:
                continue
            if reasons := trace.differences(leaves, structure):
                far.append(reasons)
            elif isinstance(outcome := use(trace), Exception):
                near = near or str(outcome)
            else:
                if entry is not cache[0]:
                    self._cache = [entry, *(other for other in self._cache if other is not entry)]
                return trace, outcome
        closest = min(far, key=len) if far else ["the first call"]
        return near or ", and ".join(closest)

    def _count(self, reason: str) -> None:
        self._traces += 1
        log.info("jit", "traced %r: %s", self, reason)
        self._reasons.append(f"trace {self._traces}: {reason}")
        if self._traces == TRACES_BEFORE_WARNING:
            warnings.warn(
                f"{self!r} has been traced {self._traces} times, lately because {reason}. Pass changing numbers as "
                "tensors, and declare changing sizes with dynamic=; explain() has each reason.",
                RuntimeWarning,
                stacklevel=4,
            )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.global_name(self) or (jit, (self._function, self._parameters.dynamic))

    def __repr__(self) -> str:
        return f"jit({getattr(self._function, '__qualname__', type(self._function).__name__)})"


class _CompiledModule(CompiledFunction):
    """It passes for its module, so that another can hold it as a child and find its parameters."""

    _OWN = ("_function", "_parameters", "_cache", "_history", "_retirement", "_reasons", "_traces")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._function)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self._function, name)
        if not isinstance(found, MethodType):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            """`jit(module).eval()` is still compiled."""
            result = found(*args, **kwargs)
            return self if result is self._function else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN or name.startswith("__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._function, name, value)


class _Method:
    """A compiled function of a class, reached through an instance. All instances share its cache."""

    def __init__(self, function: CompiledFunction, instance: object) -> None:
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        executable = self._function.compile(self._instance, *args, **kwargs)
        executable._leading = (self._instance,)
        return executable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._instance)


@overload
def jit(fn: Callable[..., Any], dynamic: Dynamic | None = None) -> CompiledFunction: ...
@overload
def jit(*, dynamic: Dynamic | None = None) -> Callable[[Callable[..., Any]], CompiledFunction]: ...
def jit(fn: Callable[..., Any] | None = None, dynamic: Dynamic | None = None) -> Any:
    """Compiles a function or a module, which may call `backward()` and `optimizer.step()`. It is also a decorator.

    The tensors that it reads and changes are found by tracing. `dynamic` names, by parameter, what may differ between
    calls of one trace: axes of a tensor, as in `{"x": {0: "batch"}}`, or an int, as in `{"position": "p"}`.
    """
    if fn is None:
        return lambda function: jit(function, dynamic)
    return (_CompiledModule if isinstance(fn, Module) else CompiledFunction)(fn, dynamic)
