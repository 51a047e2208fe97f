"""The first and second derivatives of the special functions, against PyTorch's."""

import numpy as np
import pytest
import torch

import pelton as pt
from pelton import special

REALS = [-7.3, -2.6, -0.7, -0.2, 0.1, 0.5, 1.0, 2.0, 3.7, 12.5]
WITH_ZERO = [*REALS, 0.0]
PROBABILITIES = [1e-9, 0.1, 0.25, 0.5, 0.8, 0.999]
CASES = {
    **dict.fromkeys(["gammaln(x)", "digamma(x)", "polygamma(2, x)", "i0e(x)", "i1(x)", "i1e(x)", "sinc(x)"], REALS),
    **dict.fromkeys(["erfc(x)", "erfcx(x)", "ndtr(x)", "log_ndtr(x)", "i0(x)", "exp2(x)", "expit(x)"], WITH_ZERO),
    **dict.fromkeys(["erfinv(x)", "ndtri(x)", "logit(x)", "logit(x, 0.25)", "entr(x)"], PROBABILITIES),
    **dict.fromkeys(["xlogy(x - 0.5, x)", "xlog1py(x - 0.5, x)", "multigammaln(x + 1, 3)"], PROBABILITIES),
    **dict.fromkeys(["softmax(x, 0) * x", "log_softmax(x, dim=-1)", "logsumexp(x, 0, True)"], REALS),
}


def derivatives(library, module, call, values, orders):
    x = library.asarray(np.array(values), requires_grad=True)
    found = [eval(f"module.{call}", {"module": module, "x": x})]
    for _ in range(orders):
        found += library.autograd.grad(found[-1].sum(), x, create_graph=True)
    return [each.detach().numpy() for each in found]


def compare(call, values, orders):
    ours, theirs = (
        derivatives(pt, special, call, values, orders),
        derivatives(torch, torch.special, call, values, orders),
    )
    for found, expected in zip(ours, theirs, strict=True):
        # PyTorch's trigamma is good to nine digits.
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("call", CASES)
def test_two_derivatives(call):
    compare(call, CASES[call], 2)


@pytest.mark.parametrize(
    "call", ["i0e(x)", "i1(x)", "i1e(x)", "sinc(x)", "entr(x)", "logit(x)", "erfinv(x)", "ndtri(x)"]
)
def test_the_gradient_at_the_edges(call):
    compare(call, [-1.0, 0.0, 1.0, 2.0], 1)
