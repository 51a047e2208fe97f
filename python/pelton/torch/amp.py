"""Mixed precision."""

import warnings
from typing import TYPE_CHECKING

from pelton._array.dtypes import HALVES, bfloat16, float16
from pelton._core import DType
from pelton._state import modes
from pelton._utils.lacking import lacking
from pelton.optim._scaler import GradScaler
from pelton.providers._registry import gpus

__all__ = ["GradScaler", "autocast"]


class autocast(modes.autocast):
    """`pelton.autocast`, in bfloat16 for "cpu" and float16 for "cuda". As in PyTorch, it is off without that device."""

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        dtype = dtype or (bfloat16 if device_type == "cpu" else float16)
        if enabled and not (dtype in HALVES and (device_type == "cpu" or gpus())):
            warnings.warn(f"autocast is off, since there is none for {dtype} on {device_type!r}", stacklevel=2)
            enabled = False
        super().__init__(None, dtype, enabled)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.amp")
