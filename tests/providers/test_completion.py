"""Runs that finish after they return, and runs that call the host."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import pelton as pt
from onnx_models import normal

VECTOR = pt.Spec((3,), pt.float32)


@pytest.fixture
def late(plugin):
    return plugin("table.run = run_with_ticket, table.wait = wait_for_ticket")


@contextmanager
def holding(provider):
    provider.functions["hold"](1)
    try:
        yield
    finally:
        provider.functions["hold"](0)


def test_a_tensor_is_ready_only_when_its_ticket_is_done(late):
    x = pt.asarray([1.0, 2.0], device="example")
    with holding(late):
        y = -(x + x)
        # This plugin's download waits for no ticket, so it shows that both runs have returned.
        assert y.tolist() == [-2, -4]
        assert (x.is_ready(), y.is_ready()) == (True, False)
    assert y.is_ready()


@pytest.mark.parametrize("way", ["token", "sync", "sync of the device"])
def test_waiting_ends_only_when_the_ticket_is_done(late, way):
    x = pt.ones(2, device="example")
    executable = pt.jit(lambda x: x + x).compile(x)
    with holding(late):
        (y,), token = executable.execute_with_token([x])
        wait = {"token": token.wait, "sync": pt.sync, "sync of the device": lambda: pt.sync("example:0")}[way]
        (waiter := threading.Thread(target=wait)).start()
        waiter.join(0.05)
        assert (waiter.is_alive(), token.is_ready(), y.is_ready()) == (True, False, False)
    waiter.join()
    assert y.is_ready()
    token.wait()
    assert token.is_ready()


def test_a_failure_of_the_device_is_raised_by_sync_once(late):
    x = pt.ones(2, device="example")
    late.functions["fail_in"]("wait")
    assert (x + x).tolist() == [2, 2]
    with pytest.raises(pt.errors.ExecutionError, match=r"example:0.*wait went wrong"):
        pt.sync()
    pt.sync()


def test_asking_whether_a_tensor_is_ready_hides_no_failure(late):
    y = -pt.ones(2, device="example")
    y.numpy()
    late.functions["fail_in"]("wait")
    assert y.is_ready()
    with pytest.raises(pt.errors.ExecutionError, match="wait went wrong"):
        pt.sync()


def test_a_ticket_without_a_way_to_wait_is_an_error(plugin):
    plugin("table.run = run_with_ticket")
    assert (-pt.ones(2, device="example")).tolist() == [-1, -1]
    with pytest.raises(pt.errors.ExecutionError, match="cannot wait"):
        pt.sync()
    pt.sync()


def test_callbacks_are_answered_in_order(example):
    seen = []

    @pt.jit
    def function(x):
        pt.host_callback(seen.append, None, x + 1)
        specs = (VECTOR, pt.Spec((), pt.int64))
        waves, largest = pt.host_callback(lambda a, b: (np.sin(a * b), a.argmax()), specs, x, -x)
        pt.host_callback(seen.append, None, largest)
        return waves * 2

    x = normal(3)
    np.testing.assert_allclose(function(pt.asarray(x, device="example")).numpy(), np.sin(-x * x) * 2, rtol=1e-6)
    pt.sync()
    assert [array.tolist() for array in seen] == [(x + 1).tolist(), x.argmax()]
    assert example.functions["stats"]()["runs"] == 1


def test_a_callback_may_use_the_plugin(example):
    def doubled(array):
        inner = pt.asarray(array, device="example")
        return (inner + inner).numpy() * example.functions["computes"]("add")

    function = pt.jit(lambda x: -pt.host_callback(doubled, VECTOR, x))
    assert function(pt.asarray([1.0, 2.0, 3.0], device="example")).tolist() == [-2, -4, -6]


def test_a_callbacks_exception_reaches_the_caller(example):
    def broken(array):
        raise KeyError("from the callback")

    x = pt.ones(3, device="example")
    with pytest.raises(KeyError, match="from the callback"):
        pt.jit(lambda x: -pt.host_callback(broken, VECTOR, x + x))(x).numpy()
    assert example.functions["stats"]()["buffers"] == 1


def test_a_plugin_can_refuse_callbacks(plugin):
    plugin(without="host_callback")
    function, x = pt.jit(lambda x: -pt.host_callback(np.exp, VECTOR, x)), pt.zeros(3, device="example")
    with pytest.raises(NotImplementedError, match=r"host_callback.*not supported on example:0"):
        function(x)
    with pt.providers.fallback("cpu"):
        assert function(x).tolist() == [-1, -1, -1]
