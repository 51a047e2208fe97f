"""Functions of each element, and the gradients of those that have kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor import inductor_prims

import pelton as pt
from pelton import Tensor, _core
from pelton._dynamo.operators.table import aten, converted, lowers, prims, with_defaults

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    ceil copysign cos cosh erf exp expm1 floor floor_divide hypot log log10 log1p log2 logaddexp maximum minimum
    reciprocal remainder rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
_ARITHMETIC = {
    **{getattr(aten, name): getattr(pt, name) for name in _SAME_NAME.split()},
    aten.__lshift__: pt.bitwise_left_shift,
    aten.__rshift__: pt.bitwise_right_shift,
    aten.add: lambda x, other, alpha=1: pt.add(x, scaled(other, alpha)),
    aten.bitwise_not: pt.bitwise_invert,
    aten.clamp: pt.clip,
    aten.exp2: partial(pt.pow, 2.0),
    aten.fmax: lambda a, b: pt.where((a > b) | pt.isnan(b), a, b),
    aten.fmin: lambda a, b: pt.where((a < b) | pt.isnan(b), a, b),
    aten.fmod: _core.ops.fmod,
    aten.hardtanh: with_defaults(_core.ops.hardtanh, aten.hardtanh),
    aten.mul: pt.multiply,
    aten.neg: pt.negative,
    aten.round.default: pt.round,
    aten.sub: lambda x, other, alpha=1: pt.subtract(x, scaled(other, alpha)),
    inductor_prims.fma: lambda a, b, c: a * b + c,
}
_COMPARISONS = {
    aten.eq: pt.equal,
    aten.ge: pt.greater_equal,
    aten.gt: pt.greater,
    aten.le: pt.less_equal,
    aten.lt: pt.less,
    aten.ne: pt.not_equal,
}


def _compare(function: Callable[[Tensor, Any], Tensor], x: Tensor, other: Any) -> Tensor:
    """PyTorch wraps an integer into the tensor's dtype."""
    if type(other) is int and pt.isdtype(x.dtype, "integral"):
        limits = pt.iinfo(x.dtype)
        other = (other - limits.min) % 2**limits.bits + limits.min
    return function(x, other)


for _operator, _function in _ARITHMETIC.items():
    lowers(_operator, promotion="result")(_function)
for _operator, _function in _COMPARISONS.items():
    lowers(_operator, promotion="common")(partial(_compare, _function))
for _name in ("isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor", "signbit"):
    lowers(getattr(aten, _name))(getattr(pt, _name))
lowers(aten.where.self)(_core.where)


def scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@lowers(aten.div, aten.true_divide, promotion="result")
def _divide(x: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return pt.divide(x, other)
    return pt.floor_divide(x, other) if rounding_mode == "floor" else _core.ops.truncated_quotient(x, other)


@lowers(aten.pow, promotion="result")
def _power(base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor) or exponent.dtype.is_floating_point:
        return pt.pow(base, exponent)
    # Pelton refuses an integer's negative power, which PyTorch truncates.
    return _core.ops.truncated_power(base, exponent)


@lowers(aten.sign, promotion="result")
def _sign(x: Tensor) -> Tensor:
    """PyTorch's sign of NaN is 0, where Pelton's is NaN."""
    return x if x.dtype is pt.bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _activation_grad(name: str, grad: Tensor, saved: Tensor) -> Tensor:
    operands = pt.broadcast_arrays(grad, saved)
    if name == "tanh":
        return _core.primitive("tanh_grad", operands)[0]
    return _core.primitive("activation_grad", operands, activation=name)[0]


for _name in ("sigmoid", "silu", "tanh"):
    lowers(getattr(aten, f"{_name}_backward"), promotion="result")(partial(_activation_grad, _name))


@lowers(aten.gelu_backward, promotion="result")
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return _activation_grad("gelu_tanh" if approximate == "tanh" else "gelu", grad, x)


@lowers(aten.threshold_backward, promotion="result")
def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return _activation_grad("relu", grad, x) if threshold == 0 else pt.where(x <= threshold, 0, grad)


lowers(aten._to_copy, prims.convert_element_type)(converted)
