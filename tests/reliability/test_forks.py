"""After a fork at any moment, parent and child both go on."""

import gc
import multiprocessing
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from pelton._utils.caching import cached_property
from pelton.parallel import Pipeline
from reliability import picklable
from reliability.processes import from_child, in_child, keep_busy
from reliability.workloads import bits, changed, exported, long_work, network, queued_callback, results, rows, workloads


def test_a_child_goes_on_with_work_that_was_in_flight():
    x = pt.ones((512, 512), requires_grad=True)
    y = long_work(x)

    def finish():
        long_work(y).mean().backward()
        return f"{y.mean().item()} {x.grad.sum().item()}"

    assert from_child(finish) == finish() == "1.0 1.0"


def test_forks_while_other_threads_run_everything(plugin):
    works = workloads(plugin, count=64, width=128)
    expected = results(works)

    def check(works):
        assert changed(works, expected) == []

    ends = [keep_busy(lambda one={name: work}: check(one)) for name, work in works.items()]
    for _ in range(3):
        assert from_child(lambda: changed(works, expected)) == "[]"
    for end in ends:
        end()
    check(works)


def test_forks_while_another_thread_updates_a_tensor():
    total = pt.zeros((512, 512))
    end = keep_busy(lambda: total.add_(long_work(pt.ones((512, 512))))[0, 0].item())
    for _ in range(5):
        assert from_child(lambda: (long_work(total) == total).all().item()) == "True"
    end()


def test_forks_while_other_threads_compile_load_and_save(plugin):
    model, x = network(8), pt.ones((2, 8))
    path = exported(model, 8)
    pt.providers.register("toy", plugin)

    def save():
        pt.save(model.state_dict(), name := f"{os.getpid()}.safetensors")
        return bits(*pt.load(name).values())

    def load_plugin():
        pt.providers.unload("toy")
        return bits(-pt.ones(2, device="toy"))

    works = {
        "jit": lambda: bits(pt.jit(model)(x)),
        "session": lambda: bits(*pt.onnx.InferenceSession(path).run(None, {"input": x.numpy()})),
        "save": save,
        "plugin": load_plugin,
    }
    expected = results(works)
    sys.setswitchinterval(1e-4)
    ends = [keep_busy(work) for work in works.values()]
    for _ in range(8):
        assert from_child(lambda: changed(works, expected)) == "[]"
    for end in ends:
        end()


def test_a_child_sees_nothing_of_another_threads_trace():
    model, x = nn.Linear(2, 2), pt.ones(2)
    optimizer, model.total = pt.optim.SGD(model.parameters(), lr=0.5), pt.zeros(())
    is_tracing, may_end = threading.Event(), threading.Event()

    def step(pause):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        model.total = model.total + 1
        if pause:
            is_tracing.set()
            may_end.wait()

    def train():
        assert type(optimizer.param_groups[0]["lr"]) is float and "__getattribute__" not in vars(nn.Module)
        step(False)
        pt.jit(step)(False)
        assert model.total.item() == 2

    thread = threading.Thread(target=pt.jit(step), args=(True,), daemon=True)
    thread.start()
    is_tracing.wait()
    in_child(train)
    may_end.set()
    thread.join()
    assert model.total.item() == 1


def test_a_fork_while_a_callback_waits_for_the_forking_thread():
    is_inside, has_forked = threading.Event(), threading.Event()
    y = queued_callback(lambda: (is_inside.set(), has_forked.wait()))(pt.zeros(()))
    is_inside.wait()
    assert from_child(lambda: long_work(pt.ones((512, 512))).mean().item()) == "1.0"
    has_forked.set()
    assert y.item() == 3


def test_a_fork_with_callbacks_pending_runs_each_once():
    def note():
        with open("calls", "a") as file:
            file.write(str(pt.ones(()).item()))

    program = queued_callback(note)
    ys = [program(long_work(pt.ones((512, 512))).mean()) for _ in range(3)]
    assert from_child(lambda: [y.item() for y in ys]) == str([y.item() for y in ys]) == "[3.0, 3.0, 3.0]"
    assert Path("calls").read_text() == "1.0" * 3


@pytest.mark.parametrize("place", ["callback", "queued callback", "stage", "shard", "hook", "trace"])
def test_a_fork_from_code_that_pelton_calls(place):
    answers, x = [], pt.zeros(2, requires_grad=True)

    def child():
        # What the thread was in the middle of would hold for the child too.
        answer = []
        thread = threading.Thread(target=lambda: answer.append(long_work(pt.ones((512, 512))).mean().item()))
        thread.start()
        thread.join()
        return answer

    def forking(*_):
        answers.append(from_child(child))

    {
        "callback": lambda: pt.jit(lambda x: pt.host_callback(forking, None, x))(x.detach()),
        "queued callback": lambda: queued_callback(forking)(pt.zeros(())),
        "stage": lambda: Pipeline([pt.exp, forking]).run(x),
        "shard": lambda: pt.parallel.pmap(forking, pt.parallel.cpu_devices(2))(x),
        "hook": lambda: (x.register_hook(forking), x.sum().backward()),
        "trace": lambda: pt.jit(forking)(x),
    }[place]()
    pt.sync()
    assert set(answers) == {"[1.0]"}


def test_a_fork_while_a_shard_waits_for_another():
    is_waiting, has_forked, sums = threading.Event(), threading.Event(), []
    reduce = pt.jit(pt.distributed.all_reduce)

    def shard(x):
        reduce(x)
        if pt.distributed.rank() == 1:
            has_forked.wait()
        else:
            threading.Timer(0.05, is_waiting.set).start()
        return reduce(x).item()

    mapped = pt.parallel.pmap(shard, pt.parallel.cpu_devices(2))
    thread = threading.Thread(target=lambda: sums.extend(mapped(pt.ones(2))))
    thread.start()
    is_waiting.wait()
    assert from_child(lambda: pt.ones(2).sum().item()) == "2.0"
    has_forked.set()
    thread.join()
    assert sums == [2, 2]


def test_a_map_that_was_under_way_goes_on_in_the_parent_alone():
    pipeline = Pipeline([pt.negative, pt.abs])
    items = pipeline.map(pt.asarray(n) for n in range(5))
    next(items)

    def child():
        with pytest.raises(pt.Error, match="fork"):
            next(items)
        assert pipeline.run(pt.asarray(7)).item() == 7

    in_child(child)
    assert [item.item() for item in items] == [1, 2, 3, 4]


def test_a_child_that_only_drops_what_it_inherited_exits_well(plugin):
    works = workloads(plugin)
    expected = results(works)
    in_child(lambda: (works.clear(), gc.collect(), pt.empty_cache()), sys.exit)
    assert changed(works, expected) == []


def test_each_child_has_its_own_reproducible_random_stream():
    def draws():
        pt.manual_seed(1)
        return [float(from_child(lambda: pt.rand(()).item())) for _ in range(2)] + [pt.rand(()).item()]

    first = draws()
    pt.manual_seed(1)
    assert pt.rand(()).item() == first[-1]
    assert (len(set(first)), draws()) == (3, first)


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))


def test_a_child_shares_the_weights():
    model, array = nn.Linear(2048, 4096).requires_grad_(False), rows(8, 2048)
    session, compiled = pt.onnx.InferenceSession(exported(model, 2048)), pt.jit(model)
    works = {
        "eager": lambda: bits(model(pt.asarray(array))),
        "jit": lambda: bits(compiled(pt.asarray(array))),
        "session": lambda: bits(*session.run(None, {"input": array})),
    }
    expected = [results(works) for _ in range(3)][-1]

    def growth():
        before = private_bytes()
        assert changed(works, expected) == []
        return private_bytes() - before

    assert int(from_child(growth)) < model.weight.size * 4 / 2


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_carries_models_and_errors(method):
    model, x = network(8), pt.asarray(rows(4, 8))
    path, devices = exported(model, 8), pt.parallel.cpu_devices(2)
    functions = {
        "module": model,
        "compiled module": pt.jit(model),
        "compiled function": picklable.doubled,
        "compiled method": picklable.Scaler(3).scaled,
        "executable": pt.jit(model).compile(x),
        "onnx module": pt.onnx.load(path),
        "session": picklable.Running(pt.onnx.InferenceSession(path)),
        "pmap": pt.parallel.pmap(model, devices),
        "data parallel": pt.parallel.DataParallel(model, devices),
        "pipeline": Pipeline([model[:2], model[2]]).run,
        "split pipeline": Pipeline.split(model, [x], 2).run,
    }
    with pt.no_grad():
        expected = {name: function(x) for name, function in functions.items()}
    long_work(pt.ones((512, 512)))
    with multiprocessing.get_context(method).Pool(1) as pool:
        for name, function in functions.items():
            np.testing.assert_array_equal(pool.apply(picklable.call, (function, x)), expected[name], name)
        for function, kind in [
            (model, ValueError),
            (functions["executable"], ValueError),
            (functions["pipeline"], ValueError),
        ]:
            with pytest.raises(kind) as caught:
                pool.apply(function, (pt.ones(3),))
            assert isinstance(caught.value, pt.Error)


def test_a_pickled_session_keeps_its_options_and_providers_and_needs_no_file(plugin):
    pt.providers.register("toy", plugin)
    path, options, feed = exported(network(8), 8), pt.onnx.SessionOptions(), {"input": rows(2, 8)}
    options.add_initializer("2.bias", pt.onnx.OrtValue.ortvalue_from_numpy(np.full(8, 100, np.float32)))
    pickled = pickle.dumps(session := pt.onnx.InferenceSession(path, options, ["toy:1", "cpu"]))
    path.unlink()
    (y,) = (twin := pickle.loads(pickled)).run(None, feed)
    assert bits(y) == bits(*session.run(None, feed)) and y.min() > 90
    assert (twin.get_providers(), twin.placement) == (session.get_providers(), session.placement)


def test_an_executable_that_is_pickled_with_its_model_trains_that_copy():
    model, x = network(8), pt.asarray(rows(4, 8))
    optimizer = pt.optim.Adam(model.parameters())

    @pt.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    executable, before = step.compile(x), bits(*model.parameters())
    twin, its_executable = pickle.loads(pickle.dumps((model, executable)))
    its_executable(x)
    assert bits(*model.parameters()) == before
    executable(x)
    assert bits(*twin.parameters()) == bits(*model.parameters()) != before


def test_a_child_computes_an_attribute_that_another_thread_was_computing():
    parent, has_begun, may_end = os.getpid(), threading.Event(), threading.Event()

    class Lazy:
        @cached_property
        def value(self):
            has_begun.set()
            return os.getpid() != parent or may_end.wait()

    thread = threading.Thread(target=lambda: Lazy().value)
    thread.start()
    has_begun.wait()
    assert from_child(lambda: Lazy().value) == "True"
    may_end.set()
    thread.join()
