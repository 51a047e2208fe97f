"""What handles share, and when they part. The expected values are PyTorch's."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pelton as pt


def parameter(*values):
    return pt.nn.Parameter(pt.asarray(values, dtype=pt.float32))


@pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "compiled"])
class TestData:
    def test_it_can_be_put_aside_and_back(self, wrap):
        weight = parameter(1, 2)

        def with_zeros():
            old = weight.data
            weight.data = pt.zeros(2)
            meanwhile = weight.data + 1
            weight.data = old
            return meanwhile

        assert (wrap(with_zeros)().tolist(), weight.tolist()) == ([1, 1], [1, 2])

    def test_it_can_be_swapped(self, wrap):
        a, b = parameter(1), parameter(2)

        def swap():
            a.data, b.data = b.data, a.data

        wrap(swap)()
        assert (a.tolist(), b.tolist()) == ([2], [1])

    def test_it_follows_changes_in_place(self, wrap):
        weight = parameter(1)
        held = weight.data

        def change():
            weight.data += 1
            weight.data.mul_(3)

        wrap(change)()
        assert held.tolist() == [6]


def test_data_that_was_left_behind_is_a_tensor_of_its_own():
    weight = parameter(1)
    first, twin = weight.data, weight.data.data
    weight.data = pt.asarray([5.0])
    second = weight.data
    first += 1
    second += 10
    assert [each.item() for each in (first, twin, second, weight)] == [2, 2, 15, 15]


def test_a_state_dict_outlasts_a_conversion_and_follows_a_load():
    model = pt.nn.Linear(3, 2)
    weights, state = model.weight.numpy(), model.state_dict()
    model.half().float()
    assert_array_equal(state["weight"].numpy(), weights, strict=True)
    later = model.state_dict()
    model.to("cpu").load_state_dict(state)
    assert_array_equal(later["weight"], weights)


@pytest.mark.parametrize("look", [pt.Tensor.detach, lambda x: x[:], lambda x: x.reshape(1, 2)])
def test_a_view_that_is_made_a_leaf_can_be_trained(look):
    base = pt.ones(2)
    x = look(base).requires_grad_()
    (x * x).sum().backward()
    pt.optim.SGD([x], lr=0.25).step()
    assert (x.reshape(-1).tolist(), base.tolist()) == ([0.5, 0.5], [0.5, 0.5])


@pytest.mark.parametrize("kept", range(4))
def test_a_change_reaches_whichever_tensor_behind_a_view_lives(kept):
    chain = [pt.zeros(3)]
    for _ in range(4):
        chain.append(chain[-1][:])
    base, view = chain[kept], chain[-1]
    chain.clear()
    view[0] = 1
    assert base.tolist() == [1, 0, 0]
    del base
    view[1] = 2
    assert view.tolist() == [1, 2, 0]


def test_a_long_chain_of_views_is_dropped():
    chain = [pt.zeros(1)]
    for _ in range(200_000):
        chain.append(chain[-1][:])
    last = chain[-1]
    del chain
    assert last.add_(1).item() == 1


@pytest.mark.parametrize(
    "change", [lambda y: y.mul_(5), lambda y: y.__setitem__(0, 1), lambda y: y.copy_(y * y), lambda y: y.__ipow__(2)]
)
def test_a_retained_gradient_is_that_of_the_latest_value(change):
    y = parameter(1, 2) * 2
    y.retain_grad()
    change(y)
    (y * 3).sum().backward()
    assert y.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: x + 1, [2, 2]), (pt.mean, [1, 1]), (lambda x: -pt.concat([x, x[1:]]).double(), [-2, -4])],
)
def test_a_graph_that_saved_nothing_can_be_walked_again(function, expected):
    x = parameter(1, 2)
    loss = function(x).sum()
    loss.backward()
    loss.backward()
    assert x.grad.tolist() == expected


WRITES = {
    "two tensors": lambda x, row, count: x.__setitem__((pt.asarray([row]), pt.asarray([count])), 1),
    "integer and tensor": lambda x, row, count: x.__setitem__((row, pt.asarray([count])), 1),
    "number under a mask": lambda x, row, count: x.__setitem__(
        (pt.arange(len(x))[:, None] == row) & (pt.arange(x.shape[1]) == count), 1
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_threads_lose_none_of_each_others_writes(write):
    rows, steps = 4, 600
    x = pt.zeros((rows, 1 << 17))

    def work(row):
        for count in range(steps):
            write(x, row, count)

    threads = [threading.Thread(target=work, args=(row,)) for row in range(rows)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert x.sum().item() == rows * steps


def extra_bytes(work):
    pt.sync()
    pt.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    work()
    pt.sync()
    return pt.memory_stats()["peak_bytes"] - before


FEW = np.array([3, -1, 3, 0])
KEYS = [(FEW, FEW), (FEW, slice(None), FEW), (5, FEW), (slice(2, 9, 3), FEW, FEW), (FEW, None, slice(2), 1)]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
def test_several_indices_touch_only_what_they_select(key, order):
    expected = np.arange(64**3, dtype=np.float32).reshape(64, 64, 64)
    x, expected = pt.asarray(expected).permute(order), expected.transpose(order)
    assert extra_bytes(lambda: assert_array_equal(x[key], expected[key])) < 1 << 15
    assert_array_equal(x[1::2, 1::3][FEW, FEW], expected[1::2, 1::3][FEW, FEW])
    values = -np.arange(expected[key].size, dtype=np.float32).reshape(expected[key].shape)
    expected[key] = values
    assert extra_bytes(lambda: x.__setitem__(key, values)) < 1 << 15
    assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1e-5,
        lambda x: 70000 * x,
        lambda x: x / 70000,
        lambda x: x * 257,
        lambda x: x.clone().mul_(1e-7),
        lambda x: x - 70000.0,
        lambda x: 0.1003 / x,
    ],
)
def test_a_number_is_not_rounded_to_half_precision(dtype, function):
    x = pt.asarray(np.geomspace(1e-3, 6e4, 200), dtype=dtype)
    assert function(x).dtype == dtype
    assert_array_equal(function(x), function(x.float()).to(dtype))


def test_a_loss_scale_beyond_float16_reaches_the_gradient():
    x = pt.asarray([0.5], dtype=pt.float16, requires_grad=True)
    (x * 70000).backward(pt.asarray([0.25], dtype=pt.float16))
    assert x.grad.item() == np.float16(17500)
