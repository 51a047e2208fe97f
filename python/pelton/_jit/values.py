"""What a trace keeps of a Python value, to tell later whether another value is as good."""

import array
import numbers
import threading
from collections.abc import Hashable
from reprlib import repr as brief
from types import MemberDescriptorType
from typing import Any

import numpy as np

from pelton._core import Tensor
from pelton._jit.libraries import has_watched_attributes
from pelton._utils import pytree


class Marker:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


MISSING, TENSOR = Marker("unset"), Marker("a tensor")
BUFFERS = (np.ndarray, bytearray, array.array, memoryview)

# By id, the stand-ins that running traces have put into variables and attributes, each with what it stands for.
STAND_INS: dict[int, tuple[Any, Any]] = {}


def original(value: Any) -> Any:
    return STAND_INS.get(id(value), (None, value))[1]


def same_value(a: Any, b: Any) -> bool:
    """Whether a trace that saw `a` is good for `b`. So 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b:
        return True
    if (cls := type(a)) is not type(b) or issubclass(cls, Tensor):
        return False
    if issubclass(cls, numbers.Number):
        return repr(a) == repr(b)
    if not has_watched_attributes(cls):
        # The `==` of a PyTorch tensor gives another tensor.
        return isinstance(a, Hashable) and isinstance(equal := a == b, bool | np.bool_) and bool(equal)
    if cls.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        return False
    # The guards on attributes look at `a`, and `==` may leave out some that the function reads.
    try:
        (own, structure), (others, other_structure) = (pytree.flatten(attributes_of(each)) for each in (a, b))
        return structure == other_structure and all(map(same_value, own, others)) and (a == b) is True
    except Exception:
        return False


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its dict and those in its slots."""
    slots = [name for cls in type(value).__mro__ for name, it in vars(cls).items() if type(it) is MemberDescriptorType]
    return {name: getattr(value, name, MISSING) for name in slots} | getattr(value, "__dict__", {})


def is_plain_number(value: Any) -> bool:
    """Whether it is a number that can become an input."""
    return type(value) in (int, float) or issubclass(type(value), np.floating | np.integer)


class Variable(threading.local):
    """A number that has become an input. Any of its type will do, and each thread's call finds its own here."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def matches(self, other: Any) -> bool:
        if type(other) is not type(self.value):
            return False
        self.value = other
        return True

    def __repr__(self) -> str:
        return f"any {type(self.value).__name__}"


class OfClass:
    """Any tensor of this very class will do."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def matches(self, other: Any) -> bool:
        return type(other) is self._cls

    def __repr__(self) -> str:
        return f"a {self._cls.__name__}"


class Contents:
    """The elements of an array, which can change in place."""

    def __init__(self, buffer: Any, is_whole: bool = True) -> None:
        # The array that matched last.
        self.buffer = buffer
        self._layout = _layout(buffer)
        self._bytes: bytes | None = None
        # Short of the whole, the parts that were read, each with its key.
        self.parts: list[tuple[Any, Contents]] = []
        if is_whole:
            self.include_all()

    @property
    def is_whole(self) -> bool:
        return self._bytes is not None

    def include_all(self) -> None:
        if not self.is_whole:
            self._bytes, self.parts = np.asarray(self.buffer).tobytes(), []

    def matches(self, other: Any) -> bool:
        if type(other) is not type(self.buffer) or _layout(other) != self._layout:
            return False
        if self._bytes is not None and not _has_bytes(np.asarray(other), self._bytes):
            return False
        if not all(part.matches(np.asarray(other[key])) for key, part in self.parts):
            return False
        self.buffer = other
        return True

    def __repr__(self) -> str:
        return f"an array of shape {self._layout[0]}"


def _layout(buffer: Any) -> tuple[Any, ...]:
    elements = np.asarray(buffer)
    mask = np.asarray(getattr(buffer, "mask", False)).tobytes() if type(buffer) is not np.ndarray else None
    return elements.shape, elements.dtype, mask


def _has_bytes(elements: Any, expected: bytes) -> bool:
    """`startswith` compares with the array's own memory, where `tobytes` makes a copy first."""
    if elements.flags.c_contiguous and elements.dtype.kind in "biuf":
        return expected.startswith(elements)
    return bool(elements.tobytes() == expected)


def as_guarded(leaf: Any) -> Any:
    """What a trace keeps of a leaf."""
    cls = type(leaf)
    if issubclass(cls, Tensor):
        return TENSOR
    return frozenset(leaf) if issubclass(cls, set) else Contents(leaf) if issubclass(cls, BUFFERS) else leaf


def matches(guarded: Any, leaf: Any) -> bool:
    """Whether `leaf` is as good as the one of which the trace kept `guarded`."""
    if guarded is leaf:
        return True
    if guarded is TENSOR:
        return isinstance(leaf, Tensor)
    if type(guarded) in (Variable, Contents, OfClass):
        return bool(guarded.matches(leaf))
    return same_value(guarded, frozenset(leaf) if type(guarded) is frozenset and isinstance(leaf, set) else leaf)


def has_become_another_number(guarded: Any, leaf: Any) -> bool:
    return is_plain_number(guarded) and is_plain_number(leaf) and not same_value(guarded, leaf)


def describe(leaf: Any) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else brief(leaf)
