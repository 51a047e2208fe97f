"""One function on the parts of a batch, each on a device of its own."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from pelton import _core, _pickling, _tree
from pelton._core import Device, Tensor
from pelton._devices import default_device
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import Module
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
        raise DTypeError(f"pmap: needs a function or a Module, not {type(fn).__name__}")
    return _Mapped(fn, _batches.device_list("pmap", devices))


class _Mapped:
    """Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], devices: list[Device]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._devices = function, devices

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        parts = Batch("pmap", (args, kwargs)).split(len(self._devices))
        return _map([self._function] * len(parts), parts, self._devices, False)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return _pickling.global_name(self) or (_Mapped, (self._function, self._devices))


def _map(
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
        return _tree.leaves_of_type(Tensor, results[at])

    tensors = _core.map_shards(devices, first_changes_alone, shard)
    return [_tree.replace_leaves(Tensor, result, own) for result, own in zip(results, tensors, strict=True)]


class DataParallel(Module):
    """Runs `module` on a part of the batch on each device, and gives what it would for the whole batch.

    Results with rows are joined. A 0-d float counts as a mean over the rows, and a 0-d integer as a sum. Each part has
    its own batch statistics and random masks, and the first one updates the buffers.
    """

    def __init__(self, module: Module, devices: Iterable[Device | str]) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise DTypeError(f"DataParallel: needs a Module, not {type(module).__name__}")
        self.module, self.devices = module, _batches.device_list("DataParallel", devices)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch("DataParallel", (args, kwargs))
        devices = [device for at, device in enumerate(self.devices) if at == 0 or batch.rows > at]
        parts = batch.split(len(devices))
        modules: list[Callable[..., Any]] = [self.module, *(_replica(self.module, {}) for _ in parts[1:])]
        leaves, structures = zip(*map(_tree.flatten, _map(modules, parts, devices, True)), strict=True)
        if any(structure != structures[0] for structure in structures):
            raise InvalidValueError("DataParallel: the module's results are nested differently on different devices")
        rows = [part.rows for part in parts]
        return _tree.unflatten(structures[0], [_joined(each, rows, batch) for each in zip(*leaves, strict=True)])


def _replica(module: Module, known: dict[int, Module]) -> Module:
    """The same tensors in modules of its own, so that the attributes that `forward` sets are no other shard's."""
    if not issubclass(type(module), Module):
        # It is compiled.
        return module
    if id(module) not in known:
        twin = known[id(module)] = object.__new__(type(module))
        children = {name: _replica(child, known) for name, child in module._members("module")}
        vars(twin).update(vars(module) | children, _roles=dict(module._roles), _transient=set(module._transient))
    return known[id(module)]


def _joined(results: tuple[Any, ...], rows: list[int], batch: Batch) -> Any:
    first = results[0]
    if not isinstance(first, Tensor):
        if any(other is not first and other != first for other in results):
            raise InvalidValueError(f"DataParallel: cannot join the results {results}; return tensors")
        return first
    parts = [result.to_device(batch.device) for result in results]
    if len(parts) == 1:
        return parts[0]
    if first.ndim == 0:
        if first.dtype is _core.DTYPES["bool"]:
            raise InvalidValueError("DataParallel: cannot join a 0-d bool; return one for each row")
        is_mean = first.dtype.is_floating_point
        return sum(part * (own / batch.rows) if is_mean else part for part, own in zip(parts, rows, strict=True))
    if first.shape[0] % rows[0] or any(
        part.shape[0] * rows[0] != first.shape[0] * own for part, own in zip(parts, rows, strict=True)
    ):
        raise InvalidValueError(
            f"DataParallel: parts of {rows} rows gave the shapes {[part.shape for part in parts]}, whose first axis "
            "is not the batch; use pmap, and join the results yourself"
        )
    return _core.concat(parts, 0)
