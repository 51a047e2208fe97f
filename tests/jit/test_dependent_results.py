"""One result of a compiled or checkpointed function is computed from another. The eager function is the reference."""

from functools import partial

import pytest

import pelton as pt

WEIGHT = pt.asarray([2.0, -1.0])


def network(x):
    first = x * WEIGHT
    second = first**2
    return (second * 3 + first).sum(), second, first


def retained(loss, second, first):
    for result in (first, second):
        result.retain_grad()
    (loss + second.sum()).backward()
    return first.grad, second.grad


def asked(loss, second, first):
    (grad,) = pt.autograd.grad(loss, first)
    first.backward(grad)
    return (grad,)


def hooked(loss, second, _):
    seen = []
    second.register_hook(lambda grad: (seen.append(grad), grad * 10)[1])
    loss.backward()
    return seen


@pytest.mark.parametrize("wrap", [pt.jit, lambda function: partial(pt.checkpoint, function)], ids=["jit", "checkpoint"])
@pytest.mark.parametrize("use", [retained, asked, hooked])
def test_gradients_pass_through_the_earlier_result(wrap, use):
    def outcome(function):
        x = pt.asarray([1.0, 3.0], requires_grad=True)
        return [grad.tolist() for grad in (*use(*function(x)), x.grad)]

    assert outcome(wrap(network)) == outcome(network)


def test_the_backward_pass_stays_compiled_if_nobody_asks():
    runs = []
    compiled = pt.jit(lambda x: (runs.append(0), network(x))[1])
    x = pt.ones(2, requires_grad=True)
    loss, second, _ = compiled(x)
    (loss + second.sum()).backward()
    assert (x.grad.tolist(), len(runs)) == ([34, 7], 1)
