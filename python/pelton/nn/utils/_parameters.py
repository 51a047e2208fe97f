"""All of a model's parameters at once."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pelton import _core
from pelton._core import Tensor
from pelton.errors import InvalidValueError

_Module = TypeVar("_Module")


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the tensors in one vector, through which gradients flow."""
    return _core.concat([parameter.reshape(parameter.numel()) for parameter in parameters], 0)


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Undoes `parameters_to_vector`: the `data` of each parameter becomes a view of its part of `vec`."""
    parameters, start = list(parameters), 0
    if vec.ndim != 1 or vec.shape[0] < sum(parameter.numel() for parameter in parameters):
        raise InvalidValueError(f"vector_to_parameters: shape {vec.shape} is no vector with enough elements")
    for parameter in parameters:
        parameter.data = vec.detach()[start : (start := start + parameter.numel())].reshape(parameter.shape)


def skip_init(module_cls: Callable[..., _Module], *args: Any, **kwargs: Any) -> _Module:
    """A module whose weights the caller will fill. Making it leaves the random numbers where they were."""
    state = _core.get_rng_state()
    try:
        return module_cls(*args, **kwargs)
    finally:
        _core.set_rng_state(state)
