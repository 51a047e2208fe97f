"""Switches for libraries that Pelton does not use. They can be set, and change nothing."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.torch._modules import submodule


def _no() -> bool:
    return False


def _ignored(enabled: bool) -> None:
    pass


cudnn = submodule(
    "backends.cudnn",
    is_available=_no,
    version=lambda: None,
    enabled=True,
    benchmark=False,
    deterministic=False,
    allow_tf32=False,
)
cuda = submodule(
    "backends.cuda",
    is_built=_no,
    matmul=SimpleNamespace(allow_tf32=False),
    **{f"enable_{kernel}_sdp": _ignored for kernel in ("cudnn", "flash", "math", "mem_efficient")},
)
mps = submodule("backends.mps", is_available=_no, is_built=_no)
mkl = submodule("backends.mkl", is_available=_no)
mkldnn = submodule("backends.mkldnn", is_available=_no, enabled=False)
openmp = submodule("backends.openmp", is_available=_no)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.backends")
