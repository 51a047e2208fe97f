"""Brings data from Python and NumPy into tensors."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from pelton import _core
from pelton._array import dlpack
from pelton._array.arguments import Array
from pelton._array.dtypes import (
    INTEGERS,
    PYTHON_DTYPES,
    PYTHON_NUMBERS,
    as_dtype,
    bfloat16,
    cast,
    float64,
    iinfo,
    int64,
    kind_rank,
    result_type,
)
from pelton._core import DType, Tensor
from pelton._tracing.numbers import OPEN_TYPES, TracedFloat
from pelton.errors import DTypeError, IntegerOverflowError, InvalidValueError

_MOST_DIMENSIONS = 64
_FROM_NUMPY = {np.dtype(name): dtype for name, dtype in _core.DTYPES.items() if dtype is not bfloat16}
_RAGGED = "asarray: the data is ragged; all sequences at one depth must have the same length"


def cannot_share(reason: str) -> InvalidValueError:
    return InvalidValueError(f"asarray: copy=False cannot be met, because {reason}; pass copy=None to allow a copy")


def from_object(data: Any, dtype: DType | None, share: bool) -> Tensor:
    """Anything but a tensor."""
    if isinstance(data, np.ndarray):
        return from_array(data, dtype, share)
    if isinstance(data, str | complex) or data is None:
        raise DTypeError(f"asarray: a tensor holds bools, integers or real floats, not {type(data).__name__}")
    if not isinstance(data, (list, tuple, np.generic, *PYTHON_NUMBERS)):
        if (received := _received(data, dtype, share)) is not None:
            return received
        array = _exposed_array(data, share)
        if array is not None:
            return from_array(array, dtype, share)
        if not isinstance(data, Sequence):
            raise DTypeError(f"asarray: cannot make a tensor from {type(data).__name__}; pass numbers, lists or arrays")
        data = list(data)
    if share:
        raise cannot_share(f"a {type(data).__name__} has no memory to share")
    if isinstance(data, np.generic):
        return from_array(np.asarray(data), dtype, False)
    if isinstance(data, PYTHON_NUMBERS):
        return _from_number(data, dtype or result_type(data))
    return _from_nested(data, dtype)


def _from_number(number: Any, dtype: DType) -> Tensor:
    return number.as_tensor(dtype) if isinstance(number, TracedFloat) else _core.full((), number, dtype)


def can_share(array: Array) -> bool:
    return array.dtype.isnative and array.flags.aligned and all(stride >= 0 for stride in array.strides)


def row_major(array: Array) -> Array:
    """The array as the extension copies it: contiguous, aligned and in this machine's byte order."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def from_array(array: Array, dtype: DType | None, share: bool) -> Tensor:
    if (own := _FROM_NUMPY.get(array.dtype)) is None:
        array, own = _from_other_dtype(array, share)
    if share:
        if dtype not in (None, own):
            raise cannot_share(f"the data is {own.name}")
        if not can_share(array):
            raise cannot_share("the array is reversed, unaligned or in a foreign byte order")
    return cast(_core.from_numpy(array if share else row_major(array), own, share), dtype or own)


def _from_other_dtype(array: Array, share: bool) -> tuple[Array, DType]:
    """An array in a foreign byte order, or of a type from ml_dtypes, as the extension takes it, and its dtype."""
    name = array.dtype.name
    if name == bfloat16.name:
        return array.view(np.uint16), bfloat16
    if not re.match(r"float[468]_|u?int[124]$", name):
        return array, as_dtype(array.dtype)
    if share:
        raise cannot_share(f"the data is {name}, which no tensor holds")
    wider = as_dtype("float32" if name.startswith("float") else f"{name[:-1]}8")
    return array.astype(wider.name), wider


def _received(data: Any, dtype: DType | None, share: bool) -> Tensor | None:
    """By DLPack, which knows bfloat16. What it cannot carry may still get here through NumPy."""
    if not hasattr(data, "__dlpack__"):
        return None
    try:
        x = dlpack.receive(data, copy=not share)
    except (BufferError, TypeError) as error:
        if hasattr(data, "__array__"):
            return None
        raise InvalidValueError(f"asarray: {error}") from None
    if share and dtype not in (None, x.dtype):
        raise cannot_share(f"the data is {x.dtype.name}")
    return cast(x, dtype or x.dtype)


def _exposed_array(data: Any, share: bool) -> Array | None:
    """The array behind a buffer, or behind an object that follows one of NumPy's protocols."""
    if not hasattr(data, "__array__") and not hasattr(data, "__array_interface__"):
        try:
            return np.asarray(memoryview(data))
        except TypeError:
            return None
    array = np.asarray(data)
    # An object that makes a new array for each request has nothing to share.
    if share and array.size and not np.may_share_memory(array, np.asarray(data)):
        raise cannot_share(f"a {type(data).__name__} gives out only copies")
    return array


def _from_nested(data: Sequence[Any], dtype: DType | None) -> Tensor:
    """Descends for as long as there are only lists and tuples, and then looks at what they hold."""
    _check_depth(data)
    shape, items = [len(data)], data
    while (types := set(map(type, items))) and all(issubclass(each, list | tuple) for each in types):
        if len(set(map(len, items))) > 1:
            raise InvalidValueError(_RAGGED)
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    if types <= PYTHON_DTYPES.keys() and types.isdisjoint(OPEN_TYPES):
        natural = max((PYTHON_DTYPES[each] for each in types), key=kind_rank, default=PYTHON_DTYPES[float])
        flat = _from_numbers(items, dtype or natural)
    elif len(types) == 1 and isinstance(items[0], np.generic):
        flat = from_array(np.array(items), dtype, False)
    else:
        flat = _stacked(items, dtype)
    return flat if len(shape) == 1 else flat.reshape(*shape, *flat.shape[1:])


def _check_depth(data: Any) -> None:
    for _ in range(_MOST_DIMENSIONS + 1):
        if not isinstance(data, list | tuple) or not data:
            return
        data = data[0]
    raise InvalidValueError(f"asarray: the data is nested more than {_MOST_DIMENSIONS} deep")


def _from_numbers(numbers: Sequence[Any], dtype: DType) -> Tensor:
    # Floats are narrowed by the extension, which knows bfloat16 and does not warn of overflow.
    carrier = float64 if dtype.is_floating_point else dtype
    try:
        # NumPy before version 2 would wrap them, but for int64.
        if dtype in INTEGERS and dtype is not int64 and numbers:
            for extreme in (int(min(numbers)), int(max(numbers))):
                if not iinfo(dtype).min <= extreme <= iinfo(dtype).max:
                    raise OverflowError(f"{extreme} is out of bounds")
        array = np.array(numbers, carrier.name)
    except (OverflowError, ValueError) as error:
        raise IntegerOverflowError(f"asarray: a number does not fit in {dtype.name} ({error})") from None
    return cast(_core.from_numpy(array, carrier, False), dtype)


def _stacked(items: Sequence[Any], dtype: DType | None) -> Tensor:
    """Tensors, arrays and numbers side by side. The tensors keep their place on the tape."""
    if any(type(item) in PYTHON_DTYPES for item in items) and any(isinstance(item, list | tuple) for item in items):
        raise InvalidValueError(_RAGGED)
    parts: list[Any] = [
        item if isinstance(item, Tensor) or type(item) in PYTHON_DTYPES else from_object(item, dtype, False)
        for item in items
    ]
    dtype = dtype or result_type(*parts)
    parts = [cast(part, dtype) if isinstance(part, Tensor) else _from_number(part, dtype) for part in parts]
    if any(part.shape != parts[0].shape for part in parts):
        raise InvalidValueError(_RAGGED)
    return _core.concat([part[None] for part in parts], 0)
