"""Tensors in memory that the caller can reach, laid out as ONNX Runtime lays them out."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError
from pelton.onnx import _values
from pelton.onnx._device_memory import DeviceTensor

_UINT8 = _core.DTYPES["uint8"]
# Up to so many elements, a copy is quicker than taking over the memory.
_LARGEST_COPIED = 1 << 16


@dataclass(frozen=True, eq=False)
class RawTensor:
    """A tensor of an element type that NumPy lacks. Elements of under a byte are packed, from the lowest bit up."""

    element: str
    shape: tuple[int, ...]
    memory: NDArray[np.uint8]

    def codes(self) -> NDArray[Any]:
        """Each element's bits as an unsigned integer. Packed elements give a copy, which is read-only."""
        if (bits := _values.BITS[self.element]) >= 8:
            return self.memory.view(f"u{bits // 8}").reshape(self.shape)
        unpacked = _core.unpack_codes(self.memory.tobytes(), bits, math.prod(self.shape))
        return np.frombuffer(unpacked, np.uint8).reshape(self.shape)

    def as_value(self, share: bool) -> Any:
        """As the extension takes it."""
        codes, dtype = self.codes(), _core.DTYPES.get(self.element)
        codes = codes if codes.flags.aligned else codes.copy()
        tensor = _core.from_numpy(codes, dtype or _UINT8, share)
        return tensor if dtype else (self.element, tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.codes().view(_values.numpy_dtype(self.element))
        return np.array(array, dtype) if copy else np.asarray(array, dtype)


Dense: TypeAlias = NDArray[Any] | RawTensor


def element_named_by(element_type: Any) -> str:
    """Of a NumPy type, or of ONNX's number for one."""
    names = {code: name for name, code in _values.CODES.items()}
    try:
        is_number = isinstance(element_type, int | np.integer)
        name = names[element_type] if is_number else _values.element_name(np.dtype(element_type))
    except (KeyError, TypeError):
        name = None
    if name not in _values.CODES:
        raise DTypeError(f"{element_type!r} is not an element type")
    return name


def describe(tensor: Dense | DeviceTensor) -> tuple[str, tuple[int, ...]]:
    return _values.element_name(tensor.dtype) if isinstance(tensor, np.ndarray) else tensor.element, tensor.shape


def memory_of(tensor: Dense) -> NDArray[Any]:
    return tensor.memory if isinstance(tensor, RawTensor) else tensor


def _byte_count(element: str, shape: Sequence[int]) -> int:
    if min(shape, default=0) < 0:
        raise InvalidValueError(f"a value cannot have the shape {tuple(shape)}")
    return -(-math.prod(map(int, shape)) * _values.BITS[element] // 8)


def over(memory: NDArray[Any], element: str, shape: Sequence[int]) -> Dense:
    """A tensor in the first bytes of a contiguous array."""
    own = memory.reshape(-1).view(np.uint8)[: _byte_count(element, shape)]
    if _values.is_in_numpy(element):
        return own.view(element).reshape(shape)
    return RawTensor(element, tuple(map(int, shape)), own)


def zeros(element: str, shape: Sequence[int]) -> Dense:
    size = _byte_count(element, shape)
    return np.full(shape, "", object) if element == _values.STRINGS else over(np.zeros(size, np.uint8), element, shape)


def at_address(address: int, element: str, shape: Sequence[int], owner: object = None) -> Dense:
    """A tensor in memory that its caller, or else `owner`, keeps alive."""
    size = _byte_count(element, shape)
    if element == _values.STRINGS or (size > 0 and not address):
        raise InvalidValueError(f"a buffer of {element} with shape {tuple(shape)} at address {address} cannot be bound")
    if size == 0:
        return zeros(element, shape)
    memory = (ctypes.c_uint8 * size).from_address(int(address))
    vars(memory)["owner"] = owner
    return over(np.frombuffer(memoryview(memory), np.uint8), element, shape)


def of_array(array: NDArray[Any]) -> Dense:
    """In the memory of a contiguous array, unless its elements have to be packed."""
    element = _values.element_name(array.dtype)
    if _values.is_in_numpy(element):
        return array
    if _values.BITS[element] >= 8:
        return over(array, element, array.shape)
    packed = _core.pack_codes(array.tobytes(), _values.BITS[element])
    return over(np.frombuffer(bytearray(packed), np.uint8), element, array.shape)


def of_value(value: Any) -> Dense:
    """One of the extension's values that is a tensor, in memory that nothing else sees."""
    is_plain = isinstance(value, Tensor) and _values.is_in_numpy(value.dtype.name) and value.device.type == "cpu"
    if is_plain and value.size > _LARGEST_COPIED and _core.shared_memory(value) is None:
        return np.ascontiguousarray(np.from_dlpack(value))
    tensor = zeros(*_values.describe(value))
    read_into(value, tensor)
    return tensor


def as_value(tensor: Dense | DeviceTensor) -> Any:
    """The inverse of `of_value`, in the same memory where that can be."""
    if isinstance(tensor, np.ndarray):
        return _values.from_array(tensor, "the value", True)
    return tensor.as_value(True) if isinstance(tensor, RawTensor) else tensor.as_value()


def read_into(value: Any, target: Dense | DeviceTensor) -> None:
    """`target` has the value's element type and shape."""
    if isinstance(target, DeviceTensor):
        target.write(value)
    elif not isinstance(target, RawTensor):
        _values.read_into(value, target)
    elif _values.BITS[target.element] >= 8:
        _values.read_into(value, target.memory)
    else:
        packed = _core.pack_codes(_core.to_bytes(value[1]).tobytes(), _values.BITS[target.element])
        target.memory[...] = np.frombuffer(packed, np.uint8)
