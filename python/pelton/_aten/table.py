"""The table of PyTorch's functions by name."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

TABLE: dict[str, Callable[..., Any]] = {}


def named(*names: str) -> Callable[[_Function], _Function]:
    """Enters a function under these names."""

    def enter(function: _Function) -> _Function:
        TABLE.update(dict.fromkeys(names, function))
        return function

    return enter


def aten(function: _Function) -> _Function:
    """Enters a function under its own name."""
    return named(function.__name__)(function)
