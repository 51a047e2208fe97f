"""Pelton's provider for GPUs. Once it is installed, Pelton finds it: ask for the device "gpu:0"."""

import sys
from pathlib import Path

__all__ = ["library_path"]


def library_path() -> str:
    """The plugin's shared library."""
    name = {"win32": "pelton_gpu.dll", "darwin": "libpelton_gpu.dylib"}.get(sys.platform, "libpelton_gpu.so")
    return str(Path(__file__).with_name(name))
