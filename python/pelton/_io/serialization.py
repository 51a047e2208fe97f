"""`save` and `load`: nested state in a safetensors file.

A dict of tensors is an ordinary file. Anything else adds the metadata `pelton.structure`, with a version and a
checksum. The structure is JSON, in which null, bools, strings, numbers and lists stand for themselves, and each object
has one key:

    {"tensor": name}   {"array": name}   {"tuple": [item, ...]}   {"dict": [[key, value], ...]}   {"float": "inf"}
"""

import json
import math
import os
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pelton._core import Tensor
from pelton._io import files, safetensors
from pelton._io.checksum import VERSION_KEY, Checksum, stored_in
from pelton._messages import not_a_tensor
from pelton.errors import DTypeError, InvalidValueError

# Version 1 is the same, but without checksums.
_UNCHECKED = {VERSION_KEY: "1"}
_STRUCTURE_KEY = "pelton.structure"
# A dict takes three levels of JSON.
_MAX_DEPTH = safetensors.MAX_JSON_DEPTH // 4

_Place: TypeAlias = tuple[str | int, ...]


def save(state: Any, path: files.Path) -> None:
    """Writes `state` as a safetensors file with checksums. Whatever goes wrong, an earlier file at `path` stays whole.

    `state` is made of tensors, NumPy arrays, dicts with str or int keys, lists, tuples, None, strings, bools and
    numbers. A dict of tensors becomes an ordinary file under the same names. Only values are saved: a tensor that
    appears twice loads as two, and none requires gradients.
    """
    with files.saving(files.as_path(path, "save(state, path)")) as file:
        write(state, file)


def write(state: Any, file: BinaryIO, *, with_checksums: bool = True) -> None:
    flattener = _Flattener()
    structure = flattener.describe(state, ())
    metadata = {}
    if structure != {"dict": [[name, {"tensor": name}] for name in flattener.tensors]}:
        text = json.dumps(structure, separators=(",", ":"))
        metadata = (Checksum(text).fields() if with_checksums else _UNCHECKED) | {_STRUCTURE_KEY: text}
    safetensors.write(file, flattener.tensors, metadata, with_checksums=with_checksums)


def load(path: files.Path) -> Any:
    """Reads what `save` wrote and verifies its checksums, or any other safetensors file as a dict of tensors.

    Floats of 8 bits and fewer become float32, and complex numbers a NumPy array. It never runs code from the file.
    """
    with files.reading(files.as_path(path, "load(path)"), "load") as file:
        return read(file, os.fstat(file.fileno()).st_size)


def read(file: BinaryIO, end: int) -> Any:
    """Loads the state that is stored between the file's position and the offset `end`."""
    reader = safetensors.Reader(file, end)
    if VERSION_KEY in reader.metadata or _STRUCTURE_KEY in reader.metadata:
        return _load_nested(reader)
    return {name: reader.tensor_or_array(name) for name in reader.entries}


class _Flattener:
    """Splits state into named tensors and a description of the rest."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor | NDArray[Any]] = {}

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
            case np.ndarray() if value.dtype.name in safetensors.ARRAY_DTYPES and not hasattr(value, "mask"):
                return {"array": self._add(np.asarray(value), place)}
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

    def _add(self, tensor: Tensor | NDArray[Any], place: _Place) -> str:
        """Stores a tensor under a readable name. Loading finds it through the structure, so any unique name will do."""
        name = ".".join(map(str, place)).encode(errors="replace").decode() if place else "tensor"
        while name in self.tensors or name == safetensors.METADATA_KEY:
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


def _load_nested(reader: safetensors.Reader) -> Any:
    text = reader.metadata.get(_STRUCTURE_KEY, "")
    if (stored := stored_in(reader.metadata)) != _UNCHECKED:
        Checksum(text).verify(stored, _STRUCTURE_KEY)
    structure = safetensors.parse_json(text, _STRUCTURE_KEY)
    unread = set(reader.entries)

    def build(node: Any) -> Any:
        match node:
            case None | int() | float() | str():
                return node
            case list():
                return list(map(build, node))
            case _ if len(node) != 1:
                pass
            case {"float": "inf" | "-inf" | "nan" as word}:
                return float(word)
            case {"tuple": list(items)}:
                return tuple(map(build, items))
            case {"dict": list(pairs)} if all(map(_is_pair, pairs)) and len(dict(pairs)) == len(pairs):
                return {key: build(item) for key, item in pairs}
            case {"tensor": str(name)} | {"array": str(name)}:
                if name not in unread:
                    raise InvalidValueError(
                        f"{_STRUCTURE_KEY} needs the tensor {brief(name)}, which is missing or used"
                    )
                unread.remove(name)
                return reader.tensor(name) if "tensor" in node else reader.array(name)
        raise InvalidValueError(f"{_STRUCTURE_KEY} is corrupt at {brief(node)}")

    state = build(structure)
    if unread:
        raise InvalidValueError(f"{_STRUCTURE_KEY} has no place for the tensors {brief(sorted(unread))}")
    return state


def _is_pair(node: object) -> bool:
    return isinstance(node, list) and len(node) == 2 and isinstance(node[0], str | int)
