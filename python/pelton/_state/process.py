"""Process-wide settings and statistics: threads, memory and streams. Importing it installs the fork and exit hooks."""

import os
from typing import Any

from pelton import _core
from pelton._core import Device
from pelton._state import at_exit
from pelton.errors import Error
from pelton.providers._registry import in_use


def sync(device: Device | str | None = None) -> None:
    """Waits for the work queued on one device, or on all. Raises the first late error that has not been seen yet.

    Without a device, it also ends a step of `profile` and `dump`.
    """
    _core.sync(None if device is None else Device(device), device is None)


def set_blocking(blocking: bool) -> None:
    """In blocking mode every operation finishes, or raises, before its call returns."""
    _core.set_blocking(bool(blocking))


def set_num_threads(count: int) -> None:
    """Sets how many threads work on one operation. Results do not depend on it."""
    _core.set_num_threads(count)


def get_num_threads() -> int:
    """How many threads work on one operation: by default, as many as the process's affinity and quota allow."""
    return _core.get_num_threads()


def memory_stats() -> dict[str, Any]:
    """The allocator's `live_bytes`, `peak_bytes` and `cached_bytes`, and its count of `allocations` so far.

    `largest` lists the ten largest live buffers of 1 MiB or more, each with its `bytes` and the `site` that made it, as
    "file:line". Queued work has not allocated its results yet.
    """
    return _core.memory_stats() | {
        "largest": [{"bytes": size, "site": site} for size, site in _core.largest_buffers(10)]
    }


def reset_peak_memory() -> None:
    """Lowers `peak_bytes` to `live_bytes`."""
    _core.reset_peak_memory()


def empty_cache() -> None:
    """Gives the memory that is kept for reuse back to the operating system."""
    _core.empty_cache()


def build_info() -> dict[str, Any]:
    """The `version` and `commit` of this build, and the `isa`, `threads` and `providers` in use."""
    return {
        "version": _core.VERSION,
        "commit": _core.COMMIT,
        "isa": _core.instruction_set(),
        "threads": get_num_threads(),
        "providers": in_use(),
    }


# PyO3 derives PanicException from BaseException, which `except Exception` and similar handlers would miss.
_core.PanicException.__bases__ = (RuntimeError, Error)
_core.PanicException.__module__ = _core.__name__

set_blocking(os.environ.get("PELTON_BLOCKING", "").strip().lower() not in ("", "0", "false", "no", "off"))

at_exit.install()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_core.before_fork,
        after_in_parent=_core.after_fork_in_parent,
        after_in_child=_core.after_fork_in_child,
    )
