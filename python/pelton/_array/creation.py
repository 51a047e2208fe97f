"""Making tensors."""

import math
from typing import Any

import numpy as np

from pelton import _core
from pelton._array import dlpack, host
from pelton._array.arguments import Ints, Operand, integer, require_matrices
from pelton._array.dtypes import INTEGERS, as_dtype, cast, float64, get_default_dtype, iinfo, int64, result_type
from pelton._core import Device, DType, Tensor, ops
from pelton._messages import type_name
from pelton._state.devices import DeviceLike, device_or_default, moved, settled
from pelton._tracing.numbers import TracedInt, is_number, is_open, larger
from pelton.errors import DTypeError, IntegerOverflowError, InvalidValueError

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like", "linspace", "meshgrid",
    "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


class _NotAnArrayError(DTypeError, AttributeError):
    """The standard has `from_dlpack` raise an AttributeError, and a wrong type is a TypeError everywhere else."""


def as_tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else host.from_object(x, None, False)


def as_operand(data: Any, dtype: DType | None = None) -> Tensor:
    """As `asarray`, but what is no tensor gets no device of its own, and goes where the other operands are."""
    return cast(data, dtype or data.dtype) if isinstance(data, Tensor) else host.from_object(data, dtype, False)


def dtype_or(dtype: DType | None, default: DType | None = None) -> DType:
    """Without either, it is the default float dtype."""
    return default or get_default_dtype() if dtype is None else as_dtype(dtype)


def created(x: Tensor, device: DeviceLike, requires_grad: bool) -> Tensor:
    """Applies the options that every creation function takes."""
    x = settled(x, device)
    return Tensor(x, True) if requires_grad and not x.requires_grad else x


def asarray(
    data: Any,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor from a number, nested lists, a NumPy array, a buffer, another library's array, or a tensor.

    Python floats become float32 and ints int64; arrays keep their dtype. Foreign data is copied unless `copy=False`,
    which shares its memory or raises `ValueError`. A tensor that needs no change is returned as it is.
    """
    share = copy is not None and not copy
    if share and isinstance(data, Tensor) and device is not None and device_or_default(device) != data.device:
        raise host.cannot_share(f"the data is on {data.device}")
    if share and not isinstance(data, Tensor) and device_or_default(device).type != "cpu":
        raise host.cannot_share(f"the tensor is to be on {device_or_default(device)}")
    if not isinstance(data, Tensor):
        return created(host.from_object(data, None if dtype is None else as_dtype(dtype), share), device, requires_grad)
    x = cast(data, dtype_or(dtype, data.dtype))
    if share and x is not data:
        raise host.cannot_share(f"the data is {data.dtype.name}")
    x = moved(_core.copy(x) if copy and x is data else x, device)
    return Tensor(x, True) if requires_grad and not x.requires_grad else x


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor from another library's array. It shares the memory where it can, unless `copy=True`."""
    if isinstance(x, Tensor):
        return asarray(x.detach(), device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise _NotAnArrayError(f"from_dlpack: a {type_name(x)} has no __dlpack__ method; use asarray")
    home = dlpack.device_of(x)
    device, copy = Device(device or home or "cpu"), None if copy is None else bool(copy)
    if copy is False and (device != home if home else device.type != "cpu"):
        raise InvalidValueError(f"from_dlpack: copy=False cannot be met, because the tensor is to be on {device}")
    if isinstance(x, np.ndarray) and not x.flags.writeable and host.can_share(x):
        # NumPy before version 2.1 refuses to export a read-only array by DLPack.
        return moved(host.from_array(x, None, not copy), device)
    return moved(dlpack.receive(x, copy, home), device)


def full(
    shape: Ints,
    fill_value: Operand,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """One value everywhere. The dtype is the value's, unless one is given."""
    if type(fill_value) in (bool, int, float) and isinstance(fill_value, int | float):
        x = _core.full(shape, fill_value, dtype_or(dtype, result_type(fill_value)), device_or_default(device))
    else:
        x = _core.copy(_core.broadcast_to(asarray(fill_value, dtype, device), shape))
    return created(x, device, requires_grad)


def zeros(shape: Ints, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """Zeros, float32 unless a dtype is given."""
    return created(_core.full(shape, 0, dtype_or(dtype), device_or_default(device)), None, requires_grad)


def ones(shape: Ints, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """Ones, float32 unless a dtype is given."""
    return created(_core.full(shape, 1, dtype_or(dtype), device_or_default(device)), None, requires_grad)


def empty(shape: Ints, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor whose values are not specified."""
    return zeros(shape, dtype, device=device, requires_grad=requires_grad)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """One value everywhere, with the shape, dtype and device of `x`."""
    x = asarray(x)
    return full(x.shape, fill_value, dtype_or(dtype, x.dtype), device=device or x.device, requires_grad=requires_grad)


def zeros_like(
    x: Operand, /, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    return full_like(x, 0, dtype, device=device, requires_grad=requires_grad)


def ones_like(
    x: Operand, /, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    return full_like(x, 1, dtype, device=device, requires_grad=requires_grad)


def empty_like(
    x: Operand, /, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor with the shape and dtype of `x`, whose values are not specified."""
    return full_like(x, 0, dtype, device=device, requires_grad=requires_grad)


def number(operation: str, value: Any) -> Any:
    """A Python number from one, or from NumPy's or a tensor's scalar."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if not is_number(value):
        raise DTypeError(f"{operation}: expected a number, not {type_name(value)}")
    return value


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`start`, `start + step` and so on, up to but not including `stop`. Int64 if all three are integers."""
    start, stop, step = (number("arange", each) for each in ((0, start, step) if stop is None else (start, stop, step)))
    whole = all(isinstance(each, int | TracedInt) for each in (start, stop, step))
    dtype, count = dtype_or(dtype, int64 if whole else None), _count(start, stop, step, whole)
    x = _core.arange(count)
    if dtype in INTEGERS and not all(_fits(end, dtype) for end in (start, start + (count - 1) * step)) and count:
        raise IntegerOverflowError(f"arange: the values from {start} to {stop} do not fit in {dtype.name}")
    if whole and not dtype.is_floating_point:
        # Arithmetic in int64 wraps, and so it gives the right bits for uint64 too.
        start, step = (each if is_open(each) else (each + (1 << 63)) % (1 << 64) - (1 << 63) for each in (start, step))
    else:
        x, start, step = cast(x, float64), start * 1.0, step * 1.0
    is_plain = not is_open(start) and (start, step) == (0, 1)
    return created(cast(x if is_plain else x * step + start, dtype), device, requires_grad)


def _count(start: Any, stop: Any, step: Any, whole: bool) -> int:
    if step == 0 or not (whole or all(map(math.isfinite, (start, stop, step)))):
        raise InvalidValueError(f"arange: cannot count from {start} to {stop} in steps of {step}")
    steps = -((start - stop) // step) if whole else (stop - start) / step
    if not isinstance(steps, TracedInt) and steps >= 1 << 63:
        raise InvalidValueError(f"arange: too many values from {start} to {stop} in steps of {step}")
    return larger(steps, 0) if whole else math.ceil(max(steps, 0))


def _fits(value: Any, dtype: DType) -> bool:
    limits = iinfo(dtype)
    if is_open(value):  # It fits in int64 already.
        return dtype is int64 or bool(value >= limits.min and (limits.bits == 64 or value <= limits.max))
    return limits.min <= int(value) <= limits.max


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
    requires_grad: bool = False,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`. For an integer dtype they are rounded down."""
    start, stop, num = number("linspace", start) * 1.0, number("linspace", stop) * 1.0, integer("linspace", num)
    if num < 0:
        raise InvalidValueError(f"linspace: cannot make {num} values")
    dtype, places = dtype_or(dtype), _core.arange(num)
    x = cast(places, float64) * ((stop - start) / larger(num - int(endpoint), 1)) + start
    if endpoint:
        x = _core.where(places == larger(num - 1, 1), stop, x)
    return created(cast(_core.unary("floor", x) if dtype in INTEGERS else x, dtype), device, requires_grad)


def _offset(operation: str, k: int) -> int:
    """A diagonal's offset within int64. One that is clamped still lies outside every matrix."""
    k = integer(operation, k)
    return k if is_open(k) else min(max(k, -1 << 62), 1 << 62)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    rows, columns = integer("eye", n_rows), integer("eye", n_rows if n_cols is None else n_cols)
    if rows < 0 or columns < 0:
        raise InvalidValueError(f"eye: the shape {(rows, columns)} has a negative size")
    diagonal = ops.eye(rows, columns, _offset("eye", k))
    return created(cast(diagonal, dtype_or(dtype)), device, requires_grad)


def _triangle(operation: str, x: Tensor, k: int) -> Tensor:
    require_matrices(operation, x)
    return ops.triangle(x, _offset(operation, k), operation == "triu")


def tril(x: Operand, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its diagonal `k`."""
    return _triangle("tril", as_tensor(x), k)


def triu(x: Operand, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its diagonal `k`."""
    return _triangle("triu", as_tensor(x), k)


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from coordinate vectors. With "xy" the first two axes are swapped; with "ij" they are not."""
    if indexing not in ("xy", "ij"):
        raise InvalidValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors, axes = [as_tensor(array).reshape(-1) for array in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].shape[0] for axis in axes]
    return tuple(
        _core.copy(_core.broadcast_to(vector.reshape(shape[axis], *[1] * (len(shape) - 1 - axis)), shape))
        for vector, axis in zip(vectors, axes, strict=True)
    )
