"""Hooks, and training on after an exception."""

import copy

import pytest

import pelton as pt
from pelton import nn

STAGES = ["forward_pre", "forward", "full_backward_pre", "full_backward"]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(pt.asarray(3.0))

    def forward(self, x, shift=0):
        return x * self.weight + shift


def fail(*_):
    raise KeyError("from a hook")


def step(module):
    """The output, and the gradients of the input and the weight."""
    module.zero_grad()
    x = pt.asarray(2.0, requires_grad=True)
    y = module(x)
    y.backward()
    return y.item(), x.grad.item(), module.weight.grad.item()


@pytest.mark.parametrize(
    ("stage", "hook", "options", "expected"),
    [
        ("forward_pre", lambda _, args: args[0] * 10, {}, (60, 30, 20)),
        ("forward_pre", lambda _, args, kwargs: (args, {"shift": 1}), {"with_kwargs": True}, (7, 3, 2)),
        ("forward", lambda _, args, output: output + args[0], {}, (8, 4, 2)),
        ("forward", lambda _, args, kwargs, output: output + len(kwargs) + 1, {"with_kwargs": True}, (7, 3, 2)),
        ("full_backward_pre", lambda _, grad_output: (grad_output[0] * 10,), {}, (6, 30, 20)),
        ("full_backward", lambda _, grad_input, grad_output: (grad_input[0] + grad_output[0],), {}, (6, 4, 2)),
    ],
)
def test_a_hook_acts_from_its_registration_to_its_removal(stage, hook, options, expected):
    module = Scale()
    assert step(module) == (6, 3, 2)
    with getattr(module, f"register_{stage}_hook")(hook, **options) as handle:
        assert step(module) == step(module) == expected
    handle.remove()
    assert step(module) == (6, 3, 2)


@pytest.mark.parametrize("stage", STAGES)
def test_a_hook_can_replace_itself(stage):
    module, calls = Scale(), []
    register = getattr(module, f"register_{stage}_hook")

    def once(*_):
        calls.append("once")
        handle.remove()
        register(lambda *_: calls.append("later"))

    handle = register(once)
    register(lambda *_: calls.append("always"))
    step(module)
    step(module)
    assert calls == ["once", "always", "always", "later"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("autocast", [None, pt.bfloat16])
def test_the_step_after_a_failed_hook_works(stage, autocast):
    module, seen = Scale().autocast(autocast), []
    module.register_full_backward_hook(lambda _, grad_input, grad_output: seen.append(grad_output[0].item()))
    with getattr(module, f"register_{stage}_hook")(fail, prepend=True), pytest.raises(KeyError, match="from a hook"):
        (module(pt.asarray(1.0, requires_grad=True)) * 5).backward()
    assert step(module) == (6, 3, 2)
    assert seen == [1]


def test_the_step_after_a_failed_forward_works():
    layer = nn.Linear(2, 2).autocast()
    with pytest.raises(ValueError, match="linear"):
        layer(pt.ones(3))
    assert (pt.ones((2, 2)) @ pt.ones((2, 2))).dtype == pt.float32
    layer(pt.ones(2)).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_always_call_hooks_run_once_when_something_fails():
    module, calls = Scale(), []
    module.register_forward_hook(lambda _, args, output: calls.append(("before", output is None)), always_call=True)
    module.register_forward_hook(fail)
    module.register_forward_hook(lambda _, args, output: calls.append(("after", output is None)), always_call=True)
    module.register_forward_hook(lambda *_: calls.append("ordinary"))
    with pytest.raises(KeyError):
        module(pt.ones(1))
    module.register_forward_hook(fail, always_call=True)
    with pytest.raises(TypeError), pytest.warns(UserWarning, match="always_call hook raised KeyError"):
        module()
    assert calls == [("before", False), ("after", False), ("before", True), ("after", True)]


def test_each_call_pairs_its_own_gradients():
    module, seen = Scale(), []
    module.register_full_backward_hook(lambda _, into, out: seen.append((into[0].item(), out[0].item())))
    y = module(module(pt.asarray(1.0, requires_grad=True)))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [(3, 1), (9, 3)] * 2


def test_backward_hooks_keep_second_derivatives():
    module = nn.Softsign()
    module.register_full_backward_hook(lambda *_: None)
    assert pt.grad(pt.grad(module))(pt.asarray(1.0)).item() == -2 / (1 + 1) ** 3


def test_a_copy_has_hooks_of_its_own():
    module = Scale()
    module.handle = module.register_forward_hook(lambda _, args, output: -output)
    twin = copy.deepcopy(module)
    assert step(twin) == (-6, -3, -2)
    twin.handle.remove()
    assert (step(twin), step(module)) == ((6, 3, 2), (-6, -3, -2))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_bad_index_costs_neither_weights_nor_statistics(duplicate):
    model = duplicate(nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 3)))
    optimizer = pt.optim.SGD(model.parameters(), lr=0.1)

    def train(words):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pt.asarray(words)), pt.asarray([0, 1]))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        pt.sync()

    def state():
        return {key: value.tolist() for key, value in model.state_dict().items()}

    before = state()
    with pytest.raises(IndexError, match="20"):
        train([1, 20])
    assert state() == before
    train([1, 2])
    assert state()["1.num_batches_tracked"] == 1
    assert state()["2.weight"] != before["2.weight"]
