"""Outcomes of trials that succeed or fail, and counts of events."""

# ruff: noqa: RUF012 (the base class declares `arg_constraints` read-only)

import math

from pelton import _core
from pelton._array import reductions
from pelton._array.creation import arange, zeros_like
from pelton._array.dtypes import cast, widened
from pelton._array.elementwise import clip, exp, floor, log, log1p, minimum
from pelton._array.variates import binomial, poisson, standard_gamma
from pelton._core import Tensor, ops
from pelton.distributions import constraints
from pelton.distributions.distribution import Distribution, Parameter, Shape, behind, parameters, uniform
from pelton.distributions.utils import lazy_property, logits_to_probs, probs_to_logits
from pelton.errors import InvalidValueError, UnsupportedError


class Odds(Distribution):
    """A distribution that is given either `probs` or `logits`, and works out the other on demand."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    _is_binary = True
    _samples_by_rsample = False

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        (given,) = parameters(self._choose(probs, logits))
        setattr(self, self._given, given)
        super().__init__(given.shape, (), validate_args)

    def _choose(self, probs: Parameter | None, logits: Parameter | None) -> Parameter:
        given = [each for each in (probs, logits) if each is not None]
        if len(given) != 1:
            raise InvalidValueError(f"{type(self).__name__}: give either probs or logits, and not both")
        self._given = "logits" if probs is None else "probs"
        return given[0]

    @lazy_property
    def probs(self) -> Tensor:
        """The probabilities."""
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        """The log-odds of success, or the logarithms of the probabilities of classes."""
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def _param(self) -> Tensor:
        given: Tensor = getattr(self, self._given)
        return given

    @property
    def param_shape(self) -> Shape:
        """The shape of `probs` and `logits`."""
        return self._param.shape

    def _log_chance(self, successes: Tensor, failures: Tensor) -> Tensor:
        """Of one sequence with so many of each outcome. What does not occur may be impossible."""
        pairs = (successes, self.logits), (failures, -self.logits)
        a, b = (n * ops.log_sigmoid(_core.where((n == 0) & (x == -math.inf), 0.0, x)) for n, x in pairs)
        return a + b


class Bernoulli(Odds):
    """1 with probability `probs`, and otherwise 0."""

    has_enumerate_support = True
    support = constraints.boolean

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return _core.where(self.probs == 0.5, math.nan, cast(self.probs > 0.5, self.probs.dtype))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _draw(self, shape: Shape) -> Tensor:
        probs = widened(self.probs)
        return cast(_core.uniform(shape, probs.dtype, probs.device) < probs, self.probs.dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(value, 1 - value)

    def _entropy(self) -> Tensor:
        return -self._log_prob(self.probs)

    def _values(self) -> Tensor:
        return arange(2, dtype=self._param.dtype, device=self._param.device)


class Geometric(Odds):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._verdict = self._judge("probs", self.probs, constraints.positive, self._verdict)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def _draw(self, shape: Shape) -> Tensor:
        return floor(log(uniform(shape, self.probs)) / log1p(-self.probs))

    def _log_prob(self, value: Tensor) -> Tensor:
        return ops.xlog1py(value, -self.probs) + log(self.probs)

    def _entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs) / self.probs


class _Counted(Odds):
    def __init__(
        self,
        total_count: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        count, given = parameters(total_count, self._choose(probs, logits))
        self.total_count = cast(count, given.dtype)
        super().__init__(**{self._given: given}, validate_args=validate_args)


class Binomial(_Counted):
    """The number of successes in `total_count` trials."""

    has_enumerate_support = True
    arg_constraints = {"total_count": constraints.nonnegative_integer, **Odds.arg_constraints}

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._common_count = None if isinstance(total_count, Tensor) else total_count
        super().__init__(total_count, probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return minimum(floor((self.total_count + 1) * self.probs), self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def _draw(self, shape: Shape) -> Tensor:
        return binomial(_core.broadcast_to(behind(self.total_count, self._verdict), shape), self.probs)

    def _log_prob(self, value: Tensor) -> Tensor:
        n = self.total_count
        k = cast(value, _core.promote(value.dtype, n.dtype))
        return ops.lgamma(n + 1) - ops.lgamma(k + 1) - ops.lgamma(n - k + 1) + self._log_chance(k, n - k)

    def _entropy(self) -> Tensor:
        logs = self._log_prob(self.enumerate_support(False))
        return -reductions.sum(exp(logs) * _core.where(logs == -math.inf, 0.0, logs), 0)

    def _values(self) -> Tensor:
        count = self._common_count
        if count is None:
            count = reductions.max(self.total_count).item()
            if reductions.min(self.total_count).item() != count:
                raise UnsupportedError("Binomial: entropy and enumerate_support need one total_count for the batch")
        return arange(int(count) + 1, dtype=self._param.dtype, device=self._param.device)


class NegativeBinomial(_Counted):
    """The number of successes before `total_count` failures."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return self.total_count * exp(self.logits)

    @property
    def mode(self) -> Tensor:
        return clip(floor((self.total_count - 1) * exp(self.logits)), 0)

    @property
    def variance(self) -> Tensor:
        return self.mean / ops.sigmoid(-self.logits)

    def _draw(self, shape: Shape) -> Tensor:
        count = _core.broadcast_to(behind(self.total_count, self._verdict), shape)
        return poisson(standard_gamma(count) * exp(self.logits))

    def _log_prob(self, value: Tensor) -> Tensor:
        n = self.total_count
        k = cast(value, _core.promote(value.dtype, n.dtype))
        # With no failure to wait for, there is one way to have no success.
        held = _core.where(n + k == 0, 1.0, n)
        return ops.lgamma(held + k) - ops.lgamma(k + 1) - ops.lgamma(held) + self._log_chance(k, n)


class Poisson(Distribution):
    """The number of events in a unit of time, when they happen at `rate`."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    _samples_by_rsample = False

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        (self.rate,) = parameters(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return floor(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate

    def _draw(self, shape: Shape) -> Tensor:
        return poisson(_core.broadcast_to(behind(self.rate, self._verdict), shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        k = cast(value, _core.promote(value.dtype, self.rate.dtype))
        return ops.xlogy(k, self.rate) - self.rate - ops.lgamma(k + 1)
