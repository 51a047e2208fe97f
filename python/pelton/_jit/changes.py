"""Turns what a traced function did to Python's state into what each call must do."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit.libraries import has_watched_attributes
from pelton._jit.places import SHALLOW, Place, Rebinding
from pelton._jit.reach import Reach
from pelton._jit.values import MISSING, Contents, has_become_another_number, original, same_value
from pelton._jit.watcher import Seen, Watcher
from pelton._tracing import numbers
from pelton._utils import pytree
from pelton.errors import ExecutionError
from pelton.nn import Module, Parameter
from pelton.optim import Optimizer

# A new tensor, with the position of the one that it replaces.
Output: TypeAlias = tuple[Tensor, int | None]


class Changes:
    """It is made at the end of the trace, while the places still hold what the function left there."""

    def __init__(self, watcher: Watcher, reach: Reach, is_called: bool) -> None:
        """A trace that is not to be called, as for an export, repeats only the changes of modules and optimizers."""
        self._watcher, self._reach = watcher, reach
        self.rebindings: list[Rebinding] = []
        self.outputs: list[Output] = []
        # Whether a second call could do the same. It cannot if the function left a new object behind.
        self.can_be_repeated = True
        # For each place so far, whether it needs a guard.
        self._is_guarded: dict[Seen, bool] = {}
        changes = watcher.changes()
        for seen in watcher.seen.values():
            _check_arrays_unchanged(seen)
            if not seen.is_old or not (is_called or _keeps_only_tensors(seen.place)):
                is_guarded = seen.is_read and seen not in changes
            elif seen.is_side_effect:
                is_guarded = self._add_appended_tensors(seen)
            else:
                is_guarded = self._add(seen, changes.get(seen))
            self._is_guarded[seen] = is_guarded

    def _add(self, seen: Seen, change: tuple[list[Any], pytree.Structure] | None) -> bool:
        """Tells whether the place needs a guard. What the function overwrites without a look may hold anything."""
        place, old = seen.place, seen.leaves
        leaves, structure = change or (seen.given_leaves, seen.structure)
        # An assignment to a property leaves nothing in the place.
        is_assigned = seen.is_replaced or (seen.is_assigned and seen.value is not MISSING)
        is_reset = is_assigned and not seen.is_read and not seen.is_appended_to
        if _keeps_only_tensors(place):
            is_reset &= all(isinstance(leaf, Tensor) for leaf in leaves)
        if change is None and not is_reset:
            return True
        _check_can_change(seen, leaves, structure, is_reset)
        is_alike = structure == seen.structure and not is_reset
        # Equal numbers may be one object, so among numbers only a stand-in shows where a leaf came from.
        at_by_id = {
            id(leaf): at
            for at, leaf in enumerate(() if is_reset else seen.given_leaves)
            if not isinstance(leaf, set) and (numbers.is_open(leaf) or not numbers.is_number(leaf))
        }
        kept = tuple(at_by_id[id(leaf)] if id(leaf) in at_by_id else self._maker(place, leaf) for leaf in leaves)
        if _keeps_only_tensors(place) and not is_reset:
            others = (at for at, leaf in enumerate(old) if not isinstance(leaf, Tensor))
            kept = tuple(
                next(others) if callable(at) or not isinstance(leaf, Tensor) else at
                for at, leaf in zip(kept, leaves, strict=True)
            )
        self.rebindings.append(Rebinding(place, structure, kept, not seen.is_replaced and not is_reset))
        replaced = old if is_alike else [None] * len(leaves)
        for number, (leaf, at, before) in enumerate(zip(leaves, kept, replaced, strict=True)):
            if at is None:
                self.outputs.append((leaf, _core.trace_position(before) if isinstance(before, Tensor) else None))
            elif has_become_another_number(before, leaf):
                self._watcher.history.note_change(place.key, number)
        growth = [_changed_axes(*pair) for pair in zip(replaced, leaves, strict=True) if isinstance(pair[1], Tensor)]
        if any(growth):
            self._watcher.history.growth[place.key] = growth
        return not is_reset

    def _add_appended_tensors(self, seen: Seen) -> bool:
        """Appending is a side effect, but tensors that go to an attribute are the object's state, such as a cache."""
        if not seen.is_attribute or isinstance(seen.value, set):
            return False
        first = seen.contents[0][1]
        before = set(map(id, first))
        added = (
            seen.value[len(first) :] if type(seen.value) is list else [it for it in seen.value if id(it) not in before]
        )
        leaves, structure = pytree.flatten(added)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return False
        seen.is_read = True
        if type(seen.value) is not list:
            return self._add(seen, pytree.flatten(seen.value))
        kept = tuple(self._maker(seen.place, leaf) for leaf in leaves)
        self.rebindings.append(Rebinding(seen.place, structure, kept, False, appends=True))
        self.outputs += [(leaf, None) for leaf in leaves if isinstance(leaf, Tensor)]
        return False

    def _maker(self, place: Place, leaf: Any) -> Callable[[], Any] | None:
        """What makes this leaf again for a call, or None if the program does."""
        if isinstance(leaf, Tensor):
            return None
        if numbers.is_open(leaf):
            make = numbers.evaluator(leaf)
            # A number that calls cannot work out must fail now, and not after a call has changed the weights.
            _core.outside_trace(make)
            return make
        leaf = original(leaf)
        is_old = self._reach.is_old(leaf)
        if isinstance(leaf, set) or (isinstance(leaf, np.ndarray | bytearray) and not is_old):
            return leaf.copy().copy
        if is_old:
            return lambda: leaf
        if self._reach.holds_tensors(leaf):
            raise ExecutionError(
                f"jit: {place.label} got a new {type(leaf).__name__} with tensors in it during the trace; create it "
                "before the call, or keep the tensors in a tuple, list, dict or dataclass"
            )
        self.can_be_repeated &= not (has_watched_attributes(type(leaf)) or hasattr(leaf, "__next__"))
        return lambda: leaf

    def locate(self, tensors: list[Tensor], is_argument: Callable[[int], bool]) -> list[Place]:
        """The places to guard, with the positions of their tensors. Puts those very objects into `tensors`."""
        by_slot = {_core.handle_id(tensor): at for at, tensor in enumerate(tensors) if not is_argument(at)}
        # The backward pass may have read further places since.
        guarded = [seen for seen in self._watcher.seen.values() if self._is_guarded.get(seen, seen.is_read)]
        for seen in guarded:
            positions = [
                by_slot.get(_core.handle_id(leaf)) if isinstance(leaf, Tensor) else None for leaf in seen.guarded
            ]
            seen.place.positions = tuple(positions)
            for position, leaf in zip(positions, seen.guarded, strict=True):
                if position is not None:
                    tensors[position] = leaf
        # An object of unknown age may be a copy that the trace made, with stand-ins in it.
        return [seen.place for seen in guarded if seen.is_old or seen.place.follow({}) is None]


def _keeps_only_tensors(place: Place) -> bool:
    """Only the tensors of a module or an optimizer are saved, copied to replicas, and kept through a failed step."""
    cls = type(place.owner)
    # A cached property is no state: whoever lacks its value works it out again.
    return issubclass(cls, Module | Optimizer) and not isinstance(getattr(cls, place.name, None), cached_property)


def _check_arrays_unchanged(seen: Seen) -> None:
    for guarded in seen.place.leaves:
        if type(guarded) is Contents and seen.is_old and seen.is_read and not guarded.matches(guarded.buffer):
            raise ExecutionError(
                f"jit: the array in {seen.place.label} was written during the trace, which would happen once and not "
                "at each call; keep it in a tensor, or write it in pt.host_callback"
            )


def _check_can_change(seen: Seen, new: list[Any], structure: pytree.Structure, is_reset: bool) -> None:
    place, known = seen.place, set(map(id, seen.leaves))
    if any(isinstance(leaf, Parameter) and id(leaf) not in known for leaf in new):
        raise ExecutionError(f"jit: {place.label} got a new Parameter during the trace; create it before the call")
    before, after = (
        [leaf for leaf in side if not isinstance(leaf, Tensor) and leaf is not MISSING]
        for side in (seen.given_leaves, new)
    )
    sets = zip(place.leaves, seen.leaves, strict=False)
    keeps_the_rest = is_reset or (
        len(before) == len(after)
        and all(a is b or (not numbers.is_open(a) and same_value(a, b)) for a, b in zip(before, after, strict=True))
        and all(guarded == leaf for guarded, leaf in sets if type(guarded) is frozenset)
    )
    if _keeps_only_tensors(place) and (place.has_settings or place.value() is MISSING or not keeps_the_rest):
        raise ExecutionError(
            f"jit: {place.label} was changed during the trace, but a compiled function can change only the tensors "
            "of a module or an optimizer; keep it in a tensor, or change it outside"
        )
    if SHALLOW in (structure, seen.structure):
        raise ExecutionError(
            f"jit: {place.label} was changed during the trace, but calls cannot repeat that for a container that "
            "holds itself or cannot be copied; change it outside"
        )


def _changed_axes(old: Tensor | None, new: Tensor) -> set[int]:
    if not isinstance(old, Tensor) or old.ndim != new.ndim:
        return set()
    return {axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=True)) if repr(a) != repr(b)}
