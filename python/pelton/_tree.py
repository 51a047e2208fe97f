"""Pytrees: nested tuples, named tuples, lists and dicts, with anything else but None as a leaf."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

from pelton.errors import InvalidValueError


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


def copied(tree: Any) -> Any:
    """New containers around the same leaves."""
    return map_leaves(lambda leaf: leaf, tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def leaves_like(model: Any, tree: Any) -> list[Any]:
    """What `tree` has in the places of the leaves of `model`, in that one's order."""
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
