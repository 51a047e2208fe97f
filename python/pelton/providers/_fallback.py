"""Leave to run elsewhere what a device does not support."""

import threading
from typing import Self, TypeAlias

from pelton import _core
from pelton._core import Device
from pelton._utils import log

Placement: TypeAlias = dict[str, dict[str, int]]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.former: list[_core.Fallback | None] = []


_entered = _Entered()


class Fallback:
    """What `fallback` returns. It holds for the thread that enters it."""

    def __init__(self, devices: list[Device]) -> None:
        self._core = _core.Fallback(devices)

    @property
    def placement(self) -> Placement:
        """By device, how many operations of each name went there, of those that were meant for a plugin's device."""
        return self._core.report

    def __enter__(self) -> Self:
        _entered.former.append(_core.set_fallback(self._core))
        return self

    def __exit__(self, *exception: object) -> None:
        _core.set_fallback(_entered.former.pop())
        log.info("providers", "under a fallback, the operations went to %s", self.placement)


def fallback(*devices: Device | str) -> Fallback:
    """Within `with fallback("cpu"):`, an operation that its tensors' device does not support runs on the first of
    `devices` that does, by default the CPU, and its result is copied back. Outside, such an operation is an error.
    """
    return Fallback([Device(device) for device in devices or ["cpu"]])
