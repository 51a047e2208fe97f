"""Kullback-Leibler divergences in closed form."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pelton import _core
from pelton._array import reductions
from pelton._array.elementwise import erf, exp, log, log1p
from pelton._core import Tensor, ops
from pelton.distributions._classes import Categorical, Classes, OneHotCategorical
from pelton.distributions._combined import Independent
from pelton.distributions._gamma import Beta, Dirichlet, Exponential, Gamma, expected_logs, log_beta
from pelton.distributions._location_scale import EULER, Cauchy, Gumbel, HalfNormal, Laplace, Normal, Uniform
from pelton.distributions._multivariate import MultivariateNormal
from pelton.distributions._transformed import TransformedDistribution
from pelton.distributions._trials import Bernoulli, Binomial, Geometric, Odds, Poisson
from pelton.distributions.distribution import Distribution, behind
from pelton.distributions.utils import _sum_rightmost
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.special import digamma

__all__ = ["kl_divergence", "register_kl"]

_Formula: TypeAlias = Callable[[Any, Any], Tensor]
_Registered = TypeVar("_Registered", bound=_Formula)

_FORMULAS: dict[tuple[type, type], _Formula] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[_Registered], _Registered]:
    """A decorator that makes a function of `(p, q)` the divergence for these classes and their subclasses."""
    if not all(isinstance(each, type) and issubclass(each, Distribution) for each in (type_p, type_q)):
        raise DTypeError(f"register_kl: needs two subclasses of Distribution, not {type_p!r} and {type_q!r}")

    def register(formula: _Registered) -> _Registered:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` for `x` from `p`, by the formula for the nearest classes."""
    for type_p in type(p).__mro__:
        for type_q in type(q).__mro__:
            if formula := _FORMULAS.get((type_p, type_q)):
                return behind(behind(formula(p, q), p._verdict), q._verdict)
    raise _no_formula(p, q, "add one with register_kl")


def _no_formula(p: object, q: object, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"kl_divergence: there is no formula for {type(p).__name__} and {type(q).__name__}; {reason}"
    )


def _check_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise InvalidValueError(f"kl_divergence: the events have different shapes, {p.event_shape} and {q.event_shape}")


def _weighted(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """The term of one outcome, which has the probabilities `p` and `q`."""
    is_void, is_impossible = p == 0, q == 0
    term = p * _core.where(is_void | is_impossible, 0.0, log_ratio)
    return _core.where(is_impossible & ~is_void, math.inf, term)


def _of_one_trial(p: Odds, q: Odds) -> Tensor:
    (p_yes, p_no), (q_yes, q_no) = ((ops.log_sigmoid(x), ops.log_sigmoid(-x)) for x in (p.logits, q.logits))
    # Logits that are given say more than the probabilities, which round to 0 and 1.
    yes, no = (q.probs, 1 - q.probs) if q._given == "probs" else (q_yes > -math.inf, q_no > -math.inf)
    return _weighted(p.probs, yes, p_yes - q_yes) + _weighted(1 - p.probs, no, p_no - q_no)


register_kl(Bernoulli, Bernoulli)(_of_one_trial)


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _of_one_trial(p, q) / p.probs


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    divergence = _core.where(p.total_count > q.total_count, math.inf, p.total_count * _of_one_trial(p, q))
    problem = "kl_divergence: there is no formula for two Binomials of which the second has more trials"
    return _core.require(divergence, ~(p.total_count < q.total_count), problem)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return ops.xlogy(p.rate, p.rate) - ops.xlogy(p.rate, q.rate) + q.rate - p.rate


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _categorical(p: Classes, q: Classes) -> Tensor:
    is_possible = q.probs if q._given == "probs" else q.logits > -math.inf
    return reductions.sum(_weighted(p.probs, is_possible, p.logits - q.logits), -1)


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return 0.5 * (ratio**2 + q._standardized(p.loc) ** 2 - 1) - log(ratio)


@register_kl(HalfNormal, HalfNormal)
def _half_normal(p: HalfNormal, q: HalfNormal) -> Tensor:
    return _normal(p.base_dist, q.base_dist)


@register_kl(Beta, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Laplace, Normal)
@register_kl(Uniform, Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    return p.variance / (2 * q.variance) - q._log_prob(p.mean) - p.entropy()


@register_kl(Normal, Laplace)
def _normal_laplace(p: Normal, q: Laplace) -> Tensor:
    z = p._standardized(q.loc)
    distance = p.scale * (math.sqrt(2 / math.pi) * exp(-0.5 * z**2) + z * erf(z / math.sqrt(2)))
    return distance / q.scale + log(2 * q.scale) - p.entropy()


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, z = p.scale / q.scale, abs(p._standardized(q.loc))
    return ratio * (z + exp(-z)) - log(ratio) - 1


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return log1p(((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale))


@register_kl(Gumbel, Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, z = p.scale / q.scale, q._standardized(p.loc)
    return z + EULER * (ratio - 1) + exp(ops.lgamma(1 + ratio) - z) - log(ratio) - 1


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return _core.where((p.low < q.low) | (p.high > q.high), math.inf, q.entropy() - p.entropy())


@register_kl(Exponential, Exponential)
def _exponential(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - log(ratio) - 1


@register_kl(Gamma, Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * digamma(a) - ops.lgamma(a) + ops.lgamma(b) - b * log(ratio) + a * (ratio - 1)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    _check_events(p, q)
    a, b = p.concentration, q.concentration
    return log_beta(b) - log_beta(a) + reductions.sum((a - b) * expected_logs(a), -1)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    _check_events(p, q)
    return 0.5 * q._whitened_square(p._factor) - q._log_prob(p.loc) - p.entropy()


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _no_formula(p, q, "they take different numbers of axes")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _no_formula(p, q, "their transforms or their events differ")
    return kl_divergence(p.base_dist, q.base_dist)
