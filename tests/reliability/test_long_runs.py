"""Nothing piles up over many calls, cycles are collected, and no graph is too deep."""

import gc
import itertools
import os
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import pelton as pt
from pelton import nn
from pelton.parallel import Pipeline
from reliability import chains
from reliability.processes import allocated_by_malloc
from reliability.workloads import BATCH, exported, network, rows


def test_freed_memory_is_cached_until_it_is_given_back():
    pt.ones(1 << 20).sum().item()
    pt.sync()
    assert pt.memory_stats()["cached_bytes"] >= 4 << 20
    pt.empty_cache()
    assert pt.memory_stats()["cached_bytes"] == 0


def holdings():
    pt.sync()
    gc.collect()
    pt.empty_cache()
    return (
        pt.memory_stats()["live_bytes"],
        len(gc.get_objects()),
        len(os.listdir("/proc/self/fd")),
        allocated_by_malloc(),
    )


def check_flat(call, to_fill_caches, calls):
    counts, seen = itertools.count(1000), []
    for number in (to_fill_caches, calls):
        for count in itertools.islice(counts, number):
            call(count)
        seen.append(holdings())
    tensor_bytes, objects, files, heap_bytes = (after - before for before, after in zip(*seen, strict=True))
    assert (tensor_bytes, files) == (0, 0) and objects < 30 and heap_bytes < 8192 + 16 * calls


@pytest.mark.parametrize(
    ("way", "calls"),
    [("eager", 300), ("dynamic", 200), ("retraced", 50), ("session", 200), ("failing", 200), ("pipeline", 50)],
)
def test_calls_with_ever_new_shapes_leave_nothing_behind(way, calls):
    model = network(2)
    warnings.filterwarnings("ignore", ".*has been traced")
    session, dynamic, retraced = pt.onnx.InferenceSession(exported(model, 2)), pt.jit(model, BATCH), pt.jit(pt.exp)

    def failing(x):
        with suppress(IndexError):
            x[pt.asarray([9999])].numpy()

    call = {
        "eager": lambda x: model(x).sum().backward(),
        "dynamic": lambda x: dynamic(x).sum().backward(),
        "retraced": retraced,
        "session": lambda x: session.run(None, {"input": x.numpy()}),
        "failing": failing,
        "pipeline": Pipeline([dynamic]).run,
    }[way]
    check_flat(lambda count: call(pt.asarray(rows(count, 2))), max(calls, 110), calls)


def test_a_plugins_programs_are_bounded(plugin):
    pt.providers.register("toy", plugin)
    # It keeps two generations of 2,048.
    check_flat(lambda count: (-pt.asarray(rows(count, 1), device="toy")).numpy(), 2100, 2048)


class Owner:
    def method(self, *_):
        pass


def through_a_leafs_hook(owner):
    owner.x = pt.ones(2, requires_grad=True)
    owner.x.register_hook(owner.method)


def through_a_results_hook(owner):
    y = pt.ones(2, requires_grad=True) * 2
    y.register_hook(owner.method)
    owner.loss = y.sum()


def through_a_parameters_hook(owner):
    owner.model = nn.Linear(2, 2)
    owner.model.weight.register_hook(owner.method)
    owner.model(pt.ones(2)).sum().backward()


def through_a_forward_hook(owner):
    owner.model = nn.Linear(2, 2)
    owner.model.register_forward_hook(owner.method)
    owner.y = owner.model(pt.ones(2))


def through_a_backward_hook(owner):
    owner.model = nn.Linear(2, 2)
    owner.model.register_full_backward_hook(owner.method)
    owner.y = owner.model(pt.ones(2, requires_grad=True))


def through_checkpoint(owner):
    owner.y = pt.checkpoint(lambda x: owner.method() or x * x, pt.ones(2, requires_grad=True))


class Remembering(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def through_a_functions_context(owner):
    owner.y = Remembering.apply(pt.ones(2, requires_grad=True), owner)


def through_a_callback(owner):
    owner.step = pt.jit(lambda x: pt.host_callback(owner.method, None, x) or -x)
    owner.y = owner.step(pt.ones(2))


def through_a_callback_under_the_tape(owner):
    owner.step = pt.jit(lambda x: pt.host_callback(owner.method, None, x) or x * x)
    owner.y = owner.step(pt.ones(2, requires_grad=True))


def through_a_compiled_call_under_the_tape(owner):
    owner.y = pt.jit(lambda x: owner.method() or x * x)(pt.ones(2, requires_grad=True))


def through_keep_alive(owner):
    owner.executable = pt.jit(pt.exp).compile(pt.ones(2))
    owner.executable.keep_alive(owner)
    owner.y, owner.token = owner.executable.execute_with_token([pt.ones(2)])


def through_a_pullback(owner):
    owner.pullback = pt.vjp(lambda x: owner.method() or x * x, pt.ones(2))[1]


def through_a_pipeline(owner):
    owner.pipeline = Pipeline([owner.method])
    owner.pipeline.run(pt.ones(2))


def through_a_map_under_way(owner):
    owner.items = Pipeline([pt.abs]).map(pt.ones(2) for _ in iter(owner.method, 0))
    next(owner.items)


def through_shards(owner):
    mapped = pt.parallel.pmap(lambda x: owner.method() or pt.distributed.all_reduce(x), pt.parallel.cpu_devices(2))
    owner.ys = mapped(pt.ones(2, requires_grad=True))


def through_a_binding(owner):
    owner.session = pt.onnx.InferenceSession(exported(network(2), 2))
    owner.session.owner, owner.binding = owner, owner.session.io_binding()


@pytest.mark.parametrize("tie", [name for name in dir() if name.startswith("through_")])
def test_a_cycle_is_collected(tie):
    globals()[tie](owner := Owner())
    reference = weakref.ref(owner)
    del owner
    pt.sync()
    gc.collect()
    assert reference() is None


def test_a_hook_in_a_cycle_is_kept_while_the_tape_can_reach_it():
    def tie():
        owner, y = Owner(), x * 2
        owner.y, owner.factor = y, 3
        y.register_hook(lambda grad: grad * owner.factor)
        return y.sum()

    x = pt.ones(2, requires_grad=True)
    loss = tie()
    gc.collect()
    loss.backward()
    assert x.grad.tolist() == [6, 6]


def on_a_small_stack(work):
    """Any recursion over the nodes overflows it within a few thousand."""
    threading.stack_size(128 << 10)
    # For the streams and the pool.
    os.environ["RUST_MIN_STACK"] = str(128 << 10)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_a_tape_of_a_million_nodes_is_dropped():
    on_a_small_stack(lambda: chains.dropped_tape(1_000_000))


@pytest.mark.parametrize("chain", ["tape", "compiled", "compiled_gradient"])
def test_a_deep_graph(chain):
    on_a_small_stack(lambda: getattr(chains, chain)(5000))


def test_a_deep_onnx_file():
    path = on_a_small_stack(lambda: chains.exported(5000))
    on_a_small_stack(lambda: (chains.session(path), chains.onnx_module(path)))


class Negation(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return -x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    (y := -x).register_hook(lambda _, earlier=x: None)
    return y


@pytest.mark.parametrize("link", ["function", "checkpoint", "hook", "jit", "view"])
def test_a_deep_tape_of_other_links_is_run_and_dropped(link):
    step = {
        "function": Negation.apply,
        "checkpoint": lambda x: pt.checkpoint(pt.negative, x),
        "hook": hooked,
        "jit": pt.jit(pt.negative),
        "view": lambda x: x[None][0],
    }[link]

    def chain(x):
        for _ in range(2000):
            x = step(x)
        return x

    x = pt.ones(2, requires_grad=True)
    on_a_small_stack(lambda: (chain(x).sum().backward(), chain(x).shape))
    assert x.grad.tolist() == [1, 1]
