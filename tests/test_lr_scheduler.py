"""The schedules, against rates worked out from their formulas."""

import pytest

import pelton as pt
from pelton.optim import SGD, Adam, Optimizer
from pelton.optim import lr_scheduler as S

# Each with its first rates, for an optimizer whose own is 1.
SCHEDULES = {
    "lambda": (lambda o: S.LambdaLR(o, lambda epoch: 1 / (epoch + 1)), [1, 1 / 2, 1 / 3, 1 / 4]),
    "multiplicative": (lambda o: S.MultiplicativeLR(o, lambda epoch: epoch + 1), [1, 2, 6, 24]),
    "step": (lambda o: S.StepLR(o, 2), [1, 1, 0.1, 0.1, 0.01]),
    "multistep": (lambda o: S.MultiStepLR(o, [3, 1, 3], 0.5), [1, 0.5, 0.5, 0.125, 0.125]),
    "constant": (lambda o: S.ConstantLR(o, 0.25, 3), [0.25, 0.25, 0.25, 1, 1]),
    "linear": (lambda o: S.LinearLR(o, 0.25, 1, 3), [0.25, 0.5, 0.75, 1, 1]),
    "exponential": (lambda o: S.ExponentialLR(o, 0.5), [1, 0.5, 0.25, 0.125]),
    "polynomial": (lambda o: S.PolynomialLR(o, 4, 2), [1, 9 / 16, 4 / 16, 1 / 16, 0, 0]),
    "cosine": (lambda o: S.CosineAnnealingLR(o, 3, 0.2), [1, 0.8, 0.4, 0.2, 0.4, 0.8, 1]),
    "restarts": (lambda o: S.CosineAnnealingWarmRestarts(o, 1, 3), [1, 1, 0.75, 0.25, 1]),
    "cyclic": (lambda o: S.CyclicLR(o, 1, 5, 2, 1, mode="triangular2"), [1, 3, 5, 1, 2, 3, 1]),
    "one cycle": (
        lambda o: S.OneCycleLR(o, 4, 6, pct_start=0.5, div_factor=2, final_div_factor=2, anneal_strategy="linear"),
        [2, 3, 4, 3, 2, 1],
    ),
    "sequential": (
        lambda o: S.SequentialLR(o, [S.LinearLR(o, 0.5, 1, 2), S.CosineAnnealingLR(o, 3)], [2]),
        [0.5, 0.75, 1, 0.75, 0.25, 0],
    ),
    "chained": (lambda o: S.ChainedScheduler([S.ConstantLR(o, 0.1, 2), S.ExponentialLR(o, 2)]), [0.1, 0.2, 4, 8]),
    "nested": (
        lambda o: S.SequentialLR(
            o,
            [
                S.ChainedScheduler([S.ConstantLR(o, 0.5), S.ExponentialLR(o, 3)]),
                S.SequentialLR(o, [S.ConstantLR(o, 0.1), S.ExponentialLR(o, 2)], [1]),
            ],
            [2],
        ),
        [0.5, 1.5, 0.1, 1, 2],
    ),
}


def weights():
    return [pt.zeros(1).requires_grad_()]


def rates(schedule, count):
    seen = []
    for _ in range(count):
        seen.append(schedule.optimizer.param_groups[0]["lr"])
        assert schedule.get_last_lr() == seen[-1:]
        schedule.step()
    return seen


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates(name):
    make, expected = SCHEDULES[name]
    assert rates(make(SGD(weights(), lr=1)), len(expected)) == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_from_a_file(name, tmp_path):
    make, expected = SCHEDULES[name]
    first, second = make(SGD(weights(), lr=1)), make(SGD(weights(), lr=7))
    rates(first, 2)
    pt.save([first.optimizer.state_dict(), first.state_dict()], tmp_path / "state")
    for part, state in zip((second.optimizer, second), pt.load(tmp_path / "state"), strict=True):
        part.load_state_dict(state)
    assert rates(second, len(expected) - 2) == rates(first, len(expected) - 2)


@pytest.mark.parametrize("name", ["lambda", "step", "multistep", "linear", "polynomial", "cosine", "restarts"])
def test_a_step_to_a_given_epoch(name):
    make, expected = SCHEDULES[name]
    schedule = make(SGD(weights(), lr=1))
    for epoch in (3, 1):
        schedule.step(epoch)
        assert schedule.get_last_lr() == pytest.approx([expected[epoch]])


def test_momentum_falls_as_the_rate_rises():
    optimizer = Adam(weights())
    schedule = S.CyclicLR(optimizer, 0, 1, step_size_up=2, base_momentum=0.5, max_momentum=1)
    schedule.step()
    assert optimizer.param_groups[0]["betas"] == (0.75, 0.999)


def test_plateau():
    schedule = S.ReduceLROnPlateau(SGD(weights(), lr=1), factor=0.5, patience=1, cooldown=1, min_lr=0.2)
    seen = []
    for metric in [5, 4, 4, float("nan"), 4, 4, 4, 3, 3, 3]:
        schedule.step(pt.asarray(metric))
        seen += schedule.get_last_lr()
    assert seen == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2]


def test_a_subclass_and_a_callable_object_keep_their_state():
    class Harmonic(S.LRScheduler):
        def get_lr(self):
            return [rate / (self.last_epoch + 1) for rate in self.base_lrs]

    class Fixed:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, epoch):
            return self.factor

    assert rates(Harmonic(SGD(weights(), lr=6)), 3) == [6, 3, 2]
    schedule = S.LambdaLR(SGD(weights(), lr=1), Fixed(2))
    schedule.load_state_dict(S.LambdaLR(SGD(weights(), lr=1), Fixed(3)).state_dict())
    schedule.step()
    assert schedule.get_last_lr() == [3]


def step_after_adding_a_group(optimizer):
    schedule = S.LambdaLR(optimizer, lambda epoch: 1)
    optimizer.add_param_group({"params": weights()})
    schedule.step()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: S.StepLR(o, 0), "StepLR: step_size must be an integer of 1 or more, not 0"),
        (lambda o: S.StepLR(o, 1, last_epoch=3), "load the optimizer's state_dict first"),
        (lambda o: S.StepLR(o, 1).step(0.37), "epoch must be an integer"),
        (lambda o: S.StepLR(o, 1).load_state_dict(o.state_dict()), "not the state_dict of a schedule"),
        (lambda o: S.LambdaLR(o, [abs, abs]), "2 values for 1 parameter groups"),
        (lambda o: S.LambdaLR(o, 0.5), "function of the epoch"),
        (lambda o: S.LinearLR(o, start_factor=0), "start_factor"),
        (lambda o: rates(S.ConstantLR(o, 0, 1), 1), "cannot be undone"),
        (lambda o: rates(S.CosineAnnealingLR(o, 0), 1), "T_max"),
        (lambda o: S.CyclicLR(o, 0, 1, mode="square"), "mode must be one of"),
        (lambda o: S.CyclicLR(Optimizer(weights(), {"lr": 1}), 0, 1), "cycle_momentum=False"),
        (lambda o: S.OneCycleLR(o, 1, epochs=3), "needs total_steps"),
        (lambda o: rates(S.OneCycleLR(o, 1, 5), 6), "stepped 6 times, but total_steps is 5"),
        (lambda o: S.SequentialLR(o, [S.StepLR(o, 1)], [3]), "needs 0 milestones"),
        (lambda o: S.ChainedScheduler([S.ReduceLROnPlateau(o)]), "needs a metric"),
        (lambda o: S.ChainedScheduler([S.StepLR(o, 1), S.StepLR(SGD(weights()), 1)]), "same optimizer"),
        (lambda o: S.ReduceLROnPlateau(o, factor=1), "factor"),
        (step_after_adding_a_group, "add all groups first"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(pt.errors.InvalidValueError, match=message):
        call(SGD(weights()))
