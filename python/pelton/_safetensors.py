"""The safetensors format: the size of a header in 8 bytes, the header as JSON, and the tensors' bytes end to end."""

import json
import math
import re
import struct
from collections.abc import Mapping
from itertools import accumulate
from reprlib import repr as brief
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import DType, Tensor
from pelton.errors import InvalidValueError, OutOfMemoryError, UnsupportedError

METADATA_KEY = "__metadata__"
MAX_JSON_DEPTH = 256

_SIZE = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000
_MAX_RANK = 32

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
}
_DTYPES = {code: _core.DTYPES[name] for name, code in _CODES.items()}
_FOREIGN_CODE = re.compile(r"C64|F4|F[68]_E\dM\d[A-Z]*")

_CONVERT = "load it with the library that wrote it, and save it with the safetensors package"
_LOOKALIKES = (
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the real file"),
    (rb"(\.\./)*\.git/annex/|/annex/objects/", "a git-annex pointer; run `git annex get` to get the real file"),
    (rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", "an HTML or XML page; download the raw file instead"),
    (rb"PK\x03\x04", f"a ZIP archive, such as a PyTorch pickle or an .npz, which is never loaded; {_CONVERT}"),
    (rb"\x80[\x02-\x05]", f"a pickle, such as PyTorch writes, which is never loaded as it can run code; {_CONVERT}"),
    (rb"\x93NUMPY", "a NumPy file; read it with numpy.load"),
    (rb"\x89HDF", f"an HDF5 file; {_CONVERT}"),
    (rb"GGUF", f"a GGUF file; {_CONVERT}"),
    (rb"\x1f\x8b", "compressed with gzip; unpack it first"),
    (rb'\s*\{\s*"', "JSON text; if it is the index of a sharded model, load each file that it names"),
)


class Entry(NamedTuple):
    """What the header says of one tensor. Its bytes are `begin:end` of those that follow the header."""

    dtype: DType
    shape: list[int]
    begin: int
    end: int


def write(file: BinaryIO, tensors: Mapping[str, Tensor | NDArray[Any]], metadata: Mapping[str, str]) -> None:
    """Writes the tensors one at a time. The header keeps their order."""
    # With the widest first, and the header padded, each is aligned for readers that map the file.
    stored = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries: dict[str, Any] = dict.fromkeys(tensors)
    end = 0
    for name in stored:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        if len(shape) > _MAX_RANK:
            raise InvalidValueError(f"{name!r} has {len(shape)} axes, and the limit is {_MAX_RANK}")
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (begin, end)}
    if metadata:
        entries = {METADATA_KEY: dict(metadata), **entries}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _SIZE.size)
    if len(header) > _MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"the names, strings and numbers take {len(header):,} bytes, and the limit is {_MAX_HEADER_BYTES:,}; "
            "put long lists of numbers in tensors"
        )
    file.write(_SIZE.pack(len(header)) + header)
    for name in stored:
        file.write(_bytes_of(tensors[name]).data)


def _bytes_of(x: Tensor | NDArray[Any]) -> NDArray[np.uint8]:
    if isinstance(x, Tensor):
        return _core.to_bytes(x).reshape(-1)
    return np.ascontiguousarray(x != 0 if x.dtype == bool else x, x.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


class Reader:
    """Checks the whole header of a seekable file at once, and then reads tensors as they are asked for."""

    def __init__(self, file: BinaryIO, end: int) -> None:
        self._file = file
        header = _read_header(file, end - file.tell())
        self._start = file.tell()
        self.metadata = _parse_metadata(header.pop(METADATA_KEY, None))
        self.entries = {name: _parse_entry(name, fields) for name, fields in header.items()}
        _check_layout(self.entries, end - self._start)

    def tensor(self, name: str) -> Tensor:
        return Tensor(_core.from_numpy(self._words(name), self.entries[name].dtype, False))

    def array(self, name: str) -> NDArray[Any]:
        dtype = self.entries[name].dtype.name
        if dtype == "bfloat16":
            raise InvalidValueError(f"{brief(name)} is marked as a NumPy array, but NumPy has no bfloat16")
        return self._words(name).view(dtype)

    def _words(self, name: str) -> NDArray[Any]:
        dtype, shape, begin, end = self.entries[name]
        try:
            raw = np.empty(end - begin, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"no memory for the {end - begin:,} bytes of {brief(name)}") from None
        self._file.seek(self._start + begin)
        if self._file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise InvalidValueError("the file was cut short while it was being read")
        if dtype.name == "bool" and raw.max(initial=0) > 1:
            raise InvalidValueError(f"the bool tensor {brief(name)} is corrupt: it has bytes other than 0 and 1")
        return raw.view(f"<u{dtype.itemsize}").reshape(shape)


def parse_json(text: str, what: str) -> Any:
    """Strict JSON: no repeated key, no NaN, and no nesting that could exhaust the parser's stack."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise ValueError(f"the key {brief(key)} appears twice")
            fields[key] = value
        return fields

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    brackets = re.sub(r'"[^"]*"?|[^"\[\]{}]+', "", re.sub(r"\\.", "", text))
    if any(depth > MAX_JSON_DEPTH for depth in accumulate(1 if bracket in "[{" else -1 for bracket in brackets)):
        raise InvalidValueError(f"{what} is nested more than {MAX_JSON_DEPTH} deep")
    try:
        return json.loads(text, object_pairs_hook=unique, parse_constant=refuse)
    except ValueError as error:
        raise InvalidValueError(f"{what} is corrupt, as it is not valid JSON: {error}") from None


def _read_header(file: BinaryIO, file_size: int) -> dict[str, Any]:
    origin, opening = file.tell(), file.read(min(256, file_size))
    if len(opening) < _SIZE.size:
        raise _lookalike(opening) or InvalidValueError(
            f"the file is cut short: it has only {len(opening)} bytes" if opening else "the file is empty"
        )
    (size,) = _SIZE.unpack_from(opening)
    # Checked first, since the size of a real header can begin like any of the lookalikes.
    opens_an_object = b"{".startswith(opening[_SIZE.size :].lstrip()[:1])
    if size > _MAX_HEADER_BYTES or not opens_an_object:
        raise _lookalike(opening) or InvalidValueError(
            f"the header is corrupt: it claims {size:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}"
            if opens_an_object
            else f"it is not a safetensors file, or is corrupt: it begins with {opening[:16]!r}"
        )
    if _SIZE.size + size > file_size:
        raise InvalidValueError(f"the file is cut short: it has {file_size:,} bytes, but its header claims {size:,}")
    file.seek(origin + _SIZE.size)
    try:
        header = parse_json(file.read(size).decode(), "the header")
    except UnicodeDecodeError as error:
        raise InvalidValueError(f"the header is corrupt: byte {error.start} is not UTF-8") from None
    if not isinstance(header, dict):
        raise InvalidValueError("the header is corrupt: it is not a JSON object")
    return header


def _lookalike(opening: bytes) -> InvalidValueError | None:
    for pattern, description in _LOOKALIKES:
        if re.match(pattern, opening):
            return InvalidValueError(f"it is not a safetensors file, but {description}")
    return None


def _parse_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise InvalidValueError(f"the header's {METADATA_KEY} must map strings to strings, but is {brief(metadata)}")
    return metadata


def _parse_entry(name: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]}:
            pass
        case _:
            raise InvalidValueError(f"{brief(name)} needs a dtype, a shape and two data_offsets, not {brief(fields)}")
    if _FOREIGN_CODE.fullmatch(code):
        raise UnsupportedError(f"{brief(name)} has the dtype {code}, which Pelton lacks; convert the file to BF16")
    if code not in _DTYPES:
        raise InvalidValueError(f"{brief(name)} has the unknown dtype {brief(code)}")
    if len(shape) > _MAX_RANK:
        raise InvalidValueError(f"{brief(name)} has {len(shape)} axes, and the limit is {_MAX_RANK}")
    dtype = _DTYPES[code]
    # A size of zero must not hide others whose product overflows.
    if not all(map(_is_size, shape)) or not _is_size(math.prod(filter(None, shape)) * dtype.itemsize):
        raise InvalidValueError(f"{brief(name)} has the impossible shape {brief(shape)}")
    needed = math.prod(shape) * dtype.itemsize
    if not (_is_size(begin) and _is_size(end)) or end - begin != needed:
        raise InvalidValueError(
            f"{brief(name)} needs {needed:,} bytes for {code} of shape {shape}, but has offsets {brief([begin, end])}"
        )
    return Entry(dtype, shape, begin, end)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _check_layout(entries: Mapping[str, Entry], available: int) -> None:
    """The tensors must cover the data exactly, so that a file cannot hide other content or expand as it loads."""
    previous, covered = "", 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].begin, item[1].end)):
        if entry.begin < covered:
            raise InvalidValueError(f"the bytes of {brief(previous)} and {brief(name)} overlap")
        if entry.begin > covered:
            raise InvalidValueError(f"there is a gap of {entry.begin - covered:,} bytes before {brief(name)}")
        previous, covered = name, entry.end
    if covered > available:
        raise InvalidValueError(
            f"the file is cut short: it has {available:,} of its {covered:,} bytes of data; copy or download it again"
        )
    if covered < available:
        raise InvalidValueError(f"there are {available - covered:,} stray bytes after the last tensor")
