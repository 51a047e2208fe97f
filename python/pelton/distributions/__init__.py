"""Probability distributions, with the names, arguments and results of `torch.distributions`."""

import sys
from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.distributions import (
    _classes,
    _combined,
    _gamma,
    _location_scale,
    _multivariate,
    _relaxed,
    _transformed,
    _trials,
    constraints,
    transforms,
    utils,
)
from pelton.distributions._classes import Categorical, Multinomial, OneHotCategorical, OneHotCategoricalStraightThrough
from pelton.distributions._combined import Independent, MixtureSameFamily
from pelton.distributions._gamma import Beta, Chi2, Dirichlet, Exponential, Gamma
from pelton.distributions._location_scale import Cauchy, Gumbel, HalfNormal, Laplace, Normal, StudentT, Uniform
from pelton.distributions._multivariate import MultivariateNormal
from pelton.distributions._relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from pelton.distributions._transformed import LogNormal, TransformedDistribution
from pelton.distributions._trials import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from pelton.distributions.distribution import Distribution
from pelton.distributions.kl import kl_divergence, register_kl
from pelton.distributions.transforms import *  # noqa: F403

__all__ = [
    "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2", "Dirichlet", "Distribution", "Exponential",
    "Gamma", "Geometric", "Gumbel", "HalfNormal", "Independent", "Laplace", "LogNormal", "MixtureSameFamily",
    "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "OneHotCategoricalStraightThrough", "Poisson", "RelaxedBernoulli", "RelaxedOneHotCategorical", "StudentT",
    "TransformedDistribution", "Uniform", "constraints", "kl_divergence", "register_kl", "transforms", "utils",
]  # fmt: skip
__all__ += transforms.__all__

# PyTorch has a module for each distribution. Here each of those names is an alias of a family's module.
_ALIASES = {
    _classes: "categorical multinomial one_hot_categorical",
    _combined: "independent mixture_same_family",
    _gamma: "beta chi2 dirichlet exponential gamma",
    _location_scale: "cauchy gumbel half_normal laplace normal studentT uniform",
    _multivariate: "multivariate_normal",
    _relaxed: "relaxed_bernoulli relaxed_categorical",
    _transformed: "log_normal transformed_distribution",
    _trials: "bernoulli binomial geometric negative_binomial poisson",
}
for _family, _names in _ALIASES.items():
    for _name in _names.split():
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _family

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.distributions")
