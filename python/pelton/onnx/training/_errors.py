"""Errors that programs written for ONNX Runtime catch too."""

from collections.abc import Iterator
from contextlib import contextmanager

from pelton.errors import Error, ExecutionError, InvalidValueError


class RefusedError(InvalidValueError, ExecutionError):
    """A bad argument or file. That is a ValueError in Pelton, and a RuntimeError in ONNX Runtime."""


class UnknownNameError(Error, KeyError):
    """A parameter or a property that a checkpoint lacks."""


@contextmanager
def refusing() -> Iterator[None]:
    """Raises the extension's errors about bad values as `RefusedError`."""
    try:
        yield
    except InvalidValueError as error:
        raise RefusedError(str(error)) from None
