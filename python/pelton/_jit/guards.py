"""Checks before each call that the places which a trace read still suit it."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeAlias

from pelton import _core
from pelton._core import Tensor
from pelton._jit.places import Place, is_setting
from pelton._jit.values import MISSING, Contents

# The lookups of a place, and each container in it with its items. `_core.changed_records` checks them by identity.
_Record: TypeAlias = tuple[tuple[Any, ...], ...]
_NEVER_HOLDS: _Record = (({}, None, None),)


class Guards:
    """Usually nothing at all has been assigned. So only a place that holds other objects gets a closer look."""

    def __init__(self, steady: list[Place], moving: list[Place], hidden: list[Tensor | None]) -> None:
        self._followed = [place for place in steady if place.has_inputs] + moving
        self._recorded = [place for place in steady if not place.has_inputs]
        self._arrays = [(place, leaf) for place in self._recorded for leaf in place.leaves if type(leaf) is Contents]
        # By position, the numbers of the recorded places that held that tensor.
        self._holders: dict[int | None, list[int]] = {}
        for at, place in enumerate(self._recorded):
            for position in {*place.positions} - {None}:
                self._holders.setdefault(position, []).append(at)
        # Threads replace the two together.
        self._latest = [_NEVER_HOLDS] * len(self._recorded), hidden

    def tensors(self, strict: bool) -> list[Any] | str:
        """The hidden tensors by position, or how some place has changed.

        If not `strict`, a steady place that has changed beyond recognition keeps its last tensors.
        """
        records, hidden = self._latest
        if changed := _core.changed_records(records, MISSING):
            if isinstance(updated := self._update(changed, strict), str):
                return updated
            hidden = updated
        for place, contents in self._arrays if strict else ():
            if not contents.matches(contents.buffer):
                return f"the elements of {place.label} changed"
        tensors, found = hidden.copy(), dict[int, Tensor]()
        for place in self._followed:
            if change := place.follow(found):
                return change
        for position, tensor in found.items():
            if position in self._holders and _core.handle_id(tensor) != _core.handle_id(tensors[position]):  # type: ignore[arg-type]
                return f"{self._recorded[self._holders[position][0]].label} no longer shares its tensor"
            tensors[position] = tensor
        return tensors

    def suspects(self) -> list[Place]:
        """The places that may hold something else now."""
        return [self._recorded[at] for at in _core.changed_records(self._latest[0], MISSING)] + self._followed

    def _update(self, changed: list[int], strict: bool) -> list[Tensor | None] | str:
        (records, hidden), found, fresh = self._latest, dict[int, Tensor](), {}
        positions = (position for at in changed for position in self._recorded[at].positions)
        for at in chain(changed, (other for position in positions for other in self._holders.get(position, ()))):
            if at not in fresh:
                # The record comes first, so that it cannot hide a change that another thread makes meanwhile.
                fresh[at] = _record(self._recorded[at])
                if change := self._recorded[at].follow(found):
                    if strict:
                        return change
                    fresh[at] = _NEVER_HOLDS
        if found:
            hidden = [found.get(position, tensor) for position, tensor in enumerate(hidden)]
            held = [tensor for position, tensor in enumerate(hidden) if position in self._holders]
            if len(set(map(_core.handle_id, held))) < len(held):  # type: ignore[arg-type]
                return (
                    "two variables or attributes that held different tensors now hold the same one"
                    if strict
                    else hidden
                )
        records = records.copy()
        for at, record in fresh.items():
            records[at] = record
        self._latest = records, hidden
        return hidden


def _record(place: Place) -> _Record:
    mutable: list[Any] = []
    checks: list[tuple[Any, ...]] = [*place.lookups()]
    place.flatten(mutable)
    if place.has_settings:
        # Schedulers assign the settings at each step, so of a group only the keys and the other entries count.
        groups = place.value()
        checks += [_items(groups), *(_items(group.keys()) for group in groups)]
        checks += [(group, key, item) for group in groups for key, item in group.items() if not is_setting(item)]
    for container in mutable:
        if type(container) is dict:
            checks.append((container, tuple(chain.from_iterable(container.items()))))
        else:
            checks += [_items(container), *([_items(container.values())] if isinstance(container, dict) else ())]
    return tuple(checks)


def _items(container: Iterable[Any]) -> tuple[Any, ...]:
    return container, tuple(container)
