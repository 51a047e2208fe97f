"""Asynchronous dispatch, late errors, and tensors as values."""

import inspect
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pelton as pt


def slow_ones():
    """A matrix of ones behind far more work than the calls that a test makes while it is pending."""
    x = mean = pt.full((1024, 1024), 1 / 1024)
    for _ in range(12):
        x = x @ mean
    return x * 1024


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@pytest.fixture(params=["inline", "queued"])
def ones(request):
    return pt.ones((4, 4)) if request.param == "inline" else slow_ones()[:4, :4]


def test_calls_return_before_their_work_is_done():
    x = slow_ones()
    part = x[2:6, ::-2].T.reshape(-1)[pt.asarray([0, 5])]
    x[x > 2] = 0
    with pytest.raises(ValueError, match=r"add: shapes \(2,\) and \(3,\) do not broadcast"):
        part + pt.ones(3)
    with pytest.raises(TypeError, match="bitwise_and: is not defined for float32"):
        part & part
    assert (part.shape, part.dtype, part.is_ready(), x.is_ready()) == ((2,), pt.float32, False, False)
    pt.sync()
    assert part.is_ready()
    assert part.tolist() == [1, 1]


def test_cheap_independent_work_does_not_queue():
    pending = slow_ones()
    assert (pt.ones(3) + 1).is_ready()
    assert not pending.is_ready()
    pt.sync()


@pytest.mark.parametrize("wait", [lambda x: x.numpy(), lambda x: x[0, 0].item(), lambda x: pt.sync(), pt.nonzero])
def test_other_threads_run_during_a_wait(wait):
    go, saw_pending = threading.Event(), []
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread runs only if the wait lets go of the GIL.
    sys.setswitchinterval(100)
    try:
        thread = threading.Thread(target=lambda: (go.wait(), saw_pending.append(not x.is_ready())))
        thread.start()
        x = slow_ones()
        go.set()
        wait(x)
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert saw_pending == [True]


def test_a_late_error_names_its_line_and_poisons_only_what_depends_on_it(ones):
    picked, line = ones[pt.asarray([1, 20])], this_line()
    dependent, independent = (picked * 2).sum(), ones.sum()
    assert independent.item() == 16
    for poisoned in (dependent, picked):
        with pytest.raises(IndexError, match="index 20 is out of range") as caught:
            poisoned.numpy()
        assert line in str(caught.value)
        assert isinstance(caught.value, pt.Error)
    pt.sync()


def test_sync_raises_an_unseen_error_once(ones):
    _, line = 1 // ones.astype(pt.int32).mul_(0), this_line()
    with pytest.raises(ZeroDivisionError) as caught:
        pt.sync()
    assert line in str(caught.value)
    pt.sync()


def test_a_failed_update_keeps_a_parameter_and_poisons_a_plain_tensor(ones):
    bad = ones[pt.asarray([9])]
    weight, plain = pt.nn.Parameter(pt.ones((4, 4))), pt.ones((4, 4))
    weight.data -= bad
    weight.data = weight.data * bad
    with pt.no_grad():
        weight[pt.asarray([0, 7])] = 5
    plain -= bad
    assert_array_equal(weight.data, np.ones((4, 4)))
    with pytest.raises(IndexError, match="index 9"):
        plain.numpy()
    with pytest.raises(IndexError, match="index 7"):
        pt.sync()
    assert plain.zero_().sum().item() == 0


def test_a_failed_forward_pass_poisons_every_gradient(ones):
    unrelated = pt.ones((), requires_grad=True)
    (ones[pt.asarray([9])].sum() + unrelated).backward()
    with pytest.raises(IndexError):
        unrelated.grad.item()


def test_blocking_mode_finishes_or_raises_at_the_call():
    pt.set_blocking(True)
    try:
        assert slow_ones().is_ready()
        with pytest.raises(IndexError):
            pt.ones(3)[pt.asarray([3])]
        weight = pt.nn.Parameter(pt.ones(3))
        with pytest.raises(IndexError):
            weight.data[pt.asarray([3])] = 0
        assert weight.tolist() == [1, 1, 1]
    finally:
        pt.set_blocking(False)
    pt.sync()


def test_too_much_memory_is_an_error():
    with pytest.raises(MemoryError, match="cannot allocate"):
        pt.ones(1 << 56).sum().item()
    with pytest.raises(ValueError, match="too large"):
        pt.ones((1 << 40, 1 << 40))


def test_shared_memory_is_read_before_the_call_returns_and_never_written():
    source = np.ones((1024, 1024), np.float32)
    shared = pt.asarray(source, copy=False)
    total, kept = slow_ones() + shared, pt.zeros((1024, 1024)).copy_(shared)
    source[:] = 5
    assert shared[0, 0].item() == 5
    shared += 1
    assert (total.max().item(), kept.max().item(), source.max()) == (2, 1, 5)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_an_in_place_change_reaches_views_and_no_other_value(size):
    x = pt.zeros(size)
    part, detached, same, doubled = x[1:], x.detach(), x.data, x * 2
    x += 1
    x[2] = 5
    assert [tensor.sum().item() for tensor in (part, detached, doubled, x, same)] == [
        size + 3,
        size + 4,
        0,
        size + 4,
        size + 4,
    ]


def test_an_in_place_change_reuses_memory_that_nobody_else_holds():
    x = pt.zeros(1 << 20)
    pt.sync()
    pt.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    x += 1
    x[5:] *= 2
    x[pt.asarray([0])] = 7
    pt.sync()
    after_slices = pt.memory_stats()["peak_bytes"]
    pt.reset_peak_memory()
    x *= 3
    x[0] = 1
    assert x[:7].tolist() == [1, 3, 3, 3, 3, 6, 6]
    assert pt.memory_stats()["peak_bytes"] - before < 4096
    assert after_slices - before < (4 << 20) + 4096


def test_in_place_results_must_fit():
    x = pt.arange(3)
    with pytest.raises(TypeError, match="cannot store a result of float32 in a tensor of int64"):
        x /= 2
    with pytest.raises(ValueError, match=r"\(2, 3\) does not broadcast to \(3,\)"):
        x += pt.ones((2, 3), dtype=pt.int64)
    assert x.tolist() == [0, 1, 2]


def test_threads_lose_no_update_to_a_shared_tensor():
    total, weight = pt.zeros(1 << 20), pt.ones(1 << 20, requires_grad=True)

    def work():
        for _ in range(25):
            total.add_(1)
            (2 * weight).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (total.min().item(), weight.grad.min().item()) == (100, 200)
