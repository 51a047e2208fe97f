"""Ctrl-C comes before or after an eager step of an optimizer, never inside it."""

import itertools

import pytest

import pelton as pt
from reliability.test_interrupts import interrupt, is_interrupted_at
from reliability.workloads import long_work


def optimizer_of(kind, count, **settings):
    weights = [pt.ones(2, dtype=(pt.float32, pt.float16)[at % 2], requires_grad=True) for at in range(count)]
    for weight in weights:
        weight.grad = pt.ones_like(weight)
    return kind([{"params": weights[:2]}, {"params": weights[2:]}], lr=0.125, **settings), weights


def distinct_values(optimizer, weights):
    states = [optimizer.state.get(weight, {}) for weight in weights]
    exact = [state.get("master_weight", weight) for weight, state in zip(weights, states, strict=True)]
    return {weight[0].item() for weight in exact}, {float(state.get("step", 0)) for state in states}


@pytest.mark.parametrize(
    ("kind", "settings"), [(pt.optim.Adam, {}), (pt.optim.SGD, {"momentum": 0.5, "dampening": 0.5})]
)
def test_at_each_moment(kind, settings):
    optimizer, weights = optimizer_of(kind, 4, **settings)
    optimizer.step()
    for moment in itertools.count():
        if not is_interrupted_at(moment, optimizer.step):
            break
        assert [*map(len, distinct_values(optimizer, weights))] == [1, 1]
    assert moment > 10 and weights[0][0].item() < 0.8


def test_when_the_step_fills_the_queue_behind_slow_gradients():
    optimizer, weights = optimizer_of(pt.optim.Adam, 2000)
    grads = [weight.grad for weight in weights]

    def step():
        grads[0].copy_(long_work(pt.ones((512, 512)))[0, :2])
        optimizer.step()

    optimizer.step()
    for seconds in (0.02, 0.05):
        interrupt(step, seconds)
        assert [*map(len, distinct_values(optimizer, weights))] == [1, 1]
