"""Checks and conversions of the arguments that many layers share."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from pelton import _core
from pelton._array.arguments import integers
from pelton._array.dtypes import HALVES
from pelton._core import DType, Tensor
from pelton._tracing.numbers import known
from pelton.errors import DTypeError, InvalidValueError

# One number for every spatial axis, or one for each.
Sizes: TypeAlias = int | Sequence[int]

FLOAT32, INT64 = _core.DTYPES["float32"], _core.DTYPES["int64"]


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
    space = ("length", "height, width", "depth, height, width")[spatial_axes - 1]
    raise InvalidValueError(
        f"{operation}: the input must be (batch, channels, {space}) or (channels, {space}), but has shape {x.shape}"
    )


def batched_like(y: Tensor, x: Tensor) -> Tensor:
    """Undoes `with_batch(x)` on its result."""
    return y if y.ndim == x.ndim else y[0]


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast along axis 1 of `x`."""
    return values.reshape(*values.shape, *(1,) * (x.ndim - 2))


def widened(x: Tensor) -> Tensor:
    """`x`, in float32 if it is a 16-bit float. A formula of several steps starts so, and rounds once at its end."""
    return _core.astype(x, FLOAT32) if x.dtype in HALVES else x


def in_dtype_of(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the dtype of `x`, so that float32 weights and statistics do not widen 16-bit activations."""
    dtype = x.dtype
    return y if y.dtype is dtype or not dtype.is_floating_point else _core.astype(y, dtype)


def half_dtype_of(first: Tensor, *others: Tensor | None) -> DType | None:
    """The 16-bit dtype that the operands are promoted to, if they are."""
    if first.dtype is FLOAT32:
        return None
    floats = {x.dtype for x in (first, *others) if isinstance(x, Tensor) and x.dtype.is_floating_point}
    return floats.pop() if len(floats) == 1 and floats.issubset(HALVES) else None


def narrowed(y: Tensor, dtype: DType | None) -> Tensor:
    """A result that was computed from `widened` operands, rounded to their `half_dtype_of`."""
    return y if dtype is None else _core.astype(y, dtype)
