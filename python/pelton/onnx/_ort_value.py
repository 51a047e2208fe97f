"""Values in the caller's own memory."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._array import dlpack
from pelton._array.host import row_major
from pelton._core import Device, Tensor
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError
from pelton.onnx import _memory, _values
from pelton.onnx._device_memory import DeviceTensor
from pelton.onnx._memory import Dense, RawTensor
from pelton.onnx._providers import value_device
from pelton.onnx._sparse import SparseTensor


@dataclass(frozen=True)
class OrtDevice:
    """Where a value is."""

    _type: str = "cpu"
    _id: int = 0

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        """The name is "cpu" or "cuda"."""
        device = value_device(ort_device_name, device_id)
        return cls() if device is None else cls(device.type, device.index)

    def device_id(self) -> int:
        """Its number among the devices of its type."""
        return self._id

    def device_type(self) -> int:
        """ONNX Runtime's number for the CPU or for a GPU."""
        return int(self._type != "cpu")

    def device_vendor_id(self) -> int:
        """ONNX Runtime's number for no vendor, or NVIDIA's PCI number."""
        return 0 if self._type == "cpu" else 0x10DE

    def device_mem_type(self) -> int:
        """ONNX Runtime's number for ordinary memory."""
        return 0

    def _get_c_device(self) -> Self:
        """`run_with_ortvaluevector` makes programs reach for this."""
        return self


class OrtValue:
    """A tensor, a sparse one, a sequence or an empty optional. One of a contiguous array is that array's memory.

    Elements of under a byte are packed, so a value of an ml_dtypes array of those is a copy.
    """

    def __init__(self, data: "Dense | DeviceTensor | SparseTensor | list[Any] | OrtValue | None") -> None:
        data = unwrapped(data)
        self._data: Dense | DeviceTensor | SparseTensor | list[Any] | None = (
            _memory.of_array(data) if isinstance(data, np.ndarray) else data
        )

    @classmethod
    def _of_output(cls, value: Any, device: Device | None = None) -> Self:
        if device is not None:
            return cls(DeviceTensor.of(value, device))
        return cls(_memory.of_value(value) if isinstance(value, Tensor | tuple) else _values.to_numpy(value))

    def _get_c_value(self) -> Self:
        """`run_with_ortvaluevector` makes programs reach for this."""
        return self

    @property
    def _ortvalue(self) -> Self:
        """ONNX Runtime's training interface makes programs reach for this."""
        return self

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> Self:
        """A value that holds the sparse tensor."""
        return cls(sparse_tensor)

    def as_sparse_tensor(self) -> SparseTensor:
        """The sparse tensor that it holds."""
        if not isinstance(self._data, SparseTensor):
            raise ExecutionError("this OrtValue is not a sparse tensor")
        return self._data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """A value in the array's memory, or in a copy if that is not contiguous or is wanted on a GPU."""
        value, device = cls(row_major(_values.as_array(numpy_obj, "the value"))), value_device(device_type, device_id)
        return value if device is None else cls._of_output(_memory.as_value(value._tensor()), device)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], onnx_element_type: int) -> Self:
        """Reads the array's bits as another element type of the same width.

        Elements of under a byte are packed into the first bytes of an array of bytes, whose shape the value has.
        """
        element, array = _memory.element_named_by(onnx_element_type), row_major(data)
        if _values.element_name(array.dtype) == element:
            return cls(array)
        if -(-_values.BITS[element] // 8) != array.itemsize or array.dtype.hasobject:
            raise DTypeError(f"the bits of {array.dtype} cannot be read as {element}")
        return cls(_memory.over(array, element, array.shape))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: None = None,
    ) -> Self:
        """A value of zeros."""
        device, element = value_device(device_type, device_id), _memory.element_named_by(element_type)
        if memory_info is not None:
            raise UnsupportedError("values are in their device's ordinary memory; leave out memory_info")
        if device is None:
            return cls(_memory.zeros(element, shape))
        dtype = _core.DTYPES.get(element)
        return cls._of_output(dtype and _core.full(tuple(map(int, shape)), 0, dtype, device), device)

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        """A value of another library's array or of a DLPack capsule, in its memory if that is contiguous."""
        if (device := dlpack.device_of(data)) is not None:
            return cls(DeviceTensor.over(dlpack.receive(data, None, device)))
        # A capsule from before DLPack 1 cannot say that it may be written, and ONNX Runtime takes it that it may.
        is_old_capsule = ctypes.pythonapi.PyCapsule_IsValid(ctypes.py_object(data), b"dltensor") != 0
        x = dlpack.receive(data, None) if hasattr(data, "__dlpack__") else _core.from_dlpack(data, None)
        if (shared := _core.shared_memory(x)) is None:
            return cls(_memory.of_value(x))
        address, is_writable = shared
        tensor = _memory.at_address(address, x.dtype.name, x.shape, owner=x)
        _memory.memory_of(tensor).flags.writeable = is_writable or is_old_capsule
        return cls(tensor)

    def _tensor(self) -> Dense | DeviceTensor:
        if not isinstance(self._data, np.ndarray | RawTensor | DeviceTensor):
            kind = "empty" if self._data is None else "sparse" if self.is_sparse_tensor() else "a sequence"
            raise ExecutionError(f"this OrtValue is {kind}, not a tensor")
        return self._data

    def numpy(self) -> NDArray[Any]:
        """The value's own memory. Elements that are packed give a read-only copy, and those on a GPU a copy."""
        return np.asarray(self._on_host())

    def _on_host(self) -> Dense:
        tensor = self._tensor()
        return _memory.of_value(tensor.as_value()) if isinstance(tensor, DeviceTensor) else tensor

    def _is_writable(self) -> bool:
        tensor = self._tensor()
        return isinstance(tensor, DeviceTensor) or _memory.memory_of(tensor).flags.writeable

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(tensor := self._tensor(), np.ndarray):
            return tensor.__dlpack__(**options)
        if tensor.element not in _core.DTYPES:
            raise BufferError(f"{tensor.element} cannot be exchanged by DLPack; use numpy() or data_ptr()")
        return _memory.as_value(tensor).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place_of(self._data.device) if isinstance(self._data, DeviceTensor) else dlpack.CPU

    def update_inplace(self, data: Any) -> None:
        """Copies an array or a value of the same shape and type into the value.

        For a type that NumPy lacks, it may also be an array of unsigned integers that holds the value's bytes.
        """
        own, source = self._tensor(), data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        element, shape = _memory.describe(source._tensor())
        if not self._is_writable():
            raise InvalidValueError("update_inplace: this OrtValue is read-only")
        is_bytes = element.startswith("uint") and _values.is_in_numpy(element)
        if isinstance(own, RawTensor) and is_bytes and source.tensor_size_in_bytes() == own.memory.nbytes:
            own.memory[...] = source.numpy().reshape(-1).view(np.uint8)
        elif (element, shape) != _memory.describe(own):
            raise InvalidValueError(f"{element}{shape} cannot replace {_memory.describe(own)[0]}{own.shape}")
        elif isinstance(own, DeviceTensor):
            own.write(_memory.as_value(source._tensor()))
        else:
            _memory.memory_of(own)[...] = _memory.memory_of(source._on_host())

    def data_ptr(self) -> int:
        """The address of the first element."""
        tensor = self._tensor()
        return tensor.address if isinstance(tensor, DeviceTensor) else _memory.memory_of(tensor).ctypes.data

    def device_name(self) -> str:
        """It is "cpu" or "cuda"."""
        return self._data.device.type if isinstance(self._data, DeviceTensor) else "cpu"

    def shape(self) -> list[int]:
        """For a sparse tensor, that of its dense form."""
        return self._data.dense_shape() if isinstance(self._data, SparseTensor) else list(self._tensor().shape)

    def element_type(self) -> int:
        """ONNX's number for the type of the elements."""
        return _values.CODES[_memory.describe(self._tensor())[0]]

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        if isinstance(self._data, SparseTensor):
            return self._data.data_type()
        if isinstance(self._data, list):
            return f"seq({OrtValue(self._data[0]).data_type() if self._data else 'unknown'})"
        return f"tensor({_values.ONNX_NAMES[_memory.describe(self._tensor())[0]]})"

    def tensor_size_in_bytes(self) -> int:
        """The bytes of all elements."""
        tensor = self._tensor()
        return (tensor if isinstance(tensor, DeviceTensor) else _memory.memory_of(tensor)).nbytes

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._data is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` gives it."""
        return isinstance(self._data, np.ndarray | RawTensor | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a list of tensors."""
        return isinstance(self._data, list)

    def is_sparse_tensor(self) -> bool:
        """Whether `as_sparse_tensor` gives it."""
        return isinstance(self._data, SparseTensor)


class OrtValueVector(list[OrtValue]):
    """The list of values that `run_with_ortvaluevector` takes and fills."""

    def push_back(self, value: Any) -> None:
        """Appends an `OrtValue`, or one of a DLPack capsule."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].__dlpack__()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        """A capsule of each value, or what `to_tensor` makes of that."""
        capsules = [value.__dlpack__() for value in self]
        return capsules if to_tensor is None else [*map(to_tensor, capsules)]

    def reserve(self, size: int) -> None:
        """A list needs no room to be reserved."""

    def shrink_to_fit(self) -> None:
        """A list needs no room to be given back."""


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each value of `src` into the one at its position in `dst`."""
    if len(src) != len(dst):
        raise InvalidValueError(f"copy_tensors: {len(src)} values do not suit {len(dst)} places")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def unwrapped(value: Any) -> Any:
    return value._data if isinstance(value, OrtValue) else value
