"""Questions about `compile`."""

import functools
from typing import TYPE_CHECKING, Any

from pelton import _core
from pelton._utils.lacking import lacking
from pelton.errors import UnsupportedError
from pelton.torch._compile import compile as compile


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Marks a function that must run as Python in each call. A compiled function that calls it runs eagerly."""
    if fn is None:
        return disable

    @functools.wraps(fn)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if _core.is_tracing():
            raise UnsupportedError(f"{getattr(fn, '__name__', fn)} is marked by compiler.disable")
        return fn(*args, **kwargs)

    return eagerly


def allow_in_graph(fn: Any) -> Any:
    """Its argument: any function can be traced."""
    return fn


def is_compiling() -> bool:
    """Whether this thread is tracing."""
    return _core.is_tracing()


def is_exporting() -> bool:
    """False, so that a model exports what it computes."""
    return False


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.compiler")
