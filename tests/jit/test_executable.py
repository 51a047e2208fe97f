import gc
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from twins import Learner, assert_same, batch


def affine(x, y):
    return {"z": x * 2 + y}


def test_the_three_ways_to_call():
    x, y = pt.randn(3), pt.randn(3)
    exe = pt.jit(affine).compile(x, y)
    outputs, token = exe.execute_with_token([x, y])
    token.wait()
    assert token.is_ready()
    assert_same([exe(x, y)["z"], *exe.execute([x, y], device=exe.devices[0]), *outputs], [x * 2 + y] * 3)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ([pt.ones(3), pt.ones(4)], ValueError, r"argument y has shape \(4,\), but was traced with \(3,\)"),
        ([pt.ones(3, pt.int32), pt.ones(3)], TypeError, "argument x has dtype int32, but was traced with float32"),
        ([pt.ones(3)], ValueError, "x, y"),
        ([pt.ones(3), "text"], TypeError, "argument y"),
    ],
)
def test_wrong_arguments_are_named(arguments, kind, message):
    exe = pt.jit(affine).compile(pt.ones(3), pt.ones(3))
    for call in (lambda: exe(*arguments), lambda: exe.execute(arguments)):
        with pytest.raises(kind, match=message):
            call()


def test_state_lists_what_it_reads_and_changes():
    learner = Learner()
    state = pt.jit(learner.step).compile(*batch()).state
    assert {*map(id, learner.model.parameters()), *map(id, learner.model.buffers())} <= {*map(id, state)}


def test_text_before_and_after_the_passes():
    exe = pt.jit(lambda x: (pt.cos(x), pt.exp(x))[1]).compile(pt.ones(3))
    assert "cos" in exe.text(optimized=False)
    assert "cos" not in exe.text()
    assert "exp" in exe.text()


def test_the_fingerprint_is_of_the_program_and_the_same_in_every_process():
    code = "import pelton as pt; print(pt.jit(pt.nn.Linear(6, 2)).compile(pt.ones((1, 6))).fingerprint)"
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    assert pt.jit(nn.Linear(6, 2)).compile(pt.ones((1, 6))).fingerprint == other
    assert pt.jit(nn.Linear(6, 2)).compile(pt.ones((2, 6))).fingerprint != other
    assert len({pt.jit(lambda x, by=by: x * by).compile(pt.ones(1)).fingerprint for by in (2, 3)}) == 2


def test_its_life():
    class Resource:
        pass

    exe, resource = pt.jit(affine).compile(pt.ones(3), pt.ones(3)), Resource()
    assert "test_its_life" in exe.traceback
    assert exe in pt.live_executables()
    exe.keep_alive(resource)
    resource = weakref.ref(resource)
    gc.collect()
    assert resource() is not None
    exe.delete()
    assert resource() is None
    assert exe not in pt.live_executables()
    with pytest.raises(RuntimeError, match="deleted"):
        exe(pt.ones(3), pt.ones(3))


def test_a_call_returns_before_the_run_ends_and_keeps_its_callback():
    release = threading.Event()
    function = pt.jit(lambda x: pt.host_callback(lambda x: release.wait(60) and x + 1, pt.Spec((), pt.float32), x))
    exe = function.compile(pt.ones(()))
    outputs, token = exe.execute_with_token([pt.ones(())])
    assert not token.is_ready()
    exe.delete()
    del function
    gc.collect()
    release.set()
    assert outputs[0].item() == 2


def test_a_token_carries_the_error_of_a_run_without_outputs():
    def deep_inside(x):
        raise KeyError("from the host")

    exe = pt.jit(lambda x: pt.host_callback(deep_inside, None, x)).compile(pt.ones(1))
    outputs, token = exe.execute_with_token([pt.ones(1)])
    assert outputs == []
    with pytest.raises(KeyError, match="from the host") as caught:
        token.wait()
    assert "deep_inside" in "".join(traceback.format_exception(caught.value))


def test_callbacks_keep_their_order_and_may_use_pelton():
    seen, square = [], pt.jit(lambda x: x * x)

    @pt.jit
    def function(x):
        pt.host_callback(lambda x, label: seen.append((label, x.item())), None, pt.exp(x * 0) + x, "first")
        pt.host_callback(lambda: seen.append("second"), None)
        big = lambda x: (square(pt.asarray(x)).numpy(), (pt.ones((300, 300)) @ pt.ones((300, 300)))[0, 0])  # noqa: E731
        return pt.host_callback(big, (pt.Spec((), pt.float32), pt.Spec((), pt.float32)), x)

    results = [function(pt.asarray(float(n))) for n in range(3)]
    assert [(a.item(), b.item()) for a, b in results] == [(0, 300), (1, 300), (4, 300)]
    assert seen == [("first", 1), "second", ("first", 2), "second", ("first", 3), "second"]


@pytest.mark.parametrize(
    ("answer", "message"), [(np.ones(3), "shape"), (np.ones(2) / 2, "cannot hold"), (None, "None")]
)
def test_a_callback_must_keep_to_its_spec(answer, message):
    with pytest.raises(pt.Error, match=message):
        pt.jit(lambda: pt.host_callback(lambda: answer, pt.Spec((2,), pt.int32)))().numpy()


def test_threads_share_a_function_and_lose_no_update():
    layer, count = nn.Linear(64, 64), pt.zeros(())

    @pt.jit(dynamic={"x": {0: "n"}})
    def serve(x):
        count.add_(1)
        return layer(x)

    def work(rows):
        x = pt.full((rows, 64), float(rows))
        assert_same(serve(x), layer(x), 1e-3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(400)))
    assert (count.item(), serve.traces) == (400, 1)


def test_a_warm_call_allocates_only_its_outputs():
    learner = Learner()

    @pt.jit
    def step(x, y):
        loss = learner.step(x, y)
        learner.optimizer.zero_grad()
        return loss

    x, y = batch(rows=512)
    for _ in range(4):
        step(x, y).item()
    before = pt.memory_stats()["allocations"]
    step(x, y)
    pt.sync()
    # The weights and moments are updated where they lie. Step counts and running statistics are new outputs.
    small_state = len([*learner.model.parameters(), *learner.model.buffers()])
    assert pt.memory_stats()["allocations"] - before <= 1 + small_state


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda models: models[0].eval(), r"train\(\) or eval\(\)"),
        (lambda models: models[0][0].weight.requires_grad_(False), "Linear.weight is frozen"),
        (lambda models: models[0].register_forward_hook(lambda *_: None), "hooks"),
        (lambda models: models[0][0].bias.register_hook(lambda grad: grad), "hooks"),
        (lambda models: models.insert(0, nn.Tanh()), "models changed"),
    ],
)
def test_it_raises_when_its_guards_no_longer_hold(change, reason):
    models, x = [nn.Sequential(nn.Linear(2, 2), nn.Dropout())], pt.ones(2)
    exe = pt.jit(lambda x: models[0](x)).compile(x)
    exe(x)
    change(models)
    for call in (lambda: exe(x), lambda: exe.execute([x]), lambda: exe.execute_sharded([[x]], exe.devices[:1])):
        with pytest.raises(RuntimeError, match=reason):
            call()


def test_it_raises_under_another_autocast_mode():
    exe = pt.jit(nn.Linear(2, 2)).compile(pt.ones(2))
    with pt.autocast(dtype=pt.bfloat16), pytest.raises(RuntimeError, match=r"autocast.*compile it again"):
        exe(pt.ones(2))


def test_it_may_count_its_calls(tmp_path):
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x / calls

    exe = pt.jit(function).compile(pt.ones(()))
    assert calls == 0
    assert [exe(pt.ones(())).item() for _ in range(2)] == [1, 0.5] and calls == 2
    with pytest.raises(NotImplementedError, match="changes Python values in calls"):
        exe.save(tmp_path / "counter")
