"""A compiled step does what the eager one does, whatever happens between the calls."""

from copy import deepcopy

import numpy as np
import pytest

import pelton as pt
from pelton import nn, optim
from twins import Learner, assert_same, batch


def follow(between=lambda learner, step: None, steps=4, **options):
    """Trains twins, with the same things done to both between the steps, and gives the compiled function."""
    eager, twin = Learner(**options), Learner(**options)
    compiled, losses = pt.jit(twin.step), []
    for learner, step in ((eager, eager.step), (twin, compiled)):
        pt.manual_seed(2)
        losses.append([])
        for number in range(steps):
            between(learner, number)
            losses[-1].append(step(*batch(number)))
    assert_same(losses[1], losses[0])
    assert_same(twin.state(), eager.state())
    return compiled


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optim.AdamW},
        {"optimizer": optim.Adam, "amsgrad": True, "weight_decay": 0.1, "maximize": True},
        {"optimizer": optim.SGD},
        {"optimizer": optim.SGD, "momentum": 0.9, "nesterov": True},
        {"optimizer": optim.SGD, "momentum": 0.9, "dampening": 0.5},
        {"dropout": 0.5},
    ],
    ids=str,
)
def test_one_trace_serves_from_the_first_step(options):
    assert follow(**options).traces == 1


class SignMomentum(optim.Optimizer):
    """As users write them: state that the first step creates, and the settings in plain arithmetic."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @pt.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["mean"] = pt.zeros_like(p)
                state["mean"].mul_(0.9).add_(p.grad, alpha=0.1)
                p.mul_(1 - group["lr"] * 0.1).add_(pt.tanh(state["mean"]), alpha=-group["lr"])


def halve_the_rate(learner, step):
    learner.optimizer.param_groups[0]["lr"] /= 2


def test_an_optimizer_of_the_users_own():
    assert follow(halve_the_rate, optimizer=SignMomentum).traces <= 2


def schedule(learner, step):
    if step == 0:
        learner.schedule = optim.lr_scheduler.OneCycleLR(learner.optimizer, 0.1, total_steps=10)
    else:
        learner.schedule.step()


def reload(learner, step):
    if step == 1:
        learner.saved = learner.state()[0]
        learner.moments = deepcopy(learner.optimizer.state_dict())
    if step == 3:
        learner.model.load_state_dict(learner.saved)
        learner.optimizer.load_state_dict(learner.moments)


def assign(learner, step):
    learner.model[0].weight.data = pt.full((16, 6), 0.1) * pt.arange(6) + pt.arange(16)[:, None] * step
    with pt.no_grad():
        learner.model[4].bias[0] = step
    learner.model[1].running_mean = pt.ones(16) * step


@pytest.mark.parametrize("between", [halve_the_rate, schedule, reload, assign])
def test_new_values_need_no_new_trace(between):
    assert follow(between).traces == 1


def toggle_eval(learner, step):
    learner.model.train(step % 2 == 0)


def freeze(learner, step):
    learner.model[0].weight.requires_grad_(step < 2)


def module_hook(learner, step):
    if step == 1:
        learner.hook = learner.model[0].register_forward_hook(lambda module, args, output: output + 1)
    if step == 3:
        learner.hook.remove()


def tensor_hook(learner, step):
    if step == 1:
        learner.hook = learner.model[0].weight.register_hook(lambda grad: grad * -3)
    if step == 3:
        learner.hook.remove()


def attribute(learner, step):
    learner.model[3].p = 0.25 * (step >= 2)


def replace_layer(learner, step):
    if step == 2:
        learner.model[2] = nn.Tanh()


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (toggle_eval, "train() or eval()"),
        (freeze, "frozen"),
        (module_hook, "hooks"),
        (tensor_hook, "hooks"),
        (attribute, "Dropout.p changed from 0.0 to 0.25"),
        (replace_layer, "Sequential"),
    ],
)
def test_what_changes_the_program_gives_a_new_trace_and_a_reason(between, reason):
    compiled = follow(between)
    assert compiled.traces == 2
    assert reason in compiled.explain()


def test_grad_and_autocast_modes_give_new_traces():
    layer, x = nn.Linear(6, 2), batch()[0]
    compiled = pt.jit(layer)
    assert compiled(x).requires_grad
    with pt.no_grad():
        assert not compiled(x).requires_grad
    with pt.autocast(dtype=pt.bfloat16):
        assert_same(compiled(x), layer(x), 1e-2)
    assert compiled.traces == 3
    assert "grad mode" in compiled.explain()
    assert "autocast" in compiled.explain()


def test_dropout_differs_from_call_to_call_and_follows_the_seed():
    compiled = pt.jit(lambda x: nn.functional.dropout(x, 0.5))
    first, second = (compiled(pt.ones(256)).numpy() for _ in range(2))
    assert not np.array_equal(first, second)
    pt.manual_seed(0)
    assert np.array_equal(compiled(pt.ones(256)).numpy(), first)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_steps_accumulate_for_a_separate_update(set_to_none):
    def trained(compile):
        learner = Learner()
        micro = compile(lambda x, y: (learner.loss(x, y) / 4).backward())
        update = compile(lambda: (learner.optimizer.step(), learner.optimizer.zero_grad(set_to_none)))
        for number in range(14):
            micro(*batch(number))
            if number % 4 == 3:
                update()
        return learner.state()

    assert_same(trained(pt.jit), trained(lambda function: function))


def test_a_step_that_fails_leaves_the_weights():
    eager, twin = Learner(), Learner()
    compiled = pt.jit(twin.step)
    eager.step(*batch(0)), compiled(*batch(0))
    with pytest.raises(IndexError, match=r"test_training\.py"):
        compiled(batch(1)[0], pt.full(8, 20)).item()
    assert_same(twin.state()[:2], eager.state()[:2])
    assert_same(compiled(*batch(2)), eager.step(*batch(2)))
    assert_same(twin.state(), eager.state())


def test_an_error_while_tracing_changes_nothing():
    learner = Learner()
    learner.step(*batch())
    before = learner.state()
    with pytest.raises(KeyError):
        pt.jit(lambda x, y: (learner.step(x, y), {}["missing"]))(*batch())
    assert_same(learner.state(), before, 0)


def test_compiling_runs_no_step():
    learner = Learner(dropout=0.5)
    before, stream = learner.state(), pt.get_rng_state()
    pt.jit(learner.step).compile(*batch())
    assert_same(learner.state()[::2], before[::2], 0)
    assert_same(pt.get_rng_state(), stream, 0)


def test_old_values_that_the_user_holds_are_not_overwritten():
    learner = Learner()
    compiled = pt.jit(learner.step)
    compiled(*batch())
    held = pt.Tensor(learner.model[0].weight)
    values = held.numpy()
    compiled(*batch())
    assert np.array_equal(held.numpy(), values)
    assert not np.array_equal(learner.model[0].weight.numpy(), values)


def test_a_schedule_cannot_step_inside():
    learner = Learner()
    schedule = optim.lr_scheduler.StepLR(learner.optimizer, 1)
    with pytest.raises(RuntimeError, match="outside the compiled function"):
        pt.jit(lambda x, y: (learner.step(x, y), schedule.step()))(*batch())
    assert schedule.last_epoch == 0


def test_tied_weights_train_as_one():
    def trained(compile):
        pt.manual_seed(3)
        embedding, head = nn.Embedding(5, 4), nn.Linear(4, 5)
        head.weight = embedding.weight
        optimizer = optim.Adam(nn.Sequential(embedding, head).parameters(), lr=0.1)

        @compile
        def step(tokens):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(embedding(tokens)), pt.roll(tokens, 1)).backward()
            optimizer.step()

        for _ in range(3):
            step(pt.arange(5))
        return embedding.weight.detach(), head.weight.detach()

    assert_same(trained(pt.jit), trained(lambda function: function))


def test_an_optimizer_that_is_made_inside_starts_afresh_at_each_call():
    def descend(start):
        x = nn.Parameter(start)
        optimizer = optim.Adam([x], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (x**4).sum().backward()
            optimizer.step()
        return x.detach()

    compiled = pt.jit(descend)
    for start in pt.randn(3, 5):
        assert_same(compiled(start), descend(start))
