"""Optimizers and schedules, step by step beside PyTorch's, and with state_dicts passed both ways."""

import copy
import inspect

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose

import pelton as pt
from pelton._array.dtypes import set_default_dtype
from pelton._utils.pytree import map_leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|epoch parameter):UserWarning")

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.4, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.7, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"betas": (0.6, 0.7), "amsgrad": True, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"betas": (0.3, 0.5), "amsgrad": True, "weight_decay": 0.2, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "maximize": True}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1}),
    ("Adamax", {"betas": (0.5, 0.7), "weight_decay": 0.1}),
    ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("RAdam", {"betas": (0.9, 0.9999)}),
    ("ASGD", {"t0": 3, "lambd": 0.2}),
    ("Rprop", {"step_sizes": (0.01, 0.4)}),
    ("Adafactor", {"eps": (1e-3, 0.8), "d": 1.1, "weight_decay": 0.1}),
]


def make_optimizer(library, name, settings, dtype="float64"):
    weights = [np.linspace(-1, 1, size, dtype=dtype) for size in (37, 5, 1)]
    first, *rest = ((f"w{len(weight)}", library.asarray(weight).requires_grad_()) for weight in weights)
    return getattr(library.optim, name)([{"params": [first]}, {"params": rest, "lr": 0.3}], lr=0.02, **settings)


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_same(ours, theirs, tolerance=1e-12):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()), tolerance)
    elif isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, tolerance)
    elif isinstance(theirs, torch.Tensor):
        assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=tolerance, atol=tolerance, strict=True)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-10, abs=1e-15)
    else:
        assert ours == theirs


def to_torch(state):
    return map_leaves(lambda leaf: torch.asarray(leaf.numpy()) if isinstance(leaf, pt.Tensor) else leaf, state)


@pytest.fixture
def default_dtype(dtype):
    """Some optimizers keep single numbers in it."""
    set_default_dtype(getattr(pt, dtype))
    torch.set_default_dtype(getattr(torch, dtype))
    yield
    set_default_dtype(pt.float32)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-12)])
def test_optimizers(name, settings, dtype, tolerance, request):
    if name in ("NAdam", "ASGD"):
        request.getfixturevalue("default_dtype")
    ours, theirs = (make_optimizer(library, name, settings, dtype) for library in (pt, torch))
    rng = np.random.default_rng(0)
    for step in range(12):
        for mine, other in zip(parameters(ours), parameters(theirs), strict=True):
            grad = rng.normal(size=mine.shape).astype(dtype)
            mine.grad, other.grad = (pt.asarray(grad), torch.asarray(grad)) if rng.random() < 0.8 else (None, None)
        ours.step()
        theirs.step()
        assert_same(parameters(ours), parameters(theirs), tolerance)
        assert_same(ours.state_dict(), theirs.state_dict(), tolerance)
        if step == 5:
            our_state, their_state = to_torch(ours.state_dict()), theirs.state_dict()
            ours, theirs = (type(optimizer)(groups_of(optimizer)) for optimizer in (ours, theirs))
            ours.load_state_dict(their_state)
            theirs.load_state_dict(our_state)


def rosenbrock(x, y):
    return ((1 - x) ** 2 + 30 * (y - x * x) ** 2).sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.1, "max_iter": 5},
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 20, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 20, "lr": 300},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "lr": 1e-4},
        {"line_search_fn": "strong_wolfe", "max_iter": 1, "lr": 5},
    ],
)
def test_lbfgs_tries_the_same_points(settings):
    def losses(library, saved):
        x, y = (library.asarray(np.linspace(-1.2, end, 3)).requires_grad_() for end in (0.3, 2))
        optimizer, seen = library.optim.LBFGS([x, y], **settings), []

        def closure():
            optimizer.zero_grad()
            (loss := rosenbrock(x, y)).backward()
            seen.append(loss.item())
            return loss.detach()

        for step in range(4):
            optimizer.step(closure)
            if step == 1:
                # Pelton goes on from PyTorch's state.
                state = saved.setdefault("state", copy.deepcopy(optimizer.state_dict()))
                optimizer.load_state_dict(copy.deepcopy(state))
        return seen

    expected = losses(torch, saved := {})
    assert_allclose(losses(pt, saved), expected, rtol=1e-7)


def test_a_state_in_bfloat16_loads():
    theirs = torch.optim.RMSprop([weight := torch.ones(2, dtype=torch.bfloat16)], lr=torch.tensor(0.5), alpha=0.75)
    weight.grad = torch.full_like(weight, 2)
    theirs.step()
    ours = pt.optim.RMSprop([pt.ones(2, dtype=pt.bfloat16)])
    ours.load_state_dict(theirs.state_dict())
    (state,), (group,) = ours.state.values(), ours.param_groups
    assert (state["square_avg"].dtype, state["square_avg"].tolist()) == (pt.float32, [1, 1])
    assert isinstance(group["lr"], pt.Tensor)


def groups_of(optimizer):
    return [{"params": group["params"]} for group in optimizer.param_groups]


def swa_utils_beside(schedules):
    return (pt if schedules is pt.optim.lr_scheduler else torch).optim.swa_utils


SCHEDULES = [
    lambda S, o: S.LambdaLR(o, [lambda epoch: 0.9**epoch, lambda epoch: epoch // 3]),
    lambda S, o: S.MultiplicativeLR(o, lambda epoch: 0.9 + epoch / 100),
    lambda S, o: S.StepLR(o, 4),
    lambda S, o: S.MultiStepLR(o, [0, 9, 3, 9], 0.3),
    lambda S, o: S.ConstantLR(o),
    lambda S, o: S.LinearLR(o),
    lambda S, o: S.LinearLR(o, 1.0, 0.0, 13),
    lambda S, o: S.ExponentialLR(o, 0.9),
    lambda S, o: S.PolynomialLR(o, 17, 1.5),
    lambda S, o: S.CosineAnnealingLR(o, 7, 0.001),
    lambda S, o: S.CosineAnnealingWarmRestarts(o, 4),
    lambda S, o: S.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    lambda S, o: S.CyclicLR(o, 0.01, [0.1, 0.2], 3),
    lambda S, o: S.CyclicLR(o, [0.01, 0.02], 0.1, 3, 5, mode="triangular2", cycle_momentum=False),
    lambda S, o: S.CyclicLR(o, 0.01, 0.1, 4, mode="exp_range", gamma=0.9, base_momentum=[0.5, 0.6]),
    lambda S, o: S.CyclicLR(o, 0.01, 0.1, 4, scale_fn=lambda cycle: 1 / cycle),
    lambda S, o: S.OneCycleLR(o, [0.1, 0.5], 30),
    lambda S, o: S.OneCycleLR(o, 0.1, epochs=6, steps_per_epoch=5, anneal_strategy="linear", three_phase=True),
    lambda S, o: S.OneCycleLR(o, 0.1, 30, pct_start=0.0, cycle_momentum=False),
    lambda S, o: S.SequentialLR(o, [S.LinearLR(o, 0.1), S.CosineAnnealingLR(o, 9), S.StepLR(o, 2)], [5, 20]),
    lambda S, o: S.SequentialLR(o, [S.ConstantLR(o, 0.0, 99), S.CosineAnnealingWarmRestarts(o, 4, 2)], [3]),
    lambda S, o: S.SequentialLR(o, [S.ExponentialLR(o, 0.5), S.MultiplicativeLR(o, lambda epoch: 0.9)], [3]),
    lambda S, o: S.SequentialLR(o, [S.ConstantLR(o), S.ExponentialLR(o, 0.9)], [0]),
    lambda S, o: S.ChainedScheduler([S.LinearLR(o), S.CosineAnnealingLR(o, 12, 0.001), S.MultiStepLR(o, [8])]),
    lambda S, o: swa_utils_beside(S).SWALR(o, [0.001, 0.5], 14),
    lambda S, o: swa_utils_beside(S).SWALR(o, 0.001, 4, "linear"),
    lambda S, o: swa_utils_beside(S).SWALR(o, 0.001, 0),
    lambda S, o: S.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[1e-4, 0]),
    lambda S, o: S.ReduceLROnPlateau(o, "max", 0.5, 2, threshold=0.2, threshold_mode="abs", eps=1e-3),
]


def make_schedules(make, name="SGD"):
    return [make(library.optim.lr_scheduler, make_optimizer(library, name, {})) for library in (pt, torch)]


def assert_same_schedules(ours, theirs):
    assert_same(ours.get_last_lr(), theirs.get_last_lr())
    assert_same(ours.optimizer.state_dict(), theirs.optimizer.state_dict())


@pytest.mark.parametrize("make", SCHEDULES)
@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("exchange_at", [None, 10])
def test_schedules(make, name, exchange_at):
    pair = make_schedules(make, name)
    for epoch, metric in enumerate(np.random.default_rng(0).uniform(size=30)):
        assert_same_schedules(*pair)
        if epoch == exchange_at:
            former, pair = pair, make_schedules(make, name)
            for new, other in zip(pair, reversed(former), strict=True):
                new.optimizer.load_state_dict(other.optimizer.state_dict())
                new.load_state_dict(copy.deepcopy(other.state_dict()))
        for schedule in pair:
            schedule.step(*[metric] * (type(schedule).__name__ == "ReduceLROnPlateau"))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", [2]),
        ("MultiStepLR", [[4, 6]]),
        ("ConstantLR", [0.5, 4]),
        ("LinearLR", [0.5, 1.0, 8]),
        ("ExponentialLR", [0.9]),
        ("PolynomialLR", [8]),
        ("CosineAnnealingLR", [8]),
        ("CosineAnnealingWarmRestarts", [5, 2]),
        ("CyclicLR", [0.02, 0.5, 3]),
        ("OneCycleLR", [0.1, 20]),
    ],
)
def test_resuming_with_last_epoch(name, arguments):
    pair = make_schedules(lambda S, o: getattr(S, name)(o, *arguments))
    pair = [type(schedule)(schedule.optimizer, *arguments, last_epoch=3) for schedule in pair]
    for _ in range(8):
        assert_same_schedules(*pair)
        for schedule in pair:
            schedule.step()


def test_warm_restarts_at_fractions_of_an_epoch():
    pair = make_schedules(lambda S, o: S.CosineAnnealingWarmRestarts(o, 2, 3))
    for epoch in [0.25, 1.75, 2, 7.5, None, None, 30.1, 3]:
        for schedule in pair:
            schedule.step(epoch)
        assert_same_schedules(*pair)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(getattr(pt.optim, name), getattr(torch.optim, name)) for name in pt.optim.__all__ if name[0].isupper()]
    + [(getattr(pt.optim.swa_utils, n), getattr(torch.optim.swa_utils, n)) for n in torch.optim.swa_utils.__all__]
    + [
        (getattr(pt.optim.lr_scheduler, n), getattr(torch.optim.lr_scheduler, n)) for n in pt.optim.lr_scheduler.__all__
    ],
)
def test_arguments_and_defaults(ours, theirs):
    def arguments(kind):
        return [(each.name, each.kind, each.default) for each in inspect.signature(kind).parameters.values()]

    assert arguments(ours) == arguments(theirs)


def test_files_are_exchanged_with_pytorch(tmp_path):
    path, weight = tmp_path / "weights", torch.linspace(-3, 3, 6).reshape(2, 3).bfloat16()
    safetensors.torch.save_file({"weight": weight}, path)
    state = pt.load(path)
    assert (state["weight"].dtype, state["weight"].tolist()) == (pt.bfloat16, weight.tolist())
    pt.save({"transposed": state["weight"].T}, path)
    assert torch.equal(safetensors.torch.load_file(path)["transposed"], weight.T)
    for as_zip in (True, False):
        torch.save(weight, path, _use_new_zipfile_serialization=as_zip)
        assert pt.load(path).tolist() == weight.tolist()
