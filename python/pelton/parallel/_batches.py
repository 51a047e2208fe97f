"""Dividing a batch, and naming the devices that get its parts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pelton import _core, _tree
from pelton._array.arguments import integer
from pelton._core import Device, Tensor
from pelton._jit.numbers import smaller
from pelton.errors import DTypeError, InvalidValueError

# What surely holds no tensor.
PLAIN = frozenset([bool, bytes, float, int, str, type(None)])


class Part(NamedTuple):
    tree: Any
    rows: int


class Batch:
    """The tensors and arrays of a tree, which agree on their first axis. All else goes to every part."""

    def __init__(self, operation: str, tree: Any) -> None:
        leaves, self._structure = _tree.flatten(tree)
        self._leaves = [Tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        batched = [leaf for leaf in self._leaves if _has_rows(leaf)]
        if not batched:
            raise InvalidValueError(f"{operation}: needs a tensor with a first axis to split")
        self.rows, self.device = batched[0].shape[0], batched[0].device
        if any(leaf.shape[0] != self.rows for leaf in batched):
            shapes = ", ".join(str(leaf.shape) for leaf in batched)
            raise InvalidValueError(
                f"{operation}: splits each tensor along its first axis, but these differ: {shapes}; "
                "let the function close over what is not part of the batch"
            )

    def split(self, count: int) -> list[Part]:
        """The first parts get the rows that are left over."""
        each, spare = self.rows // count, self.rows % count
        bounds = [at * each + smaller(at, spare) for at in range(count + 1)]
        return [self._part(bounds[at], bounds[at + 1]) for at in range(count)]

    def _part(self, start: int, stop: int) -> Part:
        leaves = [leaf[start:stop] if _has_rows(leaf) else leaf for leaf in self._leaves]
        return Part(_tree.unflatten(self._structure, leaves), stop - start)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def moved(tree: Any, device: Device) -> Any:
    if isinstance(tree, Tensor):
        return tree.to_device(device)
    leaves, structure = _tree.flatten(tree)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return tree
    return _tree.unflatten(structure, [leaf.to_device(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def snapshot(tree: Any) -> Any:
    """With the present values of its tensors and arrays, which their owner may go on to change."""
    if type(tree) in PLAIN:
        return tree
    if isinstance(tree, Tensor):
        return _core.snapshot(tree)
    leaves, structure = _tree.flatten(tree)
    if not any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves):
        return tree
    copies = [
        _core.snapshot(x) if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x for x in leaves
    ]
    return _tree.unflatten(structure, copies)


def device_list(operation: str, devices: Iterable[Device | str]) -> list[Device]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise DTypeError(f"{operation}: devices is a list, such as cpu_devices(2), not {devices!r}")
    found = [Device(device) for device in devices]
    if not found:
        raise InvalidValueError(f"{operation}: needs at least one device")
    return found


def count(operation: str, name: str, value: Any) -> int:
    number = int(integer(f"{operation}: {name}", value))
    if number < 1:
        raise InvalidValueError(f"{operation}: {name} must be at least 1, not {number}")
    return number
