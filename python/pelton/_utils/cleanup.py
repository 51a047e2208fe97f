"""A `finally` that Ctrl-C cannot cut short."""

from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def with_cleanup(work: Callable[[], _Result], cleanup: Callable[[], object]) -> _Result:
    """`cleanup` begins again if it is interrupted, so it must be safe to repeat.

    A context manager cannot do this: an interrupt may come before the first line of its `__exit__`.
    """
    try:
        return work()
    finally:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise
