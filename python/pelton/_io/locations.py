"""On which devices `load` puts tensors."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

from pelton import _core
from pelton._core import Device, Tensor
from pelton._messages import type_name
from pelton.errors import DTypeError, Error

MapLocation: TypeAlias = Device | str | Mapping[str, Any] | Callable[[Tensor, str], Tensor | None] | None
# It is given a tensor in the host's memory and the name of the device that it was saved from, and moves it.
Place: TypeAlias = Callable[[Tensor, str], Tensor]


def device_or_name(name: str) -> Device | str:
    """A device that a file names. It stays a name on a machine that lacks it."""
    try:
        return Device(name)
    except Error:
        return name


def placing(map_location: MapLocation) -> Place:
    """What `map_location` leaves open goes back to its device, or stays on the CPU if there is no such device."""
    if isinstance(map_location, Device | str):
        target = Device(map_location)
        return lambda x, _: _core.to_device(x, target)
    if not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        raise DTypeError(f"load: map_location must be a device, a dict or a function, not {type_name(map_location)}")
    find = cache(device_or_name)

    def place(x: Tensor, location: str) -> Tensor:
        if isinstance(map_location, Mapping) and location in map_location:
            return _core.to_device(x, Device(map_location[location]))
        if callable(map_location) and (chosen := map_location(x, location)) is not None:
            if not isinstance(chosen, Tensor):
                raise DTypeError(f"load: map_location must return a tensor or None, not {type_name(chosen)}")
            return chosen
        device = find(location)
        return x if isinstance(device, str) or location == "cpu" else _core.to_device(x, device)

    return place
