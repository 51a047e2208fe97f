"""Turning samples into a batch of tensors."""

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from pelton import _core
from pelton._array.creation import as_operand, as_tensor
from pelton._array.dtypes import as_dtype, float64
from pelton._array.manipulation import stack
from pelton._core import Tensor
from pelton._messages import type_name
from pelton.errors import DTypeError, InvalidValueError

# From this size on, copying a batch a second time costs more than arranging not to.
_LARGE_BYTES = 1 << 17
_TEXT_AND_OBJECTS = "SUO"


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first axis, each field of a dict or a tuple by itself.

    Tensors, arrays and numbers give tensors, and Python's floats float64. Strings stay as they are. A tuple gives a
    list, unless it is a named one.
    """
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(batch) if (stacked := _core.stack_samples(batch)) is None else stacked
    if isinstance(first, np.ndarray) and first.dtype.kind not in _TEXT_AND_OBJECTS:
        return _stack_arrays(batch)
    if isinstance(first, float):
        return as_operand(batch, float64)
    if isinstance(first, int | np.number | np.bool_):
        return as_tensor(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise _unequal("lengths", sorted(lengths))
        return _sequence_like(first, [default_collate(field) for field in zip(*batch, strict=True)])
    if _is_foreign_array(first):
        return stack(batch)
    kind = f"arrays of {first.dtype}" if isinstance(first, np.ndarray) else type_name(first)
    raise DTypeError(
        f"default_collate: a batch must contain tensors, arrays, numbers, strings, dicts or lists, not {kind}; "
        "convert the samples, or give the loader a collate_fn"
    )


def default_convert(data: Any) -> Any:
    """Turns the NumPy arrays and numbers of one sample into tensors. A loader without a batch size does this."""
    if isinstance(data, np.ndarray | np.generic):
        return data if data.dtype.kind in _TEXT_AND_OBJECTS else as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(item) for item in data])
    return data


def _is_foreign_array(sample: object) -> bool:
    return hasattr(sample, "__dlpack__") and not isinstance(sample, np.ndarray)


def _unequal(what: str, found: Sequence[Any]) -> InvalidValueError:
    return InvalidValueError(
        f"default_collate: the samples of a batch must be of equal size, but have the {what} "
        f"{', '.join(map(str, found[:4]))}; pad them in a collate_fn"
    )


def _stack_arrays(arrays: Sequence[Any]) -> Tensor:
    first = arrays[0]
    dtype, shape = first.dtype, first.shape
    if not all(isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape for array in arrays):
        # This promotes as tensors do, or names the shapes that differ.
        return stack(arrays)
    if first.nbytes * len(arrays) < _LARGE_BYTES or dtype.kind not in "iuf" or not dtype.isnative:
        return as_tensor(np.array(arrays))
    memory = _core.Memory.unwritten((len(arrays), *shape), as_dtype(dtype))
    layout = {"data": (memory.span[0], False), "shape": (len(arrays), *shape), "typestr": dtype.str, "version": 3}
    for row, array in zip(np.asarray(SimpleNamespace(__array_interface__=layout)), arrays, strict=True):
        row[...] = array
    return memory.tensor()


def _mapping_like(sample: Any, fields: dict[Any, Any]) -> Any:
    """The fields in the sample's class, if that can be made of them."""
    with suppress(TypeError):
        if not isinstance(sample, MutableMapping):
            return type(sample)(fields)
        if type(sample) is not dict:
            twin = copy.copy(sample)
            twin.update(fields)
            return twin
    return fields


def _sequence_like(sample: Any, fields: list[Any]) -> Any:
    """As `_mapping_like`, but a plain tuple becomes a list."""
    if isinstance(sample, tuple):
        return type(sample)(*fields) if hasattr(sample, "_fields") else fields
    with suppress(TypeError):
        if not isinstance(sample, MutableSequence):
            return type(sample)(fields)
        if type(sample) is not list:
            twin = copy.copy(sample)
            for at, field in enumerate(fields):
                twin[at] = field
            return twin
    return fields
