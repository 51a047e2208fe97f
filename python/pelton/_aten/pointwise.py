"""Functions of each element."""

import math
from collections.abc import Callable
from typing import Any

from pelton import _core, special
from pelton._array import dtypes, elementwise, reductions, searching, sets
from pelton._array.arguments import Number, Operand
from pelton._array.creation import as_tensor, zeros_like
from pelton._array.dtypes import as_real, cast, kind_rank, widened
from pelton._aten.table import TABLE, aten, named
from pelton._core import DType, Tensor, ops
from pelton.errors import InvalidValueError

_ALIASES = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh", "atan": "arctan",
    "atan2": "arctan2", "atanh": "arctanh", "bitwise_invert": "bitwise_not", "conj": "conj_physical", "greater": "gt",
    "greater_equal": "ge", "less": "lt", "less_equal": "le", "multiply": "mul", "negative": "neg", "not_equal": "ne",
    "trunc": "fix",
}  # fmt: skip
_UNARY = (
    "abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh erf exp expm1 floor isfinite isinf isnan "
    "log log10 log1p log2 logical_not negative positive real reciprocal round rsqrt sigmoid signbit sin sinh sqrt "
    "square tan tanh trunc"
)
_BINARY = (
    "atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign floor_divide greater "
    "greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum minimum multiply "
    "nextafter not_equal remainder"
)


def ranked(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """In PyTorch a 0-d tensor yields to the dtype of one with axes, as a number does, unless it is of a later kind."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.dtype is b.dtype:
        return a, b
    if kind_rank(a.dtype) == kind_rank(b.dtype) and bool(a.ndim) != bool(b.ndim):
        return (a, cast(b, a.dtype)) if a.ndim else (cast(a, b.dtype), b)
    return a, b


def _binary(function: Callable[[Any, Any], Tensor], doc: str | None = None) -> Callable[[Operand, Operand], Tensor]:
    def binary(input: Operand, other: Operand) -> Tensor:
        return function(*ranked(input, other))

    binary.__doc__ = doc or function.__doc__
    return binary


for _name in _UNARY.split():
    named(_name, _ALIASES.get(_name, _name))(getattr(elementwise, _name))
for _name in _BINARY.split():
    named(_name, _ALIASES.get(_name, _name))(_binary(getattr(elementwise, _name)))
for _name in ("digamma", "erfc", "erfinv", "exp2", "i0", "logit", "sinc", "xlogy"):
    TABLE[_name] = getattr(special, _name)
del TABLE["bitwise_invert"]
TABLE.update(
    lgamma=special.gammaln,
    mvlgamma=special.multigammaln,
    eq=_binary(elementwise.equal),
    true_divide=_binary(elementwise.divide),
    fmod=_binary(ops.fmod, "The remainder of a division that rounds toward zero."),
    clamp=elementwise.clip,
    clip=elementwise.clip,
    isclose=elementwise.isclose,
    allclose=reductions.allclose,
)


@aten
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return Tensor.add(*ranked(input, other), alpha=alpha)  # type: ignore[arg-type]


@named("sub", "subtract")
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return Tensor.sub(*ranked(input, other), alpha=alpha)  # type: ignore[arg-type]


@aten
def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@named("div", "divide")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, as it is or rounded by "trunc" or "floor"."""
    return Tensor.div(*ranked(input, other), rounding_mode=rounding_mode)  # type: ignore[arg-type]


@aten
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    return elementwise.pow(*ranked(input, exponent))


@aten
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`pow` in float64."""
    return elementwise.pow(*(cast(x, dtypes.float64) if isinstance(x, Tensor) else x for x in (input, exponent)))


@named("sign", "sgn")
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1. NaN gives 0."""
    return elementwise.sign(input).masked_fill(input != input, 0)


@aten
def frac(input: Tensor) -> Tensor:
    """What `trunc` cuts off."""
    return input - input.trunc()


@aten
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


@aten
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


@aten
def isposinf(input: Tensor) -> Tensor:
    """Whether each element is plus infinity."""
    return input == math.inf


@aten
def isneginf(input: Tensor) -> Tensor:
    """Whether each element is minus infinity."""
    return input == -math.inf


@aten
def isreal(input: Tensor) -> Tensor:
    """True everywhere: there are no complex dtypes."""
    return ~zeros_like(input, dtypes.bool)


@aten
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities: by default with zero and the dtype's extremes."""
    if not input.dtype.is_floating_point:
        return input.clone()
    limits = dtypes.finfo(input)
    finite = input.masked_fill(isposinf(input), limits.max if posinf is None else posinf)
    finite = finite.masked_fill(isneginf(input), limits.min if neginf is None else neginf)
    return finite.masked_fill(input != input, nan or 0)


@aten
def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The larger of each pair. NaN loses."""
    return _core.where((input >= other) | (other != other), *ranked(input, other))


@aten
def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of each pair. NaN loses."""
    return _core.where((input <= other) | (other != other), *ranked(input, other))


@aten
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at it."""
    return _core.where(input == 0, values, cast(input > 0, input.dtype))


@aten
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    return elementwise.multiply(*ranked(input, 2.0**other))


@aten
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow on the way."""
    return elementwise.logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


@aten
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return cast(input.add(widened(tensor1) * tensor2, alpha=value), dtypes.result_type(input, tensor1, tensor2))


@aten
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    dtype = dtypes.result_type(input, as_real(tensor1), tensor2)
    return cast(input.add(widened(tensor1) / tensor2, alpha=value), dtype)


@aten
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds, and `other` elsewhere. Without them, the coordinates where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return searching.where(condition, *ranked(input, other))


@aten
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether both have the same shape and the same elements. It waits for the answer."""
    return input.shape == other.shape and bool((input == other).all())


@aten
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each of `elements` is among `test_elements`."""
    return sets.isin(as_tensor(elements), as_tensor(test_elements), invert=invert)


@aten
def result_type(tensor1: Operand, tensor2: Operand) -> DType:
    """The dtype of an operation between the two."""
    return dtypes.result_type(*ranked(tensor1, tensor2))  # type: ignore[arg-type]


@aten
def promote_types(type1: DType, type2: DType) -> DType:
    """The dtype of an operation between tensors of these."""
    return dtypes.result_type(type1, type2)


@aten
def can_cast(from_: DType, to: DType) -> bool:
    """Whether `to` is of the same kind as `from_` or of a later one, among bools, integers and floats."""
    return kind_rank(from_) <= kind_rank(to)


@aten
def is_nonzero(input: Tensor) -> bool:
    """Whether its only element is not zero."""
    if input.numel() != 1:
        raise InvalidValueError(f"is_nonzero: needs one element, not shape {input.shape}")
    return bool(input)


@aten
def is_complex(input: Tensor) -> bool:
    """False: there are no complex dtypes."""
    return False
