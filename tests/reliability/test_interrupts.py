"""Ctrl-C gets through as itself, and the process is usable afterwards."""

import itertools
import signal
import sys
import threading
import time
import weakref

import pytest

import pelton as pt
from pelton import nn
from pelton.parallel import Pipeline
from reliability.processes import from_child
from reliability.workloads import bits, changed, endless_loop, long_work, network, results, workloads


def interrupt(work, seconds=0.05):
    """Repeats `work` until a signal comes that is handled as Ctrl-C is."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            work()
    assert caught.type is KeyboardInterrupt


def is_interrupted_at(moment, work):
    """Python handles signals as a function begins, and when one of an extension returns. These are the moments."""
    moments = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    lost = []
    # Python itself drops what a finalizer raises, as when an unfinished generator is closed.
    sys.unraisablehook = lost.append
    try:
        sys.setprofile(profile)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.unraisablehook = sys.__unraisablehook__
    assert lost or next(moments) <= moment, f"the interrupt at moment {moment} was swallowed"
    return bool(lost)


def test_it_ends_a_wait_and_spares_the_value():
    values = [pt.ones((512, 512))]
    interrupt(lambda: (values.append(long_work(values[-1])), values[-1].numpy()))
    assert values[-1].mean().item() == 1


def test_it_gets_through_everything_at_any_time(plugin):
    works = workloads(plugin, count=64, width=128)
    expected = results(works)
    for name, work in works.items():
        for turn in range(1, 9):
            interrupt(work, turn * 0.0007)
        assert changed({name: work}, expected) == []
    pt.sync()


def test_a_pipeline_frees_no_thread_where_that_would_discard_it():
    freed_on = []

    def stage(x):
        weakref.finalize(threading.current_thread(), lambda: freed_on.append(threading.get_ident()))
        return x

    for _ in range(20):
        Pipeline([stage, stage]).run(pt.ones(1))
    assert freed_on and threading.get_ident() not in freed_on


@pytest.mark.parametrize("place", ["stream", "stage", "shard"])
def test_it_ends_a_compiled_loop_that_would_never_end(place):
    loop, x = endless_loop(), pt.zeros(1)
    work = {
        "stream": loop,
        "stage": Pipeline([loop]).run,
        "shard": lambda x: pt.parallel.pmap(loop, ["cpu:0"])(x)[0],
    }[place]
    assert work(x + 1).item() == 1
    interrupt(lambda: work(x).item(), 0.2)
    assert work(x + 1).item() == long_work(pt.ones((512, 512))).mean().item() == 1
    assert from_child(lambda: work(x + 1).item()) == "1.0"


@pytest.mark.parametrize("wrap", ["eager", "jit"])
def test_a_step_whose_loop_it_ends_spares_the_weights(wrap):
    model, loop = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), endless_loop()
    optimizer = pt.optim.Adam(model.parameters())

    def step(factor):
        optimizer.zero_grad()
        (loss := model(pt.randn(4, 2) * loop(factor)).sum()).backward()
        optimizer.step()
        return loss

    step = pt.jit(step) if wrap == "jit" else step
    step(pt.ones(())).item()
    before = bits(*model.parameters(), model[1].running_mean)
    interrupt(lambda: step(pt.zeros(())).item(), 0.2)
    assert bits(*model.parameters(), model[1].running_mean) == before
    step(pt.ones(())).item()
    assert bits(*model.parameters(), model[1].running_mean) != before


@pytest.mark.parametrize("name", ["session", "pmap", "pipeline"])
def test_at_each_moment_of_a_run(name):
    work = workloads(count=2, width=2)[name]
    expected = work()
    for moment in itertools.count():
        if not is_interrupted_at(moment, work):
            break
    assert work() == expected and moment > 30
    while threading.active_count() > 1:
        time.sleep(0.01)


class Training:
    def __init__(self, kind, **settings):
        self.model, self.x = nn.Sequential(nn.Linear(2, 2)), pt.ones((3, 2))
        self.optimizer = kind(self.model.parameters(), lr=0.1, **settings)
        self.model.losses = [pt.zeros(()), pt.zeros(())]

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(self.x).sum()
        loss.backward()
        self.optimizer.step()
        self.model.losses[:] = self.model.losses[1], loss.detach()

    def check_usable(self, step):
        before = bits(*self.model.parameters())
        assert type(self.optimizer.param_groups[0]["lr"]) is float and len(bits(*self.model.losses)) == 8
        assert not {"__getattribute__"} & {*vars(nn.Module), *vars(pt.optim.Optimizer)}
        step()
        assert bits(*self.model.parameters()) != before


@pytest.mark.parametrize(
    ("kind", "settings"), [("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_at_each_moment_of_a_first_step(kind, settings):
    for moment in itertools.count():
        training = Training(getattr(pt.optim, kind), **settings)
        if not is_interrupted_at(moment, training.step):
            break
        training.check_usable(training.step)
    assert moment > 50


def test_at_each_moment_of_a_compiled_step():
    training = Training(pt.optim.SGD)
    step = pt.jit(training.step)
    for _ in range(3):
        step()
    for moment in itertools.count():
        if not is_interrupted_at(moment, step):
            break
        training.check_usable(step)
    assert moment > 50


def test_throughout_a_trace():
    for moment in itertools.count(0, 83):
        training = Training(pt.optim.Adam)
        if not is_interrupted_at(moment, pt.jit(training.step)):
            break
        training.check_usable(training.step)
    assert moment > 1000
    training.check_usable(pt.jit(training.step))


class Doubling(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize("way", ["decorators", "blocks", "transforms"])
def test_at_no_moment_does_it_leave_a_mode_changed(way):
    model, x = network(2), pt.ones(2, requires_grad=True)

    def blocks():
        with pt.no_grad(), pt.autocast():
            model(x)

    work = {
        "decorators": pt.no_grad()(pt.autocast()(lambda: model(x))),
        "blocks": blocks,
        "transforms": lambda: pt.grad(lambda x: pt.checkpoint(Doubling.apply, x).sum())(x),
    }[way]
    for moment in itertools.count():
        if not is_interrupted_at(moment, work):
            break
        y = model(x)
        assert (y.requires_grad, y.dtype) == (True, pt.float32)
    assert moment > 10


def test_it_ends_the_loop_of_a_thread_that_is_gone_and_spares_a_short_one():
    loop, weight, made = endless_loop(), pt.asarray([1.0], requires_grad=True), []
    assert loop(pt.ones(1)).item() == 1
    thread = threading.Thread(target=lambda: made.append(loop(pt.zeros(1))))
    thread.start()
    thread.join()
    with pt.no_grad():
        weight -= made[0]
    short = pt.jit(lambda x: pt.while_loop(lambda x: x < 8, lambda x: x * 2, x))(pt.ones(1))
    interrupt(made[0].item)
    assert (short.item(), weight.item()) == (8, 1)
