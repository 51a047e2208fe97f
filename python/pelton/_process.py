"""What a process has once: threads, memory, streams, and the care that a fork needs."""

import os
from typing import Any

from pelton import _core
from pelton._core import Device
from pelton.providers._registry import in_use


def sync(device: Device | str | None = None) -> None:
    """Waits for the work queued on one device, or on all. Raises the first late error that has not been seen yet."""
    _core.sync(None if device is None else Device(device))


def set_blocking(blocking: bool) -> None:
    """In blocking mode every operation finishes, or raises, before its call returns."""
    _core.set_blocking(bool(blocking))


def set_num_threads(count: int) -> None:
    """Sets how many threads work on one operation. Results do not depend on it."""
    _core.set_num_threads(count)


def get_num_threads() -> int:
    """How many threads work on one operation: by default, as many as the process's affinity and quota allow."""
    return _core.get_num_threads()


def memory_stats() -> dict[str, int]:
    """The allocator's `live_bytes`, `peak_bytes` and `cached_bytes`, and its count of `allocations` so far.

    Queued work has not allocated its results yet.
    """
    return _core.memory_stats()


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


set_blocking(os.environ.get("PELTON_BLOCKING", "").strip().lower() not in ("", "0", "false", "no", "off"))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_core.before_fork,
        after_in_parent=_core.after_fork_in_parent,
        after_in_child=_core.after_fork_in_child,
    )
