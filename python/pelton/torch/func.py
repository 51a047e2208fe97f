"""Transforms of functions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pelton import _transforms
from pelton._core import Tensor
from pelton._transforms import grad as grad
from pelton._transforms import vjp as vjp
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError
from pelton.nn import Module


def grad_and_value(
    func: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`pelton.value_and_grad`, with the gradient first."""
    both = _transforms.value_and_grad(func, argnums, has_aux)
    return functools.wraps(func, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[::-1])


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls a module with these tensors in the places of its parameters and buffers."""
    parts = (
        [parameter_and_buffer_dicts] if isinstance(parameter_and_buffer_dicts, Mapping) else parameter_and_buffer_dicts
    )
    given = {name: tensor for part in parts for name, tensor in part.items()}
    places = {
        f"{prefix}.{name}".lstrip("."): (store, name, tensor)
        for prefix, owner in module.named_modules(remove_duplicate=False)
        for store in (owner._parameters, owner._buffers)
        for name, tensor in store.items()
        if tensor is not None
    }
    if tie_weights:
        tied = {id(places[key][2]): tensor for key, tensor in given.items() if key in places}
        given = {key: tied[id(own)] for key, (*_, own) in places.items() if id(own) in tied} | given
    if strict and given.keys() != places.keys():
        raise InvalidValueError(f"functional_call: missing or unexpected keys: {sorted(given.keys() ^ places.keys())}")
    try:
        for key, (store, name, own) in places.items():
            store[name] = given.get(key, own)
        return module(*(args if isinstance(args, tuple) else (args,)), **kwargs or {})
    finally:
        for store, name, own in places.values():
            store[name] = own


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.func")
