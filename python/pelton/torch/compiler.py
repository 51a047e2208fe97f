"""Questions about `compile`."""

from typing import TYPE_CHECKING

from pelton import _core
from pelton._utils.lacking import lacking
from pelton.torch._compile import compile as compile


def is_compiling() -> bool:
    """Whether this thread is tracing."""
    return _core.is_tracing()


def is_exporting() -> bool:
    """False, so that a model exports what it computes."""
    return False


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.compiler")
