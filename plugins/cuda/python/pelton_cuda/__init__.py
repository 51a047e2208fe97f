"""Pelton's provider for NVIDIA's GPUs. Once it is installed, Pelton finds it: ask for the device "cuda:0"."""

import ctypes
import os
import sys
from pathlib import Path

__all__ = ["library_folders", "library_path"]


def library_folders() -> list[Path]:
    """Those of NVIDIA's wheels, which the system's loader does not search."""
    return [folder for entry in sys.path for folder in sorted(Path(entry).absolute().glob("nvidia/*/lib"))]


def library_path() -> str:
    """The plugin's shared library. Pelton asks for it just before loading it."""
    path = str(Path(__file__).with_name("libpelton_cuda.so"))
    search = ctypes.CDLL(path).pelton_cuda_search
    for folder in library_folders():
        search(os.fsencode(folder))
    return path
