"""Sees which attributes a trace reads and assigns, and undoes the assignments afterwards.

It watches modules, optimizers, the user's objects among the arguments, and those that any of these hold.
Attribute access is intercepted only while a trace runs, so that eager code pays nothing for it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, TypeAlias, TypeVar

from pelton import _core, _tree
from pelton._cleanup import with_cleanup
from pelton._core import Tensor
from pelton._jit import session
from pelton._jit.locks import Claim
from pelton._jit.numbers import TracedFloat
from pelton._jit.places import MISSING, Place, Rebinding, as_guarded, is_setting, refill, same_value
from pelton.errors import ExecutionError
from pelton.nn import Module, Parameter
from pelton.optim import Optimizer

# By the owner's id and the attribute's name: the axes that an earlier trace saw change, for each tensor there.
Growth: TypeAlias = dict[tuple[int, str], list[set[int]]]
_Result = TypeVar("_Result")


class _Seen:
    """A place, and all that it takes to put it back."""

    def __init__(self, place: Place, is_read: bool) -> None:
        self.place, self.is_read, self.value = place, is_read, place.value()
        # What the function overwrites without a look may hold anything.
        self.is_guarded = True
        mutable: list[Any] = []
        self.leaves, self.structure = _tree.flatten(self.value, mutable)
        self.contents = [(container, container.copy()) for container in mutable]
        self.guarded, place.structure = place.flatten()
        place.leaves = tuple(map(as_guarded, self.guarded))
        place.text = place.describe()

    def restore(self) -> None:
        entries = object.__getattribute__(self.place.owner, "__dict__")
        if self.value is MISSING:
            entries.pop(self.place.name, None)
        else:
            entries[self.place.name] = self.value
        for container, contents in self.contents:
            refill(container, contents)


class Watcher:
    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self._seen: dict[tuple[int, str], _Seen] = {}
        self._newborn: dict[int, object] = {}
        self._names_by_size: dict[int, str] = {}
        # For each class that is being intercepted, the methods that it had of its own.
        self._own_methods: dict[type, dict[str, Any]] = {}
        self._claim = Claim()

    def watch(self, arguments: Iterable[object], work: Callable[[], _Result]) -> _Result:
        """One thread at a time may do this."""

        def watched() -> _Result:
            _watching[self] = threading.get_ident()
            self._include([Module, Optimizer, *map(type, filter(_is_plain_object, arguments))])
            return work()

        return self._claim.hold(lambda: with_cleanup(watched, self.undo))

    def undo(self) -> None:
        """It works from any moment of the trace, and can be repeated."""
        for cls, own in reversed(self._own_methods.items()):
            for name in _INTERCEPTED:
                if name in own:
                    setattr(cls, name, own[name])
                elif name in vars(cls):
                    delattr(cls, name)
        for seen in reversed(self._seen.values()):
            seen.restore()
        _watching.pop(self, None)

    def _include(self, classes: Iterable[type]) -> None:
        for cls in classes:
            if cls not in self._own_methods:
                self._own_methods[cls] = {name: vars(cls)[name] for name in _INTERCEPTED if name in vars(cls)}
                for name in _INTERCEPTED:
                    _intercept(cls, name, self._note)

    def _note(self, method: str, owner: object, name: str = "", value: Any = MISSING) -> None:
        if method == "__init__":
            self._newborn[id(owner)] = owner
        if self.is_new(owner) or name.startswith("__"):
            return
        if (id(owner), name) not in self._seen:
            self._watch(owner, name, is_read=method != "__setattr__")
        if method != "__getattribute__":
            _check_outside_regions(self._seen[id(owner), name].place, value)

    def is_new(self, owner: object) -> bool:
        return id(owner) in self._newborn

    def _watch(self, owner: object, name: str, is_read: bool) -> None:
        self._claim.take(owner)
        place = Place(owner, name, name == "param_groups" and issubclass(type(owner), Optimizer))
        seen = self._seen[id(owner), name] = _Seen(place, is_read)
        if place.has_settings:
            _open_settings(owner, seen.value)
            seen.leaves, seen.structure = _tree.flatten(seen.value)
        self._include([type(leaf) for leaf in seen.leaves if _is_plain_object(leaf)])
        tensors = [leaf for leaf in seen.leaves if isinstance(leaf, Tensor)]
        for tensor, axes in zip(tensors, self._growth.get((id(owner), name), ()), strict=False):
            shape = _core.outside_trace(lambda tensor=tensor: tensor.shape)  # type: ignore[misc]
            _core.trace_declare(tensor, [self._name_for(n) if at in axes else None for at, n in enumerate(shape)])

    def _name_for(self, size: int) -> str:
        """Caches that are equally long now are taken to grow together."""
        return self._names_by_size.setdefault(size, f"cached_{len(self._names_by_size)}")

    def refresh(self, owner: object) -> None:
        for key, seen in self._seen.items():
            if seen.place.owner is owner and not seen.place.has_settings:
                self._seen[key] = _Seen(seen.place, seen.is_read)

    def rebindings(self) -> tuple[list[Rebinding], list[tuple[Tensor, int | None]]]:
        """The attributes that now hold other tensors, and those tensors, each with the position that it replaces."""
        rebindings, results = [], []
        for key, seen in self._seen.items():
            place, old = seen.place, seen.leaves
            leaves, structure = _tree.flatten(place.value())
            is_reset = not seen.is_read and all(isinstance(leaf, Tensor) for leaf in leaves)
            if structure == seen.structure and all(map(same_value, old, leaves)) and not is_reset:
                continue
            _check_only_tensors_changed(place, old, leaves, is_reset)
            at_by_id = {id(leaf): at for at, leaf in enumerate(old) if seen.is_read}
            others = (at for at, leaf in enumerate(old) if not isinstance(leaf, Tensor))
            kept = tuple(at_by_id.get(id(leaf)) if isinstance(leaf, Tensor) else next(others) for leaf in leaves)
            rebindings.append(Rebinding(place, structure, kept, place.value() is seen.value and not is_reset))
            seen.is_guarded = not is_reset
            replaced = old if structure == seen.structure and not is_reset else [None] * len(leaves)
            for leaf, at, before in zip(leaves, kept, replaced, strict=True):
                if at is None:
                    results.append((leaf, None if before is None else _core.trace_position(before)))
            growth = [
                _changed_axes(*pair) for pair in zip(replaced, leaves, strict=True) if isinstance(pair[1], Tensor)
            ]
            if any(growth):
                self._growth[key] = growth
        return rebindings, results

    def locate(self, tensors: list[Tensor], is_argument: Callable[[int], bool]) -> list[Place]:
        """The places to guard, with the positions of their tensors. Puts those very objects into `tensors`."""
        by_slot = {_core.handle_id(tensor): at for at, tensor in enumerate(tensors) if not is_argument(at)}
        guarded = [seen for seen in self._seen.values() if seen.is_guarded]
        for seen in guarded:
            positions = [
                by_slot.get(_core.handle_id(leaf)) if isinstance(leaf, Tensor) else None for leaf in seen.guarded
            ]
            seen.place.positions = tuple(positions)
            for position, leaf in zip(positions, seen.guarded, strict=True):
                if position is not None:
                    tensors[position] = leaf
        return [seen.place for seen in guarded]


# Those at work, with their threads.
_watching: dict[Watcher, int] = {}


def _undo_traces_of_other_threads() -> None:
    for watcher, thread in reversed([*_watching.items()]):
        if thread != threading.get_ident():
            watcher.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_traces_of_other_threads)

_INTERCEPTED = ("__getattribute__", "__setattr__", "__delattr__", "__init__")
_IMMUTABLE_TYPE = 1 << 8


def _is_plain_object(value: object) -> bool:
    """One of a class written in Python, which counts as the same argument whatever its attributes become."""
    cls = type(value)
    # Loggers, queues and Pelton's own objects change themselves as they are used, and no result depends on that.
    package = cls.__module__.partition(".")[0]
    if (
        package == "pelton"
        or package in sys.stdlib_module_names
        or issubclass(cls, Module | Optimizer | Tensor | Enum | type)
    ):
        return False
    return bool(cls.__dictoffset__) and not cls.__flags__ & _IMMUTABLE_TYPE and cls.__eq__ is object.__eq__


def _intercept(cls: type, method: str, note: Callable[..., None]) -> None:
    """Makes `method` report to `note` first, on the tracing thread."""
    original = getattr(cls, method)

    def intercepted(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if session.active():
            note(method, self, *(() if method == "__init__" else args))
        return original(self, *args, **kwargs)

    setattr(cls, method, intercepted)


def _open_settings(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    """Replaces the numbers in the groups by ones that each call looks up again."""

    def opened(number: int, key: str, part: int | None, example: Any) -> TracedFloat:
        def value() -> Any:
            entry = vars(optimizer)["param_groups"][number][key]
            entry = entry if part is None else entry[part]
            # While this trace runs, the group holds the stand-in itself.
            entry = example if entry is stand_in else entry
            return _core.outside_trace(entry.item) if isinstance(entry, Tensor) else entry

        stand_in = TracedFloat(value, f"{type(optimizer).__name__}.param_groups[{number}][{key!r}]")
        return stand_in

    for number, group in enumerate(groups):
        for key, entry in group.items():
            if is_setting(entry) and isinstance(entry, tuple | list):
                group[key] = tuple(opened(number, key, part, item) for part, item in enumerate(entry))
            elif is_setting(entry):
                group[key] = opened(number, key, None, entry)


def _check_outside_regions(place: Place, value: Any) -> None:
    tracing = session.active()
    if tracing is not None and tracing.open_regions and value is not place.value():
        raise ExecutionError(
            f"jit: {place.label} cannot be assigned inside cond or while_loop; return the value from there, "
            "or change the tensor in place"
        )


def _check_only_tensors_changed(place: Place, old: list[Any], new: list[Any], is_reset: bool) -> None:
    before, after = (
        [leaf for leaf in side if not isinstance(leaf, Tensor) and leaf is not MISSING] for side in (old, new)
    )
    known = set(map(id, old))
    if any(isinstance(leaf, Parameter) and id(leaf) not in known for leaf in new):
        raise ExecutionError(f"jit: {place.label} got a new Parameter during the trace; create it before the call")
    keeps_the_rest = is_reset or (len(before) == len(after) and all(map(same_value, before, after)))
    if place.has_settings or place.value() is MISSING or not keeps_the_rest:
        raise ExecutionError(
            f"jit: {place.label} was changed during the trace, which would happen once and not at each call; "
            "only tensors can change in a compiled function, so keep it in a tensor, or change it outside"
        )


def _changed_axes(old: Tensor | None, new: Tensor) -> set[int]:
    if not isinstance(old, Tensor) or old.ndim != new.ndim:
        return set()
    return {axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=True)) if repr(a) != repr(b)}
