"""Whose code and objects a trace follows: everybody's, except those of the libraries that are named here."""

import os
import sys
from enum import Enum
from functools import cache
from types import FrameType

from pelton._core import Tensor

# Their results depend on their arguments alone, while their own state (caches, locks) changes as they are used.
_NUMERICAL = frozenset(("pelton", "numpy", "torch"))
# What these do, with all that they call, is a side effect: it happens only while tracing.
_REPORTING = frozenset(
    (
        *("logging", "warnings", "_py_warnings", "traceback", "importlib", "_frozen_importlib", "bdb", "pdb"),
        *("tqdm", "rich", "loguru", "structlog", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX"),
        *("IPython", "ipykernel", "debugpy", "pydevd", "_pydevd_bundle", "coverage", "_pytest"),
    )
)
# The modules of libraries whose objects hold a program's settings.
_SETTINGS = (
    "argparse",
    "optparse",
    "configparser",
    "collections",
    "pelton.distributions",
    "pelton.optim",
    "pelton.sparse",
)
_IMMUTABLE_TYPE = 1 << 8


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


def is_installed(module: str) -> bool:
    return f"-packages{os.sep}" in _file_of(module)


@cache
def is_reporting(module: str) -> bool:
    return module.partition(".")[0] in _REPORTING


@cache
def is_library(module: str) -> bool:
    package, file = module.partition(".")[0], _file_of(module)
    # A program's own file may bear the name of a standard module, such as profile.py.
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix))
    return is_standard or package in _NUMERICAL or is_reporting(module)


def is_mutable(cls: type) -> bool:
    """Whether the attributes of the class itself can be assigned."""
    return not cls.__flags__ & _IMMUTABLE_TYPE


def has_watched_attributes(cls: type) -> bool:
    """Whether a trace intercepts each use of an attribute of these objects."""
    if not is_mutable(cls) or issubclass(cls, (Tensor, Enum, type, tuple)):
        return False
    module = str(cls.__module__)
    return not is_library(module) or (module.startswith(_SETTINGS) and module != "collections.abc")
