"""Each distribution's values and gradients, against PyTorch's."""

import importlib
from functools import partial

import numpy as np
import pytest
import torch

import pelton as pt
from distribution_cases import CASES, INPUTS, build
from pelton import distributions

# PyTorch cannot differentiate the incomplete gamma function, has NaN for the gradient of an infinity, and gives the
# unused half of a triangle a gradient.
NO_GRADIENT = {"cdf(value)": ("Gamma", "Chi2"), "stddev": "StudentT", "precision_matrix": "MultivariateNormal(s"}


def outcome(library, compute, with_gradients):
    """The result and the gradients of its finite part. None if the library has no such result."""
    tensors = {name: library.asarray(value, requires_grad=True) for name, value in INPUTS.items()}
    try:
        result = compute(tensors)
    except NotImplementedError:
        return None
    if not with_gradients:
        return [result.detach().numpy()]
    if not result.requires_grad:
        return [result.numpy()] + [np.zeros_like(value) for value in INPUTS.values()]
    weights = library.asarray(np.asarray(np.random.default_rng(0).normal(size=tuple(result.shape))))
    total = library.where(library.isfinite(result), result * weights, 0.0).sum()
    grads = library.autograd.grad(total, list(tensors.values()), materialize_grads=True)
    return [each.detach().numpy() for each in (result, *grads)]


def compare(compute, label, *, with_gradients=True):
    """`compute(library, module, tensors)` gives the same in both, wherever PyTorch has it."""
    expected = outcome(torch, partial(compute, torch, torch.distributions), with_gradients)
    if expected is not None:
        found = outcome(pt, partial(compute, pt, distributions), with_gradients)
        assert found is not None, label
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-7, err_msg=label, strict=True)


def reference(case):
    return build(torch.distributions, case, {name: torch.asarray(value) for name, value in INPUTS.items()})


@pytest.mark.parametrize("suffix", ["", "expanded"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, suffix):
    if suffix:
        case = f"{case}.expand({(2, *reference(case).batch_shape)})"
    torch.manual_seed(0)
    theirs = reference(case)
    ours = build(distributions, case, {name: pt.asarray(value) for name, value in INPUTS.items()})
    for name in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert list(ours.arg_constraints) == list(theirs.arg_constraints) or case.startswith("Chi2")
    assert (ours.support.event_dim, ours.support.is_discrete) == (theirs.support.event_dim, theirs.support.is_discrete)
    value, level = theirs.sample((4,)).numpy(), np.array([0.05, 0.5, 0.7])
    for shape in [(), (1,), (4, 2)]:
        drawn, wanted = ours.sample(shape).numpy(), theirs.sample(shape).numpy()
        assert (drawn.shape, drawn.dtype) == (wanted.shape, wanted.dtype)

    uses = ["mean", "mode", "variance", "stddev", "entropy()", "perplexity()", "log_prob(value)", "log_prob(value[0])"]
    uses += ["icdf(level)", "enumerate_support()", "enumerate_support(False)", *theirs.arg_constraints]
    uses += [] if "Mixture" in case and theirs.event_shape else ["cdf(value)"]
    for use in uses:

        def compute(library, module, tensors, use=use):
            arguments = {"value": library.asarray(value), "level": library.asarray(level)}
            return build(module, f"{case}.{use}", tensors | arguments)

        compare(compute, use, with_gradients=not suffix and not case.startswith(NO_GRADIENT.get(use, ())))


PAIRS = [
    *(f"{name}(x, s), {name}(p, t)" for name in ("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel")),
    *(f"{name}(s), {name}(t)" for name in ("HalfNormal", "Exponential", "Poisson", "Chi2")),
    *(f"{name}(s, t), {name}(p, 2.0)" for name in ("Gamma", "Beta")),
    *(f"{name}(p), {name}(logits=x)" for name in ("Bernoulli", "Geometric", "Categorical", "OneHotCategorical")),
    *(f"{name}(s, s + t), Normal(x, p)" for name in ("Beta", "Gamma", "Gumbel", "Laplace", "Uniform")),
    "Exponential(s), Normal(x, p)",
    "Normal(x, s), Laplace(p, t)",
    "Uniform(-p, p), Uniform(-t, s / 2)",
    "Binomial(5, p), Binomial(5, logits=x)",
    "Dirichlet(s), Dirichlet(p)",
    "MultivariateNormal(x, matrix), MultivariateNormal(s, scale_tril=factor)",
    "Independent(Normal(x, s), 1), Independent(Normal(p, t), 1)",
    ", ".join(f"TransformedDistribution(Normal({loc}, s), AffineTransform(t, 2))" for loc in "xp"),
]


@pytest.mark.parametrize("pair", PAIRS)
def test_divergences(pair):
    assert reference(f"kl_divergence({pair})") is not None
    compare(lambda _, module, tensors: build(module, f"kl_divergence({pair})", tensors), pair)


@pytest.mark.parametrize(
    "use",
    [
        "Categorical(logits=masked).entropy()",
        "Categorical(logits=masked).log_prob(Categorical(x[0] ** 2).enumerate_support())",
        "Categorical(edges).entropy()",
        "kl_divergence(Categorical(logits=masked), Categorical(p))",
        "kl_divergence(Categorical(p), Categorical(logits=masked))",
        "kl_divergence(Bernoulli(edges[:, None]).expand([3, 3]), Bernoulli(edges).expand([3, 3]))",
        "Bernoulli(edges).log_prob(edges.round())",
        "Bernoulli(edges).mode",
        "Multinomial(4, logits=masked).log_prob(edges * 2)",
        "Poisson(edges).log_prob(edges.round())",
        "NegativeBinomial(edges, 0.5).log_prob(edges.round())",
        "Geometric(edges[1:]).log_prob(edges[0])",
        "Gamma(s * 0 + 1, t).log_prob(edges)",
        "Beta(1.0, t).log_prob(edges)",
        "Dirichlet(p).mode",
        "Uniform(edges[0], edges[1], validate_args=False).log_prob(edges)",
    ],
)
def test_impossible_and_certain_outcomes(use):
    def compute(library, module, tensors):
        edges = library.asarray(np.array([0.0, 0.5, 1.0]))
        return build(module, use, tensors | {"edges": edges, "masked": library.log(edges)})

    compare(compute, use, with_gradients=False)


def test_each_class_is_where_pytorch_has_it():
    for name in set(distributions.__all__) - {"constraints", "transforms", "utils", "identity_transform"}:
        home = getattr(torch.distributions, name).__module__.replace("torch", "pelton")
        assert getattr(importlib.import_module(home), name) is getattr(distributions, name)
        assert importlib.import_module(home) is getattr(distributions, home.rpartition(".")[2])
