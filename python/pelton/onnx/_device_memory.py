"""Tensors at fixed addresses in a GPU's memory, as ONNX Runtime's values and bindings have them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pelton import _core
from pelton._core import Device, Tensor
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.onnx import _values


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """Row-major elements that `owner`, or else the caller, keeps alive."""

    element: str
    shape: tuple[int, ...]
    device: Device
    address: int
    owner: object = None

    @classmethod
    def at_address(cls, address: int, element: str, shape: Sequence[int], device: Device) -> Self:
        tensor = cls(element, tuple(map(int, shape)), device, int(address))
        # The provider checks the address.
        tensor.as_value()
        return tensor

    @classmethod
    def of(cls, value: Any, device: Device) -> Self:
        """A value that is the caller's to give away. It is copied only if it has to be."""
        if not isinstance(value, Tensor):
            raise UnsupportedError(f"{device} holds only tensors of bools and of numbers of whole bytes")
        return cls.over(_core.to_device(value, device))

    @classmethod
    def over(cls, x: Tensor) -> Self:
        """In the memory of a tensor on a device, or of a copy if that is not row-major."""
        x = x if _is_row_major(x) else _core.copy(x)
        _core.lend_on_device(x)
        return cls(x.dtype.name, x.shape, x.device, _core.device_address(x)[0], x)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _values.BITS[self.element] // 8

    def as_value(self, is_donated: bool = False) -> Tensor:
        """As the extension takes it."""
        if self.element not in _core.DTYPES:
            raise InvalidValueError(f"{self.device} cannot hold {self.element}; keep that value on the CPU")
        dtype = _core.DTYPES[self.element]
        return _core.from_device_address(self.address, self.shape, dtype, self.device, self.owner, is_donated)

    def write(self, value: Tensor) -> None:
        _core.write_on_device(value, self.as_value())


def address_of(x: Tensor) -> int | None:
    """Where a tensor on a CUDA device lies, if it is row-major."""
    return _core.device_address(x)[0] if _is_row_major(x) else None


def _is_row_major(x: Tensor) -> bool:
    strides = _core.device_address(x)[1]
    return all(size < 2 or strides[axis] == math.prod(x.shape[axis + 1 :]) for axis, size in enumerate(x.shape))
