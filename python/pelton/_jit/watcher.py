"""Keeps each place that a trace uses as it found it, tells what the function changed there, and undoes that."""

import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton._jit import stand_ins
from pelton._jit.history import History
from pelton._jit.locks import Claim
from pelton._jit.places import SHALLOW, Cell, Global, Item, Place, Slot, flatten, is_setting, overwrite, refill
from pelton._jit.values import (
    MISSING,
    STAND_INS,
    TENSOR,
    Contents,
    Variable,
    as_guarded,
    is_plain_number,
    original,
    same_value,
)
from pelton._tracing import numbers
from pelton._utils import pytree
from pelton.errors import ExecutionError

# Comparing an array of this many bytes takes a few microseconds.
_LARGE_ARRAY = 1 << 16


class Access(Enum):
    READ = auto()
    # It is read, and perhaps assigned in a way that the bytecode does not show.
    ANY = auto()
    # Only some elements of the array there are read.
    PARTS = auto()
    APPEND = auto()
    # The code has an assignment, which may not be reached.
    MAY_ASSIGN = auto()
    ASSIGNED = auto()


class Seen:
    """A place, how the function has used it, and all that it takes to put it back."""

    def __init__(self, place: Place, is_old: bool, is_whole: bool) -> None:
        self.place, self.is_old = place, is_old
        self.is_read = self.is_assigned = self.is_appended_to = self.is_explored = False
        # Another thread may assign a variable meanwhile. That is not for the trace to undo, or to repeat.
        self.may_be_assigned = not isinstance(place, Global | Cell)
        self.entries, self.value = place.entries(), original(place.value())
        mutable: list[Any] = []
        self.leaves, self.structure = flatten(self.value, mutable)
        self.contents = [(container, _shallow_copy(container)) for container in mutable]
        self.guarded, place.structure = place.flatten() if place.has_settings else (self.leaves, self.structure)
        place.leaves = tuple(map(as_guarded, self.guarded)) if is_whole else (Contents(self.value, False),)
        # What the function finds there, with stand-ins.
        self.given, self.given_leaves = place.value(), self.leaves

    @property
    def is_attribute(self) -> bool:
        place = self.place
        while isinstance(place, Item):
            place = place.parent
        return type(place) in (Place, Slot)

    @property
    def is_replaced(self) -> bool:
        return self.place.value() is not self.given

    @property
    def is_side_effect(self) -> bool:
        """Whether all that the function does with the place is to append to it."""
        return self.is_appended_to and not self.is_read and not self.is_replaced

    def shares_storage(self, other: "Seen") -> bool:
        own, others = ({id(container) for container, _ in seen.contents} for seen in (self, other))
        is_same = self.entries is not None and self.entries is other.entries and self.place.name == other.place.name
        return is_same or not own.isdisjoint({*others, id(other.entries)}) or id(self.entries) in others

    def restore(self) -> None:
        if not self.is_old or self.is_side_effect:
            return
        if self.place.value() is not self.value and (self.may_be_assigned or not self.is_replaced):
            self.place.write(self.value)
        for container, contents in self.contents:
            if _differs(container, contents):
                refill(container, contents)


class Watcher:
    def __init__(self, history: History, claim: Claim) -> None:
        self.history, self._claim = history, claim
        self.seen: dict[Hashable, Seen] = {}
        # The keys of the places and arguments whose numbers have become inputs.
        self.opened: set[Hashable] = set()
        # By id, each container that has been seen, with what it held at first.
        self._first: dict[int, tuple[Any, Any]] = {}
        # By the id of a container, the key of the place through which single items of it are read.
        self._entrances: dict[int, Hashable] = {}
        self._read_whole: set[int] = set()
        self._items: set[tuple[int, str]] = set()
        # By id, each stand-in with the place that it was made for.
        self._stand_ins: dict[int, Seen | None] = {}
        self._by_object: dict[int, Any] = {}
        self._names_by_size: dict[int, str] = {}
        # The objects whose ids are in use as keys, so that no other gets the same id.
        self.kept: list[object] = []

    def ignore(self, arguments: Any) -> None:
        """The containers among the arguments are copies, which the signature guards."""
        mutable: list[Any] = []
        flatten(arguments, mutable)
        self._read_whole.update(map(id, mutable))
        self.kept.append(mutable)

    def is_read(self, place: Place) -> bool:
        return (seen := self.seen.get(place.key)) is not None and seen.is_read

    def has_seen(self, container: object) -> bool:
        return id(container) in self._first

    def may_enter(self, place: Place) -> bool:
        """Whether single items of the container there can be places. That takes a container with one way to it."""
        entries = _entries(place.value())
        if place.key in self.seen or id(entries) in self._read_whole:
            return False
        if self._entrances.setdefault(id(entries), place.key) != place.key:
            return False
        self._claim.take(place.owner)
        if id(entries) not in self._first:
            self._first[id(entries)] = entries, _shallow_copy(entries)
        return True

    def note(self, place: Place, access: Access, is_old: bool) -> Seen | None:
        """Called before the function uses a place. Gives None if another place covers it."""
        if (seen := self.seen.get(place.key)) is None:
            if type(place) is Place and self._is_entry_of_a_container(place):
                return None
            seen = self._add(place, access, is_old)
        seen.may_be_assigned |= access in (Access.ANY, Access.MAY_ASSIGN)
        if access is Access.ASSIGNED:
            seen.is_assigned = True
        elif access is Access.APPEND:
            seen.is_appended_to = True
        elif access is not Access.MAY_ASSIGN and not seen.is_replaced:
            self._read(seen, access)
        return seen

    def _is_entry_of_a_container(self, place: Place) -> bool:
        """Whether the attribute belongs to a dataclass or namespace that another place holds."""
        entries = id(place.entries())
        return entries in self._read_whole or (entries, place.name) in self._items

    def _add(self, place: Place, access: Access, is_old: bool) -> Seen:
        self._claim.take(place.owner)
        is_whole = access is not Access.PARTS or place.value().nbytes < _LARGE_ARRAY
        seen = Seen(place, is_old, is_whole)
        if any(id(container) in self._first for container, _ in seen.contents):
            seen = self._as_at_first(partial(Seen, place, is_old, is_whole))
        self.seen[place.key] = seen
        for container, contents in seen.contents:
            self._first.setdefault(id(container), (container, contents))
        if isinstance(place, Item):
            self._items.add((id(seen.entries), place.name))
        if place.key in self._entrances.values():
            # Items of what it holds have been read.
            self._read(seen, Access.READ)
        return seen

    def _as_at_first(self, look: Callable[[], Seen]) -> Seen:
        """The function may have changed a container already, which it reached through another place."""
        changed = [(each, _shallow_copy(each), first) for each, first in self._first.values() if _differs(each, first)]
        try:
            for container, _, first in changed:
                refill(container, first)
            return look()
        finally:
            for container, present, _ in changed:
                refill(container, present)

    def _read(self, seen: Seen, access: Access) -> None:
        place = seen.place
        if access is not Access.PARTS and type(seen.given) is stand_ins.IndexedArray:
            place.leaves[0].include_all()
            self._give(seen, [seen.value])
        if seen.is_read:
            return
        seen.is_read = True
        for container, _ in seen.contents:
            self._read_whole.add(id(container))
        if place.has_settings:
            self._open_settings(seen)
        elif seen.is_old and seen.leaves and seen.structure != SHALLOW:
            self._put_stand_ins(seen)
        tensors = [leaf for leaf in seen.leaves if isinstance(leaf, Tensor)]
        growth = () if self.history.has_fixed_sizes else self.history.growth.get(place.key, ())
        for tensor, axes in zip(tensors, growth, strict=False):
            shape = _core.outside_trace(lambda tensor=tensor: tensor.shape)  # type: ignore[misc]
            _core.trace_declare(tensor, [self._name_for(n) if at in axes else None for at, n in enumerate(shape)])

    def _name_for(self, size: int) -> str:
        """Caches that are equally long now are taken to grow together."""
        return self._names_by_size.setdefault(size, f"cached_{len(self._names_by_size)}")

    # Stand-ins.

    def _put_stand_ins(self, seen: Seen) -> None:
        place, guarded = seen.place, [*seen.place.leaves]
        if all(leaf is TENSOR or leaf is MISSING or type(leaf) in (str, bool) for leaf in guarded):
            return
        inputs = self.history.inputs(place.key)
        present, structure = flatten(seen.given)
        if structure != seen.structure:
            return
        given = [*present]
        for at, (old, leaf) in enumerate(zip(seen.leaves, present, strict=True)):
            if original(leaf) is not old or isinstance(old, Tensor | str):
                continue
            if at in inputs and is_plain_number(old):
                guarded[at] = Variable(old)
                given[at] = numbers.variable(guarded[at], place.label) if leaf is old else leaf
            elif leaf is old and type(guarded[at]) is Contents and not guarded[at].is_whole:
                given[at] = stand_ins.IndexedArray.of(guarded[at])
            elif leaf is old and type(old) not in (int, float, bool):
                given[at] = self._stand_in_for(old, place.label)
        made = [(new, old) for new, old in zip(given, present, strict=True) if new is not old]
        for stand_in, old in made:
            self._register(stand_in, old, seen)
        # Some places, such as the arguments of a `partial`, cannot be written.
        with suppress(AttributeError, TypeError):
            if made:
                self._give(seen, given)
            place.leaves = tuple(guarded)
            if any(type(leaf) is Variable for leaf in guarded):
                self.opened.add(place.key)

    def stand_in_for_argument(self, value: Any, label: str) -> Any:
        if (stand_in := self._stand_in_for(value, label)) is not value:
            self._register(stand_in, value, None)
        return stand_in

    def _stand_in_for(self, value: Any, label: str) -> Any:
        """One object gets one stand-in, so that `is` keeps its answers."""
        if id(value) not in self._by_object:
            self._by_object[id(value)] = stand_ins.for_object(value, label, bool(self.history.changing))
        return self._by_object[id(value)]

    def _register(self, stand_in: Any, value: Any, seen: Seen | None) -> None:
        self._stand_ins[id(stand_in)] = seen
        STAND_INS[id(stand_in)] = stand_in, value

    def _give(self, seen: Seen, leaves: list[Any]) -> None:
        value = overwrite(seen.given, pytree.unflatten(seen.structure, leaves))
        if value is not seen.given:
            former, seen.given = seen.given, value
            try:
                seen.place.write(value)
            except (AttributeError, TypeError):
                seen.given = former
                raise
        seen.given_leaves = leaves

    def _open_settings(self, seen: Seen) -> None:
        """Replaces the numbers in an optimizer's groups by ones that each call looks up again."""
        optimizer = seen.place.owner

        def opened(number: int, key: str, part: int | None, example: Any) -> numbers.TracedFloat:
            def value() -> Any:
                entry = object.__getattribute__(optimizer, "__dict__")["param_groups"][number][key]
                # While a trace runs, the group holds a stand-in.
                entry = original(entry if part is None else entry[part])
                return _core.outside_trace(entry.item) if isinstance(entry, Tensor) else entry

            stand_in = numbers.TracedFloat(value, f"{type(optimizer).__name__}.param_groups[{number}][{key!r}]")
            self._register(stand_in, original(example), seen)
            return stand_in

        for number, group in enumerate(seen.value):
            for key, entry in group.items():
                if is_setting(entry) and isinstance(entry, tuple | list):
                    parts = (opened(number, key, part, item) for part, item in enumerate(entry))
                    group[key] = [*parts] if isinstance(entry, list) else tuple(parts)
                elif is_setting(entry):
                    group[key] = opened(number, key, None, entry)
        seen.given_leaves = pytree.leaves(seen.value)

    # Changes.

    def is_unchanged(self, seen: Seen, at: int, leaf: Any) -> bool:
        """Whether the function has left this leaf as it found it."""
        if leaf is seen.given_leaves[at]:
            return not isinstance(leaf, set) or all(each is not leaf or leaf == first for each, first in seen.contents)
        if (maker := self._stand_ins.get(id(leaf))) is not None:
            is_shared = maker is not seen and seen.shares_storage(maker)
            return original(leaf) is seen.leaves[at] and (is_shared or not numbers.is_open(leaf))
        # An input that is assigned its present value has changed for the other values.
        return not numbers.is_open(seen.given_leaves[at]) and same_value(seen.leaves[at], leaf)

    def changes(self) -> dict[Seen, tuple[list[Any], pytree.Structure]]:
        """The places that the function has changed so far, with what they hold now."""
        found = {}
        for seen in self.seen.values():
            is_replaced = seen.is_replaced
            if not (is_replaced or seen.contents) or seen.is_side_effect or self.is_covered(seen.place):
                continue
            if is_replaced and not seen.may_be_assigned:
                continue
            leaves, structure = flatten(seen.place.value())
            is_alike = structure == seen.structure and len(leaves) == len(seen.leaves)
            if not is_alike or not all(self.is_unchanged(seen, at, leaf) for at, leaf in enumerate(leaves)):
                found[seen] = leaves, structure
        return found

    def is_covered(self, place: Place) -> bool:
        """Whether it is an item of a container that has since become a place as a whole."""
        return isinstance(place, Item) and (place.parent.key in self.seen or self.is_covered(place.parent))

    def refresh(self, owner: object) -> None:
        """Takes a new look at the attributes of an object, which have changed outside the trace."""
        for seen in self.seen.values():
            if seen.place.owner is owner and not seen.place.has_settings:
                fresh = Seen(seen.place, seen.is_old, True)
                for name in ("value", "leaves", "structure", "contents", "guarded", "given", "given_leaves"):
                    setattr(seen, name, getattr(fresh, name))
                self._first |= {id(container): (container, contents) for container, contents in fresh.contents}

    def undo(self) -> None:
        """It works from any moment of the trace, and can be repeated."""
        for seen in reversed(self.seen.values()):
            if seen.is_side_effect and type(seen.value) is list:
                # What was appended outlives the trace, so it gets the numbers of this call.
                for at in range(len(seen.contents[0][1]), len(seen.value)):
                    if numbers.is_host_number(item := seen.value[at]):
                        # A reading of the clock has no such number, and makes the trace fail.
                        with suppress(ExecutionError):
                            seen.value[at] = numbers.present(item)
            seen.restore()
        for key in self._stand_ins:
            STAND_INS.pop(key, None)


def _entries(container: Any) -> Any:
    return container if isinstance(container, dict) else vars(container)


def _shallow_copy(container: Any) -> Any:
    return (
        {**container} if isinstance(container, dict) else {*container} if isinstance(container, set) else [*container]
    )


def _differs(container: Any, copy: Any) -> bool:
    if isinstance(container, set):
        return bool(container != copy)
    if len(container) != len(copy) or not all(map(operator.is_, container, copy)):
        return True
    return isinstance(container, dict) and not all(map(operator.is_, container.values(), copy.values()))
