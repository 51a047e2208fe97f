"""Functions of each element. Operands broadcast, and are promoted to one dtype."""

import math
from collections.abc import Callable
from typing import TypeAlias

from pelton import _core
from pelton._array import dtypes
from pelton._array.arguments import Operand, integer
from pelton._array.creation import as_operand, as_tensor, zeros_like
from pelton._array.dtypes import as_real, cast, result_type, widened
from pelton._core import Tensor, ops
from pelton.errors import DTypeError

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign", "cos",
    "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot",
    "imag", "isclose", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "rsqrt", "sigmoid", "sign",
    "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
]  # fmt: skip

_Unary: TypeAlias = Callable[[Operand], Tensor]
_Binary: TypeAlias = Callable[[Operand, Operand], Tensor]


def _unary(name: str, doc: str) -> _Unary:
    def function(x: Operand, /) -> Tensor:
        return _core.unary(name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _binary(name: str, doc: str) -> _Binary:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return _core.binary(name, x1, x2)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


abs: _Unary = _unary("abs", "The absolute value.")
acos: _Unary = _unary("acos", "The inverse cosine.")
acosh: _Unary = _unary("acosh", "The inverse hyperbolic cosine.")
asin: _Unary = _unary("asin", "The inverse sine.")
asinh: _Unary = _unary("asinh", "The inverse hyperbolic sine.")
atan: _Unary = _unary("atan", "The inverse tangent.")
atanh: _Unary = _unary("atanh", "The inverse hyperbolic tangent.")
bitwise_invert: _Unary = _unary("bitwise_invert", "`~x`.")
ceil: _Unary = _unary("ceil", "Rounds up.")
cos: _Unary = _unary("cos", "The cosine.")
cosh: _Unary = _unary("cosh", "The hyperbolic cosine.")
erf: _Unary = _unary("erf", "The error function.")
exp: _Unary = _unary("exp", "`e ** x`.")
expm1: _Unary = _unary("expm1", "`exp(x) - 1`, accurate near zero.")
floor: _Unary = _unary("floor", "Rounds down.")
log: _Unary = _unary("log", "The natural logarithm.")
log1p: _Unary = _unary("log1p", "`log(1 + x)`, accurate near zero.")
log2: _Unary = _unary("log2", "The logarithm to base 2.")
log10: _Unary = _unary("log10", "The logarithm to base 10.")
negative: _Unary = _unary("negative", "`-x`.")
sign: _Unary = _unary("sign", "-1, 0 or 1; NaN for NaN.")
sin: _Unary = _unary("sin", "The sine.")
sinh: _Unary = _unary("sinh", "The hyperbolic sine.")
sqrt: _Unary = _unary("sqrt", "The square root.")
tan: _Unary = _unary("tan", "The tangent.")
tanh: _Unary = _unary("tanh", "The hyperbolic tangent.")
trunc: _Unary = _unary("trunc", "Rounds toward zero.")

add: _Binary = _binary("add", "`x1 + x2`.")
atan2: _Binary = _binary("atan2", "The angle of the point whose y is `x1` and whose x is `x2`.")
bitwise_and: _Binary = _binary("bitwise_and", "`x1 & x2`.")
bitwise_left_shift: _Binary = _binary("bitwise_left_shift", "`x1 << x2`.")
bitwise_or: _Binary = _binary("bitwise_or", "`x1 | x2`.")
bitwise_right_shift: _Binary = _binary("bitwise_right_shift", "`x1 >> x2`.")
bitwise_xor: _Binary = _binary("bitwise_xor", "`x1 ^ x2`.")
copysign: _Binary = _binary("copysign", "The magnitude of `x1` with the sign of `x2`.")
divide: _Binary = _binary("divide", "`x1 / x2`. Integers give float32.")
equal: _Binary = _binary("equal", "`x1 == x2`.")
floor_divide: _Binary = _binary("floor_divide", "`x1 // x2`.")
greater: _Binary = _binary("greater", "`x1 > x2`.")
greater_equal: _Binary = _binary("greater_equal", "`x1 >= x2`.")
hypot: _Binary = _binary("hypot", "`sqrt(x1 ** 2 + x2 ** 2)`, without overflow on the way.")
less: _Binary = _binary("less", "`x1 < x2`.")
less_equal: _Binary = _binary("less_equal", "`x1 <= x2`.")
maximum: _Binary = _binary("maximum", "The larger of each pair. NaN wins.")
minimum: _Binary = _binary("minimum", "The smaller of each pair. NaN wins.")
multiply: _Binary = _binary("multiply", "`x1 * x2`.")
nextafter: _Binary = _binary("nextafter", "The float next to `x1` in the direction of `x2`.")
not_equal: _Binary = _binary("not_equal", "`x1 != x2`.")
pow: _Binary = _binary("pow", "`x1 ** x2`.")
remainder: _Binary = _binary("remainder", "`x1 % x2`, which has the sign of `x2`.")
subtract: _Binary = _binary("subtract", "`x1 - x2`.")


def promoted(x1: Operand, x2: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors of the dtype that an operation between them has."""
    first, second = (x if isinstance(x, dtypes.PYTHON_NUMBERS) else as_tensor(x) for x in (x1, x2))
    dtype = result_type(first, second)
    return as_operand(first, dtype), as_operand(second, dtype)


def truth(x: Operand) -> Tensor:
    return cast(as_tensor(x), dtypes.bool)


def positive(x: Operand, /) -> Tensor:
    """`+x`."""
    return +as_tensor(x)


def real(x: Operand, /) -> Tensor:
    """A view of the real part, which is all of it: there are no complex dtypes."""
    return as_tensor(x)[...]


def conj(x: Operand, /) -> Tensor:
    """The complex conjugate, which is the same value: there are no complex dtypes."""
    return _core.copy(as_tensor(x))


def imag(x: Operand, /) -> Tensor:
    """The imaginary part, which is zero: there are no complex dtypes."""
    return zeros_like(x)


def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    x = as_tensor(x)
    return x * x


def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`."""
    return _core.binary("divide", 1.0, x)


def rsqrt(x: Operand, /) -> Tensor:
    """`1 / sqrt(x)`."""
    x = as_real(as_tensor(x))
    return cast(1.0 / sqrt(widened(x)), x.dtype)


def sigmoid(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid(as_tensor(x))


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """Rounds to so many decimal places, and halves to even."""
    if integer("round", decimals) == 0:
        return _core.unary("round", x)
    x = as_tensor(x)
    if not x.dtype.is_floating_point:
        if decimals < 0:
            raise DTypeError(f"round: negative decimals need a float tensor, not {x.dtype.name}")
        return _core.copy(x)
    return ops.round_to(x, decimals)


def isnan(x: Operand, /) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return x != x


def isinf(x: Operand, /) -> Tensor:
    """Whether each element is an infinity of either sign."""
    return abs(as_tensor(x).detach()) == math.inf


def isfinite(x: Operand, /) -> Tensor:
    """Whether each element is neither NaN nor an infinity."""
    return abs(as_tensor(x).detach()) < math.inf


def signbit(x: Operand, /) -> Tensor:
    """Whether each element's sign bit is set, as that of -0.0 is."""
    return copysign(1.0, as_tensor(x).detach()) < 0


def isclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    return ops.is_close(a, b, rtol, atol, bool(equal_nan))


def logical_not(x: Operand, /) -> Tensor:
    """Whether each element is zero."""
    return ~truth(x)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are nonzero."""
    return truth(x1) & truth(x2)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is nonzero."""
    return truth(x1) | truth(x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether just one of them is nonzero."""
    return truth(x1) ^ truth(x2)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return ops.log_add_exp(x1, x2)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits values to a range. NaN stays NaN.

    As in PyTorch, a value that lies on a bound has no gradient if that is a number, and half if it is a tensor.
    """
    return ops.clip(x, min, max)
