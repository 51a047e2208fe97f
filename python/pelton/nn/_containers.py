"""Modules that hold other modules or parameters, by position or by key."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError
from pelton.nn._members import Role
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]

_Item = TypeVar("_Item")


class _Container(Module, Generic[_Item]):
    _role: ClassVar[Role] = "module"

    def _items(self) -> dict[str, _Item]:
        return self._slots(self._role)

    def _admit(self, item: object) -> object:
        if self._role == "parameter" and isinstance(item, Tensor):
            return item if isinstance(item, Parameter) else Parameter(item)
        if item is None or (self._role == "module" and isinstance(item, Module)):
            return item
        raise DTypeError(f"{type(self).__name__} holds {self._role}s, not {type(item).__name__}")

    def _put(self, name: str, item: object) -> None:
        self._register(name, self._admit(item), self._role)

    def __len__(self) -> int:
        return operator.countOf(self._roles.values(), self._role)


class _List(_Container[_Item]):
    def _names(self) -> list[str]:
        return [name for name, role in self._roles.items() if role == self._role]

    def _name_at(self, index: int) -> str:
        names = self._names()
        if not -len(names) <= operator.index(index) < len(names):
            raise OutOfRangeError(f"index {index} is out of range for a {type(self).__name__} of length {len(names)}")
        return names[index]

    def _refill(self, items: list[_Item]) -> None:
        admitted = [self._admit(item) for item in items]
        for name in self._names():
            delattr(self, name)
        for position, item in enumerate(admitted):
            self._put(str(position), item)

    def _part(self, items: list[tuple[str, _Item]]) -> Self:
        constructor: Any = type(self)
        part: Self = constructor([item for _, item in items])
        return part

    def __iter__(self) -> Iterator[_Item]:
        return iter(self._items().values())

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> _Item | Self:
        if isinstance(index, slice):
            return self._part(list(self._items().items())[index])
        item: _Item = getattr(self, self._name_at(index))
        return item

    def __setitem__(self, index: int, item: _Item) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        doomed = self._names()[index] if isinstance(index, slice) else [self._name_at(index)]
        self._refill([item for name, item in self._items().items() if name not in doomed])

    def __add__(self, other: Iterable[_Item]) -> Self:
        return self._part([]).extend(self).extend(other)

    def __iadd__(self, other: Iterable[_Item]) -> Self:
        return self.extend(other)

    def append(self, item: _Item) -> Self:
        """Adds an item at the end."""
        # A slice of a Sequential keeps its names, so the length may be taken.
        self._put(next(name for name in map(str, itertools.count(len(self))) if name not in self._roles), item)
        return self

    def extend(self, items: Iterable[_Item]) -> Self:
        """Adds items at the end."""
        if isinstance(items, Tensor) or not isinstance(items, Iterable):
            raise DTypeError(f"{type(self).__name__} takes a list of {self._role}s, not one {type(items).__name__}")
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: _Item) -> Self:
        """Adds an item before `index`, and numbers all anew."""
        items = list(self)
        items.insert(index, item)
        self._refill(items)
        return self

    def pop(self, key: int = -1) -> _Item:
        """Removes and returns an item, and numbers the rest anew."""
        item = self[key]
        del self[key]
        return item


class _Dict(_Container[_Item]):
    def __getitem__(self, key: str) -> _Item:
        if key not in self:
            raise MissingKeyError(key)
        item: _Item = getattr(self, key)
        return item

    def __setitem__(self, key: str, item: _Item) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __contains__(self, key: str) -> bool:
        return self._roles.get(key) == self._role

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def keys(self) -> KeysView[str]:
        """The keys, in the order of insertion."""
        return self._items().keys()

    def values(self) -> ValuesView[_Item]:
        """The items, in the order of insertion."""
        return self._items().values()

    def items(self) -> ItemsView[str, _Item]:
        """The pairs of key and item, in the order of insertion."""
        return self._items().items()

    def get(self, key: str, default: _Item | None = None) -> _Item | None:
        """The item under `key`, or `default`."""
        return self._items().get(key, default)

    def pop(self, key: str) -> _Item:
        """Removes and returns the item under `key`."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Removes all items."""
        for key in self:
            delattr(self, key)

    def update(self, items: Mapping[str, _Item] | Iterable[tuple[str, _Item]]) -> None:
        """Adds or replaces items, from a mapping or from pairs."""
        for key, item in dict(items).items():
            self[key] = item


class MissingKeyError(InvalidValueError, KeyError):
    """A key that a ModuleDict or ParameterDict does not have."""


class Sequential(_List[Module]):
    """Calls its modules in order, each on the result of the one before. One dict may give them with names."""

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in named:
            self._put(str(name), module)

    def _part(self, items: list[tuple[str, Module]]) -> Self:
        return type(self)(OrderedDict(items))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List[Module]):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _child_reprs(self) -> list[str]:
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            lines.append(f"({start}): {text}" if count == 1 else f"({start}-{start + count - 1}): {count} x {text}")
            start += count
        return lines


class ModuleDict(_Dict[Module]):
    """A dict whose modules are registered."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_List[Tensor]):
    """A list whose parameters are registered. A plain tensor put in it becomes a parameter."""

    _role = "parameter"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _child_reprs(self) -> list[str]:
        return _parameter_reprs(self)


class ParameterDict(_Dict[Tensor]):
    """A dict whose parameters are registered. A plain tensor put in it becomes a parameter."""

    _role = "parameter"

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, items: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Adds or replaces parameters. As in PyTorch, those of a mapping other than an OrderedDict come sorted."""
        unordered = isinstance(items, Mapping) and not isinstance(items, OrderedDict)
        super().update(sorted(dict(items).items(), key=operator.itemgetter(0)) if unordered else items)

    def _child_reprs(self) -> list[str]:
        return _parameter_reprs(self)


def _parameter_reprs(container: Module) -> list[str]:
    return [
        f"({name}): Parameter containing: [{parameter.dtype.name} of size {'x'.join(map(str, parameter.shape))}]"
        for name, parameter in container._members("parameter")
    ]
