"""Special functions against SciPy. tests/interop/test_special_gradients.py compares their gradients with PyTorch's."""

import numpy as np
import pytest
from scipy import special as ref

import pelton as pt
from pelton import special

RNG = np.random.default_rng(0)
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 8.0, np.inf, -np.inf, np.nan]


def between(low, high):
    return RNG.uniform(low, high, 1000)


def decades(low, high):
    return 10 ** between(low, high)


def signed(*parts):
    return [*parts, *(-part for part in parts)]


POSITIVE = [between(0, 10), decades(-30, 30), 1 + decades(-6, -1), 2 - decades(-6, -1)]
PROBABILITIES = [between(0, 1), decades(-37, 0), 1 - decades(-7, 0), 0.5 + decades(-7, -1)]
REALS = signed(between(0, 4), between(0, 30), decades(-30, 15))
CASES = {
    "gammaln": POSITIVE,
    "digamma": POSITIVE,
    "erfc": REALS,
    "erfcx": REALS,
    "erfinv": signed(*PROBABILITIES),
    "ndtr": REALS,
    "ndtri": PROBABILITIES,
    "log_ndtr": REALS,
    "i0": [*REALS, between(85, 95)],
    "i0e": REALS,
    "i1": [*REALS, between(85, 95)],
    "i1e": REALS,
    "logit": PROBABILITIES,
    "entr": POSITIVE,
    "exp2": REALS,
}


def check(function, reference, x, dtype, *, scale=0.0):
    """Within 8 ULPs in float32 and 1e-12 in float64, of the result or of `scale`, whichever is larger."""
    x, limits = np.asarray(x, dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64)).astype(dtype)
    found, tolerance = function(pt.asarray(x)).numpy(), 8 * limits.eps if dtype == "float32" else 1e-12
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=max(limits.tiny, tolerance * scale))


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype):
    x = np.concatenate(CASES[name])
    x = x[(abs(x) < 709) | (abs(x) > 714)]  # In between, SciPy's i0 and i1 overflow too early.
    # SciPy's own gammaln is accurate only in absolute terms next to its zeros.
    check(getattr(special, name), getattr(ref, name), x, dtype, scale=1e-3 * (name == "gammaln" and dtype == "float64"))


@pytest.mark.parametrize("name", CASES)
def test_poles_and_limits(name, dtype):
    # Where SciPy gives no limit, or a limit that C's and PyTorch's functions do not.
    at_infinity = {"gammaln": np.abs, "i0": np.abs, "i1": np.positive}.get(name, getattr(ref, name))
    check(getattr(special, name), lambda x: np.where(np.isinf(x), at_infinity(x), getattr(ref, name)(x)), EDGES, dtype)


@pytest.mark.parametrize("name", ["gammaln", "digamma"])
def test_negative_arguments(name, dtype):
    """Next to a zero, two terms of the size of `scale` cancel."""
    x = np.concatenate([between(-30, 0), -decades(-30, 0), -3 + decades(-6, -1), -decades(2, 6)])

    def digamma(x):
        """SciPy's own reflection loses digits next to a pole."""
        offset = x - np.round(x)
        return np.where(offset == 0, np.nan, ref.digamma(1 - x) - np.pi / np.tan(np.pi * offset))

    check(getattr(special, name), digamma if name == "digamma" else ref.gammaln, x, dtype, scale=4.0)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_polygamma(order, dtype):
    x = np.concatenate([between(0.01, 10), decades(-3, 5), np.round(between(-9, 0)) + between(0.01, 0.4)])
    check(lambda x: special.polygamma(order, x), lambda x: ref.polygamma(order, x), x, dtype)


def test_the_far_tails_of_float64():
    check(special.ndtri, ref.ndtri, decades(-320, -37), "float64")
    check(special.ndtr, ref.ndtr, between(-37, -13), "float64")
    check(special.log_ndtr, ref.log_ndtr, -decades(1, 150), "float64")


def test_sinc(dtype):
    check(special.sinc, np.sinc, np.concatenate([between(-0.9, 0.9), decades(-30, -1), EDGES[:2]]), dtype)
    check(special.sinc, np.sinc, between(-50, 50), dtype, scale=0.01)
    assert special.sinc(pt.arange(1, 1000)).tolist() == [0] * 999


def test_functions_with_more_arguments(dtype):
    x = np.array([*EDGES, 1e-9], dtype)[:, None]
    for name in ("xlogy", "xlog1py"):
        ours, theirs = getattr(special, name), getattr(ref, name)
        check(lambda y, f=ours: f(pt.asarray(x), y), lambda y, f=theirs: f(x.astype("float64"), y), x.T, dtype)
        check(lambda y, f=ours: f(2, y), lambda y, f=theirs: f(2, y), x, dtype)
    check(lambda x: special.multigammaln(x, 4), lambda x: ref.multigammaln(x, 4), between(1.6, 50), dtype)
    check(lambda x: special.logit(x, 0.125), lambda x: ref.logit(np.clip(x, 0.125, 0.875)), between(-1, 2), dtype)


@pytest.mark.parametrize("name", [*CASES, "sinc"])
def test_compiled_and_in_other_dtypes(name):
    function = getattr(special, name)
    both = pt.value_and_grad(lambda x: function(x).sum())
    compiled = pt.jit(both)
    x = pt.asarray([0.0625, 0.25, 0.625, 0.875])
    with pt.detect_anomaly():
        expected = both(x)
    for found, wanted in zip(compiled(x), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-6)
    assert function(x.astype(pt.bfloat16)).tolist() == function(x).astype(pt.bfloat16).tolist()
    np.testing.assert_array_equal(function(pt.asarray([1])).numpy(), function(pt.asarray([1.0])).numpy(), strict=True)


def test_errors():
    with pytest.raises(ValueError, match="must not be negative"):
        special.polygamma(-1, 1.0)
    with pytest.raises(ValueError, match="at most 170"):
        special.polygamma(1 << 40, 1.0)
    with pytest.raises(ValueError, match="at least 1"):
        special.multigammaln(1.0, 0)
    with pytest.raises(NotImplementedError, match=r"torch\.special\.airy_ai"):
        _ = special.airy_ai
