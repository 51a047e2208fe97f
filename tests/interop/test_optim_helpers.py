"""What surrounds an optimizer, as the same program on both libraries: hooks, weight averaging and loss scaling."""

import copy
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pelton as pt
from pelton.optim._scaler import GradScaler

eager_and_compiled = pytest.mark.parametrize("compiled", [False, True])


def tensor(library, values):
    return library.asarray(np.asarray(values, np.float32))


def network(library):
    nn, rng = library.nn, np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    with library.no_grad():
        for weight in model.parameters():
            weight.copy_(tensor(library, rng.normal(size=weight.shape)))
    return model


def assert_same_state(ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        assert_allclose(ours[key].numpy(), value.numpy(), rtol=1e-5, atol=1e-6, strict=True, err_msg=key)


@eager_and_compiled
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        lambda swa: {},
        lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75)},
        lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.75)},
        lambda swa: {"avg_fn": swa.get_swa_avg_fn()},
        lambda swa: {"avg_fn": lambda average, current, count: (average + count * current) / (count + 1)},
    ],
)
def test_averaging(options, use_buffers, compiled):
    def states(library, wrap):
        swa, model = library.optim.swa_utils, network(library)
        averaged = swa.AveragedModel(model, use_buffers=use_buffers, **options(swa))
        optimizer, update = library.optim.SGD(model.parameters(), 0.1), wrap(lambda: averaged.update_parameters(model))
        batches = [tensor(library, batch) for batch in np.random.default_rng(1).normal(size=(5, 8, 3))]
        for batch in batches:
            optimizer.zero_grad()
            (model(batch) ** 2).mean().backward()
            optimizer.step()
            update()
            yield averaged.state_dict()
        assert getattr(update, "traces", 1) == 1
        averaged.module[1].eval()
        swa.update_bn([batches[0], (batches[1], "labels"), [batches[2]]], averaged)
        assert (averaged.training, averaged.module[1].training, averaged.module[1].momentum) == (True, False, 0.1)
        yield copy.deepcopy(averaged).state_dict()

    for pair in zip(states(pt, pt.jit if compiled else lambda f: f), states(torch, lambda f: f), strict=True):
        assert_same_state(*pair)


@eager_and_compiled
@pytest.mark.parametrize("clips", [False, True])
def test_scaling(clips, compiled):
    def history(library, make_scaler, wrap):
        first, second = (tensor(library, [1, -2]).requires_grad_() for _ in range(2))
        optimizers = library.optim.Adam([first], 0.1), library.optim.RMSprop([second], 0.1)
        scaler = make_scaler("cpu", init_scale=2.0**126, growth_interval=2)

        @wrap
        def step(a, b):
            for optimizer in optimizers:
                optimizer.zero_grad()
            scaler.scale((a * first**2 + b * second**2).sum()).backward()
            if clips:
                scaler.unscale_(optimizers[0])
                library.nn.utils.clip_grad_norm_([first], 0.01)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

        # The scale overflows the gradients at first, and later stops growing at the largest float.
        for factors in [(8, 8), (0.01, math.nan), (0.01, 0.01), (-math.inf, 0.01), *[(0.01, 0.02)] * 11]:
            step(*(tensor(library, factor) for factor in factors))
            yield scaler.state_dict(), first.tolist() + second.tolist()
        assert getattr(step, "traces", 1) == 1

    ours = history(pt, GradScaler, pt.jit if compiled else lambda f: f)
    for mine, other in zip(ours, history(torch, torch.amp.GradScaler, lambda f: f), strict=True):
        assert mine[0] == other[0]
        assert_allclose(mine[1], other[1], rtol=1e-5, atol=1e-6)


def test_the_dtypes_and_the_state_of_a_scaler():
    ours, theirs = GradScaler("cpu"), torch.amp.GradScaler("cpu", 4.0, 3.0, 0.25, 7)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict() == theirs.state_dict()
    values = [np.ones(shape, dtype) for shape in ((), (2,)) for dtype in (np.float16, np.float64)]
    pairs = zip(ours.scale([*map(pt.asarray, values)]), theirs.scale([*map(torch.asarray, values)]), strict=True)
    for mine, other in pairs:
        assert_allclose(mine.numpy(), other.numpy(), strict=True)


def test_hooks_run_in_the_same_order_on_the_same_arguments():
    def calls(library):
        module = __import__(f"{library.__name__}.optim.optimizer", fromlist=["Optimizer"])
        optimizer, seen = library.optim.SGD([tensor(library, [1])], lr=1), []

        def hook(name, result=None):
            def note(given, *rest):
                seen.append((name, given is optimizer, [len(each) for each in rest]))
                return result

            return note

        saved = optimizer.state_dict()
        saved["param_groups"][0]["lr"] = 5
        handles = [
            optimizer.register_step_post_hook(hook("after")),
            optimizer.register_step_pre_hook(hook("before", ((optimizer,), {"closure": lambda: "replaced"}))),
            module.register_optimizer_step_post_hook(hook("after all")),
            module.register_optimizer_step_pre_hook(hook("before all")),
            optimizer.register_state_dict_pre_hook(hook("saving")),
            optimizer.register_state_dict_pre_hook(hook("saving first"), prepend=True),
            optimizer.register_state_dict_post_hook(hook("saved", {"replaced": 1})),
            optimizer.register_load_state_dict_pre_hook(hook("loading", saved)),
            optimizer.register_load_state_dict_post_hook(hook("loaded")),
        ]
        try:
            seen.append(optimizer.step())
            optimizer.load_state_dict(optimizer.state_dict())
            copy.deepcopy(optimizer).state_dict()
        finally:
            for handle in handles:
                handle.remove()
        return [*seen, optimizer.step(), optimizer.param_groups[0]["lr"], len(seen)]

    assert calls(pt) == calls(torch)
