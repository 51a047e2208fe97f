"""`save` and `load`: nested Python state in a safetensors file, whose bytes the crate `formats` reads and writes.

A dict of tensors is an ordinary file. Anything else adds the metadata `pelton.structure`, with a version and a
checksum. The structure is JSON, in which null, bools, strings, numbers and lists stand for themselves, and each object
has one key:

    {"tensor": name}   {"array": name}   {"tuple": [item, ...]}   {"dict": [[key, value], ...]}   {"float": "inf"}
    {"set": [key, ...]}   {"frozenset": [key, ...]}   {"bytes": hex}   {"dtype": name}   {"device": name}
    {"path": text}   {"namespace": {"dict": ...}}
"""

import json
import math
import pathlib
import re
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial, wraps
from reprlib import repr as brief
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Device, DType, SafetensorsReader, Tensor
from pelton._io import files
from pelton._io.locations import MapLocation, Place, device_or_name, placing
from pelton._messages import not_a_tensor
from pelton._utils.lacking import unsupported
from pelton.errors import DTypeError, InvalidValueError

_STRUCTURE_KEY = "pelton.structure"
# The reader takes JSON that is nested 256 deep, and a dict takes three levels of it.
_MAX_DEPTH = 64
_ARRAY_DTYPES = (_core.DTYPES.keys() - {"bfloat16"}) | {"complex64"}

# The number that a file of `torch.save` begins with, as a pickle, unless it is a ZIP archive.
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")

# The keys and indices that lead from the whole state to one of its values.
_Place: TypeAlias = tuple[Any, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _with_torch_keywords(function: _Function) -> _Function:
    """Lets `obj=` stand for `state=`, and `f=` for `path=`."""
    ours = {"obj": "state", "f": "path"}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{ours.get(name, name): value for name, value in kwargs.items()})

    return cast(_Function, call)


@_with_torch_keywords
def save(
    state: Any,
    path: files.Path | BinaryIO,
    pickle_module: object = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Writes `state` as a safetensors file with checksums. Whatever goes wrong, an earlier file at `path` stays whole.

    `state` is made of tensors, NumPy arrays, dicts, lists, tuples, sets, None, strings, bytes, numbers, dtypes,
    devices, paths and `argparse.Namespace`. A dict of tensors becomes an ordinary file under the same names. Only
    values are saved: a tensor that appears twice loads as two, and none requires gradients. `path` may also be an open
    binary file. The other arguments are PyTorch's, and change nothing.
    """
    if not hasattr(path, "write"):
        with files.saving(files.as_path(path, "save(state, path)")) as file:
            return _core.write_safetensors(file, *flatten(state), True)
    # It is treated as a pipe, since a file that appends or compresses cannot go back to its header.
    _core.write_safetensors(SimpleNamespace(write=path.write), *flatten(state), True)
    if hasattr(path, "flush"):
        path.flush()
    _core.raise_unseen()


def flatten(state: Any) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Splits state into the named tensors and the metadata of a file."""
    flattener = _Flattener()
    structure = flattener.describe(state, ())
    is_flat = structure == {"dict": [[name, {"tensor": name}] for name in flattener.tensors]}
    return flattener.tensors, [] if is_flat else [(_STRUCTURE_KEY, json.dumps(structure, separators=(",", ":")))]


@_with_torch_keywords
def load(
    path: files.Path | BinaryIO,
    map_location: MapLocation = None,
    pickle_module: object = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Reads what `save` or `torch.save` wrote, or any other safetensors file as a dict of tensors.

    It verifies checksums, and never runs code from the file, whatever `weights_only` says. `path` may also be an open
    binary file. `map_location` is a device, a dict from saved devices to new ones, or a function of a tensor and its
    saved device. In a safetensors file, floats of 8 bits and fewer become float32, and complex numbers a NumPy array.
    """
    if getattr(pickle_module, "__name__", "pickle") != "pickle":
        raise unsupported("load(pickle_module=...)")
    place = placing(map_location)
    with files.on_disk(path, "load(path)") as (found, name), files.reading(found, "load", name) as file:
        opening = file.read(32)
        # In a safetensors file the ninth byte begins the header.
        is_archive = opening.startswith(b"PK\3\4") and opening[8:9] != b"{"
        if not is_archive and _TORCH_MAGIC not in opening:
            return unflatten(SafetensorsReader(found), place)
        # It is imported here because `jit` needs this module, and zipfile loads slowly.
        from pelton._io import torch_files

        file.seek(0)
        return torch_files.read(file, is_archive, place)


class _Flattener:
    """Splits state into named tensors and a description of the rest."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}

    def describe(self, value: Any, place: _Place) -> Any:
        if len(place) > _MAX_DEPTH:
            raise InvalidValueError(
                f"save: {_spell(place[:4])}... contains itself, or is nested more than {_MAX_DEPTH} deep"
            )
        match value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value:
            case float(number):
                return number if math.isfinite(number) else {"float": str(number)}
            case None | int() | str() as plain:
                return plain
            case Tensor():
                # A new handle keeps the value, even if another thread updates the tensor while it is being written.
                return {"tensor": self._add(Tensor(value), place)}
            case np.ndarray() if value.dtype.name in _ARRAY_DTYPES and not hasattr(value, "mask"):
                return {"array": self._add((value.dtype.name, value.shape, partial(_pieces, np.asarray(value))), place)}
            case list() | tuple():
                items = [self.describe(item, (*place, index)) for index, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case Mapping():
                pairs = value.items()
                return {"dict": [[self._key(key, place), self.describe(item, (*place, key))] for key, item in pairs]}
            case set() | frozenset():
                # Sorted, so that equal sets give equal files.
                keys = sorted((self._key(key, place) for key in value), key=repr)
                return {"set" if isinstance(value, set) else "frozenset": keys}
            case bytes():
                return {"bytes": value.hex()}
            case DType():
                return {"dtype": value.name}
            case Device():
                return {"device": str(value)}
            case pathlib.PurePath():
                return {"path": str(value)}
            case Namespace():
                return {"namespace": self.describe(vars(value), place)}
        kind = f"{type(value).__name__} of {value.dtype}" if isinstance(value, np.ndarray) else not_a_tensor(value)
        remedy = (
            "save its state_dict() instead"
            if hasattr(value, "state_dict")
            else "convert it to tensors, dicts, lists, strings or numbers"
        )
        raise DTypeError(f"save: cannot save {_spell(place)}, of type {kind}; {remedy}")

    def _key(self, key: object, place: _Place) -> Any:
        count = len(self.tensors)
        described = self.describe(key, (*place, key))
        if len(self.tensors) > count:
            raise DTypeError(f"save: a key of {_spell(place)} is a tensor, which would not be found after loading")
        return described

    def _add(self, tensor: object, place: _Place) -> str:
        """Stores a tensor under a readable name. Loading finds it through the structure, so any unique name will do."""
        name = ".".join(map(str, place)).encode(errors="replace").decode() if place else "tensor"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name


def _spell(place: _Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)


def _pieces(array: NDArray[Any]) -> Iterator[bytes]:
    """Yields an array's bytes in small pieces, little-endian and in row-major order, whatever its strides."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces: Any = np.nditer(array, flags, op_dtypes=[array.dtype.newbyteorder("<")], order="C", buffersize=1 << 17)
    # NumPy lets a bool hold any byte, and a file does not.
    return ((piece != 0 if array.dtype == bool else piece).tobytes() for piece in pieces)


def unflatten(reader: SafetensorsReader, place: Place = lambda x, _: x) -> Any:
    """Builds the state that a file holds."""
    unread = dict(reader.entries())

    def read(name: str, is_array: bool) -> Tensor | NDArray[Any]:
        if name not in unread:
            raise InvalidValueError(f"{_STRUCTURE_KEY} needs the tensor {brief(name)}, which is missing or used")
        dtype, shape = unread.pop(name)
        if is_array and dtype not in _ARRAY_DTYPES:
            raise InvalidValueError(f"{brief(name)} is marked as a NumPy array, but NumPy has no {dtype}")
        if not is_array and dtype == "complex64":
            raise InvalidValueError(f"{brief(name)} is marked as a tensor, but no tensor holds complex numbers")
        stored = reader.tensor(name)
        return _core.to_bytes(stored).view(dtype).reshape(shape) if is_array else place(Tensor(stored), "cpu")

    def build(fields: list[tuple[str, Any]]) -> Any:
        match fields:
            case [("float", str("inf" | "-inf" | "nan" as word))]:
                return float(word)
            case [("tuple", list(items))]:
                return tuple(items)
            case [("dict", list(pairs))] if all(map(_is_pair, pairs)) and len(dict(pairs)) == len(pairs):
                return dict(pairs)
            case [("set" | "frozenset" as kind, list(keys))] if all(map(_is_key, keys)):
                return set(keys) if kind == "set" else frozenset(keys)
            case [("bytes", str(digits))] if re.fullmatch("[0-9a-f]*", digits) and len(digits) % 2 == 0:
                return bytes.fromhex(digits)
            case [("dtype", str(name))] if name in _core.DTYPES:
                return _core.DTYPES[name]
            case [("device", str(name))]:
                return device_or_name(name)
            case [("path", str(text))]:
                return pathlib.Path(text)
            case [("namespace", dict(attributes))]:
                namespace = Namespace()
                vars(namespace).update(attributes)
                return namespace
            case [("tensor" | "array" as kind, str(name))]:
                return read(name, kind == "array")
        raise InvalidValueError(f"{_STRUCTURE_KEY} is corrupt at {brief(dict(fields))}")

    if (structure := reader.structure()) is None:
        return {name: read(name, dtype == "complex64") for name, (dtype, _) in reader.entries()}
    try:
        state = json.loads(structure, object_pairs_hook=build)
    except InvalidValueError:
        raise
    except ValueError as error:
        raise InvalidValueError(f"{_STRUCTURE_KEY} is corrupt, as it is not valid JSON: {error}") from None
    if unread:
        raise InvalidValueError(f"{_STRUCTURE_KEY} has no place for the tensors {brief(sorted(unread))}")
    return state


def _is_pair(node: object) -> bool:
    return isinstance(node, list) and len(node) == 2 and _is_key(node[0])


def _is_key(node: object) -> bool:
    return all(map(_is_key, node)) if isinstance(node, tuple) else isinstance(node, Hashable)
