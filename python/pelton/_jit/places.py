"""The attributes of modules and optimizers that a trace used, and how a later call finds out what they hold then."""

import numbers
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from reprlib import repr as brief
from typing import Any

from pelton import _core, _tree
from pelton._core import Tensor


class _Marker:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


MISSING, TENSOR, _NUMBER = _Marker("unset"), _Marker("a tensor"), _Marker("a number")
# Making a scheduler adds these to an optimizer's groups, and only schedulers read them.
_SCHEDULER_KEYS = frozenset(("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"))


def same_value(a: Any, b: Any) -> bool:
    """Whether a trace that saw `a` is good for `b`. So 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Tensor) or not isinstance(a, Hashable):
        return False
    return repr(a) == repr(b) if isinstance(a, numbers.Number) else bool(a == b)


def as_guarded(leaf: Any) -> Any:
    """What a trace keeps of a leaf, to tell later whether that has changed."""
    return TENSOR if isinstance(leaf, Tensor) else frozenset(leaf) if isinstance(leaf, set) else leaf


def is_setting(value: Any) -> bool:
    """Whether this entry of a parameter group is a hidden input: a number, or a pair of them such as `betas`."""
    if isinstance(value, tuple | list):
        return len(value) == 2 and all(isinstance(item, numbers.Real) and is_setting(item) for item in value)
    if isinstance(value, Tensor):
        return _core.outside_trace(lambda: value.ndim == 0)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclass
class Place:
    """One attribute, as the trace found it."""

    owner: Any
    name: str
    # The place holds parameter groups, whose settings do not count.
    has_settings: bool
    structure: _tree.Structure = None
    # Each `as_guarded`.
    leaves: tuple[Any, ...] = ()
    # For each leaf, where the trace used it, if it did.
    positions: tuple[int | None, ...] = ()
    # The value itself, briefly, for explanations.
    text: str = ""

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def value(self) -> Any:
        return object.__getattribute__(self.owner, "__dict__").get(self.name, MISSING)

    def flatten(self, mutable: list[Any] | None = None) -> tuple[list[Any], _tree.Structure]:
        value = self.value()
        if self.has_settings:
            value = [
                {
                    key: _NUMBER if is_setting(item) else item
                    for key, item in group.items()
                    if key not in _SCHEDULER_KEYS
                }
                for group in value
            ]
        return _tree.flatten(value, mutable)

    def describe(self) -> str:
        leaves, structure = self.flatten()
        return brief(_tree.unflatten(structure, [TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]))

    def follow(self, found: dict[int, Tensor]) -> str | None:
        """Adds the present tensors to `found` by position, or says how the place no longer suits the trace."""
        leaves, structure = self.flatten()
        if structure != self.structure:
            return self._change()
        for leaf, traced, position in zip(leaves, self.leaves, self.positions, strict=True):
            if not same_value(traced, as_guarded(leaf)):
                return self._change()
            if position is not None and _core.handle_id(found.setdefault(position, leaf)) != _core.handle_id(leaf):
                return f"{self.label} no longer holds the same tensor as another attribute"
        return None

    def _change(self) -> str:
        if self.name == "_hooks":
            return f"the hooks of {type(self.owner).__name__} changed"
        if self.name == "_autocast":
            return f"the autocast mode of {type(self.owner).__name__} changed"
        cause = ", by train() or eval()" if self.name == "training" else ""
        return f"{self.label} changed from {self.text} to {self.describe()}{cause}"


class Snapshot:
    """Tells at C speed that nothing at all has been assigned in some places, which is the usual case."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._sized: list[Any] = []
        for place in places:
            self._add(vars(place.owner), place.name, not place.has_settings)
            for group in place.value() if place.has_settings else ():
                self._sized += [place.value(), group]
                for key, item in group.items():
                    if not is_setting(item):
                        self._add(group, key, True)
        self._lengths, self._objects = [*map(len, self._sized)], self._read()

    def _add(self, entries: dict[str, Any], key: str, deep: bool) -> None:
        self._dicts.append(entries)
        self._keys.append(key)
        mutable: list[Any] = []
        if deep:
            mutable += [leaf for leaf in _tree.flatten(entries.get(key), mutable)[0] if isinstance(leaf, set)]
        self._sized += mutable + [container.values() for container in mutable if isinstance(container, dict)]

    def _read(self) -> list[Any]:
        # An attribute that is unset reads as its own name.
        return [*map(dict.get, self._dicts, self._keys, self._keys), *chain.from_iterable(self._sized)]

    def holds(self) -> bool:
        return [*map(len, self._sized)] == self._lengths and all(map(operator.is_, self._read(), self._objects))


@dataclass
class Rebinding:
    """An attribute that each call points at new tensors."""

    place: Place
    structure: _tree.Structure
    # For each new leaf: the old leaf that it is, or None for the next result.
    kept: tuple[int | None, ...]
    # The function changed a list or dict where it was.
    in_place: bool

    def new_value(self, results: Iterator[Tensor]) -> Any:
        old = self.place.flatten()[0]
        return _tree.unflatten(self.structure, [next(results) if at is None else old[at] for at in self.kept])

    def store(self, value: Any) -> None:
        if self.in_place:
            _overwrite(self.place.value(), value)
        else:
            setattr(self.place.owner, self.place.name, value)


def refill(container: Any, contents: Any) -> None:
    """Changes no more of a list, deque or dict than it must, since other threads may be reading it."""
    if isinstance(container, list):
        container[:] = contents
        return
    if len(container) > len(contents) or not all(map(operator.is_, container, contents)):
        container.clear()
    if isinstance(container, deque):
        container.extend([*contents][len(container) :])
        return
    for key, item in contents.items():
        if container.get(key, MISSING) is not item:
            container[key] = item


def _overwrite(old: Any, new: Any) -> Any:
    """`new`, held in the lists and dicts of `old` where they correspond, so that others who hold those see it."""
    if type(old) is not type(new):
        return new
    if isinstance(old, list | deque):
        refill(old, [*map(_overwrite, old, new), *[*new][len(old) :]])
    elif isinstance(old, tuple) and len(old) == len(new):
        items = [*map(_overwrite, old, new)]
        return old if all(map(operator.is_, old, items)) else new
    elif isinstance(old, dict) or _tree.is_record(old):
        entries, given = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
        refill(entries, {key: _overwrite(entries.get(key), item) for key, item in given.items()})
    else:
        return new
    return old
