"""Pytrees: nested tuples, named tuples, lists, deques, dicts and records, with anything else but None as a leaf."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from types import SimpleNamespace
from typing import Any, TypeAlias

from pelton._core import Tensor
from pelton.errors import InvalidValueError

# None, `LEAF`, or (type, keys or a deque's limit, children's structures, _Blank). Equal structures compare equal.
Structure: TypeAlias = Any
LEAF = "*"


class _Blank:
    """An empty copy of a container and its keys, from which to rebuild it. Comparisons of structures ignore it."""

    __slots__ = ("container", "keys")

    def __init__(self, container: Any, keys: Iterable[Any]) -> None:
        self.container, self.keys = container, tuple(keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Blank)

    def __hash__(self) -> int:
        return 0


def flatten(tree: Any, mutable: list[Any] | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and the tree's structure. The tree's mutable containers are appended to `mutable`."""
    found: list[Any] = []
    return found, _flatten(tree, found, [] if mutable is None else mutable)


def _flatten(tree: Any, found: list[Any], mutable: list[Any]) -> Structure:
    if tree is None:
        return None
    kind = type(tree)
    if isinstance(tree, tuple | list | deque):
        if not isinstance(tree, tuple):
            mutable.append(tree)
        limit = tree.maxlen if isinstance(tree, deque) else None
        return kind, limit, tuple([_flatten(child, found, mutable) for child in tree]), None
    if isinstance(tree, dict):
        entries, blank = tree, {} if kind is dict else copy(tree)
        blank.clear()
    elif is_record(tree):
        entries, blank = vars(tree), None
    else:
        found.append(tree)
        return LEAF
    mutable.append(entries)
    # A key that is a tensor is compared by identity, since `==` on tensors gives a tensor.
    keys = tuple([id(key) if isinstance(key, Tensor) else key for key in entries])
    return kind, keys, tuple([_flatten(child, found, mutable) for child in entries.values()]), _Blank(blank, entries)


def is_record(tree: Any) -> bool:
    """Whether it is a SimpleNamespace or a dataclass of plain data. A callable dataclass, such as a layer, is not."""
    is_dataclass = hasattr(type(tree), "__dataclass_fields__") and hasattr(tree, "__dict__")
    return type(tree) is SimpleNamespace or (is_dataclass and not callable(tree))


def unflatten(structure: Structure, found: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(found))


def _unflatten(structure: Structure, found: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == LEAF:
        return next(found)
    kind, limit, below, blank = structure
    children = [_unflatten(child, found) for child in below]
    if issubclass(kind, deque):
        return kind(children, limit)
    if blank is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if blank.container is None:
        tree = kind() if kind is SimpleNamespace else object.__new__(kind)
    else:
        tree = copy(blank.container)
    entries = vars(tree) if blank.container is None else tree
    for key, child in zip(blank.keys, children, strict=True):
        entries[key] = child
    return tree


def plain(structure: Structure) -> Structure:
    """With built-in containers only: a named tuple becomes a tuple, and a dataclass a dict."""
    if structure is None or structure == LEAF:
        return structure
    kind, keys, below, blank = structure
    children = tuple(map(plain, below))
    if blank is None:
        return list if issubclass(kind, list) else tuple, None, children, None
    return dict, keys, children, _Blank({}, blank.keys)


def paths(structure: Structure, root: str) -> list[str]:
    """The Python expression that reaches each leaf from `root`, such as `root[0].bias`."""
    if structure is None or structure == LEAF:
        return [] if structure is None else [root]
    _, _, below, blank = structure
    if blank is None:
        steps = [f"[{position}]" for position in range(len(below))]
    elif blank.container is None:
        steps = [f".{key}" for key in blank.keys]
    else:
        steps = ["[...]" if isinstance(key, Tensor) else f"[{key!r}]" for key in blank.keys]
    return [path for step, child in zip(steps, below, strict=True) for path in paths(child, root + step)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with `function` applied to each leaf in order."""
    found, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in found])


def copied(tree: Any) -> Any:
    """New containers around the same leaves."""
    return map_leaves(lambda leaf: leaf, tree)


def leaves(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def leaves_like(model: Any, tree: Any) -> list[Any]:
    """The parts of `tree` at the positions where `model` has leaves, in the order of `model`."""
    if is_record(model) and type(tree) is type(model):
        model, tree = vars(model), vars(tree)
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        return [leaf for key in model for leaf in leaves_like(model[key], tree[key])]
    if isinstance(model, list | tuple) and isinstance(tree, list | tuple) and len(model) == len(tree):
        return [leaf for pair in zip(model, tree, strict=True) for leaf in leaves_like(*pair)]
    if isinstance(model, dict | list | tuple):
        raise InvalidValueError(f"expected a {type(model).__name__} with the same {len(model)} entries as the result")
    return [] if model is None else [tree]


def leaves_of_type(kind: type, tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, kind)]


def replace_leaves(kind: type, tree: Any, replacements: Iterable[Any]) -> Any:
    """The same structure, with the leaves of one type replaced in order."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf, tree)
