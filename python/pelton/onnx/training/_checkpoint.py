"""What a checkpoint holds, and how its files are opened and replaced. The extension reads and writes their bytes."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Tensor
from pelton._io import files
from pelton.onnx import _values
from pelton.onnx.training._errors import RefusedError, refusing

# A checkpoint's own file holds 2 GiB. Tensors that come to more than this go to a second file, the data file.
_MOST_INLINE_BYTES = 1800 << 20
# The two files cannot be replaced at once. The data file waits under this suffix until the other has been replaced.
_PENDING = ".new"

Property: TypeAlias = int | float | str

DEFAULT_RATE = float(np.float32(0.001))


@dataclass
class Entry:
    """A parameter. Users get these very arrays, and may write to them. In a nominal checkpoint `data` is empty."""

    data: NDArray[Any]
    requires_grad: bool
    grad: NDArray[Any] | None = None


@dataclass
class Group:
    """An optimizer's state. The file has no place for `rate`."""

    step: int = 0
    initial_rate: float = DEFAULT_RATE
    # The outer key is the name of the parameter, and the inner key that of the moment.
    moments: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    rate: float = DEFAULT_RATE


@dataclass
class Checkpoint:
    parameters: dict[str, Entry]
    is_nominal: bool = False
    groups: dict[str, Group] = field(default_factory=dict)
    properties: dict[str, Property] = field(default_factory=dict)

    def check_complete(self, operation: str) -> None:
        if self.is_nominal:
            raise RefusedError(
                f"{operation}: the checkpoint is nominal, and so has no values; "
                "give them all with Module.copy_buffer_to_parameters(buffer, trainable_only=False)"
            )


def read(path: str) -> Checkpoint:
    def open_data() -> str:
        data = _pending_data(path) or f"{path}.data"
        stack.enter_context(files.reading(data, "its external data"))
        return data

    with files.reading(path, "load_checkpoint"), ExitStack() as stack, refusing():
        stored, is_nominal, groups, (ints, floats, texts) = _core.read_checkpoint(path, open_data)
        parameters = {name: Entry(_values.to_numpy(value), trains) for name, (value, trains) in stored.items()}
        properties = ints | floats | texts
        return Checkpoint(parameters, is_nominal, {name: Group(*group) for name, group in groups.items()}, properties)


def write(checkpoint: Checkpoint, path: str, *, with_optimizer: bool = False, as_nominal: bool = False) -> None:
    parts = (
        {name: (_values.from_array(e.data, name, True), e.requires_grad) for name, e in checkpoint.parameters.items()},
        as_nominal or checkpoint.is_nominal,
        {name: (g.step, g.initial_rate, g.moments) for name, g in checkpoint.groups.items() if with_optimizer},
        tuple({name: x for name, x in checkpoint.properties.items() if isinstance(x, t)} for t in (int, float, str)),
    )
    _settle(path)
    try:
        with files.saving(path) as file, ExitStack() as stack, refusing():
            data_file = cache(lambda: stack.enter_context(files.saving(f"{path}.data", _PENDING)))
            _core.write_checkpoint(parts, _MOST_INLINE_BYTES, file.write, lambda piece: data_file().write(piece))
    except BaseException:
        _settle(path)
        raise
    _settle(path, is_saved=True)


def _pending_data(path: str) -> str | None:
    """Finds the checkpoint's data file, if the save that wrote it was stopped just before its last rename."""
    pending = os.path.realpath(f"{path}.data") + _PENDING
    is_pending = os.path.isfile(pending) and os.path.isfile(path) and _core.checkpoint_uses_data_file(path, pending)
    return pending if is_pending else None


def _settle(path: str, is_saved: bool = False) -> None:
    """Completes a save that has replaced the checkpoint's own file, or clears up after one that has not."""
    data = os.path.realpath(f"{path}.data")
    if os.path.isfile(data + _PENDING) and (is_saved or _pending_data(path)):
        os.replace(data + _PENDING, data)
    with suppress(OSError):
        os.unlink(data + _PENDING)
