"""Draws, validation and compiled use. tests/interop compares the formulas with PyTorch's."""

import copy
import math
import pickle

import numpy as np
import pytest
from scipy import stats

import pelton as pt
from distribution_cases import CASES, INPUTS, build
from pelton import distributions as D

COUNT = 20_000
WEIGHTS = np.array([0.2, 0.0, 0.5, 0.3])
COVARIANCE = np.array([[2.0, -0.6], [-0.6, 1.0]])
NAMES = {"w": WEIGHTS, "c": COVARIANCE, "zero": np.zeros(2)}


def made(case, inputs=NAMES):
    return build(D, case, {name: pt.asarray(value, pt.float32) for name, value in inputs.items()})


@pytest.fixture(autouse=True)
def _seed():
    pt.manual_seed(0)


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        ("Normal(1.0, 2.0).sample(n)", stats.norm(1, 2)),
        ("LogNormal(1.0, 0.5).sample(n)", stats.lognorm(0.5, scale=math.e)),
        ("HalfNormal(2.0).sample(n)", stats.halfnorm(scale=2)),
        ("Uniform(1.0, 3.0).sample(n)", stats.uniform(1, 2)),
        ("Laplace(1.0, 2.0).sample(n)", stats.laplace(1, 2)),
        ("Cauchy(1.0, 2.0).sample(n)", stats.cauchy(1, 2)),
        ("Gumbel(1.0, 2.0).sample(n)", stats.gumbel_r(1, 2)),
        ("StudentT(3.0, 1.0, 2.0).sample(n)", stats.t(3, 1, 2)),
        ("Exponential(2.0).sample(n)", stats.expon(scale=0.5)),
        ("Gamma(0.7, 2.0).sample(n)", stats.gamma(0.7, scale=0.5)),
        ("Chi2(5).sample(n)", stats.chi2(5)),
        ("Beta(0.5, 2.0).sample(n)", stats.beta(0.5, 2)),
        ("Dirichlet(w + 1).sample(n)[:, 2]", stats.beta(1.5, 3.5)),
        ("RelaxedBernoulli(2.0, logits=1.0).sample(n) ** -1 - 1", stats.fisk(2, scale=math.exp(-0.5))),
        ("RelaxedOneHotCategorical(2.0, w[2:]).sample(n)[:, 0] ** -1 - 1", stats.fisk(2, scale=math.sqrt(0.6))),
        ("MultivariateNormal(zero + 1, c).sample(n).sum(-1)", stats.norm(2, math.sqrt(COVARIANCE.sum()))),
        (
            "MixtureSameFamily(Categorical(w), Normal(w * 20, 1.0)).sample(n)",
            stats.Mixture([stats.Normal(mu=20 * w, sigma=1) for w in WEIGHTS], weights=WEIGHTS),
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_continuous_draws(case, reference):
    assert stats.kstest(made(case.replace("(n)", f"([{COUNT}])")).numpy(), reference.cdf).pvalue > 1e-3


CLASSES = stats.rv_discrete(values=(range(4), WEIGHTS))


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        ("Bernoulli(0.3).sample(n)", stats.bernoulli(0.3)),
        ("Binomial(6, 0.6).sample(n)", stats.binom(6, 0.6)),
        ("Geometric(0.3).sample(n)", stats.geom(0.3, loc=-1)),
        ("NegativeBinomial(2.5, 0.6).sample(n)", stats.nbinom(2.5, 0.4)),
        ("Poisson(2.5).sample(n)", stats.poisson(2.5)),
        ("Categorical(w).sample(n)", CLASSES),
        ("Categorical(w * 3).expand(n).sample()", CLASSES),
        ("Categorical(logits=w.log()).expand([2]).sample(n)[:, 1]", CLASSES),
        ("OneHotCategorical(w).sample(n).argmax(-1)", CLASSES),
        ("Multinomial(6, w).sample(n)[:, 3]", stats.binom(6, 0.3)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_discrete_draws(case, reference):
    found = np.bincount(np.minimum(made(case.replace("(n)", f"([{COUNT}])")).numpy(), 6).astype(int), minlength=7)
    expected = np.append(reference.pmf(range(6)), reference.sf(5)) * COUNT
    is_possible = expected > 1e-6
    assert not found[~is_possible].any()
    assert stats.chisquare(found[is_possible], expected[is_possible]).pvalue > 1e-3


@pytest.mark.parametrize(
    "case",
    [
        "Normal(a, a)",
        "Gamma(a, a * a)",
        "Beta(a, 2.0)",
        "Beta(a / 5, 0.5)",
        "Chi2(a)",
        "Exponential(a)",
        "Gumbel(a, a)",
    ],
)
def test_the_gradient_of_draws_averages_to_that_of_the_mean(case):
    a = pt.full(COUNT, 1.5, requires_grad=True)
    found, expected = (
        pt.autograd.grad(build(D, f"{case}.{use}", {"a": a}).sum(), a)[0] for use in ("rsample()", "mean")
    )
    assert stats.ttest_1samp(found.numpy(), expected[0].item()).pvalue > 1e-3
    assert not build(D, case, {"a": a}).sample().requires_grad


def test_small_concentrations_give_corners_with_a_finite_density():
    dirichlet = D.Dirichlet(pt.full(3, 1e-4))
    drawn = dirichlet.sample([100])
    assert (pt.max(drawn, -1) > 0.99).sum().item() > 95 and pt.isfinite(dirichlet.log_prob(drawn)).all()


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_function_gives_the_same(case):
    def use(tensors):
        distribution = build(D, case, tensors)
        drawn = distribution.rsample() if distribution.has_rsample else distribution.sample()
        return distribution.log_prob(drawn).sum() + (drawn * drawn).sum()

    both, results = pt.value_and_grad(use), []
    for function in (both, pt.jit(both)):
        pt.manual_seed(0)
        value, grads = function({name: pt.asarray(value) for name, value in INPUTS.items()})
        results.append(np.concatenate([each.numpy().ravel() for each in (value, *grads.values())]))
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-9, equal_nan=False)


def test_a_policy_is_traced_once_for_all_batch_sizes():
    @pt.jit(dynamic={"x": {0: "batch"}})
    def act(x):
        choice, normal = D.Categorical(logits=x), D.Independent(D.Normal(x, 1.0), 1)
        divergence = D.kl_divergence(normal, D.Independent(D.Normal(0.0, x * x + 1), 1))
        return choice.log_prob(choice.sample()) + choice.entropy() + normal.log_prob(normal.rsample()) + divergence

    assert [act(pt.randn(size, 3)).shape for size in (4, 9, 2)] == [(4,), (9,), (2,)] and act.traces == 1


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "compiled"])
def test_a_distribution_follows_its_parameters_as_they_are_trained(wrap):
    loc = pt.zeros(2, requires_grad=True)
    normal, optimizer = D.Normal(loc, 1.0), pt.optim.SGD([loc], lr=0.5)
    prior = D.Categorical(logits=pt.zeros(2))

    @wrap
    def step():
        optimizer.zero_grad()
        (-normal.log_prob(pt.asarray(8.0)).sum() - prior.entropy()).backward()
        optimizer.step()

    for _ in range(3):
        step()
    np.testing.assert_allclose(normal.mean.detach().numpy(), 7, rtol=1e-6)
    np.testing.assert_allclose(prior.probs.numpy(), 0.5)


LATE = [
    ("Normal(0.0, -w).sample()", "Normal: scale must satisfy the constraint greater_than"),
    ("Normal(w / w, -w).entropy()", "Normal: loc"),
    ("Normal(0.0, 1.0).log_prob(w / w)", "Normal: a value"),
    ("kl_divergence(Normal(0.0, 1.0), Normal(0.0, w))", "scale"),
    ("LogNormal(0.0, w).rsample()", "scale"),
    ("LogNormal(0.0, 1.0).log_prob(-w)", "LogNormal: a value"),
    ("Uniform(w, 0.1).sample()", "low"),
    ("Gamma(-w, 1.0).sample()", "concentration"),
    ("Beta(-w, 1.0).sample()", "concentration1"),
    ("Poisson(-w).sample()", "rate"),
    ("Geometric(w).sample()", "probs"),
    ("Binomial(2.5, w).sample()", "total_count"),
    ("Bernoulli(w).log_prob(w)", "boolean"),
    ("Categorical(w - 0.1).sample([5])", "simplex"),
    ("Categorical(w).log_prob(w * 0 + 4)", "integer_interval"),
    ("Categorical(logits=w / w, validate_args=False).sample()", "NaN"),
    ("MultivariateNormal(zero, c - 1).sample()", "positive_definite"),
    ("MultivariateNormal(zero, c - 1, validate_args=False).sample()", "positive definite"),
    ("MultivariateNormal(zero, scale_tril=c).entropy()", "lower_cholesky"),
    ("kl_divergence(Binomial(2, w), Binomial(3, w))", "more trials"),
]


@pytest.mark.parametrize(("case", "message"), LATE)
def test_a_value_out_of_range_gives_one_late_error(case, message):
    tensors = {name: pt.asarray(value) for name, value in NAMES.items()}
    for function in (build, pt.jit(build)):
        with pytest.raises(ValueError, match=message):
            function(D, case, tensors).tolist()
        pt.sync()


def test_validation_can_be_turned_off():
    assert D.Exponential(1.0, validate_args=False).log_prob(pt.asarray(-2.0)).item() == 2
    D.Distribution.set_default_validate_args(False)
    try:
        assert D.Exponential(-1.0).entropy().isnan().item()
    finally:
        D.Distribution.set_default_validate_args(True)


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("Normal(w, zero)", ValueError, "broadcast"),
        ("Normal([0.0], 1.0)", ValueError, "not list"),
        ("Normal(0.0, 1.0).log_prob(1.0)", ValueError, "must be a tensor"),
        ("Normal(w, 1.0).expand([3])", ValueError, r"\(4,\)"),
        ("Categorical(w, w)", ValueError, "either probs or logits"),
        ("Categorical(w[0])", ValueError, "axis of classes"),
        ("Dirichlet(w + 1).log_prob(zero)", ValueError, "event"),
        ("MultivariateNormal(w, c)", ValueError, r"\(4,\) and \(2, 2\)"),
        ("Independent(Normal(w, 1.0), 2)", ValueError, "2 axes"),
        ("MixtureSameFamily(Categorical(w), Normal(zero, 1.0))", ValueError, "do not suit"),
        ("Poisson(w).rsample()", NotImplementedError, "Poisson has no rsample"),
        ("Binomial(w * 10 // 1, 0.5).entropy()", NotImplementedError, "one total_count"),
        ("kl_divergence(Normal(w, 1.0), Poisson(w))", NotImplementedError, "Normal and Poisson"),
        ("constraints.corr_cholesky", NotImplementedError, "PyTorch feature"),
    ],
)
def test_errors(case, kind, message):
    with pytest.raises(kind, match=message) as caught:
        made(case)
    assert isinstance(caught.value, pt.Error)


class Doubling(D.Transform):
    domain = codomain = D.constraints.real

    def _call(self, x):
        return 2 * x

    def _inverse(self, y):
        return y / 2

    def log_abs_det_jacobian(self, x, y):
        return pt.full_like(x, math.log(2))


class Squashed(D.TransformedDistribution):
    def __init__(self, loc):
        super().__init__(D.Normal(loc, 1.0), [Doubling(cache_size=1), D.TanhTransform(cache_size=1)])


def test_a_cache_inverts_what_has_rounded_to_one():
    def act(loc):
        policy = Squashed(loc)
        action = policy.rsample()
        return action, policy.log_prob(action)

    for function in (act, pt.jit(act)):
        action, log_prob = function(pt.full(5, 30.0))
        assert action.tolist() == [1] * 5 and pt.isfinite(log_prob).all()
    with pytest.raises(NotImplementedError, match="must define expand"):
        Squashed(0.0).expand([2])


def test_a_subclass_written_as_for_pytorch():
    class Point(D.Distribution):
        def __init__(self, where):
            self.where = where
            super().__init__(where.shape)

        @property
        def arg_constraints(self):
            return {"where": D.constraints.positive}

        @D.constraints.dependent_property(is_discrete=True)
        def support(self):
            return D.constraints.interval(self.where, self.where)

        def rsample(self, sample_shape=()):
            return pt.broadcast_to(self.where, self._extended_shape(sample_shape)) + 0

    point = Point(pt.ones(2, requires_grad=True))
    assert point.sample([1]).tolist() == [[1, 1]] and not point.sample().requires_grad
    assert Point.support.is_discrete and point.support.check(pt.asarray([1.0, 2.0])).tolist() == [True, False]
    with pytest.raises(ValueError, match="Point: where"):
        Point(pt.zeros(2))
        pt.sync()


def test_the_formula_for_the_nearest_classes_wins():
    class Standard(D.Normal):
        pass

    D.register_kl(Standard, D.Normal)(lambda p, q: pt.asarray(7.0))
    assert D.kl_divergence(Standard(0, 1), Standard(0, 1)).item() == 7
    assert D.kl_divergence(D.Normal(0, 1), Standard(0, 1)).item() == 0


def test_copies_and_text():
    normal = D.LogNormal(pt.asarray([1.0, 2.0]), 0.5)
    for other in (copy.deepcopy(normal), pickle.loads(pickle.dumps(normal))):
        assert other.mean.tolist() == normal.mean.tolist()
    assert repr(D.Normal(0.0, 2.0)) == "Normal(loc: 0.0, scale: 2.0)"


def test_a_compiled_function_sees_a_distributions_new_parameter():
    normal = pt.distributions.Normal(pt.zeros(()), pt.ones(()))
    mean = pt.jit(lambda: normal.mean + 1)
    assert mean().item() == 1
    normal.loc = pt.full((), 2.0)
    assert mean().item() == 3
