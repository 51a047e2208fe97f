"""One function on the parts of a batch, each on a device of its own."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from pelton import _core
from pelton._core import Device, Tensor
from pelton._messages import type_name
from pelton._state.devices import default_device
from pelton._utils import pickling, pytree
from pelton.errors import DTypeError
from pelton.parallel import _batches
from pelton.parallel._batches import Batch, Part


def cpu_devices(count: int) -> list[Device]:
    """`cpu:0` and those after it. Each has its own stream, and they share the cores and the memory."""
    count = _batches.count("cpu_devices", "the count", count)
    return _core.host_devices(min(count, 1 << 32))[:count]


def pmap(fn: Callable[..., Any], devices: Iterable[Device | str]) -> Callable[..., list[Any]]:
    """A function that splits its tensors along axis 0, calls `fn` on all devices at once, and lists the results.

    The calls are one group for the collectives of `pelton.distributed`. Gradients reach the arguments, and what `fn`
    closes over, which is copied to each device as it is needed.
    """
    if not callable(fn):
        raise DTypeError(f"pmap: needs a function or a Module, not {type_name(fn)}")
    return _Mapped(fn, _batches.device_list("pmap", devices))


class _Mapped:
    """Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], devices: list[Device]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._devices = function, devices

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        parts = Batch("pmap", (args, kwargs)).split(len(self._devices))
        return map_parts([self._function] * len(parts), parts, self._devices, False)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.global_name(self) or (_Mapped, (self._function, self._devices))


def map_parts(
    functions: list[Callable[..., Any]], parts: list[Part], devices: list[Device], first_changes_alone: bool
) -> list[Any]:
    calls = [_batches.moved(part.tree, device) for part, device in zip(parts, devices, strict=True)]
    contexts = [contextvars.copy_context() for _ in devices]
    results: list[Any] = [None] * len(devices)

    def shard(at: int) -> list[Tensor]:
        args, kwargs = calls[at]
        try:
            with default_device(devices[at]):
                results[at] = _batches.moved(contexts[at].run(functions[at], *args, **kwargs), devices[at])
        except Exception as error:
            error.add_note(f"in shard {at}, on {devices[at]}")
            raise
        return pytree.leaves_of_type(Tensor, results[at])

    tensors = _core.map_shards(devices, first_changes_alone, shard)
    return [pytree.replace_leaves(Tensor, result, own) for result, own in zip(results, tensors, strict=True)]
