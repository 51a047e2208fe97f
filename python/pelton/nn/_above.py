"""What `nn` offers under PyTorch's names, but is made by packages that are themselves built on `nn`."""

import importlib
from typing import Any

HOMES = {
    "DataParallel": "pelton.parallel._layers",
    "DistributedDataParallel": "pelton.distributed._layers",
    "SyncBatchNorm": "pelton.distributed._layers",
    "compile": "pelton.torch",
}


def from_above(name: str) -> Any:
    """Imports it on first use, so that `nn` loads without those packages."""
    return getattr(importlib.import_module(HOMES[name]), name)
