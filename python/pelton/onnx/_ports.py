"""A model's inputs and outputs, and making what users pass suit them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from pelton.errors import DTypeError, InvalidValueError
from pelton.onnx._ort_value import unwrapped
from pelton.onnx._sparse import by_coordinates
from pelton.onnx._values import NUMPY_NAMES

# Makes a value of some data, given the element type that is needed, if one is declared, and what to call the data.
Converter: TypeAlias = Callable[[Any, str | None, str], Any]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. In its shape, an open size is a name or None."""

    name: str
    type: str
    shape: list[int | str | None]

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class Inputs:
    def __init__(self, ports: Iterable[tuple[str, str, Any, bool]]) -> None:
        self.ports = list(ports)
        self._positions = {name: position for position, (name, *_) in enumerate(self.ports)}

    def names(self) -> list[str]:
        """Of those that no initializer stands in for."""
        return [name for name, _, _, has_default in self.ports if not has_default]

    def feed(self, given: Mapping[str, Any], convert: Converter) -> dict[int, Any]:
        if not isinstance(given, Mapping):
            raise DTypeError(f"the inputs must be a dict by name, not {type(given).__name__}")
        feed = {}
        for name, data in given.items():
            if (position := self._positions.get(name)) is None:
                raise InvalidValueError(f"the model has no input {name!r}; its inputs are {self.names()}")
            if data is not None:
                feed[position] = _value(data, self.ports[position][1], f"the input {name!r}", convert)
        return feed


@cache
def element_of(declared: str) -> str | None:
    """NumPy's name for the elements of a type such as "seq(tensor(float))"."""
    return NUMPY_NAMES.get(declared.rpartition("(")[2].rstrip(")"))


def _value(data: Any, declared: str, subject: str, convert: Converter) -> Any:
    kind, _, inner = declared.partition("(")
    if kind == "optional":
        return None if data is None else _value(data, inner[:-1], subject, convert)
    if (sparse := by_coordinates(unwrapped(data))) is not None:
        values = convert(sparse.values, element_of(declared), subject)
        return "sparse", list(sparse.shape), values, convert(sparse.indices, "int64", subject)
    if kind != "seq":
        return convert(data, element_of(declared), subject)
    if not isinstance(data, list | tuple):
        raise DTypeError(f"{subject} is a sequence, and so must be a list, not {type(data).__name__}")
    return [_value(item, inner[:-1], f"item {at} of {subject}", convert) for at, item in enumerate(data)]
