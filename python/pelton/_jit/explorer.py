"""Finds the places that a trace reads, by following the Python code as it runs.

When a function starts, its bytecode names the globals and closure variables that it uses. The objects found there lead
on to others. The attributes of an object whose class is written in Python are intercepted, so that only those that are
really used count. For classes, modules and other objects, which cannot be intercepted, each attribute counts whose name
occurs in any code that ran, or every one if some code works out names.
"""

import contextvars
import functools
import gc
import os
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.util import resolve_name
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np

from pelton import _core, _tree
from pelton._core import Tensor
from pelton._jit import libraries, session, stand_ins
from pelton._jit.bytecode import Path, Step, Summary, Use, summarize
from pelton._jit.hooks import INTERCEPTED, AttributeHook, CallHook
from pelton._jit.places import Cell, ClassAttribute, Container, Field, Global, Item, Place, Slot
from pelton._jit.values import MISSING, attributes_of, original
from pelton._jit.watcher import Access, Watcher
from pelton.nn import Module
from pelton.optim import Optimizer

_Result = TypeVar("_Result")

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, CodeType, type(MISSING), _core.DType))
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_VIEWS = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_APPENDING = ("append", "appendleft", "extend", "add")
_ARRAY_LAYOUT = ("shape", "dtype", "ndim", "size")
_CACHED_FUNCTION = type(functools.cache(len))
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_DRAWS_ENTROPY = (random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__)
_SEEDS = random.Random.seed.__code__


class Explorer:
    def __init__(self, watcher: Watcher, tracing: session.Session) -> None:
        self._watcher, self._tracing, self._thread = watcher, tracing, threading.get_ident()
        self._calls, self._attributes = CallHook(self._on_call), AttributeHook(self._on_attribute)
        self._is_busy = False
        # These go by id, and keep their objects so that no other gets the same id.
        self._reached: dict[int, Any] = {}
        self._newborn: dict[int, Any] = {}
        self._summaries: dict[int, tuple[CodeType, Summary]] = {}
        # By the id of their code: the functions that are known, and the cells that an enclosing function passes on.
        self._functions: dict[int, list[FunctionType]] = {}
        self._passed_on: dict[int, dict[tuple[str, int], CellType]] = {}
        # Pairs of ids: of code, and of the globals or the cell that it has been followed with.
        self._followed: set[tuple[int, int]] = set()
        self._searched: set[int] = set()
        self._settled: set[tuple[int, str]] = set()
        self._reporting_frames: set[int] = set()
        # The names in the code so far, and the objects that cannot be intercepted.
        self._names: set[str] = set()
        self._probes: set[str] = set()
        self._computes_names = False
        self._opaque: list[Any] = []
        self._late_imports: list[str] = []
        # Whether some code would notice that a number is a stand-in.
        self.tests_number_types = False

    def start(self, roots: Iterable[Any]) -> None:
        for cls in (Module, Optimizer):
            self._attributes.include(cls)
        self.unobserved(self._reach_all, [Tensor, *roots])
        self._calls.install()

    def follow_imports(self) -> None:
        """A module that the code imports may not have existed when that code began."""
        self._reach_all(map(sys.modules.get, self._late_imports))

    def finish(self) -> bool:
        """Tells whether it has seen all of the trace."""
        is_complete = self._calls.is_installed()
        self.stop()
        return is_complete

    def stop(self) -> None:
        """It works from any moment of the trace, and can be repeated."""
        self._calls.remove()
        self._attributes.remove()

    def is_new(self, value: object) -> bool:
        """Whether it was seen being made during the trace."""
        return id(value) in self._newborn

    def is_old(self, value: object) -> bool:
        """An object that is neither old nor new came by a way that cannot be followed."""
        is_layer = issubclass(type(value), Module | Optimizer)
        return id(value) in self._reached or (is_layer and not self.is_new(value))

    def is_side_effect(self, frame: FrameType | None) -> bool:
        """Whether this frame works for a logger, a progress bar or the like."""
        while frame is not None and libraries.is_library(module := _module_of(frame)):
            if libraries.is_reporting(module):
                return True
            frame = frame.f_back
        return id(frame) in self._reporting_frames

    def unobserved(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """Runs the tracer's own code, whose calls and uses of attributes do not count."""
        former, self._is_busy = self._is_busy, True
        try:
            return work(*args)
        finally:
            self._is_busy = former

    def _quietly(self, work: Callable[..., None], *args: Any) -> None:
        if session.active() is self._tracing:
            self.unobserved(work, *args)

    # Calls.

    def _on_call(self, frame: FrameType) -> None:
        if self._is_busy:
            return
        if not libraries.is_library(str(frame.f_globals.get("__name__"))):
            self._quietly(self._enter, frame)
        elif frame.f_code.co_name in ("__init__", "__getitem__", "random", "getrandbits", "seed"):
            self._quietly(self._enter_library, frame)

    def _enter_library(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "__init__":
            self._note_birth(_first_argument(frame))
        elif code is _READS_ENVIRONMENT and not self.is_side_effect(frame):
            read = functools.partial(frame.f_locals["self"].get, frame.f_locals["key"])
            self._tracing.guards.append((read, read(), f"the environment variable {frame.f_locals['key']}"))
        elif _takes_entropy(frame) and not self.is_side_effect(frame):
            self._tracing.refuse(f"a generator without a seed {stand_ins.DRAW}")

    def _note_birth(self, value: object) -> None:
        if id(value) not in self._reached:
            self._newborn[id(value)] = value

    def _enter(self, frame: FrameType) -> None:
        code, variables, first = frame.f_code, frame.f_locals, _first_argument(frame)
        is_printing = code.co_name in ("write", "flush") and (first is sys.stdout or first is sys.stderr)
        if is_printing or code.co_name == "__del__" or self.is_side_effect(frame.f_back):
            self._reporting_frames.add(id(frame))
            return
        self._reporting_frames.discard(id(frame))
        if code.co_name == "__init__":
            self._note_birth(first)
        for value in [*variables.values()]:
            if type(value) not in _ATOMS and libraries.has_watched_attributes(type(value)):
                self._reach(type(value))
        summary = self._summary(frame)
        if self._is_first_time(code, frame.f_globals):
            self._follow_globals(frame, summary)
        if code.co_freevars:
            self._follow_cells(frame, summary)
            # Before Python 3.13, the variables that were read above are written back to the cells after this hook.
            frame.f_locals  # noqa: B018

    def _is_first_time(self, code: CodeType, scope: object) -> bool:
        count = len(self._followed)
        self._followed.add((id(code), id(scope)))
        return len(self._followed) > count

    def _summary(self, frame: FrameType) -> Summary:
        code = frame.f_code
        if id(code) not in self._summaries:
            summary = summarize(code)
            self._summaries[id(code)] = code, summary
            self.tests_number_types |= summary.tests_number_types
            for inner in _nested(code):
                self._passed_on.setdefault(id(inner), {})
            if "random" in summary.names or any(name == "numpy.random" for name, _ in summary.imports):
                # NumPy loads it at its first use, which would be too late for the stand-ins.
                import_module("numpy.random")
            added = (summary.names - self._names) | (summary.probes - self._probes)
            self._names |= added
            self._probes |= summary.probes
            is_first_to_compute = summary.computes_names and not self._computes_names
            self._computes_names |= summary.computes_names
            for owner in [*self._opaque]:
                self._read_named(owner, added | _own_names(owner) if is_first_to_compute else added)
        return self._summaries[id(code)][1]

    def _follow_globals(self, frame: FrameType, summary: Summary) -> None:
        scope = frame.f_globals
        for name, path in summary.globals:
            self._follow(Global(scope, name), path)
            if name not in scope and name in frame.f_builtins:
                self._follow(Global(frame.f_builtins, name), path)
            if name == "globals":
                self._add_opaque(scope)
        for name, dots in summary.imports:
            full = resolve_name("." * dots + name, package) if dots and (package := scope.get("__package__")) else name
            self._late_imports += [full, full.partition(".")[0]]
            for module in self._late_imports[-2:]:
                self._reach(sys.modules.get(module))

    def _follow_cells(self, frame: FrameType, summary: Summary) -> None:
        code, cells = frame.f_code, dict(self._passed_on.get(id(frame.f_code), {}))
        for function in self._functions_of(frame):
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            cells |= {(name, id(cell)): cell for name, cell in pairs}
        for key, cell in cells.items():
            if self._is_first_time(code, cell):
                for inner in _nested(code):
                    if key[0] in inner.co_freevars:
                        self._passed_on[id(inner)][key] = cell
                for name, path in summary.cells:
                    if name == key[0]:
                        self._follow(Cell(cell, name), path)

    def _functions_of(self, frame: FrameType) -> list[FunctionType]:
        """A frame does not tell which function it runs. These have its code, and the same values in their cells."""
        code, variables = frame.f_code, frame.f_locals

        def fits(function: FunctionType) -> bool:
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            return all(Cell(cell, name).value() is variables.get(name, MISSING) for name, cell in pairs)

        found = [*filter(fits, self._functions.get(id(code), ()))]
        if found or id(code) in self._passed_on or id(code) in self._searched or code.co_freevars == ("__class__",):
            return found
        # The function was held where it could not be seen, as a tensor's hook is. Searching all objects is slow.
        self._searched.add(id(code))
        for function in gc.get_referrers(code):
            if type(function) is FunctionType:
                self._reach(function)
        return self._functions_of(frame)

    # Attributes.

    def _on_attribute(self, method: str, owner: object, name: str, value: Any = MISSING) -> None:
        is_read = method == "__getattribute__"
        if self._is_busy or (is_read and (id(owner), name) in self._settled) or threading.get_ident() != self._thread:
            return
        self._is_busy = True
        try:
            if session.active() is not self._tracing:
                return
            if id(owner) not in self._newborn:
                caller = sys._getframe(2)
                while caller.f_code.co_name == "intercepted" and caller.f_back is not None:
                    caller = caller.f_back
                self._use_attribute(method, owner, name, value, caller)
            elif is_read and not name.startswith("__"):
                self._read_from_class(type(owner), name)
        finally:
            self._is_busy = False

    def _use_attribute(self, method: str, owner: object, name: str, value: Any, caller: FrameType) -> None:
        cls = type(owner)
        if self.is_old(owner):
            if (id(owner), "__class__") not in self._settled:
                self._settled.add((id(owner), "__class__"))
                self._note(Field(owner, "__class__"), Access.READ)
            # Copying and pickling read all attributes too.
            reads_all = name in ("__dict__", "__reduce_ex__") and cls.__dictoffset__
            if reads_all and not _module_of(caller).startswith(("pelton", "functools")):
                self._follow(Container(vars(owner), f"vars({cls.__name__})"), Path())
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
            self._read_from_class(cls, name, path)
        if place is not None and method == "__setattr__":
            self._note(place, Access.ASSIGNED, self.is_old(owner))
        elif place is not None:
            self._follow(place, path, self.is_old(owner))
        if place is not None and method != "__getattribute__":
            self._watcher.check_outside_regions(place, value)
        elif path == Path() or (place is not None and self._watcher.is_read(place)):
            self._settled.add((id(owner), name))
            self._watcher.keep(owner)

    def _path_at(self, frame: FrameType, name: str) -> Path:
        """What the frame is about to do with the attribute that it is loading."""
        known = self._summaries.get(id(frame.f_code))
        loaded, path = known[1].attributes.get(frame.f_lasti, ("", Path())) if known else ("", Path())
        return path if loaded == name else Path()

    def _read_from_class(self, cls: type, name: str, path: Path = Path(), goes_on: bool = False) -> None:  # noqa: B008
        """Reads from each base up to the one that defines the attribute or, for `super()`, from them all."""
        if name in INTERCEPTED or ((id(cls), name) in self._settled and not goes_on):
            return
        for base in cls.__mro__:
            if libraries.is_mutable(base):
                self._follow(ClassAttribute(base, name), path)
            if name in vars(base) and not goes_on:
                break
        if path == Path():
            self._settled.add((id(cls), name))

    def _add_opaque(self, owner: Any) -> None:
        self._opaque.append(owner)
        self._read_named(owner, self._names.union(_own_names(owner) if self._computes_names else ()))

    def _read_named(self, owner: Any, names: set[str] | frozenset[str]) -> None:
        """Reads each attribute of a class, a module's dict or another object that has one of these names."""
        probes = self._probes & names
        if isinstance(owner, type):
            for base in filter(libraries.is_mutable, owner.__mro__):
                missing = () if libraries.is_library(str(base.__module__)) else probes
                for name in sorted((vars(base).keys() & names).union(missing)):
                    if not name.startswith("__") or type(vars(base).get(name)) is FunctionType:
                        self._read_from_class(owner, name, goes_on=True)
        elif type(owner) is dict:
            for name in sorted(owner.keys() & names | probes):
                if _is_worth_guarding(owner, name):
                    self._note(Global(owner, name), Access.ANY)
        else:
            for name in sorted(vars(owner).keys() & names):
                self._note(Field(owner, name), Access.ANY, not _is_library_object(owner))
            if probes and not _is_library_object(owner):
                # A model has many parameters, so each gets one guard on all its attributes, not one for each probe.
                self._note(Container(vars(owner), f"an attribute of a {type(owner).__name__}"), Access.READ)

    # Places, and the objects in them.

    def _follow(self, place: Place, path: Path, is_old: bool = True) -> None:
        """Takes as many of the steps as lead to places of their own, and notes the last."""
        steps, use = path
        while steps:
            value, step = place.value(), steps[0]
            if isinstance(value, ModuleType) and step.is_attribute:
                self._watcher.note(place, Access.READ, is_old)
                if use is not Use.ASSIGN and not _is_worth_guarding(vars(value), step.key):
                    return
                place = Global(vars(value), step.key)
            elif _has_item(value, step, use is Use.GET and len(steps) == 1) and self._watcher.may_enter(place):
                self._reach(type(value))
                place = Item(place, step.key)
            else:
                break
            steps = steps[1:]
        value, attribute = original(place.value()), steps[0].key if steps and steps[0].is_attribute else None
        if use is Use.ASSIGN and not steps:
            access = Access.MAY_ASSIGN
        elif type(value) in (list, deque, set) and attribute in _APPENDING and not place.has_settings:
            access = Access.APPEND
        elif type(value) in (np.ndarray, np.memmap) and _reads_parts(steps, use):
            access = Access.PARTS
        else:
            access = Access.ANY if type(place) is ClassAttribute else Access.READ
        self._note(place, access, is_old)

    def _note(self, place: Place, access: Access, is_old: bool = True) -> None:
        if (seen := self._watcher.note(place, access, is_old)) is None or seen.is_explored or not seen.is_read:
            return
        seen.is_explored = True
        for value in (*_types_and_keys(seen.structure), *seen.leaves):
            if type(value) not in _ATOMS:
                self._reach(value if is_old or isinstance(value, type) or callable(value) else type(value))

    def _reach(self, value: Any) -> None:
        """Prepares for whatever the code may do with an object that is older than the trace."""
        cls = type(value)
        if cls in _ATOMS or id(value) in self._reached or id(value) in self._newborn:
            return
        self._reached[id(value)] = value
        if issubclass(cls, type):
            if libraries.has_watched_attributes(value):
                self._attributes.include(value)
            if libraries.is_mutable(value):
                self._read_special_methods(value)
                self._add_opaque(value)
        elif issubclass(cls, ModuleType):
            self._add_opaque(vars(value))
        elif cls is FunctionType:
            self._reach_function(value)
        elif issubclass(cls, set | frozenset):
            self._reach_all(value)
        elif issubclass(cls, _CONTAINERS):
            self._follow(Container(value, f"a {cls.__name__}"), Path())
        elif issubclass(cls, Module | Optimizer) or libraries.has_watched_attributes(cls):
            self._reach(cls)
            # A compiled module holds its module outside the attributes that it shows.
            self._reach_all(filter(callable, _held_by(value)) if cls is not value.__class__ else ())
        else:
            self._reach_library_object(value)

    def _reach_all(self, values: Iterable[Any]) -> None:
        for value in [*values]:
            self._reach(value)

    def _read_special_methods(self, cls: type) -> None:
        """Python looks these up without asking the object, so no use of one is intercepted."""
        for base in cls.__mro__:
            is_library = libraries.is_library(str(base.__module__))
            for name, member in [*vars(base).items()]:
                if name.startswith("__") and callable(member) and (name == "__call__" or not is_library):
                    self._read_from_class(cls, name)

    def _reach_function(self, function: FunctionType) -> None:
        if libraries.is_library(str(function.__globals__.get("__name__"))):
            # It may wrap one of the user's, as `pt.grad(f)` does.
            self._reach_all(filter(callable, (Cell(cell, "").value() for cell in function.__closure__ or ())))
            return
        self._functions.setdefault(id(function.__code__), []).append(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self._note(Field(function, name), Access.READ)
        self._add_opaque(function)

    def _reach_library_object(self, value: Any) -> None:
        cls = type(value)
        if cls is MethodType:
            self._reach_all((value.__func__, value.__self__))
        elif cls in (BuiltinMethodType, MethodWrapperType):
            if value.__name__ not in _APPENDING and isinstance(value.__self__, (*_CONTAINERS, np.ndarray)):
                self._follow(Container(value.__self__, f"the owner of {value.__name__}"), Path())
        elif issubclass(cls, functools.partial | functools.partialmethod):
            for name in ("func", "args", "keywords"):
                self._note(Field(value, name), Access.READ)
        elif issubclass(cls, staticmethod | classmethod | property | _CACHED_FUNCTION):
            self._reach_all(_held_by(value))
        elif cls in _VIEWS:
            self._reach_all(gc.get_referents(value))
        elif issubclass(cls, weakref.ref):
            self._reach(value())
        elif cls is contextvars.ContextVar:
            read = functools.partial(value.get, MISSING)
            self._tracing.guards.append((read, read(), f"the context variable {value.name}"))
            self._reach(read())
        elif issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())) and not value.is_inference():
            read = functools.partial(getattr, value, "_version")
            self._tracing.guards.append((read, read(), "a tensor of PyTorch"))
        elif hasattr(value, "__dict__"):
            self._add_opaque(value)
        if str(cls.__module__).startswith(("pelton", "functools")) and not issubclass(cls, Tensor):
            self._reach_all(filter(callable, _held_by(value)))

    def holds_tensors(self, value: object) -> bool:
        """Whether a tensor is among the attributes of this object, or of the new objects that it holds."""
        visited, pending = set(), [value]
        while pending:
            if isinstance(value := pending.pop(), Tensor):
                return True
            if id(value) not in visited and not self.is_old(value):
                visited.add(id(value))
                is_object = issubclass(type(value), Module | Optimizer) or libraries.has_watched_attributes(type(value))
                pending += _tree.leaves(attributes_of(value)) if is_object else ()
        return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], MISSING) if code.co_argcount else MISSING


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def _takes_entropy(frame: FrameType) -> bool:
    """Whether the frame asks the system for random bits, on behalf of the user's code or of a new generator."""
    if frame.f_code is _SEEDS:
        return frame.f_locals["a"] is None and _module_of(_caller_outside(frame, ("random",))) != "tempfile"
    if frame.f_code not in _DRAWS_ENTROPY:
        return False
    # NumPy's `RandomState(seed)` takes entropy too, and then overwrites it.
    caller = _caller_outside(frame, ("random", "secrets"))
    has_arguments = caller.f_code.co_code[caller.f_lasti + 1] > 0
    return not (has_arguments and "RandomState" in caller.f_code.co_names)


def _caller_outside(frame: FrameType, modules: tuple[str, ...]) -> FrameType:
    while frame.f_back is not None and _module_of(frame) in modules:
        frame = frame.f_back
    return frame


def _is_library_object(value: object) -> bool:
    """Such an object may change itself as it is used, and that is no concern of the trace."""
    is_plain = type(value) is FunctionType or isinstance(value, Tensor | threading.local) or _tree.is_record(value)
    return not is_plain and libraries.is_library(str(type(value).__module__))


def _own_names(owner: Any) -> set[str]:
    """The attributes that a name which is worked out may stand for. Of libraries, only generators matter."""
    if isinstance(owner, type):
        scopes = [vars(base) for base in owner.__mro__ if not libraries.is_library(str(base.__module__))]
    elif type(owner) is dict:
        module = str(owner.get("__name__"))
        scopes = [owner] if module in ("random", "numpy.random") or not libraries.is_library(module) else []
    else:
        scopes = [] if _is_library_object(owner) else [vars(owner)]
    return {name for scope in scopes for name in scope if isinstance(name, str) and not name.startswith(("__", "_abc"))}


def _is_worth_guarding(scope: dict[str, Any], name: str) -> bool:
    """A library's registries, such as `sys.modules`, are not. Neither is what it has yet to load."""
    if not libraries.is_library(str(scope.get("__name__"))):
        return True
    return name in scope and name not in ("stdout", "stderr") and not isinstance(scope[name], _CONTAINERS)


def _has_item(value: Any, step: Step, is_get: bool) -> bool:
    """Whether the step does no more than take one entry of `value`."""
    cls = type(value)
    if step.is_attribute:
        return _tree.is_record(value) and step.key in vars(value) and not hasattr(getattr(cls, step.key, 0), "__set__")
    is_plain = issubclass(cls, dict) and libraries.is_library(str(cls.__module__))
    return is_plain and (cls.get is dict.get if is_get else cls.__getitem__ is dict.__getitem__)


def _reads_parts(steps: tuple[Step, ...], use: Use) -> bool:
    """Whether the code only subscripts an array, or asks for its size."""
    if not steps:
        return use in (Use.INDEX, Use.OUTLINE)
    return use is not Use.ASSIGN and (not steps[0].is_attribute or steps[0].key in _ARRAY_LAYOUT)


def _held_by(value: object) -> Iterator[Any]:
    """What a library's object holds, directly or in a dict."""
    for held in gc.get_referents(value):
        if held is not type(value):
            yield from held.values() if type(held) is dict else (held,)


def _types_and_keys(structure: _tree.Structure) -> Iterator[Any]:
    """What the code can reach in a tree besides its leaves."""
    if isinstance(structure, tuple):
        kind, _, children, blank = structure
        yield kind
        yield from blank.keys if blank is not None else ()
        for child in children:
            yield from _types_and_keys(child)
