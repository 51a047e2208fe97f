"""The dtypes, their limits and their promotion."""

import builtins
import functools
from typing import Any, NamedTuple

import numpy as np

from pelton import _core
from pelton._array.arguments import Number
from pelton._core import DTYPES, DType, Tensor
from pelton._state.devices import CPU, DeviceLike, moved
from pelton._tracing.numbers import TracedFloat, TracedInt
from pelton.errors import DTypeError, InvalidValueError

__all__ = [
    "astype", "bfloat16", "bool", "can_cast", "finfo", "float16", "float32", "float64", "iinfo", "int8", "int16",
    "int32", "int64", "isdtype", "result_type", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

bool: DType = DTYPES["bool"]
int8: DType = DTYPES["int8"]
int16: DType = DTYPES["int16"]
int32: DType = DTYPES["int32"]
int64: DType = DTYPES["int64"]
uint8: DType = DTYPES["uint8"]
uint16: DType = DTYPES["uint16"]
uint32: DType = DTYPES["uint32"]
uint64: DType = DTYPES["uint64"]
float16: DType = DTYPES["float16"]
bfloat16: DType = DTYPES["bfloat16"]
float32: DType = DTYPES["float32"]
float64: DType = DTYPES["float64"]

_SIGNED = frozenset({int8, int16, int32, int64})
_UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
HALVES = (float16, bfloat16)
INTEGERS = _SIGNED | _UNSIGNED
# Bits of fraction and of exponent.
_FLOAT_FORMATS = {float16: (10, 5), bfloat16: (7, 8), float32: (23, 8), float64: (52, 11)}
_KINDS: dict[str, frozenset[DType]] = {
    "bool": frozenset({bool}),
    "signed integer": _SIGNED,
    "unsigned integer": _UNSIGNED,
    "integral": INTEGERS,
    "real floating": frozenset(_FLOAT_FORMATS),
    "complex floating": frozenset(),
    "numeric": INTEGERS.union(_FLOAT_FORMATS),
}
PYTHON_DTYPES: dict[Any, DType] = {
    builtins.bool: bool,
    int: int64,
    float: float32,
    TracedInt: int64,
    TracedFloat: float32,
}
PYTHON_NUMBERS = tuple(PYTHON_DTYPES)


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def get_default_dtype() -> DType:
    """The dtype of new floats, where none is named: float32, unless `set_default_dtype` has changed it."""
    return PYTHON_DTYPES[float]


def set_default_dtype(d: DType) -> None:
    """Sets, for all threads, the dtype of Python's floats, of new weights, and of a quotient of integers."""
    if not as_dtype(d).is_floating_point:
        raise DTypeError(f"set_default_dtype: needs a float dtype, not {as_dtype(d).name}")
    PYTHON_DTYPES[float] = PYTHON_DTYPES[TracedFloat] = as_dtype(d)
    _core.set_default_float(as_dtype(d))


def as_dtype(dtype: Any) -> DType:
    """A dtype from itself, its name, NumPy's dtype, or one of the types `bool`, `int` and `float`."""
    if type(dtype) is DType:
        return dtype
    if isinstance(dtype, type) and dtype in PYTHON_DTYPES:
        return PYTHON_DTYPES[dtype]
    if isinstance(dtype, int):
        raise DTypeError(f"{dtype} stands where a dtype belongs; a shape is one tuple, as in zeros((2, 3))")
    from_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    name = np.dtype(dtype).name if from_numpy else dtype
    if isinstance(name, str) and name in DTYPES:
        return DTYPES[name]
    raise DTypeError(f"{name!r} is not one of Pelton's dtypes, which are {', '.join(DTYPES)}")


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def kind_rank(dtype: DType) -> int:
    """Bool, integer or float: across kinds, the higher one's dtype wins."""
    return 2 if dtype.is_floating_point else int(dtype is not bool)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` itself, if it has that dtype already."""
    return x if x.dtype is dtype else _core.astype(x, dtype)


def widened(x: Tensor) -> Tensor:
    """`x`, in float32 if it is a 16-bit float. A formula of several steps starts so, and rounds once at its end."""
    return _core.astype(x, float32) if x.dtype in HALVES else x


def as_real(x: Tensor) -> Tensor:
    """`x`, in the default float dtype if it holds bools or integers."""
    return x if x.dtype.is_floating_point else _core.astype(x, get_default_dtype())


def astype(x: Tensor, dtype: DType, /, *, copy: builtins.bool = True, device: DeviceLike = None) -> Tensor:
    """Converts to a dtype. Integers wrap; a float becomes an integer by truncation, and saturates."""
    # The CPU has every dtype.
    converted = (
        moved(cast(x, as_dtype(dtype)), device)
        if device and x.device == CPU
        else cast(moved(x, device), as_dtype(dtype))
    )
    return _core.copy(x) if copy and converted is x else converted


def finfo(type: Any = float, /) -> FloatInfo:
    """The limits of a float dtype; by default, of the default one."""
    dtype = _dtype_of(type)
    if not dtype.is_floating_point:
        raise DTypeError(f"finfo: {dtype.name} is not a float dtype; use iinfo for integers")
    fraction, exponent = _FLOAT_FORMATS[dtype]
    eps, bias = 2.0**-fraction, 2 ** (exponent - 1) - 1
    largest = (2 - eps) * 2.0**bias
    return FloatInfo(8 * dtype.itemsize, eps, largest, -largest, 2.0 ** (1 - bias), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype not in INTEGERS:
        raise DTypeError(f"iinfo: {dtype.name} is not an integer dtype; use finfo for floats")
    bits = 8 * dtype.itemsize
    least = -(1 << (bits - 1)) if dtype in _SIGNED else 0
    return IntegerInfo(bits, least + (1 << bits) - 1, least, dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Whether a dtype is the given one, is of a kind such as "integral", or matches any entry of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidValueError(f"isdtype: {kind!r} is not a kind; the kinds are {', '.join(map(repr, _KINDS))}")
    return as_dtype(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | Number) -> DType:
    """The dtype that an operation on these gives. A Python number counts only where it is of a later kind."""
    if not arrays_and_dtypes:
        raise InvalidValueError("result_type: needs at least one tensor or dtype")
    weak, strong = [], []
    for value in arrays_and_dtypes:
        if isinstance(value, PYTHON_NUMBERS) and not isinstance(value, np.generic):
            weak.append(next(dtype for kind, dtype in PYTHON_DTYPES.items() if isinstance(value, kind)))
        else:
            strong.append(_dtype_of(value))
    # Floats come first, since two integer dtypes that have no common one may both yield to a float.
    strong.sort(key=kind_rank, reverse=True)
    return max([functools.reduce(_core.promote, strong, strong[0] if strong else bool), *weak], key=kind_rank)


def can_cast(from_: DType | Tensor, to: DType, /) -> builtins.bool:
    """Whether `to` is of the same kind as `from_` and holds all its values."""
    source, target = _dtype_of(from_), as_dtype(to)
    if source in INTEGERS and target in INTEGERS:
        return iinfo(target).min <= iinfo(source).min and iinfo(source).max <= iinfo(target).max
    return kind_rank(source) == kind_rank(target) and _core.promote(source, target) is target
