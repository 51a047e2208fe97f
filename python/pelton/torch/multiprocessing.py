"""Python's `multiprocessing`. A tensor goes to another process as a copy."""

from multiprocessing import *  # noqa: F403
from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.multiprocessing")
