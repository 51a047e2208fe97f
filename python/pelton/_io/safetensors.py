"""The safetensors format: the size of a header in 8 bytes, the header as JSON, and the tensors' bytes end to end."""

import json
import math
import re
import struct
from collections.abc import Callable, Mapping
from itertools import accumulate
from reprlib import repr as brief
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Tensor
from pelton._io.checksum import Checksum, stored_in
from pelton.errors import InvalidValueError, OutOfMemoryError

METADATA_KEY = "__metadata__"
MAX_JSON_DEPTH = 256

_SIZE = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000
_MAX_RANK = 32
_PIECE_ELEMENTS = 1 << 17

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    # No tensor holds these, so they load as a NumPy array.
    "complex64": "C64",
    # Pelton has no such dtypes, so these load as float32, which holds each of their values.
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
}
_ELEMENTS = {code: name for name, code in _CODES.items()}
_BITS = {name: bits for _, _, name, bits in _core.onnx_elements()} | {"complex64": 64}
ARRAY_DTYPES = (_core.DTYPES.keys() - {"bfloat16"}) | {"complex64"}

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

    element: str
    shape: list[int]
    begin: int
    end: int
    checksum: dict[str, Any]


def write(
    file: BinaryIO,
    tensors: Mapping[str, Tensor | NDArray[Any]],
    metadata: Mapping[str, str],
    *,
    with_checksums: bool = False,
) -> None:
    """Writes the tensors in small pieces. The header keeps their order."""
    # With the widest dtypes first and the header padded, every tensor is aligned for readers that map the file.
    stored = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries: dict[str, Any] = dict.fromkeys(tensors)
    end = 0
    for name in stored:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        if len(shape) > _MAX_RANK:
            raise InvalidValueError(f"{name!r} has {len(shape)} axes, and the limit is {_MAX_RANK}")
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (begin, end)}
        # A placeholder of the same length reserves room in the header until the real checksum is known.
        entries[name] |= Checksum().fields() if with_checksums else {}
    if metadata:
        entries = {METADATA_KEY: dict(metadata), **entries}

    def read_with_checksums(*sinks: Callable[[bytes], object]) -> None:
        for name in stored:
            checksum = Checksum(name, entries[name]["dtype"], entries[name]["shape"])
            _read_in_pieces(tensors[name], checksum.update, *sinks)
            entries[name] |= checksum.fields()

    if with_checksums and file.seekable():
        start = file.tell()
        file.write(_encode_header(entries))
        read_with_checksums(file.write)
        file.seek(start)
        file.write(_encode_header(entries))
        return
    if with_checksums:
        # The header of a pipe cannot be put right afterwards, so the tensors are read twice.
        read_with_checksums()
    file.write(_encode_header(entries))
    for name in stored:
        _read_in_pieces(tensors[name], file.write)


def _encode_header(entries: dict[str, Any]) -> bytes:
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _SIZE.size)
    if len(header) > _MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"the names, strings and numbers take {len(header):,} bytes, and the limit is {_MAX_HEADER_BYTES:,}; "
            "put long lists of numbers in tensors"
        )
    return _SIZE.pack(len(header)) + header


def _read_in_pieces(x: Tensor | NDArray[Any], *sinks: Callable[[bytes], object]) -> None:
    def give(piece: bytes) -> None:
        for sink in sinks:
            sink(piece)

    if isinstance(x, Tensor):
        _core.read_in_pieces(x, give)
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces: Any = np.nditer(x, flags, op_dtypes=[x.dtype.newbyteorder("<")], order="C", buffersize=_PIECE_ELEMENTS)
    for piece in pieces:
        # NumPy lets a bool hold any byte.
        give((piece != 0 if x.dtype == bool else piece).tobytes())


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
        element, shape, *_ = self.entries[name]
        if element == "complex64":
            raise InvalidValueError(f"{brief(name)} is marked as a tensor, but no tensor holds complex numbers")
        raw = self._bytes(name)
        if (dtype := _core.DTYPES.get(element)) is not None:
            return Tensor(_core.from_numpy(raw.view(f"<u{dtype.itemsize}").reshape(shape), dtype, False))
        if (bits := _BITS[element]) < 8:
            raw = np.frombuffer(_core.unpack_codes(raw.tobytes(), bits, math.prod(shape)), np.uint8)
        return _core.decode_codes((element, _core.from_numpy(raw.reshape(shape), _core.DTYPES["uint8"], False)))

    def array(self, name: str) -> NDArray[Any]:
        element, shape, *_ = self.entries[name]
        if element not in ARRAY_DTYPES:
            raise InvalidValueError(f"{brief(name)} is marked as a NumPy array, but NumPy has no {element}")
        return self._bytes(name).view(element).reshape(shape)

    def tensor_or_array(self, name: str) -> Tensor | NDArray[Any]:
        return self.array(name) if self.entries[name].element == "complex64" else self.tensor(name)

    def _bytes(self, name: str) -> NDArray[np.uint8]:
        element, shape, begin, end, stored = self.entries[name]
        try:
            raw = np.empty(end - begin, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"no memory for the {end - begin:,} bytes of {brief(name)}") from None
        self._file.seek(self._start + begin)
        if self._file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise InvalidValueError("the file was cut short while it was being read")
        if stored:
            checksum = Checksum(name, _CODES[element], shape)
            checksum.update(raw.data)
            checksum.verify(stored, f"the tensor {brief(name)}")
        if element == "bool" and raw.max(initial=0) > 1:
            raise InvalidValueError(f"the bool tensor {brief(name)} is corrupt: it has bytes other than 0 and 1")
        return raw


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
    # This is checked before the lookalikes, since the size field of a valid file can match their magic bytes.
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


def _parse_entry(name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]}:
            pass
        case _:
            raise InvalidValueError(f"{brief(name)} needs a dtype, a shape and two data_offsets, not {brief(fields)}")
    if code not in _ELEMENTS:
        raise InvalidValueError(f"{brief(name)} has the unknown dtype {brief(code)}")
    if len(shape) > _MAX_RANK:
        raise InvalidValueError(f"{brief(name)} has {len(shape)} axes, and the limit is {_MAX_RANK}")
    element = _ELEMENTS[code]
    # A size of zero must not hide others whose product overflows.
    if not all(map(_is_size, shape)) or not _is_size(math.prod(filter(None, shape)) * -(-_BITS[element] // 8)):
        raise InvalidValueError(f"{brief(name)} has the impossible shape {brief(shape)}")
    needed, spare_bits = divmod(math.prod(shape) * _BITS[element], 8)
    if spare_bits:
        raise InvalidValueError(f"{brief(name)} is {code} of shape {shape}, which ends in the middle of a byte")
    if not (_is_size(begin) and _is_size(end)) or end - begin != needed:
        raise InvalidValueError(
            f"{brief(name)} needs {needed:,} bytes for {code} of shape {shape}, but has offsets {brief([begin, end])}"
        )
    return Entry(element, shape, begin, end, stored_in(fields))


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
