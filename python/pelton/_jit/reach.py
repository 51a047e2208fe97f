"""Goes from the places that a trace uses to the objects in them, and on to the places in those.

Classes, modules and the objects of libraries are opaque: the uses of their attributes cannot be intercepted. Of these,
each attribute counts whose name occurs in any code that ran, or every one if some code works out names.
"""

import contextvars
import functools
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit import libraries
from pelton._jit.bytecode import Path, Step, Summary, Use
from pelton._jit.caches import CACHED_FUNCTION
from pelton._jit.hooks import INTERCEPTED
from pelton._jit.places import Cell, ClassAttribute, Container, Field, Global, Item, Place
from pelton._jit.values import BUFFERS, MISSING, attributes_of, original
from pelton._jit.watcher import Access, Watcher
from pelton._tracing import session
from pelton._utils import pytree
from pelton.nn import Module
from pelton.optim import Optimizer

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, CodeType, type(MISSING), _core.DType))
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_APPENDING = ("append", "appendleft", "extend", "add")
_ARRAY_LAYOUT = ("shape", "dtype", "ndim", "size")
_WHOLE = Path()


class Reach:
    def __init__(self, watcher: Watcher, tracing: session.Session, intercept: Callable[[type], None]) -> None:
        self._watcher, self._tracing, self._intercept = watcher, tracing, intercept
        # These go by id, and keep their objects so that no other gets the same id.
        self._reached: dict[int, Any] = {}
        self._newborn: dict[int, Any] = {}
        # By the id of their code.
        self.functions: dict[int, list[FunctionType]] = {}
        # By the id of the class, the attributes that have been read whole.
        self._settled: set[tuple[int, str]] = set()
        self._opaque: list[Any] = []
        # From the summaries of all code so far.
        self._names: set[str] = set()
        self._probes: set[str] = set()
        self._computes_names = False

    def is_new(self, value: object) -> bool:
        """Whether it was seen being made during the trace."""
        return id(value) in self._newborn

    def is_old(self, value: object) -> bool:
        """An object that is neither old nor new came by a way that cannot be followed."""
        is_layer = issubclass(type(value), Module | Optimizer)
        return id(value) in self._reached or (is_layer and not self.is_new(value))

    def note_birth(self, value: object) -> None:
        if id(value) not in self._reached:
            self._newborn[id(value)] = value

    def holds_tensors(self, value: object) -> bool:
        """Whether a tensor is among the attributes of this object, or of the new objects that it holds."""
        visited, pending = set(), [value]
        while pending:
            if isinstance(value := pending.pop(), Tensor):
                return True
            if id(value) not in visited and not self.is_old(value):
                visited.add(id(value))
                is_object = issubclass(type(value), Module | Optimizer) or libraries.has_watched_attributes(type(value))
                pending += pytree.leaves(attributes_of(value)) if is_object else ()
        return False

    # Places, and the objects in them.

    def follow(self, place: Place, path: Path, is_old: bool = True) -> None:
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
                self.add(type(value))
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
        self.note(place, access, is_old)

    def note(self, place: Place, access: Access, is_old: bool = True) -> None:
        if (seen := self._watcher.note(place, access, is_old)) is None or seen.is_explored or not seen.is_read:
            return
        seen.is_explored = True
        for value in (*_types_and_keys(seen.structure), *seen.leaves):
            if type(value) not in _ATOMS:
                self.add(value if is_old or isinstance(value, type) or callable(value) else type(value))

    def add(self, value: Any) -> None:
        """Prepares for whatever the code may do with an object that is older than the trace."""
        cls = type(value)
        if cls in _ATOMS or id(value) in self._reached or id(value) in self._newborn:
            return
        self._reached[id(value)] = value
        if issubclass(cls, type):
            if libraries.has_watched_attributes(value):
                self._intercept(value)
            if libraries.is_mutable(value):
                self._read_special_methods(value)
                self.add_opaque(value)
        elif issubclass(cls, ModuleType):
            self.add_opaque(vars(value))
        elif cls is FunctionType:
            self._add_function(value)
        elif issubclass(cls, set | frozenset):
            self.add_all(value)
        elif issubclass(cls, _CONTAINERS):
            self.follow(Container(value, f"a {cls.__name__}"), _WHOLE)
        elif issubclass(cls, Module | Optimizer) or libraries.has_watched_attributes(cls):
            self.add(cls)
            # A compiled module holds its module outside the attributes that it shows.
            self.add_all(filter(callable, _held_by(value)) if cls is not value.__class__ else ())
        else:
            self._add_library_object(value)

    def adopt(self, value: Any) -> None:
        """As `add`, for an object that no place holds. An array then needs a place for the guard on its elements."""
        if isinstance(value, BUFFERS):
            self.follow(Container(value, "a cached array"), _WHOLE)
        self.add(value)

    def add_all(self, values: Iterable[Any]) -> None:
        for value in [*values]:
            self.add(value)

    def _read_special_methods(self, cls: type) -> None:
        """Python looks these up without asking the object, so no use of one is intercepted."""
        for base in cls.__mro__:
            is_library = libraries.is_library(str(base.__module__))
            for name, member in [*vars(base).items()]:
                if name.startswith("__") and callable(member) and (name == "__call__" or not is_library):
                    self.read_from_class(cls, name)

    def _add_function(self, function: FunctionType) -> None:
        if libraries.is_library(str(function.__globals__.get("__name__"))):
            # It may wrap one of the user's, as `pt.grad(f)` does.
            self.add_all(filter(callable, (Cell(cell, "").value() for cell in function.__closure__ or ())))
            return
        self.functions.setdefault(id(function.__code__), []).append(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self.note(Field(function, name), Access.READ)
        self.add_opaque(function)

    def _add_library_object(self, value: Any) -> None:
        cls = type(value)
        if cls is MethodType:
            self.add_all((value.__func__, value.__self__))
        elif cls in (BuiltinMethodType, MethodWrapperType):
            if value.__name__ not in _APPENDING and isinstance(value.__self__, (*_CONTAINERS, np.ndarray)):
                self.follow(Container(value.__self__, f"the owner of {value.__name__}"), _WHOLE)
        elif issubclass(cls, functools.partial | functools.partialmethod):
            for name in ("func", "args", "keywords"):
                self.note(Field(value, name), Access.READ)
        elif issubclass(cls, staticmethod | classmethod | property | CACHED_FUNCTION):
            self.add_all(_held_by(value))
        elif cls in _VIEWS:
            self.add_all(gc.get_referents(value))
        elif issubclass(cls, weakref.ref):
            self.add(value())
        elif cls is contextvars.ContextVar:
            read = functools.partial(value.get, MISSING)
            self._tracing.guards.append((read, read(), f"the context variable {value.name}"))
            self.add(read())
        elif issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())) and not value.is_inference():
            read = functools.partial(getattr, value, "_version")
            self._tracing.guards.append((read, read(), "a tensor of PyTorch"))
        elif hasattr(value, "__dict__"):
            self.add_opaque(value)
        if str(cls.__module__).startswith(("pelton", "functools")) and not issubclass(cls, Tensor):
            self.add_all(filter(callable, _held_by(value)))

    # Opaque objects.

    def add_names(self, summary: Summary) -> None:
        """Takes in the names of code that is about to run."""
        added = (summary.names - self._names) | (summary.probes - self._probes)
        self._names |= added
        self._probes |= summary.probes
        is_first_to_compute = summary.computes_names and not self._computes_names
        self._computes_names |= summary.computes_names
        for owner in [*self._opaque]:
            self._read_named(owner, added | _own_names(owner) if is_first_to_compute else added)

    def read_from_class(self, cls: type, name: str, path: Path = _WHOLE, goes_on: bool = False) -> None:
        """Reads from each base up to the one that defines the attribute or, for `super()`, from them all."""
        if name in INTERCEPTED or ((id(cls), name) in self._settled and not goes_on):
            return
        for base in cls.__mro__:
            if libraries.is_mutable(base):
                self.follow(ClassAttribute(base, name), path)
            if name in vars(base) and not goes_on:
                break
        if path == _WHOLE:
            self._settled.add((id(cls), name))

    def add_opaque(self, owner: Any) -> None:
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
                        self.read_from_class(owner, name, goes_on=True)
        elif type(owner) is dict:
            for name in sorted(owner.keys() & names | probes):
                if _is_worth_guarding(owner, name):
                    self.note(Global(owner, name), Access.ANY)
        else:
            for name in sorted(vars(owner).keys() & names):
                self.note(Field(owner, name), Access.ANY, not _is_library_object(owner))
            if probes and not _is_library_object(owner):
                # A model has many parameters, so each gets one guard on all its attributes, not one for each probe.
                self.note(Container(vars(owner), f"an attribute of a {type(owner).__name__}"), Access.READ)


def _is_library_object(value: object) -> bool:
    """Such an object may change itself as it is used, and that is no concern of the trace."""
    is_plain = type(value) is FunctionType or isinstance(value, Tensor | threading.local) or pytree.is_record(value)
    return not is_plain and libraries.is_library(str(type(value).__module__))


def _own_names(owner: Any) -> set[str]:
    """The attributes that a name which is worked out may stand for. Of libraries, only generators matter."""
    scopes: list[Any]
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
        return pytree.is_record(value) and step.key in vars(value) and not hasattr(getattr(cls, step.key, 0), "__set__")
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


def _types_and_keys(structure: pytree.Structure) -> Iterator[Any]:
    """What the code can reach in a tree besides its leaves."""
    if isinstance(structure, tuple):
        kind, _, children, blank = structure
        yield kind
        yield from blank.keys if blank is not None else ()
        for child in children:
            yield from _types_and_keys(child)
