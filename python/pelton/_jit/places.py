"""The variables and attributes that a trace used, and how a later call finds out what they hold then."""

import numbers
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from reprlib import repr as brief
from types import FunctionType
from typing import Any, TypeAlias

from pelton import _core
from pelton._core import Tensor
from pelton._jit.values import (
    MISSING,
    STAND_INS,
    TENSOR,
    Contents,
    Marker,
    OfClass,
    Variable,
    has_become_another_number,
    matches,
    original,
)
from pelton._utils import pytree
from pelton.nn import Module, Parameter

# A dict and a key in it, or a function and its argument, with the object that they gave.
Lookup: TypeAlias = tuple[Any, Any, Any]

_NUMBER, _UNREACHABLE = Marker("a number"), Marker("nothing")
_COMMON_LEAVES = frozenset((bool, int, float, str, Marker, FunctionType, Tensor, Parameter))
# The structure of a container that is no tree. Its own items are the leaves.
SHALLOW = "shallow"
# Making a scheduler adds these to an optimizer's groups, and only schedulers read them.
_SCHEDULER_KEYS = frozenset(("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"))


def is_setting(value: Any) -> bool:
    """Whether this entry of a parameter group is a hidden input: a number, or a pair of them such as `betas`."""
    if isinstance(value, tuple | list):
        return len(value) == 2 and all(isinstance(item, numbers.Real) and is_setting(item) for item in value)
    if isinstance(value, Tensor):
        return _core.outside_trace(lambda: value.ndim == 0)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class _Visits(list[Any]):
    """The containers that a walk has met. It ends a walk that goes round in a cycle."""

    _MOST_OF_ONE = 16

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def append(self, container: Any) -> None:
        count = self._counts[id(container)] = self._counts.get(id(container), 0) + 1
        if count > self._MOST_OF_ONE:
            raise RecursionError
        super().append(container)


def flatten(value: Any, mutable: list[Any] | None = None) -> tuple[list[Any], pytree.Structure]:
    """As `pytree.flatten`, but it also takes a container that holds itself, or that cannot be copied."""
    if type(value) in _COMMON_LEAVES:
        return [value], pytree.LEAF
    found: list[Any] = _Visits()
    try:
        leaves, structure = pytree.flatten(value, found)
    except Exception:
        entries = value if isinstance(value, dict | list | tuple | deque) else vars(value)
        leaves, structure = [*entries, *(dict.values(entries) if isinstance(entries, dict) else ())], SHALLOW
        found = [] if isinstance(entries, tuple) else [entries]
    if mutable is not None:
        mutable += found + [leaf for leaf in leaves if issubclass(type(leaf), set)]
    return leaves, structure


@dataclass(eq=False)
class Place:
    """One attribute in the dict of an object, as the trace found it. Each other kind of place is a subclass."""

    owner: Any
    name: str
    # The place holds parameter groups, whose settings do not count.
    has_settings: bool = False
    structure: pytree.Structure = None
    # Each `as_guarded`, or a `Variable`.
    leaves: tuple[Any, ...] = ()
    # For each leaf, where the trace used it, if it did.
    positions: tuple[int | None, ...] = ()

    @property
    def key(self) -> Hashable:
        """The same for this place in every trace."""
        return id(self.owner), self.name

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    @property
    def has_inputs(self) -> bool:
        """Whether some Python number there is an input."""
        return any(type(leaf) is Variable for leaf in self.leaves)

    def paths(self) -> list[str]:
        """How Python would spell each leaf."""
        return (
            [self.label] * len(self.leaves) if self.structure == SHALLOW else pytree.paths(self.structure, self.label)
        )

    def entries(self) -> Any:
        return object.__getattribute__(self.owner, "__dict__")

    def value(self) -> Any:
        return self.entries().get(self.name, MISSING)

    def write(self, value: Any) -> None:
        """Runs none of the owner's code. `MISSING` deletes."""
        _set_entry(self.entries(), self.name, value)

    def lookups(self) -> list[Lookup]:
        """While each gives the same object, so does `value`."""
        found = [(self.entries(), self.name, self.value())]
        # Some classes, such as Pydantic's, replace the whole dict to assign an attribute.
        return found if isinstance(self.owner, Module) else [*found, (vars, self.owner, self.entries())]

    def flatten(self, mutable: list[Any] | None = None) -> tuple[list[Any], pytree.Structure]:
        """What it holds, as it would be without the stand-ins of any trace that is running."""
        value = self.value()
        if self.has_settings:
            value = [
                {
                    key: _NUMBER if is_setting(item) else item
                    for key, item in group.items()
                    if key not in _SCHEDULER_KEYS
                }
                for group in value
            ]
        leaves, structure = flatten(value, mutable)
        return [*map(original, leaves)] if STAND_INS else leaves, structure

    def follow(self, found: dict[int, Tensor]) -> str | None:
        """Adds the present tensors to `found` by position, or says how the place no longer suits the trace."""
        leaves, structure = self.flatten()
        if structure != self.structure or len(leaves) != len(self.leaves):
            return self._change(leaves, structure)
        for leaf, guarded, position in zip(leaves, self.leaves, self.positions, strict=True):
            if not matches(guarded, leaf):
                is_edited = type(guarded) is Contents and guarded.buffer is leaf
                return f"the elements of {self.label} changed" if is_edited else self._change(leaves, structure)
            if position is not None and _core.handle_id(found.setdefault(position, leaf)) != _core.handle_id(leaf):
                return f"{self.label} no longer holds the same tensor as another variable or attribute"
        return None

    def guard_unused_tensors(self) -> None:
        """The function may have asked which tensor this is, without using its value."""
        if any(guarded is TENSOR for guarded in self.leaves):
            leaves = zip(self.leaves, self.flatten()[0], self.positions, strict=False)
            self.leaves = tuple(leaf if old is TENSOR and at is None else old for old, leaf, at in leaves)

    def guard_tensor_classes(self) -> None:
        """The function may have asked whether a tensor is a `Parameter`."""
        if any(guarded is TENSOR for guarded in self.leaves):
            leaves = zip(self.leaves, self.flatten()[0], strict=False)
            self.leaves = tuple(OfClass(type(leaf)) if old is TENSOR else old for old, leaf in leaves)

    def changed_numbers(self) -> list[int]:
        """The leaves that were one number, and are another now."""
        leaves, structure = self.flatten()
        pairs = zip(self.leaves, leaves, strict=False) if structure == self.structure else ()
        return [at for at, pair in enumerate(pairs) if has_become_another_number(*pair)]

    def _change(self, leaves: list[Any], structure: pytree.Structure) -> str:
        if self.name == "_hooks":
            return f"the hooks of {type(self.owner).__name__} changed"
        if self.name == "_autocast":
            return f"the autocast mode of {type(self.owner).__name__} changed"
        before, after = _describe([*self.leaves], self.structure), _describe(leaves, structure)
        if before == after:
            return f"{self.label} now holds another object"
        cause = ", by train() or eval()" if self.name == "training" and isinstance(self.owner, Module) else ""
        return f"{self.label} changed from {before} to {after}{cause}"


def _describe(leaves: list[Any], structure: pytree.Structure) -> str:
    """Every miss in the cache comes here, so it must be quick even for a whole model."""
    if structure == SHALLOW or len(leaves) > 16:
        return f"{len(leaves)} items"
    shown = [
        leaf
        if isinstance(leaf, str | numbers.Number | Marker | Variable | Contents | OfClass)
        else TENSOR
        if isinstance(leaf, Tensor)
        else Marker(f"<{type(leaf).__name__}>")
        for leaf in leaves
    ]
    try:
        return brief(pytree.unflatten(structure, shown))
    except Exception:
        return brief(shown)


def _set_entry(entries: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        entries.pop(key, None)
    else:
        entries[key] = value


class Global(Place):
    """The owner is the dict of a Python module."""

    @property
    def label(self) -> str:
        module = self.owner.get("__name__", "__main__")
        return self.name if module == "__main__" else f"{module}.{self.name}"

    def entries(self) -> Any:
        return self.owner

    def lookups(self) -> list[Lookup]:
        return [(self.entries(), self.name, self.value())]


class ClassAttribute(Global):
    """What one class defines itself, apart from its bases."""

    @property
    def label(self) -> str:
        return f"{self.owner.__name__}.{self.name}"

    def entries(self) -> Any:
        return vars(self.owner)

    def write(self, value: Any) -> None:
        if value is MISSING:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


class Field(Place):
    """An attribute of an object that is not written in Python, such as the defaults of a function."""

    # The owner's attribute that holds the value, where that is not `name`.
    _attribute = ""

    @property
    def label(self) -> str:
        owner = self.owner if type(self.owner) is FunctionType else type(self.owner)
        return f"{owner.__name__}.{self.name}"

    def entries(self) -> Any:
        return None

    def value(self) -> Any:
        get, argument = self._getter()
        try:
            return get(argument)
        except (AttributeError, ValueError):
            return MISSING

    def write(self, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self._attribute or self.name)
        else:
            setattr(self.owner, self._attribute or self.name, value)

    def lookups(self) -> list[Lookup]:
        return [(*self._getter(), self.value())]

    def _getter(self) -> tuple[Callable[[Any], Any], Any]:
        return operator.attrgetter(self._attribute or self.name), self.owner


class Slot(Field):
    def write(self, value: Any) -> None:
        descriptor = getattr(type(self.owner), self.name)
        if value is MISSING:
            descriptor.__delete__(self.owner)
        else:
            descriptor.__set__(self.owner, value)

    def _getter(self) -> tuple[Callable[[Any], Any], Any]:
        return partial(object.__getattribute__, self.owner), self.name


class Cell(Field):
    """A variable of an enclosing function."""

    _attribute = "cell_contents"

    @property
    def label(self) -> str:
        return self.name


class Container(Field):
    """A container that the trace came upon without a variable or an attribute that holds it."""

    @property
    def label(self) -> str:
        return self.name

    def value(self) -> Any:
        return self.owner

    def write(self, value: Any) -> None:
        raise AttributeError(f"{self.name} cannot be replaced")

    def lookups(self) -> list[Lookup]:
        return []


class Item(Place):
    """One entry of the dict, dataclass or namespace in another place. The other entries may change freely."""

    def __init__(self, parent: Place, item: Any) -> None:
        super().__init__(parent.owner, str(item))
        self.parent, self.item, self._kind = parent, item, type(parent.value())

    @property
    def key(self) -> Hashable:
        return self.parent.key, self.item

    @property
    def label(self) -> str:
        return self.parent.label + (f"[{self.item!r}]" if issubclass(self._kind, dict) else f".{self.item}")

    def entries(self) -> Any:
        if type(container := self.parent.value()) is not self._kind:
            return None
        return container if isinstance(container, dict) else object.__getattribute__(container, "__dict__")

    def value(self) -> Any:
        return _UNREACHABLE if (entries := self.entries()) is None else dict.get(entries, self.item, MISSING)

    def write(self, value: Any) -> None:
        if (entries := self.entries()) is not None:
            _set_entry(entries, self.item, value)

    def lookups(self) -> list[Lookup]:
        own = [] if (entries := self.entries()) is None else [(entries, self.item, self.value())]
        return self.parent.lookups() + own


@dataclass
class Rebinding:
    """A place that each call changes as the function did."""

    place: Place
    structure: pytree.Structure
    # For each new leaf: the number of the old leaf that it is, None for the next result, or a function that makes it.
    kept: tuple[int | Callable[[], Any] | None, ...]
    # The function changed a list or dict where it was.
    in_place: bool
    # The new value is a list of what the function appended.
    appends: bool = False

    def new_value(self, results: Iterator[Tensor]) -> Any:
        old = self.place.flatten()[0] if any(isinstance(at, int) for at in self.kept) else []
        leaves = [next(results) if at is None else old[at] if isinstance(at, int) else at() for at in self.kept]
        value = pytree.unflatten(self.structure, leaves)
        return (len(self.place.value()), value) if self.appends else value

    def store(self, value: Any) -> None:
        """It can be repeated."""
        if self.appends:
            length, added = value
            self.place.value()[length:] = added
        elif self.in_place:
            overwrite(self.place.value(), value)
        elif type(self.place) is Place and isinstance(self.place.owner, Module):
            setattr(self.place.owner, self.place.name, value)
        elif self.place.value() is not value:
            self.place.write(value)


def refill(container: Any, contents: Any) -> None:
    """Changes no more of a list, deque, set or dict than it must, since other threads may be reading it."""
    if isinstance(container, list):
        container[:] = contents
        return
    if isinstance(container, set):
        container &= contents
        container |= contents
        return
    if len(container) > len(contents) or not all(map(operator.is_, container, contents)):
        container.clear()
    if isinstance(container, deque):
        container.extend([*contents][len(container) :])
        return
    for key, item in contents.items():
        if container.get(key, MISSING) is not item:
            container[key] = item


def overwrite(old: Any, new: Any) -> Any:
    """`new`, held in the lists and dicts of `old` where they correspond, so that others who hold those see it."""
    if old is new or type(old) is not type(new):
        return new
    if isinstance(old, set):
        refill(old, new)
    elif isinstance(old, list | deque):
        refill(old, [*map(overwrite, old, new), *[*new][len(old) :]])
    elif isinstance(old, tuple) and len(old) == len(new):
        items = [*map(overwrite, old, new)]
        return old if all(map(operator.is_, old, items)) else new
    elif isinstance(old, dict) or pytree.is_record(old):
        entries, given = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
        refill(entries, {key: overwrite(entries.get(key), item) for key, item in given.items()})
    else:
        return new
    return old
