"""Writes through views under the tape, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pelton as pt
from view_programs import program, run

START = np.linspace(-1, 1, 96, dtype=np.float32).reshape(4, 6, 4)


def gradients(xp, lines, names, wrap=lambda function: function):
    def loss(x, w):
        values = run(lines, v0=x * 1, w=w)
        return sum(((values[name] + at) ** 2).sum() for at, name in enumerate(names)) + x.sum() * w

    x, w = xp.asarray(START.copy(), requires_grad=True), xp.asarray(0.5, requires_grad=True)
    wrap(loss)(x, w).backward()
    return x.grad, w.grad


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_programs(first):
    refused = 0
    for seed in range(first, first + 50):
        lines, names = program(seed)
        # PyTorch refuses to change its iterator's views, and to assign a view that has just joined the tape to itself.
        lines = [line.replace(" -= w", ".sub_(w)") for line in lines if not line.startswith("for")]
        try:
            expected = gradients(torch, lines, names)
        except RuntimeError as error:
            # It also takes an earlier view of a detached tensor for a leaf, once that tensor has joined the tape.
            assert "leaf Variable" in str(error) and (refused := refused + 1) < 10
            continue
        for wrap in (lambda function: function, pt.jit)[: 1 + (seed % 5 == 0)]:
            for got, wanted in zip(gradients(pt, lines, names, wrap), expected, strict=True):
                assert_allclose(got, wanted, rtol=1e-4, atol=1e-3, err_msg="\n".join(lines))


@pytest.mark.parametrize("xp", [torch, pt])
def test_what_both_refuse(xp):
    leaf = xp.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        leaf[0].add_(1)
    result = leaf * 2
    with xp.no_grad():
        unrecorded = result[0]
    with pytest.raises(RuntimeError, match="no_grad"):
        unrecorded.add_(1)
    assert (leaf.tolist(), result.tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize(("xp", "wrap"), [(torch, lambda f: f), (pt, lambda f: f), (pt, pt.jit)])
def test_a_function_changes_a_view_of_its_callers_result(xp, wrap):
    x = xp.ones(3, requires_grad=True)
    y = x * 2
    wrap(lambda part: part.mul_(3))(y[1:])
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 6, 6], [2, 6, 6])
