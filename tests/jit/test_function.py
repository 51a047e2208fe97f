"""Arguments, results, Python state, and how compiled functions combine with the rest."""

import collections
import logging
import pickle
import types
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from twins import Learner, assert_same, batch

Pair = namedtuple("Pair", "left right")


@dataclass
class Sample:
    x: pt.Tensor
    scale: float


def test_arguments_and_results_are_pytrees():
    def function(pair, sample, *rest, options=None):
        return {
            "sum": [pair.left + pair.right, None],
            "both": Pair(sample.x * sample.scale, rest[0]),
            "n": options["n"],
        }

    x, y = pt.randn(3), pt.randn(3)
    call = (Pair(x, y), Sample(y, 2.0), x), {"options": {"n": 4}}
    assert_same(pt.jit(function)(*call[0], **call[1]), function(*call[0], **call[1]))


def test_numpy_arrays_are_tensors_and_not_frozen():
    double = pt.jit(lambda x: x * 2)
    assert [double(np.full(1, n, np.float32)).item() for n in (1, 2)] == [2, 4]
    assert double.traces == 1


def test_a_python_argument_is_frozen_by_type_and_value():
    scaled = pt.jit(lambda x, by: x * by)
    results = [scaled(pt.arange(2), by) for by in (2, 2.0, 3, 2)]
    assert_same(results, [pt.arange(2) * by for by in (2, 2.0, 3, 2)])
    assert scaled.traces == 3
    assert "the argument by changed from 2 to 2.0" in scaled.explain()


def test_a_new_shape_is_explained():
    double = pt.jit(lambda x: x * 2)
    double(pt.ones(2)), double(pt.ones(3))
    assert "the argument x has shape (3,), but was traced with (2,)" in double.explain()


def test_the_cache_is_bounded_and_warns():
    add = pt.jit(lambda x, n: x + n)
    before = len(pt.live_executables())
    with pytest.warns(RuntimeWarning, match="traced 10 times.*the argument n changed"):
        assert [add(pt.zeros(()), n).item() for n in range(100)] == [*range(100)]
    assert len(pt.live_executables()) - before <= 32


@pytest.mark.parametrize("read", [lambda x: 1 if x > 0 else 2, lambda x: x.item(), lambda x: float(x), np.asarray])
def test_reading_a_traced_value_names_the_line_and_the_remedies(read):
    with pytest.raises(RuntimeError, match=r"(?s)cond.*while_loop.*host_callback.*test_function.py"):
        pt.jit(lambda x: read(x))(pt.ones(()))


def test_printing_a_traced_value_shows_its_type():
    shown = []
    pt.jit(lambda x: shown.append(repr(x)))(pt.ones((2, 3)))
    assert "(2, 3)" in shown[0]


def test_a_traced_value_that_escapes_raises_when_used():
    kept = []
    pt.jit(lambda x: kept.append(x * 2))(pt.ones(2))
    with pytest.raises(RuntimeError, match="escaped"):
        kept[0] + 1


def test_tensors_that_it_closes_over_or_is_given_change_in_place():
    total, given = pt.zeros(2), pt.ones(2)

    @pt.jit
    def bump(x):
        x *= 2
        total.add_(x)

    bump(given), bump(given)
    assert (total.tolist(), given.tolist(), bump.traces) == ([6, 6], [4, 4], 1)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache, self.calls = None, 0

    def forward(self, x):
        self.cache = x if self.cache is None else pt.concat([self.cache, x])
        return self.cache.sum(axis=0)


def test_a_rebound_attribute_carries_over_and_may_grow():
    module, reference = Remembering(), Remembering()
    compiled = pt.jit(module)
    for _ in range(2):
        module.cache = reference.cache = None
        for x in pt.randn((20, 1, 3)):
            assert_same((compiled(x), module.cache), (reference(x), reference.cache))
    assert compiled.traces <= 3


def test_another_attribute_cannot_change():
    class Counting(Remembering):
        def forward(self, x):
            self.calls += 1
            return x

    module = Counting()
    with pytest.raises(RuntimeError, match=r"Counting\.calls was changed"):
        pt.jit(module)(pt.ones(1))
    assert module.calls == 0


def test_a_method_serves_each_instance():
    class Scaled(nn.Module):
        def __init__(self, by):
            super().__init__()
            self.by = nn.Parameter(pt.full(1, by))

        @pt.jit
        def forward(self, x):
            return x * self.by

    assert [Scaled(by)(pt.ones(1)).item() for by in (2.0, 3.0)] == [2, 3]


def test_a_compiled_module_can_be_a_child():
    inner, x = nn.Sequential(nn.Linear(6, 2), nn.Dropout()), batch()[0]
    compiled = pt.jit(inner)
    outer = nn.Sequential(compiled, nn.Tanh()).eval()
    assert [*outer.state_dict()] == ["0.0.weight", "0.0.bias"]
    assert outer.get_parameter("0.0.bias") is inner[0].bias
    assert_same(outer(x), pt.tanh(inner[0](x)))
    assert compiled.traces == 1
    assert compiled.train() is compiled and inner.training
    compiled.training = False
    assert not inner.training


def test_the_attributes_of_an_argument_are_watched_like_a_modules():
    class Meter:
        def __init__(self):
            self.scale, self.total, self.notes = 2, pt.zeros(()), []

        @pt.jit
        def add(self, x):
            self.total = self.total + x * self.scale

    meter = Meter()
    for scale in (2, 2, 3, 3):
        meter.scale = scale
        meter.notes.append("not read, and so no reason to trace")
        meter.add(pt.ones(()))
    assert (meter.total.item(), meter.add.traces) == (10, 2)
    assert "Meter.scale changed from 2 to 3" in meter.add.explain()


def test_it_pickles():
    layer, x = nn.Linear(6, 2), batch()[0]
    assert_same(pickle.loads(pickle.dumps(pt.jit(layer)))(x), layer(x))


def test_under_the_tape_forward_runs_once():
    eager, twin, runs = Learner(dropout=0.5), Learner(dropout=0.5), []

    @pt.jit
    def forward(x):
        pt.host_callback(lambda: runs.append(1), None)
        return twin.model(x)

    grads = []
    for model in (eager.model, forward):
        pt.manual_seed(5)
        x = batch()[0].requires_grad_()
        (model(x * 2) ** 2).sum().backward()
        grads.append(x.grad)
    assert_same((grads[1], twin.state()), (grads[0], eager.state()))
    assert runs == [1]


def test_derivatives_of_any_order_inside_and_outside():
    def f(x):
        return (pt.sin(x) * x).sum()

    x = np.linspace(-1, 1, 5)
    first, second = np.sin(x) + x * np.cos(x), 2 * np.cos(x) - x * np.sin(x)

    def twice(f):
        return pt.grad(lambda x: pt.grad(f)(x).sum())

    for function in (pt.jit(pt.grad(f)), pt.grad(pt.jit(f)), pt.jit(pt.grad(pt.jit(f)))):
        np.testing.assert_allclose(function(pt.asarray(x)).numpy(), first, atol=1e-12)
    for function in (pt.jit(twice(f)), twice(pt.jit(f))):
        np.testing.assert_allclose(function(pt.asarray(x)).numpy(), second, atol=1e-12)


def test_checkpoint_inside_draws_the_same_numbers():
    def grads(compile, wrap):
        learner = Learner(dropout=0.5)
        compile(lambda x: (wrap(learner.model, x) ** 2).sum().backward())(batch()[0])
        return learner.state()

    assert_same(grads(pt.jit, pt.checkpoint), grads(lambda f: f, lambda f, x: f(x)))


class Reversed(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


def test_a_custom_function_keeps_its_backward():
    def f(x):
        return Reversed.apply(x).sum()

    for function in (pt.jit(pt.grad(f)), pt.grad(pt.jit(f))):
        assert function(pt.asarray([1.0, 2.0])).tolist() == [-1, -2]


class Holder:
    pass


@pytest.mark.parametrize("make", [Holder, types.SimpleNamespace])
def test_a_cache_in_a_helper_object_carries_over(make):
    class Model(pt.nn.Module):
        def forward(self, x):
            self.log.debug("a logger changes itself, and that is no error")
            self.cache.total = self.cache.total + x * self.cache.factor
            return self.cache.total

    model = Model()
    model.cache, model.log = make(), logging.getLogger("helper")
    model.cache.total, model.cache.factor = pt.zeros(()), 1
    compiled = pt.jit(model)
    assert [compiled(pt.ones(())).item() for _ in range(3)] == [1, 2, 3] and compiled.traces == 1
    model.cache.factor = 10
    assert (compiled(pt.ones(())).item(), model.cache.total.item()) == (13, 13)


def test_deques_and_sets_are_watched():
    class Model(pt.nn.Module):
        def forward(self, x):
            self.recent.append(self.recent[-1] + x * len(self.chosen))
            return sum(self.recent)

    model = Model()
    model.recent = recent = collections.deque([pt.zeros(())], maxlen=2)
    model.chosen = {"a"}
    compiled = pt.jit(model)
    assert [compiled(pt.ones(())).item() for _ in range(3)] == [1, 3, 5]
    model.chosen.add("b")
    assert compiled(pt.ones(())).item() == 8
    assert model.recent is recent and [item.item() for item in recent] == [3, 5]
