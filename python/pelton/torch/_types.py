"""PyTorch's classes of tensors and devices. They make Pelton's own objects, and count those as their instances."""

import enum
from typing import Any

from pelton import _core
from pelton._array.dtypes import get_default_dtype
from pelton._aten.creation import legacy
from pelton._state.devices import DeviceLike
from pelton._tensor_methods.conversions import TYPE_NAMES, layout
from pelton.providers._registry import gpu_device, gpus


class _StandsForBase(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _core.Tensor) if cls is Tensor else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, _core.Tensor) if cls is Tensor else super().__subclasscheck__(other)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is Tensor and other is _core.Tensor)

    def __hash__(cls) -> int:
        return hash(_core.Tensor) if cls.__module__ == __name__ else id(cls)

    def __setattr__(cls, name: str, value: Any) -> None:
        if cls is Tensor:
            setattr(_core.Tensor, name, value)
        else:
            super().__setattr__(name, value)


class Tensor(_core.Tensor, metaclass=_StandsForBase):
    """Called with sizes it makes an empty tensor, and with data a tensor of the default float dtype."""

    def __new__(cls, *args: Any, device: DeviceLike = None) -> Any:
        made = legacy(get_default_dtype(), args, device)
        return made if cls is Tensor else super().__new__(cls, made)


class _TypedTensor(type):
    """The class of `FloatTensor` and its like."""

    dtype: _core.DType
    type_name: str
    is_cuda: bool

    def __call__(cls, *args: Any, device: DeviceLike = None) -> _core.Tensor:
        return legacy(cls.dtype, args, device or (gpu_device() if cls.is_cuda else "cpu"))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _core.Tensor) and value.type() == cls.type_name


def typed_tensors(module: str) -> dict[str, type]:
    def members(name: str, dtype: _core.DType) -> dict[str, Any]:
        return {"dtype": dtype, "type_name": f"{module}.{name}Tensor", "is_cuda": module == "torch.cuda"}

    return {
        f"{name}Tensor": _TypedTensor(f"{name}Tensor", (), members(name, dtype)) for name, dtype in TYPE_NAMES.items()
    }


class MakesPeltons(type):
    """The class of a constructor whose results are of Pelton's class `made`, and count as its instances."""

    made: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.made)


class device(metaclass=MakesPeltons):
    """A device by its name, or a GPU by its index. "cuda" is the best provider of GPUs. The device must exist."""

    made = _core.Device

    def __new__(cls, type: _core.Device | str | int, index: int | None = None) -> _core.Device:  # type: ignore[misc]
        if isinstance(type, int):
            return gpu_device(type)
        if str(type).startswith("cuda"):
            gpus()
        return _core.Device(type if index is None else f"{type}:{index}")


class memory_format(enum.Enum):
    """They are accepted and change nothing, since Pelton chooses the order of the elements in memory itself."""

    contiguous_format = enum.auto()
    legacy_contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


CONSTANTS: dict[str, Any] = {"layout": layout, "memory_format": memory_format, **typed_tensors("torch")}
CONSTANTS |= {**layout.__members__, **memory_format.__members__}
