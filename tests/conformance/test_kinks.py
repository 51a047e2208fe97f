import numpy as np
import pytest

import pelton as pt
from conformance.kinks import KINKS


@pytest.mark.parametrize(("function", "point", "expected"), KINKS.values(), ids=KINKS)
def test_gradient(run, function, point, expected):
    gradient = run(pt.grad(lambda x: pt.sum(function(pt, x))), pt.asarray(point, pt.float32))
    np.testing.assert_array_equal(gradient.numpy(), expected)


def test_logaddexp_is_smooth_where_its_operands_are_equal(run):
    assert run(pt.grad(pt.grad(lambda x: pt.logaddexp(x, 1.0))), pt.asarray(1.0)).item() == 0.25


def test_std_of_a_constant_is_flat_however_its_mean_rounds(run):
    value, gradient = run(pt.value_and_grad(pt.std), pt.full(7, 0.1))
    assert (value.item(), gradient.tolist()) == (0, [0] * 7)
