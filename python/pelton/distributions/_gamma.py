"""The gamma distribution, its special cases, and those of its normalized draws."""

# ruff: noqa: RUF012 (the base class declares `arg_constraints` read-only)

from pelton import _core
from pelton._array import reductions
from pelton._array.creation import zeros_like
from pelton._array.dtypes import as_real, cast, finfo, float64, widened
from pelton._array.elementwise import clip, expm1, log, log1p, promoted
from pelton._array.incomplete_gamma import gamma_cdf
from pelton._array.manipulation import stack
from pelton._array.variates import standard_gamma
from pelton._core import Tensor, ops
from pelton.distributions import constraints
from pelton.distributions.distribution import Distribution, Parameter, Shape, behind, parameters, uniform
from pelton.errors import InvalidValueError
from pelton.special import digamma


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the beta function of the vectors along the last axis."""
    return reductions.sum(ops.lgamma(concentration), -1) - ops.lgamma(reductions.sum(concentration, -1))


def expected_logs(concentration: Tensor) -> Tensor:
    """The mean of the logarithm of each element of a Dirichlet variable."""
    return digamma(concentration) - digamma(reductions.sum(concentration, -1, keepdims=True))


def _inside(x: Tensor, drawn: Tensor) -> Tensor:
    """The value of `x`, with the gradient of `drawn`, which rounding has put on the edge of its support."""
    return x.detach() + (drawn - drawn.detach()) if drawn.requires_grad else x


class Exponential(Distribution):
    """The waiting time for an event that happens at `rate`."""

    has_rsample = True
    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        (self.rate,) = parameters(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.mean**2

    def _draw(self, shape: Shape) -> Tensor:
        return self._icdf(uniform(shape, self.rate))

    def _log_prob(self, value: Tensor) -> Tensor:
        return log(self.rate) - self.rate * value

    def _cdf(self, value: Tensor) -> Tensor:
        return -expm1(-self.rate * value)

    def _icdf(self, value: Tensor) -> Tensor:
        return -log1p(-value) / self.rate

    def _entropy(self) -> Tensor:
        return 1 - log(self.rate)


class Gamma(Distribution):
    """The density is in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    has_rsample = True
    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, concentration: Parameter, rate: Parameter, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = parameters(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return clip((self.concentration - 1) / self.rate, 0)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def _draw(self, shape: Shape) -> Tensor:
        drawn = standard_gamma(_core.broadcast_to(behind(self.concentration, self._verdict), shape)) / self.rate
        return _inside(clip(drawn, finfo(drawn.dtype).tiny), drawn)

    def _log_prob(self, value: Tensor) -> Tensor:
        alpha, rate = self.concentration, self.rate
        return ops.xlogy(alpha - 1, value) - rate * value + alpha * log(rate) - ops.lgamma(alpha)

    def _cdf(self, value: Tensor) -> Tensor:
        alpha, x = promoted(self.concentration, self.rate * value)
        # The logarithm of the density cancels at a large concentration, but other devices may lack float64.
        dtype = float64 if x.device.type == "cpu" else widened(x).dtype
        return cast(gamma_cdf(cast(alpha, dtype), cast(x, dtype)), x.dtype)

    def _entropy(self) -> Tensor:
        alpha = self.concentration
        return alpha - log(self.rate) + ops.lgamma(alpha) + (1 - alpha) * digamma(alpha)


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal variables."""

    def __init__(self, df: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(0.5 * df, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


class Dirichlet(Distribution):
    """Vectors of probabilities, whose density is in proportion to `prod(x ** (concentration - 1))`."""

    has_rsample = True
    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        (self.concentration,) = parameters(concentration)
        shape = self.concentration.shape
        if not shape:
            raise InvalidValueError("Dirichlet: concentration must have at least one dimension")
        super().__init__(shape[:-1], shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / reductions.sum(self.concentration, -1, keepdims=True)

    @property
    def mode(self) -> Tensor:
        excess = clip(self.concentration - 1, 0)
        # With all concentrations below 1, each corner is a mode, and the first stands for them.
        is_hollow = reductions.all(self.concentration < 1, -1, keepdims=True)
        excess = _core.where(is_hollow, _core.arange(excess.shape[-1]) == 0, excess)
        return excess / reductions.sum(excess, -1, keepdims=True)

    @property
    def variance(self) -> Tensor:
        total = reductions.sum(self.concentration, -1, keepdims=True)
        return self.mean * (total - self.concentration) / (total * (total + 1))

    def _draw(self, shape: Shape) -> Tensor:
        alpha = _core.broadcast_to(behind(self.concentration, self._verdict), shape)
        # These are the logarithms of gamma variables, which themselves underflow at small concentrations.
        logs = log(standard_gamma(alpha + 1)) + log(uniform(shape, alpha)) / alpha
        drawn, limits = ops.softmax(logs, -1, False), finfo(alpha.dtype)
        return _inside(clip(drawn, limits.tiny, 1 - limits.eps / 2), drawn)

    def _log_prob(self, value: Tensor) -> Tensor:
        return reductions.sum(ops.xlogy(self.concentration - 1, value), -1) - log_beta(self.concentration)

    def _entropy(self) -> Tensor:
        alpha = self.concentration
        return log_beta(alpha) - reductions.sum((alpha - 1) * expected_logs(alpha), -1)


class Beta(Distribution):
    """The density is in proportion to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    has_rsample = True
    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval

    def __init__(self, concentration1: Parameter, concentration0: Parameter, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = parameters(concentration1, concentration0)
        super().__init__(self.concentration1.shape, (), validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        pairs = stack([self.concentration1, self.concentration0], -1)
        return Dirichlet(behind(pairs, self._verdict), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def _draw(self, shape: Shape) -> Tensor:
        return self._dirichlet._draw((*shape, 2))[..., 0]

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(stack([as_real(value), 1.0 - value], -1))

    def _entropy(self) -> Tensor:
        return self._dirichlet.entropy()
