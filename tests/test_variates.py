"""The Poisson, binomial and gamma samplers, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import special, stats

import pelton as pt
from pelton._array.incomplete_gamma import gamma_cdf
from pelton._array.variates import binomial, poisson, standard_gamma

COUNT = 40_000


def seeded():
    return pt.Generator().manual_seed(0)


def assert_follows(drawn, reference):
    """A chi-squared test on up to 40 bins of about equal mass."""
    edges = np.unique(reference.ppf(np.linspace(0, 1, 41)[1:-1]))
    edges = edges[reference.sf(edges) > 0]
    expected = np.diff([0, *reference.cdf(edges), 1]) * drawn.size
    found = np.bincount(np.searchsorted(edges, drawn), minlength=len(expected))
    assert stats.chisquare(found, expected).pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.99, 1.0, 3.7, 40.0, 1e4, 3e6])
def test_poisson(rate):
    assert_follows(poisson(pt.full(COUNT, rate), seeded()).numpy(), stats.poisson(rate))


@pytest.mark.parametrize(("n", "p"), [(1, 0.5), (1, 0.1), (2, 0.4), (7, 0.9), (100, 0.5), (10**7, 1e-7), (10**6, 0.3)])
def test_binomial(n, p):
    assert_follows(binomial(pt.full(COUNT, n), p, seeded()).numpy(), stats.binom(n, p))


@pytest.mark.parametrize("concentration", [0.1, 0.9, 1.0, 2.5, 100.0, 1e7])
def test_gamma(concentration):
    assert_follows(standard_gamma(pt.full(COUNT, concentration), seeded()).numpy(), stats.gamma(concentration))


@pytest.mark.parametrize(("dtype", "tolerance"), [(pt.float32, 1e-4), (pt.float64, 1e-6)])
def test_a_gamma_draw_moves_with_its_quantile(dtype, tolerance):
    a = np.repeat([0.125, 0.5, 1.0, 3.0, 40.0, 2000.0], 300)
    concentration = pt.asarray(a, dtype, requires_grad=True)
    drawn = standard_gamma(concentration, seeded())
    drawn.sum().backward()
    level, step = special.gammainc(a, drawn.numpy()), 1e-5 * a
    expected = (special.gammaincinv(a + step, level) - special.gammaincinv(a - step, level)) / (2 * step)
    np.testing.assert_allclose(concentration.grad.numpy(), expected, rtol=tolerance)


def test_the_distribution_function_of_gamma():
    a = np.array([1e-3, 0.1, 0.5, 1.0, 2.0, 7.5, 300.0])[:, None]
    x = np.concatenate([special.gammaincinv(a, [1e-9, 0.01, 0.3, 0.5, 0.7, 0.999]), a * [0, 1, np.inf], a + 1], 1)
    x[x < 1e-300] = 0
    np.testing.assert_allclose(gamma_cdf(pt.asarray(a), pt.asarray(x)).numpy(), special.gammainc(a, x), rtol=1e-10)


def test_certain_outcomes_and_extremes():
    assert poisson(pt.zeros(50)).tolist() == [0] * 50
    assert binomial([[0.0], [5.0]], [0.0, 1.0]).tolist() == [[0, 0], [0, 5]]
    assert poisson(pt.zeros((0, 3))).shape == (0, 3)
    assert standard_gamma(pt.asarray([0.0, 1e-20])).tolist() == [pt.finfo(pt.float32).tiny] * 2
    huge = pt.full(100, 1e37)
    for drawn in (poisson(huge), standard_gamma(huge), 2 * binomial(huge, 0.5)):
        np.testing.assert_allclose(drawn.numpy(), 1e37, rtol=1e-6)


SAMPLERS = [poisson, standard_gamma, lambda x, generator=None: binomial(x, 0.3, generator)]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_compiled_call_draws_what_an_eager_one_does(sampler):
    generator, x = seeded(), pt.arange(1.0, 61.0).reshape(20, 3)
    compiled = pt.jit(lambda x: sampler(x, generator), dynamic={"x": {0: "rows"}})
    state, found = pt.get_rng_state(), [compiled(x).tolist(), compiled(x[:7]).tolist()]
    generator.manual_seed(0)
    assert found == [sampler(x, generator).tolist(), sampler(x[:7], generator).tolist()]
    assert compiled.traces == 1 and pt.get_rng_state().tolist() == state.tolist()
    assert sampler(x.astype(pt.bfloat16)).dtype is pt.bfloat16


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_bad_parameter_is_a_late_error(sampler, bad):
    drawn = sampler(pt.asarray([1.0, bad]))
    with pytest.raises(ValueError, match=r"not negative|whole counts"):
        drawn.tolist()
