"""`cond` and `while_loop`. The reference is Python's own `if` and `while`."""

import pytest

import pelton as pt
from pelton import nn
from twins import Learner, assert_same, batch


def python_cond(pred, if_true, if_false, *args):
    return if_true(*args) if pred else if_false(*args)


def python_loop(cond, body, state):
    while cond(state):
        state = body(state)
    return state


def branching(cond, loop, x, w):
    h = x * w
    h = cond(h.sum() > 0, lambda: pt.sin(h) * w, lambda: h.detach() * h)
    return cond(x[0] > 0, lambda a, b: {"y": a}, lambda a, b: {"y": b * 3}, h, x)["y"].sum()


def looping(cond, loop, x, w):
    start = {"x": x, "sum": pt.zeros(3, pt.float64), "i": pt.asarray(0)}

    def body(state):
        return {"x": pt.tanh(state["x"] * w) + x, "sum": state["sum"] + state["x"] ** 2, "i": state["i"] + 1}

    last = loop(lambda state: state["i"] < x[0] * 4, body, start)
    return (last["sum"] + last["x"]).sum()


def nested(cond, loop, x, w):
    def inner(i, value):
        return loop(lambda s: s[0] < i, lambda s: (s[0] + 1, pt.sin(s[1]) * w), (pt.asarray(0), value))[1]

    def body(state):
        i, value = state
        return i + 1, cond(i % 2 == 0, lambda: inner(i, value), lambda: value * x)

    return loop(lambda state: state[0] < 5, body, (pt.asarray(0), x))[1].sum()


def in_place(cond, loop, x, w):
    total, previous = x * 1, x * 0

    def body(i):
        previous.copy_(total)
        total.mul_(w)
        cond(i == 1, lambda: total.add_(previous).sum(), lambda: x.sum())
        return i + 1

    loop(lambda i: i < 3, body, pt.asarray(0))
    return (total * previous).sum()


def masked(cond, loop, x, w):
    return loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * (s[1] * w)[x > 0].sum()), (pt.asarray(0), x))[1].sum()


@pytest.mark.parametrize("function", [branching, looping, nested, in_place, masked])
def test_values_and_gradients(function):
    def ours(x, w):
        return function(pt.cond, pt.while_loop, x, w)

    reference = pt.value_and_grad(lambda x, w: function(python_cond, python_loop, x, w), (0, 1))
    inside, outside = pt.jit(pt.value_and_grad(ours, (0, 1))), pt.value_and_grad(pt.jit(ours), (0, 1))
    for first in (1.2, -0.7, 0.1):
        x, w = pt.asarray([first, 0.3, -0.4], pt.float64), pt.asarray([0.9, -0.5, 0.2], pt.float64)
        for way in (pt.value_and_grad(ours, (0, 1)), inside, outside):
            assert_same(way(x, w), reference(x, w), 1e-12)
    assert inside.traces == 1


def test_cond_has_second_derivatives():
    def curvature(cond):
        return pt.grad(lambda x, w: (pt.grad(lambda x: branching(cond, None, x, w))(x) ** 2).sum(), (0, 1))

    compiled = pt.jit(curvature(pt.cond))
    for x, w in pt.randn((6, 2, 3), dtype=pt.float64):
        assert_same(compiled(x, w), curvature(python_cond)(x, w), 1e-12)


def test_a_compiled_loop_refuses_second_derivatives():
    def slope(x):
        return pt.grad(lambda x: looping(pt.cond, pt.while_loop, x, x))(x).sum()

    with pytest.raises(NotImplementedError, match="second derivative"):
        pt.jit(pt.grad(slope))(pt.ones(3, pt.float64))


def test_the_branch_not_taken_neither_fails_nor_spoils_the_gradient():
    def f(x, i):
        return pt.cond(x.sum() > 0, lambda: pt.sqrt(x)[i], lambda: x.sum())

    assert pt.jit(pt.grad(f))(-pt.ones(2), pt.asarray(9)).tolist() == [1, 1]


def test_modules_hooks_and_random_numbers_inside():
    def trained(compile, cond, loop):
        learner, layer = Learner(dropout=0.3), nn.Linear(6, 6)
        layer.weight.register_hook(lambda grad: grad * 2)

        @compile
        def step(x, y):
            body = lambda s: (s[0] + 1, nn.functional.dropout(pt.tanh(layer(s[1])), 0.2))  # noqa: E731
            x = loop(lambda s: (s[0] < 4) & (pt.rand(()) < 0.9), body, (pt.asarray(0), layer(x)))[1]
            cond(y[0] > 0, learner.loss, lambda x, y: x.sum(), x, y).backward()

        for seed in range(6):
            step(*batch(seed))
        return learner.state(), layer.weight.grad, pt.get_rng_state()

    assert_same(trained(pt.jit, pt.cond, pt.while_loop), trained(lambda f: f, python_cond, python_loop), 1e-4)


def test_an_update_can_be_skipped():
    def trained(compile, cond):
        learner = Learner()

        @compile
        def step(x, y, wanted):
            learner.optimizer.zero_grad()
            learner.loss(x, y).backward()
            cond(wanted, learner.optimizer.step, lambda: None)

        for seed in range(4):
            step(*batch(seed), pt.asarray(seed != 2))
        return learner.state()

    assert_same(trained(pt.jit, pt.cond), trained(lambda f: f, python_cond))


def test_a_whole_training_loop():
    def trained(compile, loop):
        learner = Learner(dropout=0.2)

        def body(i):
            learner.step(*batch())
            learner.optimizer.zero_grad()
            return i + 1

        compile(lambda: loop(lambda i: i < 5, body, pt.asarray(0)))()
        return learner.state()

    assert_same(trained(pt.jit, pt.while_loop), trained(lambda f: f, python_loop))


def test_callbacks_run_once_and_only_where_control_goes():
    seen = []

    def f(x):
        def body(state):
            pt.cond(
                state[0] != 1, lambda: pt.host_callback(lambda i: seen.append(int(i)), None, state[0]), lambda: None
            )
            return state[0] + 1, state[1] * x

        return pt.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    assert pt.jit(pt.grad(f))(pt.asarray(2.0)).item() == 32
    assert seen == [0, 2]


def test_a_gradient_does_not_call_the_host_again():
    def f(x):
        return pt.cond(x > 0, lambda: x * pt.host_callback(lambda: 2.0, pt.Spec((), pt.float32)), lambda: x)

    with pytest.raises(NotImplementedError, match="host callback again"):
        pt.jit(pt.grad(f))(pt.ones(()))


def test_dynamic_sizes_reach_inside():
    def f(x):
        return pt.while_loop(lambda s: s[0] < x.shape[0], lambda s: (s[0] + 1, s[1] + x[s[0]] * x), (0, x))[1].sum()

    compiled = pt.jit(pt.grad(f), dynamic={"x": {0: "n"}})
    for n in (3, 6):
        x = pt.randn(n)
        assert_same(compiled(x), 1 + 2 * x.sum() * pt.ones(n))
    assert compiled.traces == 1


def test_open_sizes_need_not_be_provably_equal():
    def shifted(x):
        return pt.concat([x[1:], x[:1] * 2])[1::-1].sum() + pt.concat([x[1:], pt.ones(1)])

    def f(x, cond=pt.cond, loop=pt.while_loop):
        x = cond(x[0] > 0, lambda: x, lambda: shifted(x))
        return loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, shifted(s[1])), (0, x))[1].sum()

    compiled = pt.jit(pt.value_and_grad(f), dynamic={"x": {0: "n"}})
    for n in range(3, 9):
        x = pt.randn(n)
        assert_same(compiled(x), pt.value_and_grad(f)(x, python_cond, python_loop))
    assert compiled.traces == 1


def assigning():
    module = nn.Identity()
    return lambda x: pt.cond(x.sum() > 0, lambda: setattr(module, "last", x), lambda: None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: pt.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: pt.cond(x[0] > 0, lambda: x, lambda: x[:1]), r"float32\(2,\) in one branch, but float32\(1,\)"),
        (lambda x: pt.cond(x[0] > 0, lambda: x, lambda: (x, x)), "different nestings"),
        (lambda x: pt.cond(x[0] > 0, lambda: "a", lambda: "b"), "tensors and numbers"),
        (lambda x: pt.cond(x[0] > 0, x, x), "needs two functions"),
        (lambda x: pt.while_loop(lambda s: s[0] > 0, lambda s: pt.concat([s, s]), x), "keep its shape"),
        (lambda x: pt.cond(x[0] > 0, lambda: x.sum().backward(), lambda: None), r"\.grad"),
        (assigning(), "cannot be assigned inside"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, message):
    with pytest.raises(pt.Error, match=message):
        pt.jit(function)(pt.ones(2, requires_grad=True))
