"""A pointwise convolution may give its sums channels-first, and an epilogue must place each result all the same."""

import numpy as np
import pytest

import pelton as pt


@pytest.mark.parametrize("side", [4, 40])
@pytest.mark.parametrize("outputs", [4, 24])
def test_results_beside_the_sums(side, outputs):
    rng = np.random.default_rng(0)
    shapes = [(2, 16, side, side), (outputs, 16, 1, 1), (2, outputs, side, side)]
    x, w, other = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    y = np.einsum("nihw,oi->nohw", x, w[:, :, 0, 0])
    for epilogue in (lambda y, other: (y, y + other), lambda y, other: (y > other, y * other)):
        compiled = pt.jit(lambda x, w, other, then=epilogue: then(pt.nn.functional.conv2d(x, w), other))
        for found, expected in zip(compiled(*map(pt.asarray, (x, w, other))), epilogue(y, other), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected)


def test_tiles_that_need_the_direct_sum_leave_the_plan_of_memory_alone():
    def loss(weight, x):
        x = pt.nn.functional.conv2d(x, weight, padding=1)
        for _ in range(5):
            x = pt.tanh(x).cumsum(0)
        return x.sum()

    step, plain = pt.jit(pt.grad(loss)), pt.randn(8, 16, 32, 32)
    weight, filled = pt.randn(16, 16, 3, 3), plain.clone()
    filled[0, 0, 5, 5] = 1e9

    def peak_bytes(x):
        pt.reset_peak_memory()
        step(weight, x).numpy()
        return pt.memory_stats()["peak_bytes"] - pt.memory_stats()["live_bytes"]

    usual = [peak_bytes(plain) for _ in range(4)][-1]
    assert peak_bytes(filled) < usual + 2 * plain.nbytes
