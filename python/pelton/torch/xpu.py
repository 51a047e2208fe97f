"""Intel's GPUs, which here are among those of `cuda`."""

from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.torch.backends import mps as _absent

is_available = _absent.is_available

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.xpu")
