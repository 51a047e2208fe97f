"""A Python number that keeps changing becomes an input, and acts as the number would."""

import io
import logging
import math

import numpy as np
import pytest

import pelton as pt
from pelton.nn import functional as F
from twins import Learner, assert_same, batch

VALUES = (0.25, 0.5, 0.625, 0.3, 0.7, 1e-6)


def report(k):
    print("rate", k, f"{k:.3f}", "%.2f" % k, file=io.StringIO())  # noqa: UP031
    logging.getLogger("rates").warning("rate %f", k)
    logging.getLogger("rates").warning(f"rate {k}")


STAY_OPEN = {
    "arithmetic": lambda x, k: (x * k + (1 - k) ** 2 / 3, k - x, x / k, x**k, -k % 0.2 * x, divmod(k, 0.1)[1] + x),
    "dtypes": lambda x, k: (x.half() * (k * 1e5), x.bfloat16() * k, x.double() * k, x.long() * k, (x > 0) + k),
    "comparisons": lambda x, k: (x > k, x.long() < k, x * max(k, 0.0), x if k > 0 else -x),
    "math": lambda x, k: x * math.cos(math.pi * k) + np.exp(-k) + round(k, 2),
    "isinstance": lambda x, k: x * k if isinstance(k, float) else x,
    "functions": lambda x, k: (pt.where(x > 1, k, x), pt.maximum(x, k), x.clamp(max=k), x.add(x, alpha=k)),
    "result": lambda x, k: k * 2,
    "NumPy's schedules": lambda x, k: x * np.clip(k, 0.3, 0.6) + np.interp(k, [0, 1], [2, 5]) + np.round(k, 1),
    "dropout": lambda x, k: (F.dropout(x.repeat(99, axis=0), k), F.dropout(x.half(), k), F.dropout1d(x[:, None], k)),
    "attention": lambda x, k: F.scaled_dot_product_attention(*[x[:, None]] * 3, scale=k),
    "pad": lambda x, k: (F.pad(x, (2, -1), value=k), F.pad(x.half(), (1, 1), value=k), pt.pad(x, 1, constant_values=k)),
    "eps": lambda x, k: (F.layer_norm(x, (3,), x, x, k), F.rms_norm(x, (3,), x, k), F.group_norm(x[None], 1, eps=k)),
    "messages": lambda x, k: report(k) or x,
}
FIX_THE_VALUE = {
    "type": lambda x, k: x * k if type(k) is float else x,
    "text": lambda x, k: x * len(f"{k}{k:.3f}" + str(k)),
    "a change inside a message": lambda x, k: (lambda y: print(y.mul_(float(k)), file=io.StringIO()))(y := x + 1) or y,
    "NumPy's other functions": lambda x, k: x * np.mean([k, 1]) + np.sum(k) + np.clip(0.4, k, 1) + np.where(True, k, 0),
    "key": lambda x, k: x * {0.5: 2}.get(k, 1),
    "NumPy": lambda x, k: x * (np.ones(3, "f") * k) + np.array([k], "f") + np.float32(k) + (np.array([0.5]) == k),
    "creation": lambda x, k: (
        pt.full(2, k),
        pt.asarray(k),
        pt.asarray([k, 1]),
        pt.arange(0, k, 0.1),
        x.new_full((1,), k),
    ),
    "layers": lambda x, k: (F.leaky_relu(-x, k), F.dropout(x, k), F.smooth_l1_loss(x, x * 2, beta=k)),
    "a long calculation": lambda x, k: [k := (k + 2 / k) / 2 for _ in range(60)][-1] * x,
    "callback": lambda x, k: pt.host_callback(lambda x: x * k, pt.Spec((3,), pt.float32), x),
}


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize("name", STAY_OPEN | FIX_THE_VALUE)
def test_a_float(name, kind):
    function, x = (STAY_OPEN | FIX_THE_VALUE)[name], pt.asarray([0.5, 1.0, 0.125])
    by_argument, by_closure = pt.jit(function), pt.jit(lambda x: function(x, k))
    for k in map(kind, VALUES):
        results = []
        for call in (lambda: function(x, k), lambda: by_argument(x, k), lambda: by_closure(x)):  # noqa: B023
            pt.manual_seed(0)
            results.append(call())
        assert_same(results[1:], [results[0]] * 2)
    if name in STAY_OPEN:
        assert (by_argument.traces, by_closure.traces) == (2, 2), by_argument.explain()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (
            x * n,
            x[n],
            x[:n],
            x.long() // n,
            pt.arange(n),
            pt.full(n, n),
            pt.asarray(n),
            pt.asarray([n, 1]),
        ),
        lambda x, n: (pt.topk(x, n), pt.roll(x, n), x.repeat(n, axis=0), F.pad(x, (n, 0)), F.one_hot(x.long() % n, n)),
        lambda x, n: ([x] * n, sum(x for _ in range(n)), x * (2**-n + (n & 1) + n.bit_length()), n + 1),
        lambda x, n: (x.reshape(1, 1, -1).sum(n % 3), F.avg_pool1d(x[None], n), x.unsqueeze(n % 2), x.split(n)),
    ],
)
def test_an_int(function):
    compiled, x = pt.jit(lambda x: function(x, n)), pt.arange(6.0)
    for n in (1, 2, 3, 2):
        assert_same(compiled(x), function(x, n))


def test_a_count_stays_open_beside_floats():
    compiled = pt.jit(lambda x: (x / n, x.half() * n, n + 1))
    for n in (1, 2, 3, 70_000):
        x = pt.asarray([0.5, 0.25])
        assert_same(compiled(x), (x / n, x.half() * n, n + 1))
    assert compiled.traces == 2


def test_a_count_of_steps_decides_and_warms_up():
    def train(compile):
        learner = Learner()

        @compile
        def step(x, y):
            (learner.loss(x, y) * min(1.0, (i + 1) / 100)).backward()
            if i % 3 == 2:
                learner.optimizer.step()
                learner.optimizer.zero_grad()

        for i in range(18):
            step(*batch(i))
        return learner.state(), step

    (state, compiled), (expected, _) = train(pt.jit), train(lambda function: function)
    assert_same(state, expected)
    assert compiled.traces <= 5, compiled.explain()


def test_a_rate_that_a_scheduler_keeps():
    optimizer = pt.optim.SGD([pt.nn.Parameter(pt.ones(1))], lr=1.0)
    schedule = pt.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    compiled = pt.jit(lambda x: x * schedule.get_last_lr()[0])
    for expected in (1, 0.5, 0.25, 0.125):
        assert compiled(pt.ones(())).item() == expected
        optimizer.step(), schedule.step()
    assert compiled.traces == 2


def test_a_number_that_is_appended_to_a_list_is_a_plain_one():
    log = []
    compiled = pt.jit(lambda x: (log.append(k), x * k)[1])
    for k in (1.0, 2.0, 3.0):
        assert compiled(pt.ones(())).item() == k
    assert log == [1, 2] and type(log[1]) is float


def test_second_derivatives_of_calls_with_different_numbers():
    cube, xs = pt.jit(lambda x, k: x**3 * k), [pt.ones((), requires_grad=True) for _ in range(4)]
    firsts = pt.autograd.grad(sum(cube(x, at + 1.0) for at, x in enumerate(xs)), xs, create_graph=True)
    assert [second.item() for second in pt.autograd.grad(sum(firsts), xs)] == [6, 12, 18, 24]


def test_a_second_derivative_refuses_a_number_that_has_changed():
    cube = pt.jit(lambda x: x**3 * k)
    x, k = pt.ones((), requires_grad=True), 1.0
    cube(x)
    k = 2.0
    y = cube(x)
    k = 5.0
    with pytest.raises(RuntimeError, match="changed since the call"):
        pt.autograd.grad(pt.autograd.grad(y, x, create_graph=True)[0], x)
