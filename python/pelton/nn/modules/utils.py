"""The small tools that programs import from here, among them `_single`, `_pair`, `_triple` and `_quadruple`."""

from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any

from pelton._utils.lacking import lacking

__all__ = ["consume_prefix_in_state_dict_if_present"]


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def consume_prefix_in_state_dict_if_present(state_dict: MutableMapping[str, Any], prefix: str) -> None:
    """Takes a prefix such as "module." off the keys that have it, in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.modules.utils")
