"""Calls from a compiled program back into Python."""

import atexit
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any, SupportsIndex

import numpy as np

from pelton import _core
from pelton._core import DType, Tensor
from pelton._messages import type_name
from pelton._state.devices import settled
from pelton._tracing import numbers, session
from pelton._utils import pytree
from pelton.errors import DTypeError, InvalidValueError


class Spec:
    """The shape and dtype of a tensor that a callback will return."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Sequence[SupportsIndex] | SupportsIndex, dtype: DType) -> None:
        if not isinstance(dtype, DType):
            raise DTypeError(f"Spec: expected a dtype such as pelton.float32, not {dtype!r}")
        self.shape, self.dtype = tuple(shape) if isinstance(shape, Sequence) else (shape,), dtype

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype!r})"


def host_callback(fn: Callable[..., Any], result: Spec | Sequence[Spec] | None, /, *args: Any) -> Any:
    """Calls `fn` with NumPy arrays in place of the tensors in `args`; in a compiled function, at each run.

    `result` says what `fn` returns: one array, a tuple of them, or nothing. Callbacks keep their order, run even if
    their results are unused, and pass no gradient. An exception in one fails the run. The results are on the device of
    the first tensor argument.
    """
    specs, result_structure = pytree.flatten(result)
    if not all(isinstance(spec, Spec) for spec in specs):
        raise DTypeError(f"host_callback: result must be a pelton.Spec, a tuple of them, or None, not {result!r}")
    leaves, structure = pytree.flatten(args)
    # The tensors and open numbers are operands of the callback. `call` holds neither, since it outlives the trace.
    is_operand = [isinstance(leaf, Tensor) or numbers.is_open(leaf) for leaf in leaves]
    operands = [*compress(leaves, is_operand)]
    tensors = [leaf if isinstance(leaf, Tensor) else numbers.as_tensor(leaf) for leaf in operands]
    is_number = [not isinstance(leaf, Tensor) for leaf in operands]
    constants = [None if skipped else leaf for leaf, skipped in zip(leaves, is_operand, strict=True)]

    def call(arguments: list[Tensor], types: list[tuple[Any, DType]]) -> list[Tensor]:
        values = (x.item() if number else x.numpy() for x, number in zip(arguments, is_number, strict=True))
        returned = fn(*pytree.unflatten(structure, [next(values) if leaf is None else leaf for leaf in constants]))
        try:
            parts = pytree.leaves_like(result, returned)
        except InvalidValueError as error:
            raise InvalidValueError(f"host_callback: {fn!r} must return {result!r}: {error}") from None
        return [_checked(fn, part, *ty) for part, ty in zip(parts, types, strict=True)]

    types = [(spec.shape, spec.dtype) for spec in specs]
    if (tracing := session.active()) is None:
        given = [tensor.device for tensor in tensors if _core.has_device(tensor)]
        return pytree.unflatten(result_structure, [settled(part, *given[:1]) for part in call(tensors, types)])
    _finish_callbacks_at_exit()
    tracing.callbacks.append(call)
    parts = _core.trace_callback(len(tracing.callbacks) - 1, tensors, types)
    return pytree.unflatten(result_structure, [settled(part) for part in parts])


@cache
def _finish_callbacks_at_exit() -> None:
    atexit.register(_core.finish_callbacks)


def _checked(fn: object, value: Any, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Converts a callback's result to its Spec. Floats may be rounded, but any other loss of value is an error."""
    name = getattr(fn, "__qualname__", repr(fn))
    array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"host_callback: {name} returned {type_name(value)}, but its Spec says {dtype}{shape}")
    if array.shape != tuple(shape):
        raise InvalidValueError(f"host_callback: {name} returned shape {array.shape}, but its Spec says {shape}")
    tensor = _core.astype(Tensor(array), dtype)
    if not dtype.is_floating_point and (array.dtype.kind == "f" or not np.array_equal(tensor.numpy(), array)):
        raise DTypeError(f"host_callback: {name} returned {array.dtype}, which the {dtype} of its Spec cannot hold")
    return tensor
