"""The GPUs of `cuda`, under the names that PyTorch has for any accelerator."""

from typing import TYPE_CHECKING

from pelton._core import Device
from pelton._utils.lacking import lacking
from pelton.providers._registry import gpu_device
from pelton.torch import cuda

is_available, device_count, synchronize = cuda.is_available, cuda.device_count, cuda.synchronize
current_device_index, set_device_index = cuda.current_device, cuda.set_device


def current_accelerator(check_available: bool = False) -> Device | None:
    """The GPU that "cuda" names, if there is one."""
    return gpu_device() if is_available() else None


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.accelerator")
