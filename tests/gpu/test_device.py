"""The GPU as a device: its limits, its memory, its batches, and what it does when things go wrong."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import manual
import pelton as pt
import pelton.nn.functional as F
from gpus import GPU, call, counting, floats, run_python, settled_stats


@pytest.mark.parametrize(
    ("arguments", "error"), [((), ValueError), (("0",), ValueError), ((-1,), ValueError), ((99,), IndexError)]
)
def test_functions_take_the_number_of_a_gpu(arguments, error):
    with pytest.raises(error, match="GPU"):
        call("stats", *arguments)


def test_an_embedding_the_size_of_gpt2s():
    rows = pt.arange(50257, dtype=pt.float32, device=GPU)
    table = rows[:, None] + pt.asarray(np.linspace(0, 0.5, 768, dtype=np.float32), device=GPU)
    tokens = [0, 43690, 43691, 50256]
    picked = F.embedding(pt.asarray(tokens, device=GPU), table).numpy()
    np.testing.assert_array_equal(picked[:, [0, -1]], np.add.outer(tokens, [0, 0.5]))


def test_transfers_in_several_parts():
    array = np.random.default_rng(0).integers(-128, 128, 9_000_001, np.int8)
    np.testing.assert_array_equal(pt.asarray(array, device=GPU)[1:].numpy(), array[1:])


def test_too_large_a_tensor_is_an_error():
    with pytest.raises(MemoryError):
        (pt.arange(1 << 20, device=GPU)[:, None] + pt.arange(1 << 20, device=GPU)).numpy()
    assert pt.sum(pt.arange(5, device=GPU)).item() == 10


def test_views_cost_nothing():
    x = pt.asarray(floats(6, 8), device=GPU)
    with counting() as changes:
        view = pt.broadcast_to(x.reshape(2, 3, 8).mT[:, ::-2, 1:], (5, 2, 4, 2))
    assert (changes["dispatches"], changes["live_bytes"]) == (0, 0)
    np.testing.assert_array_equal(view.numpy()[4], floats(6, 8).reshape(2, 3, 8).mT[:, ::-2, 1:])


def test_sizes_layouts_and_numbers_need_no_new_pipelines():
    def compute(rows, columns):
        x = pt.asarray(floats(rows, columns), device=GPU)
        # A result that is written over its operand has a kernel of its own, so all are kept.
        return x, (square := x.T @ x), (scaled := square * rows), [pt.sum(scaled, axis=axis) for axis in (0, 1)]

    _kept = compute(5, 7)
    with counting() as changes:
        _also_kept = compute(41, 19)
    assert changes["pipelines"] == 0


def test_a_compiled_chain_is_one_dispatch():
    chain, x = pt.jit(lambda x: pt.sum(pt.exp(-x * x) / 2 + 1, axis=1)), pt.asarray(floats(9, 50), device=GPU)
    chain(x)
    with counting() as changes:
        chain(x)
    assert (changes["dispatches"], changes["uploads"], changes["downloads"]) == (1, 0, 0)


def test_an_upload_into_a_reused_buffer_waits_its_turn():
    negated = [-pt.asarray(np.full(100, number), device=GPU) for number in range(20)]
    assert [x.numpy()[0] for x in negated] == [-number for number in range(20)]


def test_the_pool_can_be_emptied():
    pt.asarray(floats(1000), device=GPU).numpy()
    assert settled_stats()["pooled_bytes"] > 0
    pt.empty_cache()
    assert settled_stats()["pooled_bytes"] == 0


def test_threads_share_the_device():
    def work(number):
        x = pt.asarray(np.full((20, 20), number), device=GPU)
        return [pt.sum(x @ x + step).item() for step in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[8000 * n * n + 400 * step for step in range(10)] for n in range(8)]


FAILURES = {
    "take": lambda x, n: pt.take(x, n * 1000, axis=0),
    "take from nothing": lambda x, n: pt.take(x[:0], n, axis=0),
    "scatter": lambda x, n: x.index_add(0, n - 2**40, x),
    "division": lambda x, n: 7 // n,
    "remainder": lambda x, n: 7 % n,
    "power": lambda x, n: 2**n,
    "target": lambda x, n: F.cross_entropy(x, n),
    "the first of two": lambda x, n: pt.take(x, 100 // n, axis=0),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_failures_are_the_cpus(name, compiled):
    def negated(x, n):
        return -FAILURES[name](x, n)

    def failure(device):
        function = pt.jit(negated) if compiled else negated
        with pytest.raises(pt.Error) as caught:
            function(pt.asarray(floats(4, 3), device=device), pt.asarray([0, 5, -1, 9], device=device)).numpy()
        return type(caught.value), str(caught.value).partition(" (called at")[0]

    assert failure(GPU) == failure("cpu")


def test_a_callback_may_use_the_gpu_and_is_spared_a_failure():
    seen = []

    def on_host(array):
        seen.append(array.tolist())
        return (pt.asarray(array, device=GPU) * 2).numpy()

    @pt.jit
    def function(x, indices):
        return pt.host_callback(on_host, pt.Spec((2, 2), pt.int16), pt.take(x, indices, axis=0).T) + 1

    x = pt.asarray([[1, 2], [3, 4], [5, 6]], pt.int16, device=GPU)
    assert function(x, pt.asarray([2, 0], device=GPU)).tolist() == [[11, 3], [13, 5]]
    with pytest.raises(IndexError, match="index 3"):
        function(x, pt.asarray([2, 3], device=GPU)).numpy()
    assert seen == [[[5, 1], [6, 2]]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_the_cpu_and_is_told_to_spawn():
    done = run_python(f"""
        import os
        import pelton as pt

        x = pt.asarray([1, 2], device="{GPU}") * 2
        if os.fork() == 0:
            try:
                (x + 1).tolist()
            except pt.Error as error:
                print("spawn" in str(error), pt.sum(pt.arange(5)).item(), flush=True)
            raise SystemExit
        print(os.wait()[1], (x + 1).tolist())
    """)
    assert done.stdout.splitlines() == ["True 10", "0 [3, 5]"]


def test_the_manuals_examples_run():
    assert run_python(manual.program(manual.ROOT / "docs/gpu.md", f"python {GPU[:-2]}")).stdout.startswith(GPU)


def test_exiting_with_work_held_back_is_silent():
    done = run_python(f"import pelton as pt; x = pt.ones(3, device='{GPU}') + 1")
    assert (done.stdout, done.stderr) == ("", "")


def test_threads_that_have_used_it_outlive_its_unloading():
    script = f"""
    import threading, pelton as pt
    print((pt.ones(2, device="{GPU}") * 2).tolist())
    pt.providers.unload("{GPU[:-2]}")
    threading.Event().wait(0.5)
    print(pt.providers.load_errors().get("{GPU[:-2]}"))
    """
    assert run_python(script).stdout.splitlines() == ["[2.0, 2.0]", "None"]


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (5, True), (2, False)])
def test_multinomial_stays_on_the_device(count, replacement):
    pt.manual_seed(0)
    drawn = pt.multinomial(pt.asarray([[1.0, 0, 3]] * 2000, device=GPU), count, replacement)
    assert (drawn.device, drawn.shape) == (pt.Device(GPU), (2000, count))
    assert np.bincount(drawn.numpy()[:, 0]) / 2000 == pytest.approx([0.25, 0, 0.75], abs=0.04)


def test_eager_operations_reuse_buffers():
    x = pt.asarray(floats(1000), device=GPU)
    with counting() as changes:
        for _ in range(600):
            x = pt.flip(x + x[:1])
    assert changes["pool_hits"] >= 500
    assert (changes["dispatches"], changes["uploads"], changes["downloads"], changes["live_bytes"]) == (600, 0, 0, 0)


def test_an_index_check_does_not_wait():
    table, indices = pt.asarray(floats(9, 4), device=GPU), pt.asarray([3, 1], device=GPU)
    with counting(settles=False) as changes:
        for _ in range(20):
            rows = pt.take(table, indices, axis=0)
        found = rows.numpy()
    assert changes["waits"] <= 2
    np.testing.assert_array_equal(found, floats(9, 4)[[3, 1]])


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16, pt.int8, pt.bool], ids=str)
def test_an_element_takes_only_its_own_bytes(dtype):
    x = pt.asarray(floats(1 << 16), device=GPU)
    with counting() as changes:
        narrow = x.astype(dtype)
    assert changes["live_bytes"] == narrow.nbytes


def test_a_compiled_update_is_made_in_place():
    state, row = pt.zeros((1024, 64), device=GPU), pt.ones(64, device=GPU)
    write = pt.jit(lambda state, at: state.__setitem__(at, row))
    places = [pt.asarray([at], device=GPU) for at in (3, 5, 8)]
    write(state, places[0])
    with counting() as changes:
        write(state, places[1])
    assert changes["written_bytes"] < 1024
    earlier = state.clone()
    write(state, places[2])
    assert [np.flatnonzero(x.numpy()[:, 0]).tolist() for x in (earlier, state)] == [[3, 5], [3, 5, 8]]


@pytest.mark.parametrize("steps_after", [0, 3])
def test_a_step_that_fails_changes_no_weight(steps_after):
    def trained(device, batches):
        pt.manual_seed(0)
        model = pt.nn.Linear(6, 3).to(device)
        optimizer = pt.optim.AdamW(model.parameters(), lr=0.1)

        @pt.jit
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        for labels in batches:
            step(pt.asarray(floats(2, 6), device=device), pt.asarray(labels, device=device))
            if max(labels) > 2:
                with pytest.raises(IndexError, match="7"):
                    pt.sync(device)
        return model.weight.numpy()

    good = [[0, 1]] * 3
    found = trained(GPU, [*good, [0, 7], *good[:steps_after]])
    np.testing.assert_allclose(found, trained("cpu", good + good[:steps_after]), atol=1e-6)


def test_a_dynamic_size_compiles_nothing():
    weight = pt.asarray(floats(20, 30), device=GPU)
    function = pt.jit(lambda x: F.softmax(F.gelu(x @ weight), -1), dynamic={"x": {0: "rows"}})
    function(pt.asarray(floats(21, 20), device=GPU))
    with counting() as changes:
        results = [function(pt.asarray(floats(rows, 20), device=GPU)) for rows in range(22, 30)]
    assert changes["pipelines"] == 0
    expected = F.softmax(F.gelu(pt.asarray(floats(29, 20) @ floats(20, 30))), -1)
    np.testing.assert_allclose(results[-1].numpy(), expected.numpy(), rtol=1e-4)


def test_pytorchs_name_for_a_gpu_is_the_provider_that_is_there():
    assert run_python("""if True:
        import pelton.torch as torch
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model, x = torch.nn.Linear(2, 1).cuda(), torch.ones(3, 2).to("cuda", non_blocking=True)
        model(x).sum().backward()
        print(x.is_cuda, x.device == device == model.weight.device, model.weight.grad.cpu().tolist())
    """).stdout.split(maxsplit=2) == ["True", "True", "[[3.0, 3.0]]\n"]
