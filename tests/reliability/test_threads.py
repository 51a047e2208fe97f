"""Eight threads share what they like, each in modes of its own, and no thread count changes a bit."""

import sys
import threading
import time

import pytest

import pelton as pt
from pelton import nn
from reliability.processes import at_once
from reliability.workloads import BATCH, bits, changed, exported, network, queued_callback, results, rows, workloads


def test_eight_threads_share_everything_from_its_first_use(plugin):
    expected, works = results(workloads(plugin, 96, 128)), workloads(plugin, 96, 128)
    assert at_once(lambda _: [name for _ in range(2) for name in changed(works, expected)]) == [[]] * 8


def test_eight_threads_with_sizes_of_their_own():
    model = network(16)
    session, dynamic, fixed = pt.onnx.InferenceSession(exported(model, 16)), pt.jit(model, BATCH), pt.jit(model)

    def run(number):
        x = pt.asarray(array := rows(2 + number, 16))
        return {bits(dynamic(x), fixed(x), *session.run(None, {"input": array})) for _ in range(10)}

    assert at_once(run) == [run(number) for number in range(8)]
    assert dynamic.traces == 1


def test_modes_belong_to_their_thread():
    model, x, all_inside = network(8), pt.ones((2, 8)), threading.Barrier(8)
    ways = [model, pt.jit(model), pt.onnx.load(exported(model, 8)), pt.parallel.Pipeline([model]).run]
    ways.append(lambda x: pt.parallel.pmap(model, pt.parallel.cpu_devices(2))(x)[1])
    modes = [(records, dtype) for records in (True, False) for dtype in (pt.float32, pt.bfloat16)] * 2

    def run(number):
        records, dtype = modes[number]
        with pt.set_grad_enabled(records), pt.autocast(enabled=dtype is pt.bfloat16):
            all_inside.wait()
            return {(y.requires_grad, y.dtype) for way in ways for y in [way(x)]}

    assert at_once(run) == [{mode} for mode in modes]


def test_steps_lose_no_update_while_other_threads_trace_them():
    model = nn.Linear(1, 1, bias=False)
    optimizer, model.calls = pt.optim.SGD(model.parameters(), lr=1.0), pt.zeros(())
    nn.init.zeros_(model.weight)

    @pt.jit
    def step(x):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    @pt.jit
    def count(x):
        model.calls = model.calls + x.mean()

    at_once(lambda number: [function(pt.ones((1 << number, 1))) for _ in range(10) for function in (step, count)])
    assert (model.weight.item(), model.calls.item()) == (-80, 80)


def test_a_trace_follows_a_tensor_that_another_thread_binds_meanwhile():
    model = nn.Linear(1, 1)

    @pt.jit
    def read():
        at_once(lambda _: setattr(model, "offset", pt.ones(())), 1)
        return model.offset + 1

    assert read().item() == 2
    model.offset = pt.zeros(())
    assert (read().item(), read.traces) == (1, 1)


def test_at_no_moment_of_a_trace_could_another_thread_see_a_container_emptied():
    model = nn.Linear(2, 2)
    optimizer, sizes = pt.optim.SGD(model.parameters()), set()
    containers = (groups := optimizer.param_groups), groups[0], groups[0]["params"]

    @pt.jit
    def step():
        model(pt.ones(2)).sum().backward()
        optimizer.step()

    sys.setprofile(lambda *_: sizes.add(tuple(map(len, containers))))
    step()
    sys.setprofile(None)
    assert len(sizes) == 1


class Counter(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.total = function, pt.zeros(())

    def forward(self, x):
        self.total = self.total + self.function(x).sum()
        return self.total


def test_shards_that_rebind_attributes_can_meet():
    counters = [pt.jit(Counter(pt.distributed.all_reduce)) for _ in range(2)]
    mapped = pt.parallel.pmap(lambda x: counters[pt.distributed.rank()](x).item(), pt.parallel.cpu_devices(2))
    assert [mapped(pt.ones(2)) for _ in range(2)] == [[2, 2], [4, 4]]


def test_shards_on_one_device_meet_in_a_trace_that_one_of_them_made():
    reduce = pt.jit(lambda x: time.sleep(0.05) or pt.distributed.all_reduce(x))
    assert [part.item() for part in pt.parallel.pmap(reduce, ["cpu:0"] * 3)(pt.ones(3))] == [3] * 3


@pytest.mark.parametrize("caller", ["runs", "traces"])
def test_a_callback_can_compile_while_its_caller_waits(caller):
    is_tracing, answers = threading.Event(), []

    def compiling():
        is_tracing.wait()
        answers.append(pt.jit(pt.negative)(pt.ones(())).item())

    def reading(x):
        is_tracing.set()
        return x + optimizer.param_groups[0]["lr"]

    if caller == "runs":
        is_tracing.set()
        pt.set_blocking(True)
        result = pt.jit(Counter(queued_callback(compiling)))(pt.zeros(()))
    else:
        optimizer = pt.optim.SGD([pt.ones(1, requires_grad=True)])
        optimizer.param_groups[0]["lr"] = queued_callback(compiling)(pt.zeros(()))
        result = pt.jit(reading)(pt.zeros(()))
    assert (result.item(), answers) == (3, [-1])


def test_results_have_the_same_bits_on_any_thread_count():
    def everything(threads):
        pt.set_num_threads(threads)
        pt.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.GELU(), nn.Flatten(), nn.Linear(21600, 70))
        x, y = pt.randn(24, 3, 32, 32), pt.randint(0, 70, (24,))
        for function in (model, pt.jit(model)):
            nn.functional.cross_entropy(function(x), y).backward()
        return bits(*(parameter.grad for parameter in model.parameters())), results(workloads(count=300))

    assert everything(1) == everything(2) == everything(5)
    with pytest.raises(ValueError, match="from 1 to"):
        pt.set_num_threads(0)
