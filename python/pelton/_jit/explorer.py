"""Follows the Python code of a trace as it runs, to find the places that it uses.

When a function starts, its bytecode names the globals and closure variables that it uses. The attributes of an object
whose class is written in Python are intercepted, so that only those that are really used count. `Reach` goes on from
each of these places to the objects in it.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import resolve_name
from types import (
    CodeType,
    FrameType,
    MemberDescriptorType,
)
from typing import Any, TypeVar

from pelton._core import Tensor
from pelton._jit import entropy, libraries, stand_ins
from pelton._jit.bytecode import Path, Summary, summarize
from pelton._jit.closures import Closures
from pelton._jit.hooks import AttributeHook, CallHook
from pelton._jit.intrusions import is_intrusion
from pelton._jit.places import Container, Field, Global, Place, Slot
from pelton._jit.reach import Reach
from pelton._jit.values import MISSING, same_value
from pelton._jit.watcher import Access, Watcher
from pelton._tracing import session
from pelton.errors import ExecutionError
from pelton.nn import Module
from pelton.optim import Optimizer

_Result = TypeVar("_Result")

_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_NOTABLE_IN_LIBRARIES = frozenset(("__init__", "__getitem__", *entropy.FUNCTION_NAMES))


class Explorer(session.Session):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher, self._thread = watcher, threading.get_ident()
        self._calls, self._attributes = CallHook(self._on_call), AttributeHook(self._on_attribute)
        self._is_busy = False
        self.reach = Reach(watcher, self, self._attributes.include)
        self._closures = Closures(self.reach)
        # By the id of the code, which is kept so that no other gets the same id.
        self._summaries: dict[int, tuple[CodeType, Summary]] = {}
        # Likewise, all code that the call hook has heard the function call, followed or not.
        self._heard: dict[int, CodeType] = {}
        # Pairs of ids: of code, and of the globals that it has been followed with.
        self._followed: set[tuple[int, int]] = set()
        # The ids of those globals.
        self._scopes: set[int] = set()
        # By the owner's id, the attributes that can be read again without a further look.
        self._settled: set[tuple[int, str]] = set()
        self._reporting_frames: set[int] = set()
        # Those of them that the function has not called at all, such as a signal handler's.
        self._intruding_frames: set[int] = set()
        self._late_imports: list[str] = []
        # Whether some code would notice that a number is a stand-in.
        self.tests_number_types = False
        self.compares_identities = self.tests_tensor_classes = False

    def start(self, roots: Iterable[Any]) -> None:
        for cls in (Module, Optimizer):
            self._attributes.include(cls)
        self.unobserved(self.reach.add_all, [Tensor, *roots])
        self._calls.install()

    def follow_imports(self) -> None:
        """A module that the code imports may not have existed when that code began."""
        self.reach.add_all(map(sys.modules.get, self._late_imports))

    def finish(self) -> bool:
        """Tells whether it has seen all of the trace."""
        is_complete = self._calls.is_installed()
        self.stop()
        return is_complete

    def stop(self) -> None:
        """It works from any moment of the trace, and can be repeated."""
        self._calls.remove()
        self._attributes.remove()

    def is_new(self, owner: object) -> bool:
        return self.reach.is_new(owner)

    def refresh(self, owner: object) -> None:
        self.unobserved(self._watcher.refresh, owner)

    def adopt(self, value: object) -> None:
        self.unobserved(self.reach.adopt, value)

    def watch_region(self) -> Callable[[], None]:
        return self.forbid_changes(_inside_region)

    def forbid_changes(self, message: Callable[[Place], str]) -> Callable[[], None]:
        """Gives a function that raises if a place which is older than the trace has changed since this call."""
        before = self.unobserved(self._watcher.changes)

        def check() -> None:
            for seen, (leaves, structure) in self._watcher.changes().items():
                old, old_structure = before.get(seen, ((), None))
                is_same = seen in before and structure == old_structure and all(map(same_value, old, leaves))
                if seen.is_old and not is_same:
                    raise ExecutionError(message(seen.place))

        return lambda: self.unobserved(check)

    def is_side_effect(self, frame: FrameType | None) -> bool:
        """Whether this frame works for a logger, a progress bar or the like, or intrudes on the trace."""
        if self._intrudes(frame):
            return True
        while frame is not None and libraries.is_library(module := libraries.module_of(frame)):
            if libraries.is_reporting(module) or frame.f_code.co_name == "__del__":
                return True
            frame = frame.f_back
        return id(frame) in self._reporting_frames

    def _intrudes(self, frame: FrameType | None) -> bool:
        if frame is None or libraries.is_library(libraries.module_of(frame)):
            return False
        # The call hook hears nothing of an audit hook, nor of whatever interrupts the call hook itself.
        is_unheard = id(frame.f_code) not in self._heard and self._calls.is_complete()
        return is_unheard or id(frame) in self._intruding_frames

    def is_reporting(self, frame: FrameType) -> bool:
        """Whether this frame is a side effect, or is in a statement that only prints or logs."""
        known = self._summaries.get(id(frame.f_code))
        is_in_report = known is not None and any(frame.f_lasti in report for report in known[1].reports)
        return is_in_report or self.is_side_effect(frame)

    def unobserved(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """Runs the tracer's own code, whose calls and uses of attributes do not count."""
        former, self._is_busy = self._is_busy, True
        try:
            return self._calls.without(work, *args)
        finally:
            self._is_busy = former

    def _quietly(self, work: Callable[..., None], *args: Any) -> None:
        if session.active() is self:
            self.unobserved(work, *args)

    # Calls.

    def _on_call(self, frame: FrameType) -> None:
        if self._is_busy:
            return
        if not libraries.is_library(str(frame.f_globals.get("__name__"))):
            self._quietly(self._enter, frame)
        elif frame.f_code.co_name in _NOTABLE_IN_LIBRARIES:
            self._quietly(self._enter_library, frame)

    def _enter_library(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "__init__":
            self.reach.note_birth(_first_argument(frame))
        elif code is _READS_ENVIRONMENT and not self.is_side_effect(frame):
            read = functools.partial(frame.f_locals["self"].get, frame.f_locals["key"])
            self.guards.append((read, read(), f"the environment variable {frame.f_locals['key']}"))
        elif entropy.takes_entropy(frame) and not self.is_side_effect(frame):
            self.refuse(f"a generator without a seed {stand_ins.DRAW}")

    def _enter(self, frame: FrameType) -> None:
        code, variables, first = frame.f_code, frame.f_locals, _first_argument(frame)
        is_printing = code.co_name in ("write", "flush") and (first is sys.stdout or first is sys.stderr)
        if is_intrusion(frame, id(code) in self._summaries) or self._intrudes(frame.f_back):
            self._intruding_frames.add(id(frame))
            self._reporting_frames.add(id(frame))
            return
        self._intruding_frames.discard(id(frame))
        self._heard[id(code)] = code
        if is_printing or self.is_side_effect(frame.f_back):
            self._reporting_frames.add(id(frame))
            return
        self._reporting_frames.discard(id(frame))
        if code.co_name == "__init__":
            self.reach.note_birth(first)
        for value in [*variables.values()]:
            if libraries.has_watched_attributes(type(value)):
                self.reach.add(type(value))
        summary = self._summary(frame)
        if (id(code), id(frame.f_globals)) not in self._followed:
            self._followed.add((id(code), id(frame.f_globals)))
            self._follow_globals(frame, summary)
        if code.co_freevars:
            self._closures.follow(frame, summary)
            # Before Python 3.13, the variables that were read above are written back to the cells after this hook.
            frame.f_locals  # noqa: B018

    def _summary(self, frame: FrameType) -> Summary:
        code = frame.f_code
        if id(code) not in self._summaries:
            summary = summarize(code)
            self._summaries[id(code)] = code, summary
            self.tests_number_types |= summary.tests_number_types
            self.compares_identities |= summary.compares_identities
            self.tests_tensor_classes |= summary.tests_tensor_classes
            self._closures.note_start(code)
            if "random" in summary.names or any(name == "numpy.random" for name, _ in summary.imports):
                # NumPy loads it at its first use, which would be too late for the stand-ins.
                import_module("numpy.random")
            self.reach.add_names(summary)
        return self._summaries[id(code)][1]

    def _follow_globals(self, frame: FrameType, summary: Summary) -> None:
        scope = frame.f_globals
        if frame.f_code.co_name == "<module>" and not self._is_known_scope(scope):
            # The function has made this dict for `exec` or `eval`.
            self.reach.note_birth(scope)
        self._scopes.add(id(scope))
        self._watcher.kept.append(scope)
        for name, path in summary.globals:
            self.reach.follow(Global(scope, name), path, not self.reach.is_new(scope))
            if name not in scope and name in frame.f_builtins:
                self.reach.follow(Global(frame.f_builtins, name), path)
            if name == "globals":
                self.reach.add_opaque(scope)
        for name, dots in summary.imports:
            full = resolve_name("." * dots + name, package) if dots and (package := scope.get("__package__")) else name
            self._late_imports += [full, full.partition(".")[0]]
            for module in self._late_imports[-2:]:
                self.reach.add(sys.modules.get(module))

    def _is_known_scope(self, scope: dict[str, Any]) -> bool:
        module = sys.modules.get(str(scope.get("__name__")))
        return id(scope) in self._scopes or getattr(module, "__dict__", None) is scope or self._watcher.has_seen(scope)

    # Attributes.

    def _on_attribute(self, method: str, owner: object, name: str, value: Any = MISSING) -> None:
        is_read = method == "__getattribute__"
        if self._is_busy or (is_read and (id(owner), name) in self._settled) or threading.get_ident() != self._thread:
            return
        if not self.reach.is_new(owner):
            caller = sys._getframe(2)
            while caller.f_code.co_name == "intercepted" and caller.f_back is not None:
                caller = caller.f_back
            self._quietly(self._use_attribute, method, owner, name, value, caller)
        elif is_read and not name.startswith("__"):
            self._quietly(self.reach.read_from_class, type(owner), name)

    def _use_attribute(self, method: str, owner: object, name: str, value: Any, caller: FrameType) -> None:
        if self._intrudes(caller):
            return
        cls = type(owner)
        if self.reach.is_old(owner):
            if (id(owner), "__class__") not in self._settled:
                self._settled.add((id(owner), "__class__"))
                self.reach.note(Field(owner, "__class__"), Access.READ)
            # Copying and pickling read all attributes too.
            reads_all = name in ("__dict__", "__reduce_ex__") and cls.__dictoffset__
            if reads_all and not libraries.module_of(caller).startswith(("pelton", "functools")):
                self.reach.follow(Container(vars(owner), f"vars({cls.__name__})"), Path())
        if name.startswith("__") and name.endswith("__"):
            return
        path = self._path_at(caller, name) if method == "__getattribute__" else Path()
        is_slot = type(getattr(cls, name, None)) is MemberDescriptorType
        place: Place | None = None
        if is_slot:
            place = Slot(owner, name)
        elif issubclass(cls, threading.local):
            place = Field(owner, name) if name in vars(owner) or method == "__setattr__" else None
        elif cls.__dictoffset__:
            place = Place(owner, name, name == "param_groups" and issubclass(cls, Optimizer))
        if method == "__getattribute__" and (place is None or place.value() is MISSING):
            self.reach.read_from_class(cls, name, path)
        if place is not None and method == "__setattr__":
            self.reach.note(place, Access.ASSIGNED, self.reach.is_old(owner))
        elif place is not None:
            self.reach.follow(place, path, self.reach.is_old(owner))
        if place is not None and method != "__getattribute__":
            if self.open_regions and value is not place.value():
                raise ExecutionError(_inside_region(place))
        elif path == Path() or (place is not None and self._watcher.is_read(place)):
            self._settled.add((id(owner), name))
            self._watcher.kept.append(owner)

    def _path_at(self, frame: FrameType, name: str) -> Path:
        """What the frame is about to do with the attribute that it is loading."""
        known = self._summaries.get(id(frame.f_code))
        loaded, path = known[1].attributes.get(frame.f_lasti, ("", Path())) if known else ("", Path())
        return path if loaded == name else Path()


def _inside_region(place: Place) -> str:
    return (
        f"jit: {place.label} cannot be assigned inside cond or while_loop; return the value from there, "
        "or change the tensor in place"
    )


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], MISSING) if code.co_argcount else MISSING
