"""Making tensors. The options are `dtype`, `device` and `requires_grad`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton._array import creation, dtypes
from pelton._array.arguments import Ints, Number, spread
from pelton._array.dtypes import cast, float64
from pelton._array.size import Size
from pelton._aten.table import TABLE, aten
from pelton._core import DType, Tensor
from pelton._messages import type_name
from pelton._state.devices import DeviceLike, device_or_default
from pelton.errors import DTypeError, InvalidValueError

# A longer tuple of integers is not taken for a shape.
_MOST_LIKELY_AXES = 6

TABLE.update(
    zeros_like=creation.zeros_like,
    ones_like=creation.ones_like,
    empty_like=creation.empty_like,
    full_like=creation.full_like,
    from_dlpack=creation.from_dlpack,
)


def sized(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The shape may then be written `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""

    def create(*sizes: Ints, size: Ints | None = None, **options: Any) -> Tensor:
        return function(spread(function.__name__, sizes) if size is None else size, **options)

    create.__doc__ = function.__doc__
    return create


TABLE.update(zeros=sized(creation.zeros), ones=sized(creation.ones), empty=sized(creation.empty))


def _as_data(data: Any) -> Any:
    """In PyTorch, a tensor of one element within lists is just a number: it has no axes, and is not on the tape."""
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(data, list | tuple) or not any(isinstance(item, Tensor) for item in (first, data and data[-1])):
        return data

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.detach().reshape(() if item.numel() == 1 else item.shape)
        if isinstance(item, list | tuple):
            return [*map(plain, item)]
        # As a number, it would take the dtype of the tensors beside it.
        return creation.as_tensor(item)

    return plain(data)


def _new(data: Any, dtype: DType | None, device: DeviceLike, requires_grad: bool = False) -> Tensor:
    return Tensor(creation.asarray(_as_data(data), dtype, device), requires_grad)


@aten
def tensor(data: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A new tensor with a copy of the data, which is not on the tape."""
    if isinstance(data, Tensor):
        return creation.asarray(data.detach(), dtype, device, True, requires_grad)
    return _new(data, dtype, device, requires_grad)


@aten
def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor that shares the memory of a NumPy array where it can, unless `copy` is true."""
    if copy is None and isinstance(obj, np.ndarray) and obj.flags.writeable:
        try:
            return creation.asarray(obj, dtype, device, False, requires_grad)
        except InvalidValueError:
            pass
    if isinstance(obj, list | tuple) and copy is not False:
        return _new(obj, dtype, device, requires_grad)
    return creation.asarray(obj, dtype, device, copy, requires_grad)


@aten
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """The same as `asarray`."""
    return asarray(data, dtype=dtype, device=device)


@aten
def from_numpy(ndarray: NDArray[Any]) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise DTypeError(f"from_numpy: needs a NumPy array, not {type_name(ndarray)}")
    return creation.asarray(ndarray, device="cpu", copy=False if ndarray.flags.writeable else None)


@aten
def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector that shares the memory of a buffer."""
    return from_numpy(np.frombuffer(buffer, dtype.name, count, offset)).requires_grad_(requires_grad)


@aten
def scalar_tensor(s: Number, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """A 0-d tensor, which is a float unless a dtype is given."""
    return creation.full((), s, creation.dtype_or(dtype), **options)


@aten
def full(size: Ints, fill_value: Number, **options: Any) -> Tensor:
    """One value everywhere. The dtype is the value's, unless one is given."""
    return creation.full(size, creation.number("full", fill_value), **options)


@aten
def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """`start`, `start + step` and so on, up to but not including `end`."""
    return creation.arange(start, end, step, **options)


@aten
def linspace(start: Any, end: Any, steps: int, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`."""
    if dtype in dtypes.INTEGERS:
        return creation.asarray(creation.linspace(int(start), int(end), steps, dtype=float64), dtype, **options)
    return creation.linspace(start, end, steps, dtype=dtype, **options)


@aten
def logspace(
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    **options: Any,
) -> Tensor:
    """`base` to the powers of `linspace`."""
    powers = base ** creation.linspace(start, end, steps, dtype=float64, device="cpu")
    return creation.asarray(cast(powers, creation.dtype_or(dtype)), device=device_or_default(device), **options)


@aten
def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    return creation.eye(n, m, **options)


def _triangle_indices(triangle: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def indices(
        row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: DeviceLike = None
    ) -> Tensor:
        """The rows, and below them the columns, of a triangle's elements."""
        return cast(triangle(creation.ones((row, col), dtypes.bool, device=device), offset).nonzero().T, dtype)

    return indices


def _window(*coefficients: float) -> Callable[..., Tensor]:
    def window(window_length: int, periodic: bool = True, *, dtype: DType | None = None, **options: Any) -> Tensor:
        """A window of cosines. A periodic one is one longer, without its last value."""
        angles = np.linspace(-np.pi, np.pi, window_length + periodic)[:window_length] * (window_length > 1)
        values = sum(factor * np.cos(angles * order) for order, factor in enumerate(coefficients))
        return creation.asarray(values, creation.dtype_or(dtype), **options)

    return window


TABLE.update(
    tril_indices=_triangle_indices(creation.tril),
    triu_indices=_triangle_indices(creation.triu),
    hann_window=_window(0.5, 0.5),
    hamming_window=_window(0.54, 0.46),
    blackman_window=_window(0.42, 0.5, 0.08),
)


def legacy(dtype: DType, args: tuple[Any, ...], device: DeviceLike) -> Tensor:
    """What PyTorch's oldest constructors make: of sizes an empty tensor, and of one other argument its data."""
    if len(args) != 1 or isinstance(args[0], int | np.integer) or type(args[0]) is Size:
        return creation.empty(spread("Tensor", args or (0,)), dtype, device=device)
    data = args[0]
    if type(data) is tuple and len(data) <= _MOST_LIKELY_AXES and all(type(size) is int and size >= 0 for size in data):
        raise DTypeError(
            f"Tensor({data}): PyTorch takes a tensor's shape for sizes and another tuple for data, and here both are "
            "tuples; use empty(shape) or tensor(data)"
        )
    return creation.asarray(data, dtype, device) if isinstance(data, Tensor) else _new(data, dtype, device)
