"""`pelton.parallel` and `pelton.distributed` with the arguments that PyTorch programs give."""

from typing import Any

from pelton._utils.lacking import lacking
from pelton.nn._above import from_above

__all__ = ["DataParallel", "DistributedDataParallel"]  # noqa: F822


def __getattr__(name: str) -> Any:
    return from_above(name) if name in __all__ else lacking("torch.nn.parallel")(name)
