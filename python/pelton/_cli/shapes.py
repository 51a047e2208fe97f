"""Choosing the sizes that a model's inputs leave open."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from pelton.errors import InvalidValueError

# The name, the type, the declared shape, and whether there is a default.
Port: TypeAlias = tuple[str, str, list[int | str | None] | None, bool]

_BATCH = 1
# Enough for the strides of most image networks, and within the context of any language model.
_OTHER = 64
_NUMBER = "[0-9]{1,18}"


def declare(parser: argparse.ArgumentParser) -> None:
    size = f"an open size by its name, as in batch_size=8 (default: {_BATCH} for a first axis, otherwise {_OTHER})"
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N", help=size)
    shape = "an input's whole shape, as in pixels=1x3x224x224"
    parser.add_argument("--shape", action="append", default=[], metavar="INPUT=SHAPE", help=shape)


def is_name(size: object) -> bool:
    """Exporters also write "?" and "None" for sizes that have nothing to do with each other."""
    return isinstance(size, str) and any(map(str.isalpha, size)) and size != "None"


class Shapes:
    """What the options, and the inputs that were read, say of the open sizes."""

    def __init__(self, ports: Sequence[Port], options: argparse.Namespace) -> None:
        self._declared = {name: shape for name, _, shape, _ in ports}
        names = dict.fromkeys(size for shape in self._declared.values() for size in shape or () if is_name(size))
        self._sizes = {name: int(text) for name, text in _pairs("--size", options.size, names, _NUMBER, "8")}
        self._shapes: dict[str, list[int]] = {}
        pattern = rf"[(\[]?({_NUMBER}( *[x,] *{_NUMBER})*,?)?[)\]]?"
        for name, text in _pairs("--shape", options.shape, self._declared, pattern, "1x3x224x224"):
            self.note(name, [int(size) for size in re.findall(_NUMBER, text)])

    def note(self, name: str, shape: Sequence[int]) -> None:
        self._shapes[name] = list(shape)
        for size, length in zip(self._declared[name] or (), shape, strict=False):
            if is_name(size):
                self._sizes.setdefault(str(size), length)

    def example(self, name: str) -> list[tuple[int, str | None]] | None:
        """Each axis's length, with a name if nothing has settled it. None if not even the rank is known."""
        if name in self._shapes:
            return [(length, None) for length in self._shapes[name]]
        declared = self._declared[name]
        return None if declared is None else [self._axis(name, axis, size) for axis, size in enumerate(declared)]

    def _axis(self, name: str, axis: int, size: int | str | None) -> tuple[int, str | None]:
        if isinstance(size, int) or size in self._sizes:
            return size if isinstance(size, int) else self._sizes[size], None
        if not is_name(size):
            return _OTHER if axis else _BATCH, f"{name}[{axis}]".lstrip("#")
        if all(part.isidentifier() for part in str(size).split(" + ")) and " + " in str(size):
            # Exporters write the length of a decoder's mask so.
            return sum(self._axis(name, axis, part)[0] for part in str(size).split(" + ")), size
        is_batch = any(shape and shape[0] == size for shape in self._declared.values())
        return _BATCH if is_batch else _OTHER, str(size).lstrip("#")


def _pairs(option: str, given: list[str], known: Iterable[Any], pattern: str, example: str) -> list[tuple[str, str]]:
    pairs, known = [], list(known)
    for entry in given:
        name, _, text = entry.rpartition("=")
        if not (name and re.fullmatch(pattern, text)):
            raise InvalidValueError(f"{option} needs a name and a value, as in NAME={example}, not {entry!r}")
        if name not in known:
            raise InvalidValueError(f"{option} names {name!r}, but the model has only {known}")
        pairs.append((name, text))
    return pairs
