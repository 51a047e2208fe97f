"""A call's arguments: which are tensors, which are dynamic, and which Python values a trace has frozen."""

import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any, TypeAlias

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit.libraries import has_watched_attributes
from pelton._jit.values import Variable, describe, has_become_another_number, is_plain_number, matches
from pelton._messages import not_a_tensor, type_name
from pelton._tracing import numbers
from pelton._utils import pytree
from pelton.errors import AxisError, DTypeError, InvalidValueError
from pelton.nn import Module

Dynamic: TypeAlias = Mapping[str, str | Mapping[int, str]]


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], pytree.Structure]:
    """NumPy arrays become tensors. The order of keywords does not matter."""
    leaves, structure = pytree.flatten((args, dict(sorted(kwargs.items()))) if kwargs else (args, None))
    return [Tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves], structure


def unflatten_call(structure: pytree.Structure, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = pytree.unflatten(structure, leaves)
    return args, kwargs or {}


class Parameters:
    """A function's parameters by name, and what `dynamic` says of them."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic | None) -> None:
        """A module's are those of its `forward`."""
        try:
            declared = [
                *inspect.signature(function.forward if isinstance(function, Module) else function).parameters.values()
            ]
        except (TypeError, ValueError):
            declared = []
        self._positional = [one.name for one in declared if one.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        if isinstance(function, Module):
            self._positional += function._names_of_inputs()
        self._rest = next((one.name for one in declared if one.kind is inspect.Parameter.VAR_POSITIONAL), "args")
        if dynamic is not None and not isinstance(dynamic, Mapping):
            raise DTypeError(f"jit: dynamic must be a dict by parameter name, not {type_name(dynamic)}")
        self.dynamic = dict(dynamic or {})
        takes_any = not declared or any(one.kind is inspect.Parameter.VAR_KEYWORD for one in declared)
        for name, spec in self.dynamic.items():
            if not takes_any and name not in [one.name for one in declared]:
                known = ", ".join(one.name for one in declared)
                raise InvalidValueError(f"jit: dynamic names {name!r}, but the function's parameters are: {known}")
            is_axes = isinstance(spec, Mapping) and all(type(k) is int and type(v) is str for k, v in spec.items())
            if not (isinstance(spec, str) or is_axes):
                raise DTypeError(f"jit: dynamic[{name!r}] must be a name, or a dict from axes to names, not {spec!r}")

    def describe(self, structure: pytree.Structure) -> list[tuple[str, Any]]:
        """Each leaf's path, and its entry of `dynamic`."""
        positional, keywords = structure[2]
        named = [
            (self._positional[at],) * 2
            if at < len(self._positional)
            else (f"{self._rest}[{at - len(self._positional)}]", self._rest)
            for at in range(len(positional[2]))
        ]
        named += [(key, key) for key in (keywords[1] if keywords else ())]
        parts = zip(named, [*positional[2], *(keywords[2] if keywords else ())], strict=True)
        return [(path, self.dynamic.get(name)) for (root, name), part in parts for path in pytree.paths(part, root)]


@dataclass
class Signature:
    """What a trace needs of the leaves of its arguments. Each list goes by the leaf's number."""

    structure: pytree.Structure
    names: list[str] = field(default_factory=list)
    # With their positions.
    tensors: list[tuple[int, int]] = field(default_factory=list)
    # With their symbols.
    integers: list[tuple[int, str]] = field(default_factory=list)
    # With their values, or with a `Variable` for a number that has become an input.
    frozen: list[tuple[int, Any]] = field(default_factory=list)
    # A trace gives the function a plain tensor for each. If it can tell, a `Parameter` is frozen like other objects.
    takes_plain_tensors: bool = False

    def declare(self, leaf: Any, name: str, dynamic: Any, is_input: bool) -> Any:
        """Adds the next leaf during a trace, and gives what the function gets for it."""
        at = len(self.names)
        self.names.append(name)
        if isinstance(leaf, Tensor) and self.takes_plain_tensors and type(leaf) is not Tensor:
            self.frozen.append((at, leaf))
            return leaf
        if isinstance(leaf, Tensor):
            stand_in, position = _core.trace_argument(leaf, _axis_names(leaf, name, dynamic))
            self.tensors.append((at, position))
            return stand_in
        if dynamic is not None and not (isinstance(dynamic, str) and _is_integer(leaf)):
            expected = "an int" if isinstance(dynamic, str) else "a tensor"
            found = not_a_tensor(leaf) if hasattr(leaf, "__dlpack__") else brief(leaf)
            raise DTypeError(f"jit: dynamic takes the argument {name} for {expected}, but it is {found}")
        if dynamic is not None and leaf >= 0:
            self.integers.append((at, dynamic))
            return _core.trace_integer(dynamic, leaf)
        # An int is more often an axis or a size than a count, and `dynamic` is there for a count.
        if is_input and is_plain_number(leaf) and not isinstance(leaf, int | np.integer):
            self.frozen.append((at, Variable(leaf)))
            return numbers.variable(self.frozen[-1][1], f"the argument {name}")
        is_kept = isinstance(leaf, Hashable) or has_watched_attributes(type(leaf))
        self.frozen.append((at, leaf if is_kept else _Copy(leaf)))
        return leaf

    def difference(self, leaves: list[Any], structure: pytree.Structure) -> str | None:
        """How these arguments do not suit the trace, apart from the types of tensors."""
        if structure != self.structure:
            return "the arguments changed in number, in their keywords or in their nesting"
        for at, _ in self.tensors:
            if type(leaves[at]) is not Tensor and (self.takes_plain_tensors or not isinstance(leaves[at], Tensor)):
                return f"the argument {self.names[at]} changed from a tensor to {brief(leaves[at])}"
        values: dict[str, Any] = {}
        for at, symbol in self.integers:
            if not (
                _is_integer(leaves[at]) and leaves[at] >= 0 and values.setdefault(symbol, leaves[at]) == leaves[at]
            ):
                return f"the argument {self.names[at]} is {describe(leaves[at])}, which cannot be the size {symbol}"
        for at, value in self.frozen:
            if not (value.matches(leaves[at]) if isinstance(value, _Copy) else matches(value, leaves[at])):
                return f"the argument {self.names[at]} changed from {brief(value)} to {describe(leaves[at])}"
        return None

    @property
    def has_inputs(self) -> bool:
        """Whether some Python number among the arguments is an input."""
        return any(type(value) is Variable for _, value in self.frozen)

    def changed_numbers(self, leaves: list[Any], structure: pytree.Structure) -> list[str]:
        """The names of the arguments that were one number, and are another now."""
        frozen = self.frozen if structure == self.structure else []
        return [self.names[at] for at, value in frozen if has_become_another_number(value, leaves[at])]

    def sizes(self, leaves: list[Any]) -> list[tuple[str, int]]:
        return [(symbol, operator.index(leaves[at])) for at, symbol in self.integers]


class _Copy:
    """A value that is compared by its contents, which may change."""

    def __init__(self, value: Any) -> None:
        self._value = deepcopy(value)

    def matches(self, other: Any) -> bool:
        return other is self or (type(other) is type(self._value) and (other == self._value) is True)

    def __repr__(self) -> str:
        return repr(self._value)


def _is_integer(leaf: Any) -> bool:
    return isinstance(leaf, int | np.integer) and not isinstance(leaf, bool) and abs(int(leaf)) < 1 << 62


def _axis_names(tensor: Tensor, name: str, dynamic: Any) -> list[str | None]:
    if isinstance(dynamic, str):
        raise DTypeError(f"jit: {name} is a tensor, so name its dynamic axes, as in {{{name!r}: {{0: {dynamic!r}}}}}")
    shape = _core.outside_trace(lambda: tensor.shape)
    names: list[str | None] = [None] * len(shape)
    for axis, symbol in (dynamic or {}).items():
        if not -len(shape) <= axis < len(shape):
            raise AxisError(f"jit: dynamic names axis {axis} of {name}, whose shape is {shape}")
        names[axis] = symbol
    return names
