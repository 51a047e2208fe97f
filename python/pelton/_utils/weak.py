"""A table with weak keys that cannot lose a Ctrl-C."""

import weakref
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class WeakTable(Generic[_Key, _Value]):
    """As `weakref.WeakKeyDictionary`, but the entries of dead keys go when another entry is added.

    That class removes them in a callback, and Python discards a Ctrl-C that arrives in one.
    """

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[_Key], _Value] = {}

    def get(self, key: _Key) -> _Value | None:
        return self._entries.get(weakref.ref(key))

    def add(self, key: _Key, value: _Value) -> _Value:
        for reference in [*self._entries]:
            if reference() is None:
                self._entries.pop(reference, None)
        return self._entries.setdefault(weakref.ref(key), value)

    def discard(self, key: _Key) -> None:
        self._entries.pop(weakref.ref(key), None)

    def keys(self) -> list[_Key]:
        """In the order in which they were added."""
        return [key for reference in [*self._entries] if (key := reference()) is not None]
