"""Lets go of the traces of a model that has been replaced, since they would keep all its weights alive."""

import weakref
from contextlib import suppress
from typing import Any

from pelton._jit.libraries import has_watched_attributes
from pelton._jit.trace import Trace
from pelton.nn import Module
from pelton.optim import Optimizer


class Retirement:
    """Of the traces whose variables name other objects now, it keeps the latest, so that two models can take turns.

    If an object comes back whose trace it has dropped, then more take turns, and it drops no others.
    """

    def __init__(self) -> None:
        self._dropped: list[weakref.ref[Any]] = []
        self._objects_come_back = False

    def choose(self, traces: list[Trace], new: Trace) -> set[int]:
        """The ids of the traces to drop. `traces` has the latest first."""
        alive = [value for reference in self._dropped if (value := reference()) is not None]
        used = {id(leaf) for place in new.steady for leaf in place.leaves}
        self._objects_come_back |= any(id(value) in used for value in alive)
        if self._objects_come_back:
            return set()
        replaced = [(trace, objects) for trace in traces if (objects := _replaced_objects(trace, used))]
        self._dropped = []
        for value in (*alive, *(value for _, objects in replaced[1:] for value in objects)):
            with suppress(TypeError):
                self._dropped.append(weakref.ref(value))
        return {id(trace) for trace, _ in replaced[1:]}


def _replaced_objects(trace: Trace, used: set[int]) -> list[Any]:
    """The models and other objects that its places held, and that neither they nor the new trace have now."""
    found = []
    for place in trace.place_guards.suspects():
        present = set(map(id, place.flatten()[0]))
        found += [leaf for leaf in place.leaves if id(leaf) not in present and id(leaf) not in used]
    return [it for it in found if issubclass(type(it), Module | Optimizer) or has_watched_attributes(type(it))]
