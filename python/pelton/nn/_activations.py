"""Activation functions. At a kink, the gradient is the one that PyTorch gives.

With `inplace=True` the input takes the result, as by `input.copy_(result)`. That saves no memory, and is never
wrong for the backward pass, because the tape keeps values.
"""

from pelton import _core
from pelton._core import DType, Tensor, ops
from pelton.errors import InvalidValueError
from pelton.nn._arguments import along_channels, check_choice

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "logsigmoid",
    "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh",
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


def _softmax(operation: str, x: Tensor, dim: int | None, dtype: DType | None) -> Tensor:
    if dim is None:
        raise InvalidValueError(f"{operation}: say which axis of shape {x.shape} to normalize, such as dim=-1")
    return ops.softmax(x if dtype is None else _core.astype(x, dtype), dim, operation == "log_softmax")


def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`. The input is first converted to `dtype`."""
    return _softmax("softmax", input, dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _softmax("log_softmax", input, dim, dtype)
