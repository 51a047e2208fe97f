"""The standard's constants, and what the namespace says about itself."""

from math import e, inf, nan, pi
from typing import Any

from pelton import _core
from pelton._array.dtypes import bfloat16, float16, float32, int64, isdtype
from pelton._core import Device, DType
from pelton._state.devices import DeviceLike, device_or_default, get_default_device
from pelton.providers._registry import devices

__all__ = ["__array_api_version__", "__array_namespace_info__", "e", "inf", "nan", "newaxis", "pi"]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = API_VERSIONS[-1]
newaxis = None


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard are present."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Where a tensor is made when no device is named."""
        return get_default_device()

    def devices(self) -> tuple[Device, ...]:
        """The devices that tensors can be on."""
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """The dtype of each kind that is used when none is named."""
        device_or_default(device)
        return {"real floating": float32, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: DeviceLike = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes by name. It does not know float16 and bfloat16, and so they are left out."""
        device_or_default(device)
        return {
            name: dtype
            for name, dtype in _core.DTYPES.items()
            if dtype not in (float16, bfloat16) and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    """The namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()
