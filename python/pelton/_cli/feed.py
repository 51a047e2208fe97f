"""A model's inputs: from NumPy's files, or made up."""

import argparse
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton._cli import arguments, shapes
from pelton._cli.output import print_table, shape_text
from pelton._cli.shapes import Port, Shapes
from pelton._io.files import reading
from pelton.errors import InvalidValueError, OutOfMemoryError
from pelton.onnx import _values
from pelton.onnx._ports import element_of

_NPY, _ZIP = b"\x93NUMPY", b"PK"
# What NumPy lets out of a damaged file.
_DAMAGE = (
    ValueError, EOFError, OverflowError, RuntimeError, SyntaxError, TypeError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def declare(parser: argparse.ArgumentParser) -> None:
    files = "NAME=FILE.npy for one input, FILE.npy for the next one, or FILE.npz by name; the others are random"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=files)
    shapes.declare(parser)
    parser.add_argument("--seed", type=arguments.seed, default=0, metavar="N", help="for random inputs (default: 0)")
    parser.add_argument("--threads", type=arguments.count, metavar="N", help="default: all cores")


class Feed:
    """Each input's array, and where it came from."""

    def __init__(self, ports: Sequence[Port], options: argparse.Namespace) -> None:
        self._names = [name for name, *_ in ports]
        self._required = [name for name, _, _, has_default in ports if not has_default]
        self.arrays: dict[str, NDArray[Any]] = {}
        self._sources: dict[str, str] = {}
        sizes = Shapes(ports, options)
        for entry in sorted(options.inputs, key=lambda entry: self._name_in(entry) is None):
            self._read(entry)
        for name, array in self.arrays.items():
            sizes.note(name, array.shape)
        made_up = random_inputs([port for port in ports if port[0] not in self.arrays], sizes, options.seed)
        self.arrays |= made_up

    def _name_in(self, entry: str) -> str | None:
        """Both names and paths may have an equals sign."""
        return max((name for name in self._names if entry.startswith(f"{name}=")), key=len, default=None)

    def _read(self, entry: str) -> None:
        name = self._name_in(entry)
        path = entry if name is None else entry[len(name) + 1 :]
        try:
            contents = _load(path)
        except FileNotFoundError:
            if name is None and "=" in entry:
                raise self._unknown(entry.partition("=")[0]) from None
            raise
        if not isinstance(contents, dict):
            name = name or next((name for name in self._required if name not in self.arrays), None)
            if name is None:
                raise InvalidValueError(f"{path} is one input too many; the model takes {self._required}")
            contents = {name: contents}
        elif name is not None:
            if name not in contents and len(contents) != 1:
                raise InvalidValueError(f"{path} has no array {name!r}, only {list(contents)}")
            contents = {name: contents.get(name, next(iter(contents.values())))}
        elif not contents:
            raise InvalidValueError(f"{path} holds no array")
        for name, array in contents.items():
            if name not in self._names:
                raise self._unknown(name)
            if name in self.arrays:
                raise InvalidValueError(f"the input {name!r} is in both {self._sources[name]} and {path}")
            self.arrays[name], self._sources[name] = array, path

    def _unknown(self, name: str) -> InvalidValueError:
        return InvalidValueError(f"the model has no input {name!r}; its inputs are {self._required}")

    def given(self) -> dict[str, NDArray[Any]]:
        """The arrays, none of which may be made up."""
        if missing := [name for name in self.arrays if name not in self._sources]:
            raise InvalidValueError(f"{', '.join(sorted(set(self._sources.values())))} lacks the inputs {missing}")
        return self.arrays

    def report(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "type": array.dtype.name, "shape": array.shape, "file": self._sources.get(name)}
            for name in self._names
            if (array := self.arrays.get(name)) is not None
        ]


def print_inputs(report: list[dict[str, Any]]) -> None:
    rows = [(row["name"], row["type"], shape_text(row["shape"]), row["file"] or "random") for row in report]
    print_table("Inputs", ("name", "type", "shape", "from"), rows)


def _load(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    with reading(path, "an input") as file, warnings.catch_warnings(action="ignore"):
        if not file.read(len(_NPY)).startswith((_NPY, _ZIP)):
            raise InvalidValueError("it is not a .npy or .npz file; write one with numpy.save")
        file.seek(0)
        try:
            contents = np.load(file, allow_pickle=False)
            arrays = contents if isinstance(contents, np.ndarray) else dict(contents)
        except MemoryError:
            raise OutOfMemoryError("the shape that it declares does not fit in memory") from None
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise InvalidValueError("it holds pickled objects, which could run code; save plain arrays") from None
            raise InvalidValueError(f"it is cut short or corrupt: {error}") from None
        if isinstance(arrays, dict) and not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise InvalidValueError("it is a zip file with other things than arrays; write one with numpy.savez")
        return arrays


def random_inputs(ports: Sequence[Port], sizes: Shapes, seed: int) -> dict[str, NDArray[Any]]:
    """For those that a run needs. Floats are from 0 to 1, and integers are 0 or 1, which suits indices and masks."""
    rng, arrays = np.random.default_rng(seed), {}
    for name, declared, _, has_default in ports:
        if has_default or declared.startswith("optional"):
            continue
        element, example = element_of(declared), sizes.example(name)
        if element in (None, _values.STRINGS) or not declared.startswith("tensor"):
            raise InvalidValueError(f"the input {name!r} is {declared}, which cannot be random")
        if example is None:
            raise InvalidValueError(f"the input {name!r} has no declared shape; give it a file, or --shape")
        shape = [length for length, _ in example]
        try:
            values: NDArray[Any] = rng.random(shape, np.float32)
        except (ValueError, MemoryError):
            raise OutOfMemoryError(f"the input {name!r} of shape {shape_text(shape)} does not fit in memory") from None
        # A single integer is most often a length, and a single flag most often says that there is a cache.
        if "float" not in str(element):
            values = np.full(shape, element != "bool") if values.size == 1 else values < 0.5
        arrays[name] = np.asarray(values).astype(_values.numpy_dtype(element))
    return arrays
