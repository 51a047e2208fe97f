"""How a trace calls a function under `functools.cache` or `lru_cache`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit.values import original, same_value
from pelton._tracing import numbers, session
from pelton._utils import pytree

CACHED_FUNCTION = type(functools.cache(len))


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The cache outlives the trace, so the function runs eagerly. Each call then checks that its result still holds."""
    tracing, objects = session.active(), [leaf for leaf in pytree.leaves((args, kwargs)) if not numbers.is_open(leaf)]
    if tracing is None or any(isinstance(each, Tensor) or tracing.is_new(each) for each in objects):
        return function(*args, **kwargs)
    args, kwargs = pytree.map_leaves(lambda leaf: original(numbers.fixed(leaf)), (args, kwargs))
    ask = functools.partial(function, *args, **kwargs)
    result = _core.outside_trace(ask)
    tracing.adopt(result)
    if (key := (function, args, *kwargs.items())) not in tracing.cached_calls:
        tracing.cached_calls.add(key)
        tracing.guards.append((lambda: _is_same(ask(), result), True, f"the cache of {function.__name__}"))
    return result


def _is_same(new: Any, old: Any) -> bool:
    """A small cache may drop a result and make an equal one, even within one call."""
    if new is old:
        return True
    (new_leaves, new_structure), (old_leaves, old_structure) = pytree.flatten(new), pytree.flatten(old)
    return new_structure == old_structure and all(map(_is_same_leaf, new_leaves, old_leaves))


def _is_same_leaf(new: Any, old: Any) -> bool:
    if type(new) is type(old) and type(new) in (Tensor, np.ndarray):
        return bool(new.dtype == old.dtype and new.tolist() == old.tolist())
    return same_value(new, old)
