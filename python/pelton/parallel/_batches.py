"""Dividing a batch, joining its results, and naming the devices that get its parts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pelton import _core
from pelton._array.arguments import integer
from pelton._array.dtypes import INTEGERS
from pelton._core import Device, Tensor
from pelton._tracing.numbers import smaller, surely_equal
from pelton._utils import pytree
from pelton.errors import DTypeError, InvalidValueError

# What surely holds no tensor.
PLAIN = frozenset([bool, bytes, float, int, str, type(None)])


class Part(NamedTuple):
    tree: Any
    rows: int


class Batch:
    """The tensors and arrays of a tree, which agree on their first axis. All else goes to every part."""

    def __init__(self, operation: str, tree: Any) -> None:
        leaves, self.structure = pytree.flatten(tree)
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

    def may_hold_a_shared_mask(self) -> bool:
        """Whether a tensor after the first is square, so that its first axis may be a length and not the batch."""
        later = [leaf for leaf in self._leaves if _has_rows(leaf)][1:]
        masks = [leaf for leaf in later if leaf.ndim == 2 and leaf.dtype not in INTEGERS]
        return any(surely_equal(mask.shape[1], self.rows) for mask in masks)

    def split(self, count: int) -> list[Part]:
        """The first parts get the rows that are left over."""
        each, spare = self.rows // count, self.rows % count
        bounds = [at * each + smaller(at, spare) for at in range(count + 1)]
        return [self._part(bounds[at], bounds[at + 1]) for at in range(count)]

    def _part(self, start: int, stop: int) -> Part:
        # No views, or a change in place would reach the batch from the parts that stay on its device, and no others.
        leaves = [_core.snapshot(leaf[start:stop]) if _has_rows(leaf) else leaf for leaf in self._leaves]
        return Part(pytree.unflatten(self.structure, leaves), stop - start)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def by_leaf(operation: str, results: Sequence[Any]) -> tuple[list[tuple[Any, ...]], pytree.Structure]:
    """For each leaf of the parts' results its value in each part, and the structure that they share."""
    leaves, structures = zip(*map(pytree.flatten, results), strict=True)
    if any(structure != structures[0] for structure in structures):
        raise InvalidValueError(f"{operation}: the results for different parts of the batch are nested differently")
    return list(zip(*leaves, strict=True)), structures[0]


def joined(operation: str, results: tuple[Any, ...], rows: list[int], device: Device, remedy: str) -> Any:
    """One leaf of the whole batch's result, from those of its parts."""
    first = results[0]
    if not isinstance(first, Tensor):
        if any(other is not first and other != first for other in results):
            raise InvalidValueError(f"{operation}: cannot join the results {results}; return tensors")
        return first
    parts = [result.to_device(device) for result in results]
    if len(parts) == 1:
        return parts[0]
    if (
        any(part.ndim == 0 for part in parts)
        or first.shape[0] % rows[0]
        or any(part.shape[0] * rows[0] != first.shape[0] * own for part, own in zip(parts, rows, strict=True))
    ):
        raise InvalidValueError(
            f"{operation}: parts of {rows} rows gave the shapes {[part.shape for part in parts]}, whose first axis "
            f"is not the batch; {remedy}"
        )
    return _core.concat(parts, 0)


def _with_leaves_mapped(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to the leaves of that type. A tree without any is not rebuilt, and so keeps its identity."""
    leaves, structure = pytree.flatten(tree)
    if not any(isinstance(leaf, kind) for leaf in leaves):
        return tree
    return pytree.unflatten(structure, [function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves])


def moved(tree: Any, device: Device) -> Any:
    if isinstance(tree, Tensor):
        return tree.to_device(device)
    return _with_leaves_mapped(Tensor, lambda tensor: tensor.to_device(device), tree)


def snapshot(tree: Any) -> Any:
    """With the present values of its tensors and arrays, which their owner may go on to change."""
    if type(tree) in PLAIN:
        return tree
    if isinstance(tree, Tensor):
        return _core.snapshot(tree)
    return tree.copy() if isinstance(tree, np.ndarray) else _with_leaves_mapped(Tensor | np.ndarray, snapshot, tree)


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
