"""What a checkpoint holds, and ONNX Runtime's file for it: the FlatBuffer of ort_training_checkpoint.fbs."""

import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, BinaryIO, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Tensor
from pelton._io import files
from pelton.errors import UnsupportedError
from pelton.onnx import _values
from pelton.onnx.training import _flatbuffer
from pelton.onnx.training._errors import RefusedError
from pelton.onnx.training._flatbuffer import Fields, Scalar, Table

_IDENTIFIER = b"ODTC"
# Version 2 has added nominal checkpoints and external data.
_VERSION = 2
# A FlatBuffer holds 2 GiB. Tensors that come to more than this go to a second file.
_MOST_INLINE_BYTES = 1800 << 20
# The format has no checksum, so Pelton ends the file with this mark, the CRC-32 of the FlatBuffer, and that of the
# second file. Nothing in the FlatBuffer points there, so ONNX Runtime passes over it.
_TRAILER, _MARK = struct.Struct("<12sII"), b"pelton.crc32"
# The two files cannot be replaced at once. The second waits under this suffix until the first has been replaced.
_PENDING = ".new"
_PIECE_BYTES = 1 << 20
_MOST_AXES = 32
_ELEMENTS = {code: name for name, code in _values.CODES.items() if name in _core.DTYPES}

Property: TypeAlias = int | float | str
_Item = TypeVar("_Item")


# The slots of the schema's tables.
class _Root:
    VERSION, MODULE, GROUPS, PROPERTIES = range(4)


class _Module:
    TRAINED, FROZEN, IS_NOMINAL, HAS_EXTERNAL_DATA = range(4)


class _Group:
    NAME, STEP, INITIAL_RATE, STATES = range(4)


class _Tensor:
    NAME, DOC, DIMS, ELEMENT, RAW_DATA, STRINGS, EXTERNAL_OFFSET = range(7)


# Of a property, and of a parameter's moments.
_NAME, _VALUE = range(2)
# The kinds of properties in the order of their slots, each with its form as a scalar.
_PROPERTY_FORMS = {int: "q", float: "f", str: ""}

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
    # By the name of the parameter, and then by their own.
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
    with files.reading(path, "load_checkpoint") as file, ExitStack() as stack:
        if file.read(8)[4:] != _IDENTIFIER:
            raise RefusedError("it is not a checkpoint of ONNX Runtime's, which has ODTC at byte 4")
        checksums = _stored_checksums(file)
        file.seek(0)
        contents = file.read()
        if checksums and checksums[0] != zlib.crc32(memoryview(contents)[: -_TRAILER.size]):
            raise RefusedError("it is damaged: its checksum does not match; use another copy")
        root = _flatbuffer.Buffer(contents).root()
        if not 1 <= (version := root.scalar(_Root.VERSION, "i")) <= _VERSION:
            raise UnsupportedError(f"it has version {version}, but Pelton reads 1 to {_VERSION}")
        if (module := root.table(_Root.MODULE)) is None:
            raise RefusedError("it is damaged: it has no parameters")
        external = None
        if module.scalar(_Module.HAS_EXTERNAL_DATA, "?"):
            external = stack.enter_context(files.reading(_pending_data(path) or f"{path}.data", "its external data"))
        reader = _Reader(external)
        is_nominal = bool(module.scalar(_Module.IS_NOMINAL, "?"))
        parameters = _by_name(
            (name, Entry(data, slot == _Module.TRAINED))
            for slot in (_Module.TRAINED, _Module.FROZEN)
            for name, data in (reader.tensor(table, is_nominal) for table in module.tables(slot))
        )
        groups = _by_name((table.text(_Group.NAME), reader.group(table)) for table in root.tables(_Root.GROUPS))
        if external is not None and checksums and checksums[1] != _crc32_of_file(external):
            raise RefusedError("it is damaged, or belongs to another checkpoint: its checksum does not match")
        return Checkpoint(parameters, is_nominal, groups, _by_name(_properties(root.table(_Root.PROPERTIES))))


def _crc32_of_file(file: BinaryIO) -> int:
    file.seek(0)
    return reduce(lambda checksum, piece: zlib.crc32(piece, checksum), iter(lambda: file.read(_PIECE_BYTES), b""), 0)


def _stored_checksums(file: BinaryIO) -> list[int] | None:
    """Those of the FlatBuffer and of the second file, or None if the file has no trailer."""
    file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER.size, 0))
    mark, *checksums = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
    return checksums if mark == _MARK else None


def _pending_data(path: str) -> str | None:
    """The checkpoint's second file, if the save that wrote it was stopped just before its last rename."""
    pending = os.path.realpath(f"{path}.data") + _PENDING
    if not (os.path.isfile(pending) and os.path.isfile(path)):
        return None
    with open(path, "rb") as file, open(pending, "rb") as data:
        checksums = _stored_checksums(file)
        return pending if checksums and checksums[1] == _crc32_of_file(data) else None


def _settle(path: str) -> None:
    """Completes a save that has replaced the first file, or clears up after one that has not."""
    data = os.path.realpath(f"{path}.data")
    if pending := _pending_data(path):
        os.replace(pending, data)
    with suppress(OSError):
        os.unlink(data + _PENDING)


def _by_name(items: Iterable[tuple[str, _Item]]) -> dict[str, _Item]:
    found = {}
    for name, item in items:
        if name in found:
            raise RefusedError(f"it is damaged: it has {name!r} twice")
        found[name] = item
    return found


def _properties(bag: Table | None) -> Iterator[tuple[str, Property]]:
    for slot, (kind, form) in enumerate(_PROPERTY_FORMS.items()):
        for table in bag.tables(slot) if bag else ():
            yield table.text(_NAME), kind(table.scalar(_VALUE, form) if form else table.text(_VALUE))


class _Reader:
    def __init__(self, external: BinaryIO | None) -> None:
        self._external = external
        self._external_size = self._unread = os.fstat(external.fileno()).st_size if external else 0

    def group(self, table: Table) -> Group:
        if not 0 <= (step := table.scalar(_Group.STEP, "q")) < 2**62:
            raise RefusedError(f"it is damaged: its optimizer has taken {step} steps")
        moments = _by_name((state.text(_NAME), self._moments(state)) for state in table.tables(_Group.STATES))
        return Group(step, float(table.scalar(_Group.INITIAL_RATE, "f")), moments)

    def _moments(self, state: Table) -> dict[str, Tensor]:
        arrays = map(self.tensor, state.tables(_VALUE))
        return _by_name((name, _values.from_array(array, name, False)) for name, array in arrays)

    def tensor(self, table: Table, is_nominal: bool = False) -> tuple[str, NDArray[Any]]:
        name, code, dims = table.text(_Tensor.NAME), table.scalar(_Tensor.ELEMENT, "i"), table.array(_Tensor.DIMS, "q")
        if code not in _ELEMENTS:
            raise UnsupportedError(f"the tensor {name!r} has ONNX's element type {code}, which Pelton has no dtype for")
        dtype = _values.numpy_dtype(_ELEMENTS[code])
        if is_nominal:
            return name, np.empty(0, dtype)
        shape = dims[: _MOST_AXES + 1].tolist()
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise RefusedError(f"it is damaged: the tensor {name!r} has the shape {shape}")
        size, offset = math.prod(shape) * dtype.itemsize, table.scalar(_Tensor.EXTERNAL_OFFSET, "q", -1)
        raw = table.array(_Tensor.RAW_DATA, "B").copy() if offset < 0 else self._external_bytes(offset, size)
        if len(raw) != size:
            raise RefusedError(f"it is damaged: the tensor {name!r} needs {size} bytes, but has {len(raw)}")
        return name, raw.view(dtype).reshape(shape)

    def _external_bytes(self, offset: int, size: int) -> NDArray[Any]:
        self._unread -= size
        if self._external is None or self._unread < 0 or offset + size > self._external_size:
            raise RefusedError(f"it is cut short or damaged: there are no {size} bytes of external data at {offset}")
        self._external.seek(offset)
        return np.fromfile(self._external, np.uint8, size)


def write(checkpoint: Checkpoint, path: str, *, with_optimizer: bool = False, as_nominal: bool = False) -> None:
    groups, is_nominal = checkpoint.groups if with_optimizer else {}, as_nominal or checkpoint.is_nominal
    writer, module = _Writer(), dict[int, Any]()
    for slot in (_Module.TRAINED, _Module.FROZEN):
        module[slot] = [
            writer.tensor(name, entry.data, is_nominal)
            for name, entry in sorted(checkpoint.parameters.items())
            if entry.requires_grad == (slot == _Module.TRAINED)
        ]
    root = {
        _Root.VERSION: Scalar("i", _VERSION),
        _Root.MODULE: module,
        _Root.GROUPS: [writer.group(name, group) for name, group in groups.items()],
        _Root.PROPERTIES: {
            slot: [
                {_NAME: name, _VALUE: Scalar(form, value) if form else value}  # type: ignore[arg-type]
                for name, value in sorted(checkpoint.properties.items())
                if isinstance(value, kind)
            ]
            for slot, (kind, form) in enumerate(_PROPERTY_FORMS.items())
        },
    }
    external = writer.move_out_excess()
    module[_Module.IS_NOMINAL], module[_Module.HAS_EXTERNAL_DATA] = Scalar("?", is_nominal), Scalar("?", bool(external))
    pieces = _flatbuffer.encode(root, _IDENTIFIER)
    _settle(path)
    try:
        with files.saving(path) as file:
            checksums = [_write_pieces(file, pieces), 0]
            if external:
                with files.saving(f"{path}.data", _PENDING) as data:
                    checksums[1] = _write_pieces(data, external)
            file.write(_TRAILER.pack(_MARK, *checksums))
    finally:
        _settle(path)


def _write_pieces(file: BinaryIO, pieces: Iterable[bytes | bytearray | memoryview]) -> int:
    """Returns their CRC-32. It is that of copies, since the pieces are live arrays, which a thread may be changing."""
    checksum = 0
    for piece in pieces:
        for start in range(0, len(piece), _PIECE_BYTES):
            file.write(copy := bytes(piece[start : start + _PIECE_BYTES]))
            checksum = zlib.crc32(copy, checksum)
    return checksum


def _viewed(x: Tensor) -> NDArray[Any]:
    """The tensor's own memory, where NumPy has its dtype."""
    return np.asarray(x) if _values.is_in_numpy(x.dtype.name) else _values.to_numpy(x)


class _Writer:
    def __init__(self) -> None:
        self._tensors: list[dict[int, Any]] = []

    def group(self, name: str, group: Group) -> Fields:
        states = [
            {_NAME: parameter, _VALUE: [self.tensor(key, _viewed(moment)) for key, moment in moments.items()]}
            for parameter, moments in sorted(group.moments.items())
        ]
        step, rate = Scalar("q", group.step), Scalar("f", group.initial_rate)
        return {_Group.NAME: name, _Group.STEP: step, _Group.INITIAL_RATE: rate, _Group.STATES: states}

    def tensor(self, name: str, array: NDArray[Any], is_nominal: bool = False) -> Fields:
        table = {
            _Tensor.NAME: name,
            _Tensor.DIMS: np.array(() if is_nominal else array.shape, "<i8"),
            _Tensor.ELEMENT: Scalar("i", _values.CODES[array.dtype.name]),
            _Tensor.RAW_DATA: array.reshape(-1)[: 0 if is_nominal else None].view(np.uint8),
        }
        self._tensors.append(table)
        return table

    def move_out_excess(self) -> list[bytes | memoryview]:
        """The pieces of the external data, if there must be any. Parameters are the first to go there."""
        pieces: list[bytes | memoryview] = []
        excess, end = sum(len(table[_Tensor.RAW_DATA]) for table in self._tensors) - _MOST_INLINE_BYTES, 0
        for table in self._tensors:
            if excess > 0 and len(table[_Tensor.RAW_DATA]):
                raw, padding = table.pop(_Tensor.RAW_DATA), bytes(-end % 8)
                table[_Tensor.EXTERNAL_OFFSET] = Scalar("q", end + len(padding))
                pieces += [padding, raw.data]
                excess, end = excess - len(raw), end + len(padding) + len(raw)
        return pieces
