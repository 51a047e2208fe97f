"""The device on which new tensors are made."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from pelton import _core
from pelton._core import Device, Tensor

DeviceLike: TypeAlias = Device | str | None

CPU = Device("cpu")


class _Default(threading.local):
    device = CPU


_default = _Default()


def get_default_device() -> Device:
    """Where this thread makes a tensor when no device is named."""
    return _default.device


@contextmanager
def default_device(device: Device | str) -> Iterator[Device]:
    """Within it, this thread makes new tensors, and so new modules, on `device`. It is also a decorator."""
    former, _default.device = _default.device, Device(device)
    try:
        yield _default.device
    finally:
        _default.device = former


def set_default_device(device: Device) -> None:
    _default.device = device


def device_or_default(device: DeviceLike) -> Device:
    return _default.device if device is None else Device(device)


def moved(x: Tensor, device: DeviceLike) -> Tensor:
    """`x` on `device`. It is `x` itself if it is there already, or if `device` is None."""
    if device is None:
        return x
    target = Device(device)
    return x if _core.is_on(x, target) else _core.to_device(x, target)


def settled(x: Tensor, device: DeviceLike = None) -> Tensor:
    """Places a newly made tensor on `device`. Without one, it keeps its own device, or else gets the default."""
    return x if device is None and _core.has_device(x) else moved(x, device_or_default(device))
