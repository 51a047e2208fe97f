"""Special functions, with the names and arguments of `torch.special`. Integers count as floats of the default dtype."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from pelton import _core
from pelton._array import elementwise, reductions
from pelton._array.arguments import Ints, Operand, integer
from pelton._array.creation import as_tensor
from pelton._array.dtypes import as_dtype, as_real, cast, widened
from pelton._core import DType, Tensor, ops
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammaln", "i0", "i0e", "i1", "i1e",
    "log1p", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "polygamma", "psi",
    "round", "sinc", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_Unary: TypeAlias = Callable[[Operand], Tensor]


def _real(x: Operand) -> Tensor:
    return as_real(as_tensor(x))


def _unary(name: str, operation: Callable[[Tensor], Tensor], doc: str | None) -> _Unary:
    def function(input: Operand) -> Tensor:
        return operation(_real(input))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


digamma: _Unary = _unary("digamma", lambda x: ops.polygamma(0, x), "The derivative of `gammaln`.")
entr: _Unary = _unary("entr", ops.entr, "`-x * log(x)`, which is zero at zero and minus infinity below.")
erf: _Unary = _unary("erf", elementwise.erf, elementwise.erf.__doc__)
erfc: _Unary = _unary("erfc", ops.erfc, "`1 - erf(x)`, accurate for large `x`.")
erfcx: _Unary = _unary("erfcx", ops.erfcx, "`exp(x ** 2) * erfc(x)`, without overflow on the way.")
erfinv: _Unary = _unary("erfinv", ops.erfinv, "The inverse of `erf`.")
exp2: _Unary = _unary("exp2", lambda x: 2.0**x, "`2 ** x`.")
expit: _Unary = _unary("expit", elementwise.sigmoid, elementwise.sigmoid.__doc__)
expm1: _Unary = _unary("expm1", elementwise.expm1, elementwise.expm1.__doc__)
gammaln: _Unary = _unary("gammaln", ops.lgamma, "The logarithm of the magnitude of the gamma function.")
i0: _Unary = _unary("i0", ops.i0, "The modified Bessel function of the first kind, of order 0.")
i0e: _Unary = _unary("i0e", ops.i0e, "`exp(-abs(x)) * i0(x)`, without overflow on the way.")
i1: _Unary = _unary("i1", ops.i1, "The modified Bessel function of the first kind, of order 1.")
i1e: _Unary = _unary("i1e", ops.i1e, "`exp(-abs(x)) * i1(x)`, without overflow on the way.")
log1p: _Unary = _unary("log1p", elementwise.log1p, elementwise.log1p.__doc__)
log_ndtr: _Unary = _unary("log_ndtr", ops.log_ndtr, "`log(ndtr(x))`, accurate in both tails.")
ndtr: _Unary = _unary("ndtr", ops.ndtr, "The probability that a standard normal variable is below `x`.")
ndtri: _Unary = _unary("ndtri", ops.ndtri, "The inverse of `ndtr`.")
psi: _Unary = digamma
sinc: _Unary = _unary("sinc", ops.sinc, "`sin(pi * x) / (pi * x)`, and 1 at zero.")


def polygamma(n: int, input: Operand) -> Tensor:
    """The derivative of order `n` of `digamma`."""
    if integer("polygamma", n) < 0:
        raise InvalidValueError(f"polygamma: the order {n} must not be negative")
    return ops.polygamma(n, _real(input))


def multigammaln(input: Operand, p: int) -> Tensor:
    """The logarithm of the gamma function of dimension `p`, which is defined above `(p - 1) / 2`."""
    if integer("multigammaln", p) < 1:
        raise InvalidValueError(f"multigammaln: the dimension must be at least 1, not {p}")
    x = _real(input)
    wide = widened(x)
    terms = ops.lgamma(wide[..., None] - cast(_core.arange(p), wide.dtype) / 2)
    return cast(reductions.sum(terms, -1) + p * (p - 1) / 4 * math.log(math.pi), x.dtype)


def logit(input: Operand, eps: float | None = None) -> Tensor:
    """`log(x / (1 - x))`. With `eps`, `x` is first limited to the range from `eps` to `1 - eps`."""
    return ops.logit(_real(input), eps)


def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, which is zero where `input` is, unless `other` is NaN."""
    return ops.xlogy(*map(as_real, elementwise.promoted(input, other)))


def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, which is zero where `input` is, unless `other` is NaN."""
    return ops.xlog1py(*map(as_real, elementwise.promoted(input, other)))


def round(input: Operand, *, decimals: int = 0) -> Tensor:
    """Rounds to so many decimal places, and halves to even."""
    return elementwise.round(input, decimals)


def logsumexp(input: Operand, dim: Ints, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over some axes, without overflow on the way."""
    x = _real(input)
    return reductions.logsumexp(x, dim, keepdim) if x.ndim else reductions.logsumexp(x[None], dim)


def _softmax(input: Operand, dim: int, dtype: DType | None, log: bool) -> Tensor:
    x = _real(input) if dtype is None else cast(as_tensor(input), as_dtype(dtype))
    return ops.softmax(x, dim, log) if x.ndim else ops.softmax(x[None], dim, log).reshape(())


def softmax(input: Operand, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`. The input is first converted to `dtype`."""
    return _softmax(input, dim, dtype, False)


def log_softmax(input: Operand, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _softmax(input, dim, dtype, True)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.special")
