"""Distributions on the real line that are a standard one, scaled and shifted."""

# ruff: noqa: RUF012 (the base class declares `arg_constraints` read-only)

import math

from pelton import _core
from pelton._array.creation import full_like, zeros_like
from pelton._array.elementwise import atan, clip, erf, exp, expm1, log, log1p, sign, sqrt, tan
from pelton._array.variates import standard_gamma
from pelton._core import Tensor, ops
from pelton.distributions import constraints
from pelton.distributions.distribution import Distribution, Parameter, Shape, behind, parameters, uniform

EULER = 0.5772156649015329
LOG_SQRT_2_PI = math.log(2 * math.pi) / 2


class _LocationScale(Distribution):
    has_rsample = True
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    # Of the standard distribution, whose mode is zero.
    _standard_entropy: float

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = parameters(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _draw(self, shape: Shape) -> Tensor:
        return self._icdf(uniform(shape, self.loc))

    def _entropy(self) -> Tensor:
        return log(self.scale) + self._standard_entropy

    def _standardized(self, value: Tensor) -> Tensor:
        return (value - self.loc) / self.scale


class Normal(_LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    _samples_by_rsample = False
    _standard_entropy = 0.5 + LOG_SQRT_2_PI

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _draw(self, shape: Shape) -> Tensor:
        return self.loc + _core.normal(shape, self.loc.dtype, self.loc.device) * self.scale

    def _log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardized(value) ** 2 - log(self.scale) - LOG_SQRT_2_PI

    def _cdf(self, value: Tensor) -> Tensor:
        return ops.ndtr(self._standardized(value))

    def _icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * ops.ndtri(value)


class Laplace(_LocationScale):
    """The density falls as `exp(-abs(x - loc) / scale)`."""

    _standard_entropy = 1 + math.log(2)

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale**2

    def _log_prob(self, value: Tensor) -> Tensor:
        return -abs(self._standardized(value)) - log(2 * self.scale)

    def _cdf(self, value: Tensor) -> Tensor:
        z = self._standardized(value)
        return 0.5 - 0.5 * sign(z) * expm1(-abs(z))

    def _icdf(self, value: Tensor) -> Tensor:
        is_lower = value < 0.5
        depth = self.scale * log(2 * _core.where(is_lower, value, 1 - value))
        return self.loc + _core.where(is_lower, depth, -depth)


class Cauchy(_LocationScale):
    """The density falls as `1 / (1 + ((x - loc) / scale) ** 2)`."""

    _standard_entropy = math.log(4 * math.pi)

    @property
    def mean(self) -> Tensor:
        return full_like(self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return full_like(self.loc, math.inf)

    def _log_prob(self, value: Tensor) -> Tensor:
        return -log1p(self._standardized(value) ** 2) - log(math.pi * self.scale)

    def _cdf(self, value: Tensor) -> Tensor:
        return atan(self._standardized(value)) / math.pi + 0.5

    def _icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * tan(math.pi * (value - 0.5))


class Gumbel(_LocationScale):
    """The distribution of maxima: `cdf(x)` is `exp(-exp((loc - x) / scale))`."""

    _standard_entropy = 1 + EULER

    @property
    def mean(self) -> Tensor:
        return self.loc + EULER * self.scale

    @property
    def variance(self) -> Tensor:
        return math.pi**2 / 6 * self.scale**2

    def _log_prob(self, value: Tensor) -> Tensor:
        z = self._standardized(value)
        return -z - exp(-z) - log(self.scale)

    def _cdf(self, value: Tensor) -> Tensor:
        return exp(-exp(-self._standardized(value)))

    def _icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * log(-log(value))


class StudentT(_LocationScale):
    """Student's t distribution with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **_LocationScale.arg_constraints}

    def __init__(
        self, df: Parameter, loc: Parameter = 0.0, scale: Parameter = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, loc, scale = parameters(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return _core.where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        is_finite = self.df > 2
        finite = self.scale**2 * self.df / _core.where(is_finite, self.df - 2, 1.0)
        return _core.where(is_finite, finite, _core.where(self.df > 1, full_like(finite, math.inf), math.nan))

    def _draw(self, shape: Shape) -> Tensor:
        half = _core.broadcast_to(behind(self.df, self._verdict) / 2, shape)
        noise = _core.normal(shape, half.dtype, half.device)
        return self.loc + self.scale * noise * sqrt(half) / sqrt(standard_gamma(half))

    def _log_prob(self, value: Tensor) -> Tensor:
        return -(self.df + 1) / 2 * log1p(self._standardized(value) ** 2 / self.df) - self._log_normalizer()

    def _entropy(self) -> Tensor:
        half = self.df / 2
        return self._log_normalizer() + (half + 0.5) * (ops.polygamma(0, half + 0.5) - ops.polygamma(0, half))

    def _log_normalizer(self) -> Tensor:
        half = self.df / 2
        return log(self.scale * sqrt(math.pi * self.df)) + ops.lgamma(half) - ops.lgamma(half + 0.5)


class HalfNormal(Distribution):
    """The magnitude of a normal variable with mean 0 and standard deviation `scale`."""

    has_rsample = True
    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        (self.scale,) = parameters(scale)
        super().__init__(self.scale.shape, (), validate_args)

    @property
    def base_dist(self) -> Normal:
        """The normal distribution that is folded."""
        return Normal(0.0, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return math.sqrt(2 / math.pi) * self.scale

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.scale)

    @property
    def variance(self) -> Tensor:
        return (1 - 2 / math.pi) * self.scale**2

    def _draw(self, shape: Shape) -> Tensor:
        return abs(self.base_dist._draw(shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        return _core.where(value >= 0, self.base_dist.log_prob(value) + math.log(2), -math.inf)

    def _cdf(self, value: Tensor) -> Tensor:
        return erf(value / (math.sqrt(2) * self.scale))

    def _icdf(self, value: Tensor) -> Tensor:
        return math.sqrt(2) * self.scale * ops.erfinv(value)

    def _entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class Uniform(Distribution):
    """The same density from `low` up to, but without, `high`."""

    has_rsample = True

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self.low, self.high = parameters(low, high)
        super().__init__(self.low.shape, (), validate_args)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:  # type: ignore[override]
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return math.nan * self.high

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def _draw(self, shape: Shape) -> Tensor:
        return self._icdf(_core.uniform(shape, self.low.dtype, self.low.device))

    def _log_prob(self, value: Tensor) -> Tensor:
        return _core.where((value >= self.low) & (value < self.high), -self._entropy(), -math.inf)

    def _cdf(self, value: Tensor) -> Tensor:
        return clip((value - self.low) / (self.high - self.low), 0, 1)

    def _icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def _entropy(self) -> Tensor:
        return log(self.high - self.low)
