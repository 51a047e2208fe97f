"""Invertible functions, for `TransformedDistribution`."""

import math
from typing import TYPE_CHECKING

from pelton import _core
from pelton._array.creation import as_operand
from pelton._array.dtypes import finfo
from pelton._array.elementwise import atanh, clip, exp, expm1, log, sign, tanh
from pelton._array.manipulation import broadcast_shapes
from pelton._core import Tensor, ops
from pelton._utils.lacking import lacking
from pelton.distributions import constraints
from pelton.distributions._transform import (
    ComposeTransform,
    IndependentTransform,
    ReshapeTransform,
    Transform,
    widened_by,
)
from pelton.distributions.distribution import Parameter, Shape
from pelton.distributions.utils import _sum_rightmost

__all__ = [
    "AbsTransform", "AffineTransform", "ComposeTransform", "ExpTransform", "IndependentTransform", "PowerTransform",
    "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "TanhTransform", "Transform",
    "identity_transform",
]  # fmt: skip

identity_transform = ComposeTransform([])


class _Rising(Transform):
    bijective = True
    sign = 1
    domain: constraints.Constraint = constraints.real


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return exp(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return log(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`1 / (1 + exp(-x))`, which is kept off 0 and 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return self._inside(ops.sigmoid(x))

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.logit(self._inside(y), None)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return ops.log_sigmoid(x) + ops.log_sigmoid(-x)

    @staticmethod
    def _inside(y: Tensor) -> Tensor:
        limits = finfo(y.dtype)
        return clip(y, limits.tiny, 1 - limits.eps)


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return ops.softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + log(-expm1(-y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return ops.log_sigmoid(x)


class TanhTransform(_Rising):
    """`tanh(x)`. A result that rounds to 1 has no inverse, unless `cache_size=1` remembers it."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return tanh(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return atanh(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - ops.softplus(-2 * x))


class _Broadcasting(Transform):
    """Its parameters broadcast with its argument."""

    bijective = True

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes(shape, *(x.shape for x in vars(self).values() if isinstance(x, Tensor)))

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`x ** exponent`, for positive `x`."""

    domain = codomain = constraints.positive

    def __init__(self, exponent: Parameter, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = exponent

    @property
    def sign(self) -> Tensor | int:
        return _sign(self.exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return log(abs(self.exponent * y / x))


class AffineTransform(_Broadcasting):
    """`loc + scale * x`. The last `event_dim` axes count as one value."""

    def __init__(self, loc: Parameter, scale: Parameter, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = widened_by(constraints.real, event_dim)

    @property
    def sign(self) -> Tensor | int:
        return _sign(self.scale)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else as_operand(self.scale, y.dtype).to_device(y.device)
        return _sum_rightmost(_core.broadcast_to(log(abs(scale)), self.forward_shape(x.shape)), self.event_dim)


class AbsTransform(Transform):
    """`abs(x)`."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return abs(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    """The softmax along the last axis."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return ops.softmax(x, -1, False)

    def _inverse(self, y: Tensor) -> Tensor:
        return log(y)


def _sign(x: Parameter) -> Tensor | int:
    return sign(x) if isinstance(x, Tensor) else int(x > 0) - int(x < 0)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.distributions.transforms")
