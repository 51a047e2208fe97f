# mypy: disable-error-code="misc"
"""PyTorch's methods that tell or change a tensor's dtype and device."""

import builtins
import enum
from collections.abc import Callable
from typing import Any

from pelton._array import dtypes
from pelton._array.dtypes import as_dtype, cast
from pelton._core import Device, DType, Tensor
from pelton._state.devices import DeviceLike
from pelton.errors import DTypeError
from pelton.providers._registry import gpu_device

# As in `torch.FloatTensor`.
TYPE_NAMES = {
    "Bool": dtypes.bool, "Byte": dtypes.uint8, "Char": dtypes.int8, "Short": dtypes.int16, "Int": dtypes.int32,
    "Long": dtypes.int64, "Half": dtypes.float16, "BFloat16": dtypes.bfloat16, "Float": dtypes.float32,
    "Double": dtypes.float64,
}  # fmt: skip
# By the name of such a type, its dtype and whether it is on a GPU.
_TYPES = {
    f"torch{'.cuda' * is_cuda}.{name}Tensor": (dtype, is_cuda)
    for name, dtype in TYPE_NAMES.items()
    for is_cuda in (False, True)
}


class layout(enum.Enum):
    """Tensors are dense. `pelton.sparse` has a class of its own."""

    strided = enum.auto()


def _converter(dtype: DType) -> Callable[..., Tensor]:
    def method(x: Tensor, /, *, memory_format: object = None) -> Tensor:
        return cast(x, dtype)

    method.__doc__ = f"The tensor as {dtype.name}: itself, if it has that dtype already."
    return method


class Conversions:
    half, bfloat16 = _converter(dtypes.float16), _converter(dtypes.bfloat16)
    float, double = _converter(dtypes.float32), _converter(dtypes.float64)
    bool, int, long = _converter(dtypes.bool), _converter(dtypes.int32), _converter(dtypes.int64)
    byte, char, short = _converter(dtypes.uint8), _converter(dtypes.int8), _converter(dtypes.int16)

    @property
    def is_sparse(self: Tensor) -> builtins.bool:
        """False: `pelton.sparse` has its own class."""
        return False

    @property
    def is_nested(self: Tensor) -> builtins.bool:
        """False: there are no nested tensors."""
        return False

    @property
    def is_meta(self: Tensor) -> builtins.bool:
        """False: every tensor has values."""
        return False

    @property
    def is_quantized(self: Tensor) -> builtins.bool:
        """False: only layers are quantized."""
        return False

    @property
    def layout(self: Tensor) -> layout:
        """`torch.strided`, for every tensor."""
        return layout.strided

    @property
    def is_cpu(self: Tensor) -> builtins.bool:
        """Whether it is on the CPU."""
        return self.device.type == "cpu"

    @property
    def is_cuda(self: Tensor) -> builtins.bool:
        """Whether it is on a GPU."""
        return self.device.type in ("cuda", "gpu")

    def to(
        self: Tensor,
        *targets: DType | Device | Tensor | str | builtins.int | None,
        dtype: DType | None = None,
        device: DeviceLike | builtins.int = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: object = None,
    ) -> Tensor:
        """The tensor in a dtype, on a device, or like another tensor: itself, if nothing changes."""
        flags = [target for target in targets if type(target) is builtins.bool]
        for target in targets[: len(targets) - len(flags)]:
            if target is None or isinstance(target, Device | str | builtins.int):
                device = device if target is None else target
            elif dtype is None:
                device = target.device if isinstance(target, Tensor) else device
                dtype = target.dtype if isinstance(target, Tensor) else as_dtype(target)
            else:
                raise DTypeError("to: give one dtype")
        device = gpu_device(device) if isinstance(device, builtins.int) else device
        return dtypes.astype(self, dtype or self.dtype, copy=copy or any(flags[1:]), device=device)

    def type(self: Tensor, dtype: Any = None, non_blocking: builtins.bool = False) -> Any:
        """Converts to a dtype, or to a type such as `torch.FloatTensor` or its name. By default it gives that name."""
        if dtype is None:
            return next((name for name, kind in _TYPES.items() if kind == (self.dtype, self.is_cuda)), self.dtype.name)
        if (name := getattr(dtype, "type_name", dtype)) not in _TYPES:
            return cast(self, as_dtype(dtype))
        dtype, is_cuda = _TYPES[name]
        return (self.cuda() if is_cuda else self.cpu()).to(dtype)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        """The tensor in the dtype of `other`, and on its device: itself, if nothing changes."""
        return cast(self, other.dtype) if self.device == other.device else self.to(other)

    def cpu(self: Tensor, memory_format: object = None) -> Tensor:
        """The tensor on the CPU: itself, if it is there already."""
        return self.to_device("cpu")

    def cuda(self: Tensor, device: DeviceLike | builtins.int = None, non_blocking: builtins.bool = False) -> Tensor:
        """The tensor on a GPU: itself, if it is on one already and none is named."""
        return self if device is None and self.is_cuda else self.to(gpu_device() if device is None else device)
