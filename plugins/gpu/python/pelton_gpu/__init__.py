"""Pelton's provider for GPUs. Once it is installed, Pelton finds it: ask for the device "gpu:0"."""

import os
import sys
from pathlib import Path

__all__ = ["library_path"]


def library_path() -> str:
    """The plugin's shared library. Pelton asks for it just before loading it."""
    if sys.platform == "linux" and not os.environ.get("XDG_RUNTIME_DIR"):
        # Mesa's layer that puts the desktop's GPU first would complain on stderr that there is no desktop.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    name = {"win32": "pelton_gpu.dll", "darwin": "libpelton_gpu.dylib"}.get(sys.platform, "libpelton_gpu.so")
    return str(Path(__file__).with_name(name))
