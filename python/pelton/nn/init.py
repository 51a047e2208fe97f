"""Fills parameters with starting values. Each function works in place, off the tape, and returns its tensor."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pelton import _core
from pelton._array.dtypes import float32, float64
from pelton._array.generators import Generator, stream_of
from pelton._core import Tensor
from pelton._state.modes import no_grad
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError
from pelton.nn._arguments import check_choice, check_positive, check_probability

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    "linear": 1.0,
    **{f"conv{kind}{axes}d": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)},
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for `nonlinearity`. `param` is the slope of "leaky_relu"."""
    check_choice("calculate_gain", "nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def _fill(tensor: Tensor, values: Tensor | float) -> Tensor:
    with no_grad():
        return tensor.copy_(values)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills with `val`."""
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills with zeros."""
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills with ones."""
    return _fill(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draws uniformly between `a` and `b`."""
    with no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draws from a normal distribution."""
    with no_grad():
        return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draws from the part of a normal distribution between `a` and `b`."""
    check_positive("trunc_normal_", std=std)
    if not a <= b:
        raise InvalidValueError(f"trunc_normal_: a must not exceed b, but they are {a} and {b}")
    # Mirrored into the lower half if need be, where tail probabilities do not round to 1.
    scale = -std if a + b > 2 * mean else std
    first, last = (math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    probability = first + (last - first) * _core.uniform(tensor.shape, float64, None, stream_of(generator))
    return _fill(tensor, (mean + scale * _normal_quantile(probability)).clamp(a, b))


def _normal_quantile(probability: Tensor) -> Tensor:
    """Within 4.5e-4, by formula 26.2.23 of Abramowitz and Stegun."""
    tail = _core.binary("minimum", probability, 1 - probability).clamp(min=1e-300)
    t = (-2 * tail.log()).sqrt()
    distance = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return _core.where(probability < 0.5, -distance, distance)


def _check_axes(operation: str, tensor: Tensor, least: int, exact: bool = False) -> None:
    if tensor.ndim < least or (exact and tensor.ndim > least):
        raise InvalidValueError(
            f"{operation}: the tensor needs {'' if exact else 'at least '}{least} axes, but has shape {tensor.shape}"
        )


def _fans(operation: str, tensor: Tensor) -> dict[str, int]:
    """How many inputs feed one output, and the reverse. At least 1, as an empty tensor has nothing to scale."""
    _check_axes(operation, tensor, 2)
    outputs, inputs, *window = tensor.shape
    return {"fan_in": max(inputs * math.prod(window), 1), "fan_out": max(outputs * math.prod(window), 1)}


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draws uniformly, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = gain * math.sqrt(6 / sum(_fans("xavier_uniform_", tensor).values()))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draws normally, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans("xavier_normal_", tensor).values())), generator=generator)


# Programs with initializers of their own call these two private functions of PyTorch's.
def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, ...]:
    return tuple(_fans("init", tensor).values())


def _calculate_correct_fan(tensor: Tensor, mode: str, operation: str = "init") -> int:
    fans = _fans(operation, tensor)
    check_choice(operation, "mode", mode.lower(), fans)
    return fans[mode.lower()]


def _kaiming_std(operation: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(_calculate_correct_fan(tensor, mode, operation))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draws uniformly, with variance `gain**2 / fan`. `a` is the slope of "leaky_relu"."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draws normally, with variance `gain**2 / fan`. `a` is the slope of "leaky_relu"."""
    return normal_(tensor, std=_kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity), generator=generator)


def _reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """The default of linear and convolution layers: uniform within `1 / sqrt(fan_in)`."""
    fan_in = math.prod(weight.shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    uniform_(weight, -bound, bound)
    if bias is not None:
        uniform_(bias, -bound, bound)


def eye_(tensor: Tensor) -> Tensor:
    """Fills a matrix with the identity."""
    _check_axes("eye_", tensor, 2, exact=True)
    return _fill(tensor, _core.ops.eye(*tensor.shape, 0))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fills a convolution's weight so that each group passes on as many of its input channels as it can."""
    _check_axes("dirac_", tensor, 3)
    outputs, inputs, *window = tensor.shape
    if groups <= 0 or outputs % groups:
        raise InvalidValueError(f"dirac_: {outputs} output channels cannot be split into {groups} groups")
    ones = (_core.arange(outputs) % (outputs // groups))[:, None] == _core.arange(inputs)
    for size in window:
        ones = ones[..., None] & (_core.arange(size) == size // 2)
    return _fill(tensor, ones)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draws a matrix with orthonormal rows or columns, times `gain`. Axes after the first count as one."""
    _check_axes("orthogonal_", tensor, 2)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    q, r = np.linalg.qr(
        _core.normal((max(rows, columns), min(rows, columns)), float64, None, stream_of(generator)).numpy()
    )
    q *= np.copysign(1.0, np.diagonal(r))  # Without this, QR's choice of signs would skew the distribution.
    return _fill(tensor, Tensor(q.T if rows < columns else q).cpu().reshape(tensor.shape) * gain)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Draws a matrix normally, then zeroes the share `sparsity` of each column."""
    _check_axes("sparse_", tensor, 2, exact=True)
    check_probability("sparse_", "sparsity", sparsity)
    shuffled = _core.argsort(_core.uniform(tensor.shape, float32, None, stream_of(generator)), 0, False)
    dropped = shuffled < math.ceil(sparsity * tensor.shape[0])
    return _fill(tensor, _core.where(dropped, 0, normal_(Tensor(tensor), std=std, generator=generator)))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Old programs leave out the underscore."""
        return globals()[f"{name}_"] if f"{name}_" in __all__ else lacking("torch.nn.init")(name)
