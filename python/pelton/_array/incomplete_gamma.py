"""The distribution function of a gamma variable of rate 1, and the slope of its quantiles in the concentration.

Both are integrals over a tail of the density, which Gauss-Legendre quadrature gives in a fixed number of operations.
They integrate at a concentration that is greater by 1, whose density has no pole, and step back by a recurrence.
"""

import functools

import numpy as np

from pelton import _core
from pelton._array.creation import as_operand
from pelton._array.dtypes import finfo, float64
from pelton._array.elementwise import clip, exp, expm1, hypot, log, minimum, sqrt
from pelton._core import Tensor, ops


@functools.cache
def _rule(count: int) -> tuple[list[float], list[float]]:
    """The nodes and weights for the interval from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).tolist(), (weights / 2).tolist()


def _tail(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Along a new last axis: points `v`, and the mass around each `x * exp(v)`, over `x` times the density at `x`.

    They cover the side of `x` that is away from the mean `a`. Below `x` the masses are negative.
    """
    # The tail ends where its density has fallen by about exp(-depth).
    count, depth = (80, 34.0) if x.dtype is float64 else (32, 18.0)
    nodes, weights = (as_operand(part, x.dtype) for part in _rule(count))
    a, x = a[..., None], x[..., None]
    gap = (a - x).detach()
    reach = 2 * depth / (abs(gap) + hypot(gap, sqrt(2 * depth * x.detach())))
    end = _core.where(gap > 0, -reach - depth / a.detach(), minimum(reach, 4.0))
    v = end * nodes
    return v, end * weights * exp((a - x) * v - x * (expm1(v) - v))


def gamma_cdf(concentration: Tensor, x: Tensor) -> Tensor:
    """The regularized lower incomplete gamma function, in float32 or float64."""
    a, inside = concentration + 1, clip(x, finfo(x.dtype).tiny, 1e30)
    density = exp(concentration * log(inside) - inside - ops.lgamma(a))
    masses = _core.reduce("sum", _tail(a, inside)[1], -1, False)
    return _core.where(x == 0, 0.0, density * (1 - inside * masses) + (a <= inside))


def gamma_quantile_slope(concentration: Tensor, x: Tensor) -> Tensor:
    """How fast `x` must grow with the concentration for `gamma_cdf` to stay the same."""
    a = concentration + 1
    score, (v, masses) = log(x) - ops.polygamma(0, a), _tail(a, x)
    return x / concentration * (x * _core.reduce("sum", (score[..., None] + v) * masses, -1, False) - score)
