"""The two kinds of file that `torch.save` writes: a pickle and the storages that it refers to.

Since PyTorch 1.6 they are the members of a ZIP archive. Before that, and on request, they follow one another.
"""

import io
import os
import struct
import zipfile
import zlib
from functools import partial
from typing import Any, BinaryIO

from pelton._core import Tensor
from pelton._io import pickled_types, pickles, torch_tensors
from pelton._io.locations import Place
from pelton._io.torch_tensors import Storage
from pelton.errors import Error, InvalidValueError

_NAMES = pickled_types.NAMES | torch_tensors.NAMES
# What Python raises when a pickle's values are not what its instructions need, or when an archive is broken.
_DAMAGE = (
    ArithmeticError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError, struct.error,
    zipfile.BadZipFile,
)  # fmt: skip


def read(file: BinaryIO, is_archive: bool, place: Place) -> Any:
    """The object that was saved. `place` is given each storage, and the name of the device that it was on."""
    reader = _Reader(file, place)
    try:
        return pickles.finished(reader.archive() if is_archive else reader.sequence())
    except _DAMAGE as error:
        if isinstance(error, Error) or reader.is_placing:
            raise
        raise InvalidValueError(f"it is cut short or corrupt ({type(error).__name__}: {error!s:.200})") from None


class _Reader:
    def __init__(self, file: BinaryIO, place: Place) -> None:
        self._file, self._size, self._place = file, os.fstat(file.fileno()).st_size, place
        self._storages: dict[str, Storage] = {}
        self._copies = pickles.Allowance(4 * self._size + (1 << 22))
        # An error of the caller's `map_location` is not the file's.
        self.is_placing = False

    def archive(self) -> Any:
        members = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(self._file).infolist()}
        if "data.pkl" not in members:
            raise InvalidValueError("it is a ZIP archive that torch.save has not written; read an .npz with numpy.load")
        if "constants.pkl" in members:
            raise InvalidValueError(
                "it is a TorchScript program; in PyTorch, save its state_dict() or export it to ONNX"
            )
        if any(each.compress_type != zipfile.ZIP_STORED for each in members.values()):
            raise InvalidValueError("it is compressed, which no file of torch.save is; pack it again with `zip -0`")
        if sum(each.file_size for each in members.values()) > self._size:
            raise InvalidValueError("it is corrupt: its members claim more bytes than it has")
        pickled = self._member(members["data.pkl"])
        state = pickles.read(io.BytesIO(pickled), len(pickled), _NAMES, self._storage)
        is_big_endian = "byteorder" in members and self._member(members["byteorder"]) == b"big"
        for key, storage in self._storages.items():
            member = members.get(f"data/{key}")
            if member is None or member.file_size != storage.size:
                raise InvalidValueError(f"it is corrupt: the storage {key[:40]!r} is missing, or has another size")
            storage.read, storage.is_big_endian = partial(self._member, member), is_big_endian
        return state

    def sequence(self) -> Any:
        _magic, _version, _machine, state, keys = (
            pickles.read(_Bounded(self._file, self._size), self._size, _NAMES, self._storage) for _ in range(5)
        )
        if sorted(map(pickles.key, keys)) != sorted(self._storages):
            raise InvalidValueError("it is corrupt: it lists other storages than its tensors use")
        start = self._file.tell()
        for key in keys:
            storage = self._storages[key]
            if int.from_bytes(self._bytes(start, 8), "little") * storage.dtype.itemsize != storage.size:
                raise InvalidValueError(
                    f"it is corrupt: the storage {key[:40]!r} has another size than its tensors say"
                )
            storage.read = partial(self._bytes, start + 8, storage.size)
            start += 8 + storage.size
        return state

    def _storage(self, reference: Any) -> Storage:
        match reference:
            case ("storage", dtype, str(key), str(location), count, *view) if not any(view):
                if key not in self._storages:
                    self._storages[key] = Storage(dtype, count, partial(self._placed, location), self._copies)
                return self._storages[key]
            case ("module", *_):
                raise InvalidValueError("it holds a whole module, whose code is never run; save its state_dict()")
        raise InvalidValueError("it refers to a storage in a way that PyTorch has not written since version 0.4")

    def _placed(self, location: str, x: Tensor) -> Tensor:
        self.is_placing = True
        x = self._place(x, location)
        self.is_placing = False
        return x

    def _member(self, member: zipfile.ZipInfo) -> bytes:
        # `ZipFile.read` would copy the bytes again, and refuse a file that PyTorch was told to give no checksums.
        name_size, extra_size = struct.unpack("<26xHH", self._bytes(member.header_offset, 30))
        data = self._bytes(member.header_offset + 30 + name_size + extra_size, member.file_size)
        if member.CRC and zlib.crc32(data) != member.CRC:
            raise InvalidValueError(f"it is corrupt: the checksum of {member.filename[:200]!r} does not match")
        return data

    def _bytes(self, start: int, count: int) -> bytes:
        if not 0 <= start <= self._size - count:
            raise InvalidValueError(f"it is cut short or corrupt: it has {self._size:,} of {start + count:,} bytes")
        self._file.seek(start)
        return self._file.read(count)


class _Bounded:
    """A file for a pickle to be read from. A real one first allocates as many bytes as a corrupt length asks for."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self.readline = file, size, file.readline

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self._size))
