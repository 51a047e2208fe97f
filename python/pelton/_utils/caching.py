"""Attributes that are computed on first use."""

import functools
from typing import Any, Self, TypeVar, overload

_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """Python 3.11's own holds one lock for all instances, which a forked child could find held for ever."""

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> _T: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        # Of two threads that compute it at once, both get the first one's value.
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))  # type: ignore[arg-type, unused-ignore]
