"""What a trace puts in the place of objects whose use it must notice.

Other threads may come upon a stand-in while the trace runs. For them it acts as the object itself does.
"""

import datetime
import io
import math
import os
import queue
import random
import sys
import time
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from types import BuiltinFunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from pelton._jit import caches, libraries
from pelton._jit.values import Contents
from pelton._tracing import numbers, session

DRAW = (
    "draws a random number outside Pelton, which every call would then repeat; draw with pt.rand, pt.randn and the "
    "like, pass the number in as an argument, or draw it in pt.host_callback"
)
_CLOCK = "reads the clock, which would stand still from then on; read it outside, or in pt.host_callback"
_ADVANCE = "takes an item from an iterator or a queue, which every call would then repeat; pass the item as an argument"

_CLOCKS = frozenset(
    name + unit
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
    for unit in ("", "_ns")
)
# Each reads the clock if it gets only so many arguments.
_CALENDARS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_DATES = (datetime.date, datetime.datetime)
_URANDOM = os.urandom
# These are plain functions, where most others are methods of a generator.
_DRAWING_FUNCTIONS = {
    "numpy.random": ("sample", "ranf"),
    "torch": (
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
        *("normal", "bernoulli", "multinomial", "poisson"),
    ),
}
_METHODS = (MethodType, BuiltinFunctionType, MethodWrapperType)


def for_object(value: Any, label: str, has_inputs: bool) -> Any:
    """The stand-in for `value`, or `value` itself if it needs none."""
    if fault := _fault_of_calling(value):
        return _Function(value, partial(_refuse_call, value, label, fault))
    if type(value) is type and value in _DATES:
        return _Class(value, label)
    if type(value) is caches.CACHED_FUNCTION:
        return _CachedFunction(value, partial(caches.call, value))
    if type(value) in (staticmethod, classmethod) and type(value.__func__) is caches.CACHED_FUNCTION:
        return type(value)(for_object(value.__func__, label, has_inputs))
    if type(value) is property and type(value.fget) is caches.CACHED_FUNCTION:
        return value.getter(for_object(value.fget, label, has_inputs))
    if _is_generator(value) or _is_source(value):
        return (_Iterator if isinstance(value, Iterator) else _Source)(value, label)
    if has_inputs and type(value) is BuiltinFunctionType and value.__self__ is math:
        return _Function(value, partial(_call_math, value))
    return value


def _call_math(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    has_input = any(map(numbers.is_host_number, args))
    return numbers.lift(function, *args, **kwargs) if has_input else function(*args, **kwargs)


def _is_generator(value: Any) -> bool:
    kinds: tuple[type, ...] = (random.Random,)
    if hasattr(module := sys.modules.get("numpy.random"), "RandomState"):
        kinds += (module.Generator, module.RandomState, module.BitGenerator)  # type: ignore[union-attr]
    return issubclass(type(value), kinds)


def _is_source(value: Any) -> bool:
    """An iterator whose state is in attributes needs no stand-in, and writing to a file is a side effect."""
    cls = type(value)
    if issubclass(cls, queue.Queue | queue.SimpleQueue):
        return True
    is_iterator = hasattr(cls, "__next__") and not issubclass(cls, io.IOBase)
    return is_iterator and not libraries.has_watched_attributes(cls)


def _fault_of_calling(value: Any) -> str | None:
    if type(value) is partial:
        is_next = value.func is next and any(map(_is_source, value.args[:1]))
        return _ADVANCE if is_next else _fault_of_calling(value.func)
    if type(value) not in _METHODS and type(value).__name__ != "cython_function_or_method":
        return None
    owner, name = getattr(value, "__self__", None), getattr(value, "__name__", "")
    if _is_generator(owner):
        return None if name.endswith(("state", "seed")) else DRAW
    if _is_source(owner):
        return _ADVANCE if name in ("__next__", "send", "get", "get_nowait") else None
    if owner is time:
        return _CLOCK if name in _CLOCKS or name in _CALENDARS else None
    if type(owner) is type and owner in _DATES:
        return _CLOCK if name in ("now", "utcnow", "today") else None
    module = str(getattr(value, "__module__", None)).removesuffix(".mtrand")
    return DRAW if value is _URANDOM or name in _DRAWING_FUNCTIONS.get(module, ()) else None


def _refuse_call(function: Callable[..., Any], label: str, fault: str, /, *args: Any, **kwargs: Any) -> Any:
    if (tracing := session.active()) is not None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals is globals():
            frame = frame.f_back
        caller = libraries.module_of(frame)
        # Libraries read the clock for their logs and time limits.
        is_harmless = fault is _CLOCK and (libraries.is_library(caller) or libraries.is_installed(caller))
        if is_harmless or tracing.is_side_effect(frame):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if fault is _CLOCK and name in _CLOCKS:
            return numbers.for_this_trace(function(*args, **kwargs), label, fault)
        is_given_a_time = name in _CALENDARS and any(each is not None for each in args[_CALENDARS[name] :])
        if not (fault is _CLOCK and (is_given_a_time or tracing.is_reporting(frame))):
            raise tracing.refuse(f"{label} {fault}")
    return function(*args, **kwargs)


class _Proxy:
    def __init__(self, value: Any) -> None:
        self.__dict__["_value"] = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._value, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._value]),)

    def __repr__(self) -> str:
        return repr(self._value)


class _Function(_Proxy):
    def __init__(self, value: Any, call: Callable[..., Any]) -> None:
        self.__dict__.update(_value=value, _call=call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class _CachedFunction(_Function):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _Source(_Proxy):
    """A generator of random numbers, or a queue."""

    def __init__(self, value: Any, label: str) -> None:
        self.__dict__.update(_value=value, _label=label)

    def __getattr__(self, name: str) -> Any:
        return for_object(getattr(self._value, name), f"{self._label}.{name}", False)


class _Class(_Source):
    """`date` or `datetime`, whose own attributes cannot be replaced."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._value(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._value)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self._value)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._value,)


class _Iterator(_Source):
    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return _refuse_call(next, self._label, _ADVANCE, self._value)


class IndexedArray(np.ndarray):
    """A view of a large array that tells which parts are read, so that calls need not compare all of it."""

    _contents: Contents | None = None

    @classmethod
    def of(cls, contents: Contents) -> "IndexedArray":
        view: IndexedArray = contents.buffer.view(cls)
        view._contents = contents
        return view

    def __getitem__(self, key: Any) -> Any:
        part = self.view(np.ndarray)[key]
        if self._contents is not None and session.active() is not None:
            self._contents.parts.append((_present_key(key), Contents(np.asarray(part))))
        return part


def _present_key(key: Any) -> Any:
    """A copy that no later change can reach."""
    if isinstance(key, tuple):
        return tuple(map(_present_key, key))
    if isinstance(key, slice):
        return slice(*map(_present_key, (key.start, key.stop, key.step)))
    return int(key) if numbers.is_open(key) else np.array(key) if isinstance(key, np.ndarray) else copy(key)
