"""Choosing a module's weights by globs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from pelton._messages import type_name
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._module import Module, _join

_SHOWN = 5


class Patterns:
    """One pattern or several. Each must match something, since one that does not is most likely misspelt."""

    def __init__(self, operation: str, module: Module, match: str | Sequence[str]) -> None:
        if not isinstance(module, Module):
            raise DTypeError(f"{operation}: needs an nn.Module, not {type_name(module)}")
        self._patterns: list[Any] = list(match) if isinstance(match, list | tuple) and match else [match]
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise DTypeError(
                    f"{operation}: a pattern is a string such as 'encoder.*', not {type(pattern).__name__}"
                )
        self._operation = operation
        self._unmatched = list(self._patterns)
        self._candidates: list[str] = []

    def pick(self, path: str, weight: str, aliases: Sequence[str] = ()) -> str | None:
        """The full name of a weight of the module at `path`, if a pattern matches that, an alias or the path."""
        self._candidates.append(full := _join(path, weight))
        names = [full, path, *(_join(path, alias) for alias in aliases)]
        matched = [it for it in self._patterns if any(name == it or fnmatchcase(name, it) for name in names)]
        self._unmatched = [pattern for pattern in self._unmatched if pattern not in matched]
        return full if matched else None

    def check_all_matched(self, what: str) -> None:
        if self._unmatched:
            some = f"the first are {self._candidates[:_SHOWN]}" if self._candidates else "the module has none"
            raise InvalidValueError(f"{self._operation}: no {what} matches {self._unmatched[0]!r}; {some}")
