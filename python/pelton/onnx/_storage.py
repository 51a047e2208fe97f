"""Opening a model, and writing one."""

import os
import re
from contextlib import suppress
from typing import TypeAlias

from pelton import _core, _files
from pelton.errors import DTypeError, Error

Source: TypeAlias = _files.Path | bytes | bytearray | memoryview


def open_model(
    source: Source, outputs: list[str] | None = None, *, folder: str | None = None, must_run: bool = True
) -> _core.OnnxModel:
    """`folder` is where a model that is given as bytes has its external data."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        remedy = "; use its SerializeToString()" if hasattr(source, "SerializeToString") else ""
        raise DTypeError(f"a model is a path or bytes, not {type(source).__name__}{remedy}")
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            name = "the model's bytes"
            model = _core.OnnxModel.from_bytes(bytes(source), folder, outputs)
        else:
            name = repr(path := os.fsdecode(source))
            os.stat(path)  # For Python's own FileNotFoundError.
            model = _core.OnnxModel.open(path, outputs)
        if must_run:
            model.check_runnable()
    except Error as error:
        raise type(error)(f"cannot load {name}: {error}") from None
    return model


def write_model(saved: _core.OnnxSaved, path: str) -> None:
    """The data goes first, under a name of its own, so that the one rename of the model changes all or nothing."""
    folder, name = os.path.split(path)
    data = None if saved.data_name is None else os.path.join(folder, saved.data_name)
    new_data = None if data is None or os.path.exists(data) else data
    try:
        if data is not None:
            with _files.replacing(data) as file:
                saved.write_data(file.write)
        with _files.replacing(path) as file:
            saved.write_model(file.write)
    except BaseException:
        if new_data is not None:
            with suppress(OSError):
                os.unlink(new_data)
        raise
    with suppress(OSError):
        for other in os.listdir(folder or "."):
            if other != saved.data_name and re.fullmatch(rf"{re.escape(name)}\.[0-9a-f]{{16}}\.data", other):
                os.unlink(os.path.join(folder, other))
