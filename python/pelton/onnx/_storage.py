"""Opening a model, and writing one."""

import io
import os
import re
from contextlib import suppress
from typing import Any, TypeAlias

from pelton import _core
from pelton._io.files import Path, saving
from pelton.errors import DTypeError, Error

Source: TypeAlias = Path | bytes | bytearray | memoryview | _core.OnnxModel

_PIECE_BYTES = 1 << 20
_LONGEST_NAME = 1024


def open_model(
    source: Source,
    outputs: list[str] | None = None,
    *,
    folder: str | None = None,
    initializers: dict[str, Any] | None = None,
    files: dict[str, bytes] | None = None,
    is_eval_model: bool = False,
    must_run: bool = True,
) -> _core.OnnxModel:
    """Imports a model. One that has been imported already is only given the other arguments, and checked.

    `folder` is where a model that is given as bytes has its external data, but for the contents in `files`.
    `is_eval_model` reads the file as ONNX Runtime's training interface does for evaluation.
    """
    given = initializers or {}, files or {}, is_eval_model
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | _core.OnnxModel):
        remedy = "; use its SerializeToString()" if hasattr(source, "SerializeToString") else ""
        raise DTypeError(f"a model is a path or bytes, not {type(source).__name__}{remedy}")
    try:
        name = "the model's bytes"
        if isinstance(source, _core.OnnxModel):
            model = source.reimported(given) if any(given) else source
        elif isinstance(source, bytes | bytearray | memoryview):
            model = _core.OnnxModel.from_bytes(bytes(source), folder, outputs, given)
        else:
            name = repr(path := os.fsdecode(source))
            os.stat(path)  # For Python's own FileNotFoundError.
            model = _core.OnnxModel.open(path, outputs, given)
        if must_run:
            model.check_runnable()
    except Error as error:
        raise type(error)(f"cannot load {name}: {error}") from None
    return model


def model_bytes(model: _core.OnnxModel) -> bytes:
    """The model as it was loaded, with its external data inside."""
    model.saved("", False).write_model((contents := io.BytesIO()).write)
    return contents.getvalue()


def write_model(saved: _core.OnnxSaved, path: str) -> None:
    """The data goes first, under a name of its own, so that the one rename of the model changes all or nothing."""
    folder, old_data = os.path.dirname(os.path.realpath(path)), _data_files(path)
    data = None if saved.data_name is None else os.path.join(folder, saved.data_name)
    new_data = None if data is None or os.path.exists(data) else data
    try:
        if data is not None:
            with saving(data) as file:
                saved.write_data(file.write)
        with saving(path) as file:
            saved.write_model(file.write)
    except BaseException:
        if new_data is not None:
            with suppress(OSError):
                os.unlink(new_data)
        raise
    with suppress(OSError):
        # A copy of the old model, such as the best one so far, needs the same data.
        models = [name for name in os.listdir(folder) if ".onnx" in name and not name.endswith(".data")]
        for name in [os.path.realpath(path), *models] if old_data else ():
            old_data -= _data_files(os.path.join(folder, name))
        for name in old_data:
            os.unlink(os.path.join(folder, name))


def _data_files(path: str) -> set[str]:
    """The files beside a model that `write_model` wrote, and that the model names."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return set()
    folder = os.path.dirname(os.path.realpath(path))
    ours = [name for name in os.listdir(folder) if re.fullmatch(r".*\.[0-9a-f]{16}\.data", name)]
    if not ours:
        return set()
    named, window = set[str](), b""
    with open(path, "rb") as file:
        while piece := file.read(_PIECE_BYTES):
            # A name may lie across two pieces.
            window = window[-_LONGEST_NAME:] + piece
            named.update(name for name in ours if os.fsencode(name) in window)
    return named
