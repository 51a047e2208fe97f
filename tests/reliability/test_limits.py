"""Too large a request and a panic are exceptions. Neither ends the process or wedges a stream."""

import os
import pickle
import resource
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import pelton as pt
from pelton import _core
from pelton.parallel import Pipeline
from reliability.processes import from_child, join_cgroup, needs_namespaces
from reliability.workloads import bits, changed, long_work, results, workloads

PAGE = os.sysconf("SC_PAGE_SIZE")


def mapped_and_resident_bytes():
    return [int(pages) * PAGE for pages in Path("/proc/self/statm").read_text().split()[:2]]


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_and_resident_bytes()[0] + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def outer_product(x):
    return (x[:, None] @ x[None]).softmax(0)


def check_refused_everywhere(size):
    """Asks for `size` bytes in each way of running."""
    small, large = pt.ones(4), pt.ones(int((size / 4) ** 0.5))
    sizes, devices = {"x": {0: "n"}}, pt.parallel.cpu_devices(1)
    pt.onnx.export(outer_product, (small,), "outer.onnx", dynamic=sizes)
    session = pt.onnx.InferenceSession("outer.onnx")
    ways = [
        outer_product,
        pt.jit(outer_product, dynamic=sizes),
        lambda x: session.run(None, {"x": x.numpy()})[0],
        pt.onnx.load("outer.onnx"),
        lambda x: pt.parallel.pmap(outer_product, devices)(x)[0],
        Pipeline([pt.abs, outer_product]).run,
    ]
    for way in ways:
        with pytest.raises(MemoryError) as caught:
            way(large)[0, 0].item()
        assert isinstance(caught.value, pt.Error)
        assert way(small)[0, 0].item() == 0.25
    assert long_work(pt.ones((512, 512))).mean().item() == 1


def test_more_than_the_machine_has():
    def give_up_before_the_machine_suffers():
        while mapped_and_resident_bytes()[1] < 1 << 29:
            time.sleep(0.005)
        os.write(2, b"the request was granted, and is being filled")
        os._exit(1)

    threading.Thread(target=give_up_before_the_machine_suffers, daemon=True).start()
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    check_refused_everywhere((int(fields["MemTotal:"]) + int(fields["SwapTotal:"])) * 1100)


@needs_namespaces
@pytest.mark.parametrize(
    ("version", "limit", "usage"), [(1, "limit_in_bytes", "usage_in_bytes"), (2, "max", "current")]
)
def test_more_than_the_cgroup_has_left(version, limit, usage):
    join_cgroup(version, "memory", {f"pod/box/memory.{limit}": 1 << 30, f"pod/box/memory.{usage}": 900 << 20})
    check_refused_everywhere(150 << 20)


def test_more_than_the_address_space_allows():
    long_work(pt.ones((512, 512))).numpy()
    with room_for(1 << 30):
        check_refused_everywhere(2 << 30)


def test_the_scratch_space_of_a_kernel_is_a_request_like_any_other():
    long_work(pt.ones((512, 512))).numpy()
    line, image = pt.broadcast_to(pt.ones(1), (1 << 30,)), pt.broadcast_to(pt.ones(1), (1, 1, 1 << 15, 1 << 15))
    functional, one = pt.nn.functional, pt.ones(1, requires_grad=True)
    requests = [
        lambda: pt.argsort(line),
        lambda: pt.topk(line, 1 << 29)[0],
        lambda: pt.cumsum(line, 0),
        lambda: pt.unique_values(line),
        lambda: pt.randperm(1 << 30),
        lambda: pt.repeat(pt.ones(2), pt.asarray([1 << 29] * 2)),
        lambda: functional.conv2d(image, pt.ones((1, 1, 3, 3)), padding=1),
        lambda: functional.max_pool2d(image, 2),
        lambda: functional.interpolate(pt.ones((1, 1, 2)), size=1 << 30, mode="linear"),
        lambda: pt.autograd.grad((line * one).sum(), one)[0],
        lambda: pt.jit(lambda: pt.arange(1 << 30))(),
        lambda: pt.asarray(np.broadcast_to(np.float32(1), 1 << 30)),
        lambda: line,
    ]
    with room_for(1 << 28):
        for request in requests:
            with pytest.raises(MemoryError):
                request().numpy()


def test_cached_memory_is_given_up_before_a_request_fails():
    pt.ones(1 << 24).sum().item()
    assert pt.memory_stats()["cached_bytes"] >= 64 << 20
    with room_for(48 << 20):
        assert pt.ones(3 << 23).sum().item() == 3 << 23


@pytest.mark.parametrize("wrap", ["eager", "jit"])
def test_a_step_that_runs_out_of_memory_spares_the_weights(wrap):
    weight = pt.ones((), requires_grad=True)
    optimizer = pt.optim.Adam([weight])

    def step(x):
        optimizer.zero_grad()
        (loss := (outer_product(x * weight) + weight).sum()).backward()
        optimizer.step()
        return loss

    step = pt.jit(step, dynamic={"x": {0: "n"}}) if wrap == "jit" else step
    step(pt.ones(4)).item()
    before = bits(weight, *optimizer.state[weight].values())
    with pytest.raises(MemoryError):
        step(pt.broadcast_to(pt.ones(1), (1 << 23,))).item()
    assert bits(weight, *optimizer.state[weight].values()) == before
    step(pt.ones(4)).item()
    assert optimizer.state[weight]["step"].item() == 2


@pytest.mark.parametrize("place", ["call", "kernel", "program"])
def test_a_panic_is_an_error_after_which_everything_works(place, plugin):
    def panic(_=None):
        return _core.panic(place).numpy()

    works = workloads(plugin)
    expected = results(works)
    ways = [panic, Pipeline([pt.abs, panic]).run, pt.parallel.pmap(panic, pt.parallel.cpu_devices(2))]
    with open(os.devnull, "w") as nothing:
        # Rust reports a panic there as well.
        usual = os.dup(2)
        os.dup2(nothing.fileno(), 2)
        try:
            for way in ways:
                with pytest.raises(RuntimeError) as caught:
                    way(pt.ones(2))
                assert isinstance(pickle.loads(pickle.dumps(caught.value)), pt.Error)
        finally:
            os.dup2(usual, 2)
    assert from_child(lambda: changed(works, expected)) == str(changed(works, expected)) == "[]"
