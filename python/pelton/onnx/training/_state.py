"""A checkpoint as users see it."""

import numbers
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pelton._io import files
from pelton.errors import DTypeError, IntegerOverflowError
from pelton.onnx import _values
from pelton.onnx.training import _checkpoint
from pelton.onnx.training._checkpoint import Checkpoint, Entry, Property
from pelton.onnx.training._errors import RefusedError, UnknownNameError

_Item = TypeVar("_Item")


def as_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


class Parameter:
    """One of a model's tensors. Its arrays are the live ones: training changes them, and writing to them counts."""

    def __init__(self, name: str, entry: Entry) -> None:
        self._name, self._entry = name, entry

    @property
    def name(self) -> str:
        """Its name in the model."""
        return self._name

    @property
    def data(self) -> NDArray[Any]:
        """Its value. Assigning copies an array of the same shape into it."""
        return self._entry.data.view()

    @data.setter
    def data(self, value: ArrayLike) -> None:
        own, subject = self._entry.data, f"the value for the parameter {self._name!r}"
        if (array := _values.as_array(value, subject)).shape != own.shape:
            raise RefusedError(f"{subject} has the shape {array.shape}, not {own.shape}")
        own[...] = _values.converted(array, own.dtype.name, subject)

    @property
    def grad(self) -> NDArray[Any] | None:
        """The gradient that has accumulated. It is None for a frozen parameter, and until there is a `Module`."""
        return None if self._entry.grad is None else self._entry.grad.view()

    @property
    def requires_grad(self) -> bool:
        """Whether it trains."""
        return self._entry.requires_grad

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class _ByName(Generic[_Item]):
    """A view of one of a checkpoint's dicts. Unlike a mapping, it iterates over pairs, sorted by name."""

    _values: dict[str, Any]

    def __getitem__(self, name: str) -> _Item:
        raise NotImplementedError

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[tuple[str, _Item]]:
        return ((name, self[name]) for name in sorted(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(sorted(self._values))


class Parameters(_ByName[Parameter]):
    """The parameters by name. Iterating gives pairs of a name and a `Parameter`, sorted by name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._values = checkpoint, checkpoint.parameters

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise UnknownNameError(f"there is no parameter {name!r}; the first are {sorted(self._values)[:5]}")
        self._checkpoint.check_complete("parameters")
        return Parameter(name, self._values[name])

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self[name].data = value


class Properties(_ByName[Property]):
    """The user's own int64s, float32s and strings by name. Iterating gives pairs, sorted by name."""

    def __init__(self, values: dict[str, Property]) -> None:
        self._values: dict[str, Property] = values

    def __getitem__(self, name: str) -> Property:
        if name not in self:
            raise UnknownNameError(f"there is no property {name!r}, only {self!r}")
        return self._values[name]

    def __setitem__(self, name: str, value: Property) -> None:
        if not isinstance(name, str):
            raise DTypeError(f"a property's name must be a string, not {type(name).__name__}")
        self._values[_as_text(name)] = _as_property(name, value)


def _as_text(value: str | bytes) -> str:
    try:
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError:
        raise RefusedError(f"{value!r} is not Unicode text, and so cannot be in a checkpoint") from None


def _as_property(name: str, value: object) -> Property:
    # A loss is an array with no axes.
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    if isinstance(value, str | bytes):
        return _as_text(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise IntegerOverflowError(f"the property {name!r} does not fit in int64")
        return int(value)
    if isinstance(value, numbers.Real):
        return as_float32(float(value))
    raise DTypeError(f"the property {name!r} must be an int, a float or a string, not {type(value).__name__}")


class CheckpointState:
    """All that training changes: parameters, gradients, the optimizer's state and the user's properties.

    `load_checkpoint` makes one.
    """

    def __init__(self, state: Checkpoint) -> None:
        if not isinstance(state, Checkpoint):
            raise DTypeError("a CheckpointState is made by CheckpointState.load_checkpoint(path)")
        self._checkpoint = state

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: files.Path) -> Self:
        """Reads a complete or a nominal checkpoint, which Pelton or ONNX Runtime has written."""
        return cls(_checkpoint.read(files.as_path(checkpoint_uri, "load_checkpoint")))

    @classmethod
    def save_checkpoint(
        cls, state: "CheckpointState", checkpoint_uri: files.Path, include_optimizer_state: bool = False
    ) -> None:
        """Writes the parameters and properties, atomically. Gradients and the present learning rate are not kept."""
        checkpoint, path = checkpoint_of(state, "save_checkpoint"), files.as_path(checkpoint_uri, "save_checkpoint")
        _checkpoint.write(checkpoint, path, with_optimizer=include_optimizer_state)

    @property
    def parameters(self) -> Parameters:
        """The model's parameters, trained and frozen."""
        return Parameters(self._checkpoint)

    @property
    def properties(self) -> Properties:
        """Whatever the user wants to keep with them, such as the epoch."""
        return Properties(self._checkpoint.properties)


def checkpoint_of(state: object, operation: str) -> Checkpoint:
    if not isinstance(state, CheckpointState):
        raise DTypeError(f"{operation}: the state must be a CheckpointState, not {type(state).__name__}")
    return state._checkpoint
