"""Pelton: a small, fast deep-learning runtime for ordinary machines."""

from pelton import _core, _in_place, autograd, errors, nn, optim
from pelton._core import Device, DType, Tensor
from pelton._modes import autocast, enable_grad, is_grad_enabled, no_grad
from pelton._process import (
    build_info,
    devices,
    empty_cache,
    get_num_threads,
    memory_stats,
    reset_peak_memory,
    set_blocking,
    set_num_threads,
    sync,
)
from pelton._serialization import load, save
from pelton._transforms import checkpoint, grad, value_and_grad, vjp
from pelton.errors import Error

_in_place.install()

__version__ = _core.VERSION

__all__ = [
    "DType",
    "Device",
    "Error",
    "Tensor",
    "autocast",
    "autograd",
    "build_info",
    "checkpoint",
    "devices",
    "empty_cache",
    "enable_grad",
    "errors",
    "get_num_threads",
    "grad",
    "is_grad_enabled",
    "load",
    "memory_stats",
    "nn",
    "no_grad",
    "optim",
    "reset_peak_memory",
    "save",
    "set_blocking",
    "set_num_threads",
    "sync",
    "value_and_grad",
    "vjp",
]
