"""Random tensors, with PyTorch's signatures. The numbers depend on the seed and the calls, and on nothing else."""

from collections.abc import Sequence

from pelton import _core
from pelton._array.arguments import Ints, Operand, integer, spread
from pelton._array.creation import as_tensor, created, dtype_or
from pelton._array.dtypes import INTEGERS, cast, finfo, float32, float64, iinfo, int64
from pelton._array.elementwise import isfinite, log
from pelton._array.generators import Generator, stream_of
from pelton._array.searching import topk
from pelton._core import DType, Tensor
from pelton._state.devices import DeviceLike, device_or_default
from pelton._tracing.numbers import is_open
from pelton.errors import DTypeError, IntegerOverflowError, InvalidValueError

__all__ = ["multinomial", "rand", "rand_like", "randint", "randn", "randn_like", "randperm"]


def _float_dtype(operation: str, dtype: DType | None) -> DType:
    dtype = dtype_or(dtype)
    if not dtype.is_floating_point:
        raise DTypeError(f"{operation}: needs a float dtype, not {dtype.name}; use randint for integers")
    return dtype


def rand(
    *size: Ints,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Floats drawn evenly from [0, 1)."""
    x = _core.uniform(
        spread("rand", size), _float_dtype("rand", dtype), device_or_default(device), stream_of(generator)
    )
    return created(x, None, requires_grad)


def randn(
    *size: Ints,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Floats drawn from the normal distribution with mean 0 and variance 1."""
    x = _core.normal(
        spread("randn", size), _float_dtype("randn", dtype), device_or_default(device), stream_of(generator)
    )
    return created(x, None, requires_grad)


def rand_like(
    x: Tensor,
    /,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`rand` with the shape and dtype of `x`."""
    return rand(
        x.shape, dtype=dtype or x.dtype, device=device or x.device, requires_grad=requires_grad, generator=generator
    )


def randn_like(
    x: Tensor,
    /,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`randn` with the shape and dtype of `x`."""
    return randn(
        x.shape, dtype=dtype or x.dtype, device=device or x.device, requires_grad=requires_grad, generator=generator
    )


def exact_integers(dtype: DType) -> tuple[int, int]:
    """The ends of the run of integers that the dtype holds exactly."""
    if dtype.is_floating_point:
        return -int(2 / finfo(dtype).eps), int(2 / finfo(dtype).eps)
    return (iinfo(dtype).min, iinfo(dtype).max) if dtype in INTEGERS else (0, 1)


def _holding(operation: str, dtype: DType | None, low: int, high: int) -> DType:
    """The dtype, int64 by default, if it holds every integer in `range(low, high)` exactly."""
    dtype = dtype_or(dtype, int64)
    least, most = exact_integers(dtype)
    # A size that is open is an int64.
    if low < least or (not (is_open(high) and dtype is int64) and high - 1 > most):
        raise IntegerOverflowError(f"{operation}: {dtype.name} does not hold all integers from {low} to {high - 1}")
    return dtype


def randint(
    low: int = 0,
    high: Ints | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Integers drawn evenly from [low, high). Call it as `randint(high, size)` or `randint(low, high, size)`."""
    if size is None and isinstance(high, Sequence):
        size, high = high, None
    if size is None:
        raise DTypeError("randint: needs a shape, as in randint(10, (3,)) or randint(1, 10, (3,))")
    low, high = (int(integer("randint", end)) for end in ((0, low) if high is None else (low, high)))
    if not -(1 << 63) <= low < high < 1 << 63:
        raise InvalidValueError(f"randint: needs low < high, both within int64, not {low} and {high}")
    dtype = _holding("randint", dtype, low, high)
    return created(
        cast(_core.integers(size, low, high, device_or_default(device), stream_of(generator)), dtype),
        None,
        requires_grad,
    )


def randperm(
    n: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """The integers from 0 to `n - 1` in a random order."""
    if integer("randperm", n) < 0:
        raise InvalidValueError(f"randperm: cannot order {n} integers")
    dtype = _holding("randperm", dtype, 0, n)
    return created(
        cast(_core.argsort(_core.uniform(n, float64, None, stream_of(generator)), 0, False), dtype),
        device,
        requires_grad,
    )


def multinomial(
    input: Operand, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draws positions from a vector of weights, or from each row of a matrix. The weights need not sum to 1.

    A row with a negative or non-finite weight, or with too few above zero, raises `ValueError` when the result
    is read.
    """
    weights, count = as_tensor(input).detach(), integer("multinomial", num_samples)
    if replacement and count > 1 and weights.device.type != "cpu":
        # Other devices may lack float64, and a race for each draw would need memory for draws times classes.
        return multinomial(weights.to_device("cpu"), count, True, generator=generator).to_device(weights.device)
    is_precise = weights.device.type == "cpu"
    weights = cast(weights, float64 if is_precise else float32)
    if weights.ndim not in (1, 2) or weights.shape[-1] == 0:
        raise InvalidValueError(f"multinomial: needs a vector or a matrix of weights, not shape {weights.shape}")
    classes = weights.shape[-1]
    if count < 1 or (count > classes and not replacement):
        raise InvalidValueError(f"multinomial: cannot draw {count} of {classes} classes with {replacement=}")
    rows = weights.reshape(-1, classes)
    needed = 1 if replacement else count
    drawn = (_draw_independently if is_precise and needed == 1 else _race)(rows, count, stream_of(generator))
    is_sound = (_core.reduce("min", rows, 1, True) >= 0) & isfinite(_core.reduce("sum", rows, 1, True))
    is_sound = is_sound & (_core.reduce("sum", rows > 0, 1, True) >= needed)
    problem = f"multinomial: weights must be finite and not negative, and each row needs at least {needed} above zero"
    return _core.require(drawn, is_sound, problem).reshape(*weights.shape[:-1], count)


def _race(weights: Tensor, count: int, stream: Tensor | None) -> Tensor:
    """Each class waits an exponential time at its own rate, and the first to finish are the sample."""
    return topk(weights / -log(_core.uniform(weights.shape, weights.dtype, None, stream)), count).indices


def _draw_independently(weights: Tensor, count: int, stream: Tensor | None) -> Tensor:
    """Row `i` spreads its classes over [i, i + 1), so that one search serves all rows."""
    rows, classes = weights.shape
    row, totals = _core.arange(rows)[:, None], _core.scan("sum", weights, 1)
    ends = (totals / totals[:, -1:] + row).reshape(-1)
    return _core.searchsorted(ends, _core.uniform((rows, count), float64, None, stream) + row, True) - row * classes
