"""`save` and `load`: nested Python state in a safetensors file, whose bytes the crate `formats` reads and writes.

A dict of tensors is an ordinary file. Anything else adds the metadata `pelton.structure`, with a version and a
checksum. The structure is JSON, in which null, bools, strings, numbers and lists stand for themselves, and each object
has one key:

    {"tensor": name}   {"array": name}   {"tuple": [item, ...]}   {"dict": [[key, value], ...]}   {"float": "inf"}
"""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from reprlib import repr as brief
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import SafetensorsReader, Tensor
from pelton._io import files
from pelton._messages import not_a_tensor
from pelton.errors import DTypeError, InvalidValueError

_STRUCTURE_KEY = "pelton.structure"
# The reader takes JSON that is nested 256 deep, and a dict takes three levels of it.
_MAX_DEPTH = 64
_ARRAY_DTYPES = (_core.DTYPES.keys() - {"bfloat16"}) | {"complex64"}

# The keys and indices that lead from the whole state to one of its values.
_Place: TypeAlias = tuple[str | int, ...]


def save(state: Any, path: files.Path) -> None:
    """Writes `state` as a safetensors file with checksums. Whatever goes wrong, an earlier file at `path` stays whole.

    `state` is made of tensors, NumPy arrays, dicts with str or int keys, lists, tuples, None, strings, bools and
    numbers. A dict of tensors becomes an ordinary file under the same names. Only values are saved: a tensor that
    appears twice loads as two, and none requires gradients.
    """
    with files.saving(files.as_path(path, "save(state, path)")) as file:
        _core.write_safetensors(file, *flatten(state), True)


def flatten(state: Any) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Splits state into the named tensors and the metadata of a file."""
    flattener = _Flattener()
    structure = flattener.describe(state, ())
    is_flat = structure == {"dict": [[name, {"tensor": name}] for name in flattener.tensors]}
    return flattener.tensors, [] if is_flat else [(_STRUCTURE_KEY, json.dumps(structure, separators=(",", ":")))]


def load(path: files.Path) -> Any:
    """Reads what `save` wrote and verifies its checksums, or any other safetensors file as a dict of tensors.

    Floats of 8 bits and fewer become float32, and complex numbers a NumPy array. It never runs code from the file.
    """
    with files.reading(path := files.as_path(path, "load(path)"), "load"):
        return unflatten(SafetensorsReader(path))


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
                pairs = [(_plain_key(key, place), item) for key, item in value.items()]
                return {"dict": [[key, self.describe(item, (*place, key))] for key, item in pairs]}
        kind = f"{type(value).__name__} of {value.dtype}" if isinstance(value, np.ndarray) else not_a_tensor(value)
        remedy = (
            "save its state_dict() instead"
            if hasattr(value, "state_dict")
            else "convert it to tensors, dicts, lists, strings or numbers"
        )
        raise DTypeError(f"save: cannot save {_spell(place)}, of type {kind}; {remedy}")

    def _add(self, tensor: object, place: _Place) -> str:
        """Stores a tensor under a readable name. Loading finds it through the structure, so any unique name will do."""
        name = ".".join(map(str, place)).encode(errors="replace").decode() if place else "tensor"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name


def _plain_key(key: object, place: _Place) -> str | int:
    if isinstance(key, np.integer):
        return int(key)
    if not isinstance(key, str | int):
        raise DTypeError(f"save: the keys of {_spell(place)} must be str or int, not {type(key).__name__}")
    return key


def _spell(place: _Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)


def _pieces(array: NDArray[Any]) -> Iterator[bytes]:
    """Yields an array's bytes in small pieces, little-endian and in row-major order, whatever its strides."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces: Any = np.nditer(array, flags, op_dtypes=[array.dtype.newbyteorder("<")], order="C", buffersize=1 << 17)
    # NumPy lets a bool hold any byte, and a file does not.
    return ((piece != 0 if array.dtype == bool else piece).tobytes() for piece in pieces)


def unflatten(reader: SafetensorsReader) -> Any:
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
        return _core.to_bytes(stored).view(dtype).reshape(shape) if is_array else Tensor(stored)

    def build(fields: list[tuple[str, Any]]) -> Any:
        match fields:
            case [("float", str("inf" | "-inf" | "nan" as word))]:
                return float(word)
            case [("tuple", list(items))]:
                return tuple(items)
            case [("dict", list(pairs))] if all(map(_is_pair, pairs)) and len(dict(pairs)) == len(pairs):
                return dict(pairs)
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
    return isinstance(node, list) and len(node) == 2 and isinstance(node[0], str | int)
