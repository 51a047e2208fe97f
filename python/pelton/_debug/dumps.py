"""An operation as a safetensors file: the tensors `input.N` and `output.N`, and the rest as metadata."""

import fnmatch
import itertools
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from pelton import _core
from pelton._array.arguments import integer
from pelton._core import Tensor
from pelton._debug import observers
from pelton._debug.observers import Operation
from pelton._io import files
from pelton.errors import DTypeError, InvalidValueError

_VERSION_KEY, _VERSION = "pelton.dump", "1"


@contextmanager
def dump(
    folder: files.Path, match: str | None = "*", steps: int | Iterable[int] | None = None, on_error: bool = True
) -> Iterator[None]:
    """Within it, each chosen operation's inputs and outputs go to a file of their own in `folder`, for `replay`.

    `match` is a glob for the operation's name, its "file:line" or its ONNX node; None chooses nothing. Steps count from
    0, and each `pelton.sync()` ends one. With `on_error`, an operation that fails is written in any case.
    """
    folder = os.path.abspath(files.as_path(folder, "dump(folder)"))
    if not isinstance(match, str | None):
        raise DTypeError(f"dump: match is a glob such as 'matmul' or '*/model.py:12', not {match!r}")
    chosen_steps, first, numbers = _steps(steps), _core.step(), itertools.count()
    os.makedirs(folder, exist_ok=True)

    def record(operation: Operation) -> None:
        step, names = (
            _core.step() - first,
            (operation.name, operation.site or "", os.path.basename(operation.site or "")),
        )
        is_chosen = match is not None and any(
            name == match or fnmatch.fnmatchcase(name, match) for name in names if name
        )
        if (is_chosen and step in chosen_steps) or (on_error and operation.error is not None):
            _write(operation, step, folder, numbers)

    with observers.installed(observers.recorders, record):
        yield


def _steps(steps: int | Iterable[int] | None) -> Container[int]:
    if steps is None or isinstance(steps, range):
        return range(1 << 62) if steps is None else steps
    is_several = isinstance(steps, Iterable) and not isinstance(steps, str) and getattr(steps, "ndim", 1) > 0
    chosen = {int(integer("dump: a step", step)) for step in cast(Iterable[int], steps if is_several else [steps])}
    if min(chosen, default=0) < 0:
        raise InvalidValueError(f"dump: steps count from 0, but one is {min(chosen)}")
    return chosen


def _write(operation: Operation, step: int, folder: str, numbers: Iterator[int]) -> None:
    tensors = {f"input.{at}": tensor for at, tensor in enumerate(operation.operands)}
    tensors |= {f"output.{at}": tensor for at, tensor in enumerate(operation.results)}
    metadata = {_VERSION_KEY: _VERSION, "operation": operation.name, "site": operation.site or "", "step": str(step)}
    metadata |= {"graph": (operation.graph or b"").hex()} | ({"error": str(operation.error)} if operation.error else {})
    fields = [(key, text.encode(errors="replace").decode()) for key, text in metadata.items()]
    ending = f"{operation.name}{'-failed' * bool(operation.error)}.safetensors"
    for number in numbers:
        # A name that an earlier dump has taken is skipped, so that its file is not overwritten.
        with suppress(FileExistsError), open(os.path.join(folder, f"{step:04}-{number:06}-{ending}"), "xb") as file:
            return _core.write_safetensors(file, tensors, fields, False)


def replay(path: files.Path) -> list[Tensor]:
    """Runs the operation in a file of `dump` on its stored inputs, on the default device, and lists its results."""
    with files.reading(path := files.as_path(path, "replay(path)"), "replay"):
        reader = _core.SafetensorsReader(path)
        metadata, entries = dict(reader.metadata()), dict(reader.entries())
        if (version := metadata.get(_VERSION_KEY)) != _VERSION:
            newer = f"it has format version {version!r}, and this Pelton reads {_VERSION}; upgrade Pelton"
            raise InvalidValueError("it was not written by dump" if version is None else newer)
        names = itertools.takewhile(entries.__contains__, (f"input.{at}" for at in itertools.count()))
        operands = [Tensor(reader.tensor(name)) for name in names]
        try:
            graph = bytes.fromhex(metadata.get("graph", ""))
        except ValueError:
            raise InvalidValueError("its graph is corrupt") from None
        if not graph:
            raise InvalidValueError(f"its operation was refused: {metadata.get('error')}")
    results = _core.replay(graph, operands)
    for result in results:
        _core.wait_for(result)
    return results
