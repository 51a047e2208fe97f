"""Activation functions. At a kink, the gradient is the one that PyTorch gives.

With `inplace=True` the input takes the result, as by `input.copy_(result)`. That saves no memory, and is never
wrong for the backward pass, because the tape keeps values.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from pelton import _core
from pelton._array.dtypes import as_real, cast, widened
from pelton._array.random import rand_like
from pelton._core import DType, Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import along_channels, check_choice

__all__ = [
    "celu", "celu_", "elu", "elu_", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6",
    "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid", "silu", "softmax", "softmin", "softplus", "softshrink",
    "softsign", "tanh", "tanhshrink", "threshold", "threshold_",
]  # fmt: skip


def deliver(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    result = ops.relu(input)
    return input.copy_(result) if inplace else result


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Clips to the interval from `min_val` to `max_val`."""
    if min_val > max_val:
        raise InvalidValueError(f"hardtanh: min_val must not exceed max_val, but they are {min_val} and {max_val}")
    return deliver(input, ops.hardtanh(input, min_val, max_val), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`."""
    return hardtanh(input, 0, 6, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    return deliver(input, ops.leaky_relu(input, negative_slope), inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel."""
    if weight.shape in ((), (1,)):
        slope = weight.reshape(())
    elif weight.shape == input.shape[1:2]:
        slope = along_channels(weight, input)
    else:
        raise InvalidValueError(
            f"prelu: the weight must hold one slope, or one for each channel of shape {input.shape}, "
            f"but has shape {weight.shape}"
        )
    return ops.leaky_relu(input, slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return deliver(input, ops.elu(input, alpha), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise InvalidValueError("celu: alpha must not be 0")
    return deliver(input, ops.celu(input, alpha), inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps mean 0 and variance 1."""
    return deliver(input, ops.selu(input, 1.6732632423543772, 1.0507009873554805), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exactly or by the "tanh" formula."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return ops.gelu(input, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return deliver(input, ops.silu(input), inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return deliver(input, ops.mish(input), inplace)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid(input)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return ops.log_sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _core.unary("tanh", input)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A straight line from 0 at -3 to 1 at 3, and flat outside."""
    return deliver(input, ops.hardsigmoid(input), inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return deliver(input, ops.hardswish(input), inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` exceeds `threshold`."""
    return ops.scaled_softplus(input, beta, threshold)


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return ops.softsign(input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    return ops.glu(input, dim)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` where it exceeds `threshold`, else `value`."""
    return deliver(input, cast(_core.where(input <= threshold, value, input), input.dtype), inplace)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with slopes that are drawn from `lower` to `upper` in training, and are their mean otherwise."""
    if lower > upper:
        raise InvalidValueError(f"rrelu: lower must not exceed upper, but they are {lower} and {upper}")
    share = rand_like(input) if training else 0.5
    return deliver(input, ops.leaky_relu(input, lower + (upper - lower) * share), inplace)


def _shrink(x: Tensor, limit: float, bias: float) -> Tensor:
    # The operation is ONNX's, which makes NaN zero.
    return _core.where(x != x, x, ops.shrink(x, limit, bias))


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zeroes what lies within `lambd` of zero."""
    return _shrink(input, lambd, 0.0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Moves each element towards zero by `lambd`, but not past it."""
    if not lambd >= 0:
        raise InvalidValueError(f"softshrink: lambd must not be negative, but is {lambd}")
    return _shrink(input, lambd, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    x = as_real(input)
    return cast(widened(x) - tanh(widened(x)), x.dtype)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def public(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs, inplace=True)

    public.__name__ = public.__qualname__ = f"{function.__name__}_"
    public.__doc__ = f"`{function.__name__}` with `inplace=True`."
    signature = inspect.signature(function)
    vars(public)["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][:-1])
    return public


celu_ = _in_place(celu)
elu_ = _in_place(elu)
hardtanh_ = _in_place(hardtanh)
leaky_relu_ = _in_place(leaky_relu)
relu_ = _in_place(relu)
rrelu_ = _in_place(rrelu)
selu_ = _in_place(selu)
threshold_ = _in_place(threshold)


def _softmax(operation: str, x: Tensor, dim: int | None, stacklevel: int, dtype: DType | None) -> Tensor:
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1
        warnings.warn(f"{operation}: guessed dim={dim} for shape {x.shape}; say which is meant", stacklevel=stacklevel)
    return ops.softmax(x if dtype is None else _core.astype(x, dtype), dim, operation == "log_softmax")


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`. The input is first converted to `dtype`."""
    return _softmax("softmax", input, dim, _stacklevel, dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`softmax(-x)`."""
    return _softmax("softmin", -input, dim, _stacklevel, dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _softmax("log_softmax", input, dim, _stacklevel, dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A draw of one class along `dim`, softened by the temperature `tau`. As in PyTorch, `eps` has no effect.

    With `hard` the result is one-hot, and has the gradient of the soft one.
    """
    x = widened(logits)
    soft = softmax((x - (-rand_like(x).clamp(min=1e-37).log()).log()) / tau, dim)
    if hard:
        winners = _core.arg_reduce("max", soft, dim, True)
        soft = _core.put_along_axis(_core.full(x.shape, 0, x.dtype), winners, 1, dim, False) + (soft - soft.detach())
    return cast(soft, logits.dtype)
