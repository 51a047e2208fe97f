"""Recomputation of activations, as in `torch.utils.checkpoint`."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pelton import _transforms
from pelton._utils.lacking import lacking, unsupported

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`pelton.checkpoint`, whose second run always draws the same random numbers."""
    if context_fn is not None:
        raise unsupported("checkpoint(context_fn=...)")
    return _transforms.checkpoint(function, *args, **kwargs)


def checkpoint_sequential(functions: Iterable[Callable[..., Any]], segments: int, input: Any, **options: Any) -> Any:
    """Runs layers in turn, and keeps only the inputs of so many segments of them, and all that the last one makes."""
    layers = list(functions)
    size = len(layers) // segments
    for segment in range(segments - 1):
        input = checkpoint(functools.partial(_in_turn, layers[segment * size :][:size]), input, **options)
    return _in_turn(layers[(segments - 1) * size :], input)


def _in_turn(layers: list[Callable[..., Any]], x: Any) -> Any:
    return functools.reduce(lambda x, layer: layer(x), layers, x)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.utils.checkpoint")
