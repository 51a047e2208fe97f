"""One of each distribution, as an expression of the tensors below, for Pelton and for PyTorch."""

import numpy as np

_RNG = np.random.default_rng(0)
_FACTOR = np.tril(_RNG.uniform(0.5, 1.5, (2, 3, 3)))
INPUTS = {
    "x": _RNG.normal(size=(2, 3)),
    "s": _RNG.uniform(0.6, 3.0, 3),
    "t": _RNG.uniform(1.1, 3.0, (2, 1)),
    "p": _RNG.uniform(0.1, 0.9, (2, 3)),
    "factor": _FACTOR,
    "matrix": _FACTOR[0] @ _FACTOR[0].T,
}

CASES = [
    *(f"{name}(x, s)" for name in ("Normal", "Laplace", "Cauchy", "Gumbel")),
    *(f"{name}(s)" for name in ("HalfNormal", "Exponential", "Chi2", "Poisson")),
    *(f"{name}({given})" for name in ("Bernoulli", "Geometric", "Categorical") for given in ("p", "logits=x")),
    "Normal(0.5, s)",
    "LogNormal(x, s / 4)",
    "StudentT(s, x, t)",
    "Uniform(-s, t)",
    "Gamma(s, t)",
    "Beta(s, t)",
    "Dirichlet(s * t)",
    "Binomial(7, p)",
    "Binomial(4, logits=x)",
    "NegativeBinomial(s, p)",
    "NegativeBinomial(3, logits=x)",
    "OneHotCategorical(p)",
    "OneHotCategoricalStraightThrough(logits=x)",
    "Multinomial(5, p)",
    "Multinomial(3, logits=x)",
    "RelaxedBernoulli(t[0, 0], p)",
    "RelaxedOneHotCategorical(t[0, 0], logits=x)",
    "MultivariateNormal(x, matrix)",
    "MultivariateNormal(x, precision_matrix=matrix)",
    "MultivariateNormal(s, scale_tril=factor)",
    "Independent(Normal(x, s), 1)",
    "Independent(Bernoulli(p), 2)",
    "MixtureSameFamily(Categorical(p), Normal(x, s))",
    "MixtureSameFamily(Categorical(t[:, 0]), MultivariateNormal(x, matrix))",
    "TransformedDistribution(Normal(x, s / 3), [TanhTransform(), AffineTransform(t, -2.0)])",
    "TransformedDistribution(Normal(0.0, s), [AffineTransform(t, s, event_dim=1), SoftplusTransform()])",
    "TransformedDistribution(Exponential(s), ComposeTransform([PowerTransform(t), ExpTransform().inv]))",
    "TransformedDistribution(Uniform(p * 0, 1.0), [SigmoidTransform().inv, AffineTransform(x, s)])",
    "TransformedDistribution(Normal(x, s), [IndependentTransform(ExpTransform(), 1), ReshapeTransform((2, 3), (6,))])",
]


def build(module, case, tensors):
    return eval(case, {**vars(module), **tensors})
