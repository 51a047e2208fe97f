"""Checks and conversions of the arguments that many layers share."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from pelton._array.arguments import integers
from pelton._core import Tensor
from pelton._tracing.numbers import known
from pelton.errors import DTypeError, InvalidValueError

# One number for every spatial axis, or one for each.
Sizes: TypeAlias = int | Sequence[int]
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")

_AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def with_axes(function: Callable[Concatenate[int, _Rest], _Result], axes: int) -> Callable[_Rest, _Result]:
    """Makes a public function such as `conv2d` from `_conv`, whose first parameter is the number of spatial axes.

    In the docstring, `{axes}` becomes that number and `{space}` the names of the axes.
    """

    def public(*args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        return function(axes, *args, **kwargs)

    public.__name__ = public.__qualname__ = f"{function.__name__.lstrip('_')}{axes}d"
    public.__module__ = function.__module__
    public.__doc__ = (function.__doc__ or "").format(axes=axes, space=_AXIS_NAMES[axes])
    vars(public)["__signature__"] = inspect.signature(functools.partial(function, axes))
    return public


def per_axis(operation: str, name: str, value: Sizes, axes: int) -> tuple[int, ...]:
    if type(value) is tuple and len(value) == axes:
        return value
    try:
        values = integers(operation, list(value) if isinstance(value, Sequence) else [value])
    except TypeError:
        raise DTypeError(f"{operation}: {name} must be an integer or {axes} of them, not {value!r}") from None
    if len(values) not in (1, axes):
        raise InvalidValueError(f"{operation}: {name} must be an integer or {axes} of them, not {value!r}")
    return values if len(values) == axes else values * axes


def check_choice(operation: str, name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidValueError(f"{operation}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_probability(operation: str, name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InvalidValueError(f"{operation}: {name} must be between 0 and 1, not {value}")


def check_positive(operation: str, **values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise InvalidValueError(f"{operation}: {name} must be positive, not {value}")


def check_shape(operation: str, name: str, x: Tensor, *shapes: tuple[int, ...]) -> None:
    if known(lambda: x.shape not in shapes):
        raise InvalidValueError(f"{operation}: {name} must have shape {' or '.join(map(str, shapes))}, not {x.shape}")


def with_batch(operation: str, x: Tensor, spatial_axes: int) -> Tensor:
    """`x` as (batch, channels, space...), where it may lack the batch axis."""
    if x.ndim == spatial_axes + 2:
        return x
    if x.ndim == spatial_axes + 1:
        return x[None]
    space = _AXIS_NAMES[spatial_axes]
    raise InvalidValueError(
        f"{operation}: the input must be (batch, channels, {space}) or (channels, {space}), but has shape {x.shape}"
    )


def batched_like(y: Tensor, x: Tensor) -> Tensor:
    """Undoes `with_batch(x)` on its result."""
    return y if y.ndim == x.ndim else y[0]


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast along axis 1 of `x`."""
    return values.reshape(*values.shape, *(1,) * (x.ndim - 2))
