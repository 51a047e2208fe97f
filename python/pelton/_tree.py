"""Pytrees: nested tuples, named tuples, lists and dicts, with anything else but None as a leaf."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with `function` applied to each leaf in order."""
    if isinstance(tree, dict):
        mapped = copy(tree)
        for key, child in tree.items():
            mapped[key] = map_leaves(function, child)
        return mapped
    if isinstance(tree, list | tuple):
        children = [map_leaves(function, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def leaves_of_type(kind: type, tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, kind)]


def replace_leaves(kind: type, tree: Any, replacements: Iterable[Any]) -> Any:
    """The same structure, with the leaves of one type replaced in order."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf, tree)
