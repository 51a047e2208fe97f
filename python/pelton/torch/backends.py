"""Switches for libraries that Pelton does not use. They can be set, and change nothing."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking, small_module


def _no() -> bool:
    return False


def _ignored(enabled: bool) -> None:
    pass


cudnn = small_module(
    f"{__name__}.cudnn",
    is_available=_no,
    version=lambda: None,
    enabled=True,
    benchmark=False,
    deterministic=False,
    allow_tf32=False,
)
cuda = small_module(
    f"{__name__}.cuda",
    is_built=_no,
    matmul=SimpleNamespace(allow_tf32=False),
    **{f"enable_{kernel}_sdp": _ignored for kernel in ("cudnn", "flash", "math", "mem_efficient")},
)
mps = small_module(f"{__name__}.mps", is_available=_no, is_built=_no)
mkl = small_module(f"{__name__}.mkl", is_available=_no)
mkldnn = small_module(f"{__name__}.mkldnn", is_available=_no, enabled=False)
openmp = small_module(f"{__name__}.openmp", is_available=_no)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.backends")
