"""What holds for each optimizer that is written as a rule, for L-BFGS, and for what surrounds an optimizer.

tests/interop compares their arithmetic with PyTorch's.
"""

import copy
import functools
import itertools
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pelton as pt
from pelton import nn, optim
from pelton.optim import lr_scheduler, swa_utils
from pelton.optim._scaler import GradScaler
from pelton.optim.optimizer import register_optimizer_step_post_hook, required
from reliability.test_interrupts import is_interrupted_at
from test_optim import leaf, step_with, values_in

each_rule = pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.Adagrad, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True, "maximize": True}),
        (optim.Adadelta, {}),
        (optim.Adamax, {"weight_decay": 0.1}),
        (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (optim.RAdam, {}),
        (optim.ASGD, {"t0": 2}),
        (optim.Rprop, {}),
        (optim.Adafactor, {}),
        (optim.Muon, {}),
    ],
)
START, GRAD = [[1.0, -2.0, 0.5], [3.0, 0.25, 1.0]], [[0.5, 2**-14, -512], [2.0, -1.0, 0]]


class Lookup:
    """An embedding, and in another group a weight whose gradient does not depend on the batch."""

    def __init__(self, kind, settings, device=None):
        pt.manual_seed(0)
        self.apart, self.table = leaf(START), nn.Embedding(5, 2).to(device or "cpu")
        groups = [{"params": [self.apart]}, {"params": self.table.parameters(), "lr": 0.2}]
        self.optimizer = kind(groups, lr=0.1, **settings)
        self.schedule = lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def step(self, indices):
        self.optimizer.zero_grad()
        (self.apart**2).sum().backward()
        (self.table(indices) ** 2).sum().backward()
        self.optimizer.step()

    def train(self, step, count=7):
        for number in range(count):
            step(pt.asarray([number % 5, 2], device=self.table.weight.device))
            self.schedule.step()
        return np.concatenate([np.ravel(value) for value in values_in(self.optimizer)])


@each_rule
def test_one_trace_follows_a_schedule(kind, settings):
    eager, compiled = Lookup(kind, settings), Lookup(kind, settings)
    step = pt.jit(compiled.step)
    assert_allclose(compiled.train(step), eager.train(eager.step), rtol=1e-5, atol=1e-7)
    assert step.traces == 1


@each_rule
def test_weights_may_be_on_several_devices(kind, settings):
    spread, together = Lookup(kind, settings, pt.parallel.cpu_devices(2)[1]), Lookup(kind, settings)
    assert_allclose(spread.train(spread.step, 2), together.train(together.step, 2), rtol=1e-5, atol=1e-7)


@each_rule
def test_a_bad_batch_changes_nothing(kind, settings):
    run, clean = Lookup(kind, settings), Lookup(kind, settings)
    for _ in range(2):
        run.step(pt.asarray([1, 20]))
        with pytest.raises(IndexError, match="20"):
            pt.sync()
        assert run.train(run.step, 1).tolist() == clean.train(clean.step, 1).tolist()


@each_rule
@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16])
def test_half_precision_weights_are_float32_ones_rounded(kind, settings, dtype):
    half, single = leaf(START, dtype), leaf(START)
    optimizers = [kind([weight], lr=1e-3, **settings) for weight in (half, single)]
    for step, (optimizer, weight) in itertools.product(range(8), zip(optimizers, (half, single), strict=True)):
        if step == 4:
            weight.detach()[0, 1] = 0.125
        with pt.autocast(enabled=weight is half):
            step_with(optimizer, GRAD)
    state = optimizers[0].state[half]
    assert {value.dtype for value in state.values()} == {pt.float32}
    assert_allclose(state["master_weight"].numpy(), single.numpy(), rtol=1e-6)
    assert half.tolist() == state["master_weight"].to(dtype).tolist()


@each_rule
@pytest.mark.parametrize("dtype", [pt.float32, pt.bfloat16])
def test_copies_and_checkpoints_go_on_to_the_bit(kind, settings, dtype, tmp_path):
    optimizer = kind([weight := leaf(START, dtype)], lr=0.01, **settings)
    step_with(optimizer, GRAD)
    pt.save(optimizer.state_dict(), tmp_path / "state")
    twins = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), kind([leaf(weight.tolist(), dtype)])]
    twins[-1].load_state_dict(pt.load(tmp_path / "state"))
    for each in (optimizer, *twins):
        step_with(each, START)
    assert [values_in(twin) for twin in twins] == [values_in(optimizer)] * 3


@each_rule
def test_an_empty_weight_and_one_without_a_gradient_are_left_alone(kind, settings):
    empty, unused = leaf(np.zeros((0, 2), np.float32)), leaf(START)
    optimizer = kind([empty, unused], **settings)
    optimizer.step()
    empty.grad = pt.zeros_like(empty)
    optimizer.step()
    assert (empty.shape, unused.tolist()) == ((0, 2), START)


def test_ctrl_c_comes_before_or_after_a_step():
    weights = [leaf([1.0]), leaf([1.0]), leaf([1.0])]
    optimizer = optim.RMSprop([{"params": weights[:1]}, {"params": weights[1:]}])
    step_with(optimizer, [1.0])
    for moment in itertools.count():
        if not is_interrupted_at(moment, optimizer.step):
            break
        assert len({(weight.item(), optimizer.state[weight]["step"].item()) for weight in weights}) == 1
        assert pt.is_grad_enabled()
    assert moment > 10


def test_weights_that_are_views_write_through_even_if_they_overlap():
    flat = pt.zeros(4)
    for parts, expected in [((flat[:2], flat[2:]), [-1, -1, -1, -1]), ((flat[:3], flat[2:]), [-2, -2, -3, -2])]:
        for part in parts:
            part.grad = pt.ones_like(part)
        optim.Rprop(parts, lr=1).step()
        assert flat.tolist() == expected


def test_settings_may_be_switched_on_later():
    optimizer = optim.RMSprop([weight := leaf([4.0])], lr=1, alpha=0, eps=0)
    step_with(optimizer, [3.0])
    optimizer.param_groups[0] |= {"momentum": 0.5, "weight_decay": 2}
    step_with(optimizer, [-1.0])
    step_with(optimizer, [-1.0])
    assert weight.item() == 0.5


def test_no_weight_decay_leaves_an_infinite_weight_as_it_is():
    step_with(optim.Adamax([weight := leaf([-np.inf])]), [0.0])
    assert weight.item() == -np.inf


def test_the_state_of_another_kind_is_refused():
    source = optim.Adam([leaf([1.0])])
    step_with(source, [1.0])
    with pytest.raises(ValueError, match=r"but not \['exp_inf'\]; was it saved from another kind"):
        optim.Adamax([leaf([1.0])]).load_state_dict(source.state_dict())


class Bowl:
    def __init__(self, dtype=pt.float32, **settings):
        self.weight, self.unused, self.calls = leaf([3.0, -2.0, 1.0], dtype), leaf([1.0]), 0
        self.optimizer = optim.LBFGS([self.weight, self.unused], **settings)

    def closure(self):
        self.optimizer.zero_grad()
        loss = (pt.asarray([1, 5, 20]) * (self.weight.float() - 0.5) ** 2).sum()
        loss.backward()
        return loss


@pytest.mark.parametrize("dtype", [pt.float32, pt.bfloat16])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_finds_the_minimum_of_a_compiled_closure(search, dtype):
    bowl = Bowl(dtype, line_search_fn=search)
    with pt.autocast():
        assert bowl.optimizer.step(pt.jit(bowl.closure)).item() == 42.5
    assert_allclose(bowl.weight.tolist() + bowl.unused.tolist(), [0.5, 0.5, 0.5, 1], atol=1e-4)


def test_a_closure_that_fails_in_a_line_search_leaves_the_last_iteration():
    bowl, once = (Bowl(line_search_fn="strong_wolfe", max_iter=count, max_eval=20) for count in (5, 1))
    once.optimizer.step(once.closure)
    calls = iter(range(once.optimizer.state[once.weight]["func_evals"]))
    with pytest.raises(StopIteration):
        bowl.optimizer.step(lambda: (next(calls), bowl.closure())[1])
    assert (bowl.weight.tolist(), bowl.optimizer.state[bowl.weight]["n_iter"]) == (once.weight.tolist(), 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: pt.jit(optim.LBFGS([p]).step)(lambda: p.sum()), RuntimeError, "cannot be compiled"),
        (lambda p: optim.LBFGS([p]).step(None), TypeError, "needs a function"),
        (lambda p: optim.LBFGS([p]).step(lambda: None), TypeError, "must return the loss"),
        (lambda p: optim.LBFGS([p], line_search_fn="armijo"), ValueError, "strong_wolfe"),
        (lambda p: optim.LBFGS([p], history_size=0), ValueError, "history_size"),
        (lambda p: optim.LBFGS([{"params": p}, {"params": leaf(1.0)}]), ValueError, "only one parameter group"),
        (lambda p: optim.Muon([leaf(START)]).add_param_group({"params": p}), ValueError, "2D parameters"),
        (lambda p: optim.Muon([leaf(START)], ns_coefficients=(1, 2)), ValueError, "three numbers"),
        (lambda p: optim.Muon([leaf(START)], ns_steps=100), ValueError, "ns_steps"),
        (lambda p: optim.SGD([p]).register_step_pre_hook(1), TypeError, "callable"),
        (lambda p: swa_utils.get_ema_multi_avg_fn(1.5), ValueError, "decay"),
        (lambda p: swa_utils.AveragedModel(nn.ReLU()).update_parameters(nn.Linear(1, 1)), ValueError, "differ"),
        (lambda p: GradScaler(1024.0), TypeError, "first argument is a device"),
        (lambda p: GradScaler("cpu", growth_factor=1), ValueError, "growth_factor"),
        (lambda p: GradScaler("cpu").step(optim.SGD([p])), RuntimeError, "no gradients"),
        (lambda p: GradScaler("cpu").update(), RuntimeError, "must follow a step"),
        (lambda p: GradScaler("cpu").load_state_dict({}), RuntimeError, "disabled scaler"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(leaf([1.0]))
    assert isinstance(caught.value, pt.Error)


def test_hooks_run_once_around_a_subclass_that_calls_its_base():
    class Twice(optim.SGD):
        def step(self):
            super().step()
            super().step()

    class Further(Twice):
        pass

    optimizer, seen = Further([weight := leaf([0.0])], lr=1), []
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.item()))
    step_with(optimizer, [1.0])
    assert seen == [-2]


def test_a_compiled_step_notices_hooks():
    optimizer = optim.SGD([weight := leaf([0.0])], lr=1)
    weight.grad, step, seen = pt.ones(1), pt.jit(optimizer.step), []
    for register in (optimizer.register_step_post_hook, register_optimizer_step_post_hook):
        step()
        with register(lambda *_: weight.detach().mul_(10)):
            step()
        seen.append(weight.item())
    assert seen == [-20, -220]


class Lion(optim.Optimizer):
    """Written for PyTorch in the older way, with `.data` and state that the first step makes."""

    def __init__(self, params, lr=required):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if len(state) == 0:
                    state["exp_avg"] = pt.zeros_like(param.data)
                param.data.add_(state["exp_avg"].mul(0.9).add(param.grad.data, alpha=0.1).sign(), alpha=-group["lr"])
                state["exp_avg"].mul_(0.99).add_(param.grad.data, alpha=0.01)


def test_an_optimizer_of_ones_own_compiles():
    eager, compiled = Lookup(Lion, {}), Lookup(Lion, {})
    step = pt.jit(compiled.step)
    assert_allclose(compiled.train(step), eager.train(eager.step), rtol=1e-5, atol=1e-7)
    assert step.traces == 2


@pytest.mark.parametrize("kind", [functools.partial(optim.SGD, momentum=0.5, dampening=0.5), optim.NAdam, optim.Muon])
def test_a_compiled_step_is_skipped_even_at_first_and_with_the_update_outside(kind):
    scaled, plain = (kind([leaf(START, pt.bfloat16)], lr=0.1) for _ in range(2))
    scaler, (weight,) = GradScaler("cpu", 4.0), scaled.param_groups[0]["params"]
    step = pt.jit(lambda: scaler.step(scaled))
    for factor in (np.inf, 1, np.nan, 2):
        weight.grad = scaler.scale(pt.asarray(GRAD, dtype=pt.bfloat16) * factor)
        step()
        scaler.update()
        if np.isfinite(factor):
            step_with(plain, np.multiply(GRAD, factor))
    assert (values_in(scaled), scaler.get_scale(), step.traces) == (values_in(plain), 1, 1)


def test_pytorchs_modules_can_be_imported():
    from pelton.optim.adamw import AdamW

    from pelton.optim.lr_scheduler import _LRScheduler

    assert (AdamW, _LRScheduler) == (optim.AdamW, lr_scheduler.LRScheduler)


def test_a_schedule_that_wraps_another_resumes_on_the_same_optimizer():
    class Wrapper(lr_scheduler._LRScheduler):
        def __init__(self, optimizer):
            self.inner = lr_scheduler.ExponentialLR(optimizer, 0.5)
            super().__init__(optimizer)

        def step(self):
            self.inner.step()

    schedule = Wrapper(optimizer := optim.SGD([leaf(0.0)], lr=1))
    schedule.load_state_dict(schedule.state_dict())
    schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_scaler_keeps_the_order_of_its_calls():
    scaler, optimizer = GradScaler("cpu", 4.0), optim.SGD([weight := leaf([1.0])], lr=1)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"unscale_\(\) cannot follow unscale_\(\)"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"step\(\) cannot follow step\(\)"):
        scaler.step(optimizer)
    scaler.update(pt.asarray([8.0]))
    assert (weight.item(), pickle.loads(pickle.dumps(scaler)).get_scale()) == (0, 8)


def test_a_scaler_outlives_a_bad_batch():
    table = nn.Embedding.from_pretrained(pt.zeros((2, 1)), freeze=False)
    scaler, optimizer = GradScaler("cpu"), optim.SGD(table.parameters(), lr=1)

    def train_on(index):
        optimizer.zero_grad()
        scaler.scale(table(pt.asarray([index])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(IndexError, match="20"):
        train_on(20)
    train_on(1)
    assert (table.weight.tolist(), scaler.get_scale()) == ([[0], [-1]], 2**16)


@pytest.mark.parametrize("enabled", [False, True])
def test_a_scaler_without_its_gpu_is_disabled(enabled, monkeypatch):
    monkeypatch.setattr(pt.providers, "available", lambda: ["cpu"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        scaler = GradScaler("cuda", enabled=enabled)
    optimizer = optim.SGD([weight := leaf([1.0])], lr=1)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (len(caught), scaler.get_scale(), scaler.state_dict(), weight.grad.item(), weight.item()) == (
        enabled,
        1,
        {},
        1,
        0,
    )
