"""Lazy attributes of a package: a submodule is imported when one of its names is first used."""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

# A fork waits only this long, since the importing thread may need a lock that another fork hook has taken.
_PATIENCE_SECONDS = 5.0

_importing: list[int] = []


def attach(
    package: str, submodules: Sequence[str], members: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `members` lists, by submodule, the names that come from it."""
    namespace = vars(sys.modules[package])
    homes = {name: name for name in submodules} | {name: home for home, names in members.items() for name in names}

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = _import(f"{package}.{homes[name]}")
        namespace[name] = module if name in submodules else getattr(module, name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *homes})


def _import(name: str) -> object:
    thread = threading.get_ident()
    _importing.append(thread)
    try:
        return importlib.import_module(name)
    finally:
        _importing.remove(thread)


def _wait_for_other_threads() -> None:
    """The child of a fork would wait for ever for a module that another thread had half imported."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while set(_importing) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_threads)
