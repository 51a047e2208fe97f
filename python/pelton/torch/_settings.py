"""Process-wide settings. Most only allow or forbid shortcuts that Pelton never takes, so they are just remembered."""

from typing import Any

import numpy as np

from pelton import _core
from pelton._array.dtypes import set_default_dtype
from pelton._state import devices
from pelton.torch._types import device as _device

__all__ = [
    "are_deterministic_algorithms_enabled", "get_autocast_dtype", "get_float32_matmul_precision", "is_autocast_enabled",
    "set_default_device", "set_default_tensor_type",
    "set_float32_matmul_precision", "set_num_interop_threads", "set_printoptions",
    "use_deterministic_algorithms",
]  # fmt: skip

_remembered: dict[str, Any] = {"deterministic": False, "precision": "highest"}


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Results are reproducible either way."""
    _remembered["deterministic"] = mode


def are_deterministic_algorithms_enabled() -> bool:
    """What was last set."""
    return bool(_remembered["deterministic"])


def set_float32_matmul_precision(precision: str) -> None:
    """Products of float32 keep their full precision either way."""
    _remembered["precision"] = precision


def get_float32_matmul_precision() -> str:
    """What was last set."""
    return str(_remembered["precision"])


def set_num_interop_threads(count: int) -> None:
    """Does nothing: each device has one stream."""


def set_default_device(device: devices.DeviceLike | int) -> None:
    """Sets where this thread makes a tensor when no device is named."""
    devices.set_default_device(devices.CPU if device is None else _device(device))


def set_default_tensor_type(t: Any) -> None:
    """Sets the default dtype and device to those of a type such as `FloatTensor`, or of its name."""
    example = _core.Tensor(0).type(t)
    set_default_dtype(example.dtype)
    devices.set_default_device(example.device)


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Whether this thread is within `autocast`."""
    return _core.get_autocast() is not None


def get_autocast_dtype(device_type: str) -> _core.DType:
    """The dtype of the present `autocast`, or else its default on that kind of device."""
    return _core.get_autocast() or _core.DTYPES["bfloat16" if device_type == "cpu" else "float16"]


def set_printoptions(
    precision: int | None = None,
    threshold: int | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Sets NumPy's print options, which tensors follow."""
    threshold = 1 << 62 if profile == "full" else threshold
    np.set_printoptions(precision, threshold, edgeitems, linewidth, None if sci_mode is None else not sci_mode)
