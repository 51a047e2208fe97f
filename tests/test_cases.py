"""Cases that other runtimes got wrong."""

import inspect
import math

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from pelton.nn import functional as F


def test_an_imported_array_can_be_overwritten():
    array = np.arange(300_000, dtype=np.float32)
    copied, shared = pt.asarray(array), pt.asarray(array, copy=False)
    doubled = shared * 2
    array[:] = -1
    assert np.array_equal(copied.numpy(), np.arange(300_000))
    assert np.array_equal(doubled.numpy(), np.arange(300_000) * 2)
    assert shared.max().item() == -1


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ODD_ARRAYS = {
    "transposed": lambda array: array.T,
    "reversed": lambda array: array[::-1, ::-1],
    "broadcast": lambda array: np.broadcast_to(array[0], (5, 4)),
    "unaligned": unaligned,
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "0-d": lambda array: array[1, 2, ...],
    "field of a record": lambda array: np.rec.fromarrays([array.astype("u1"), array])["f1"],
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("make", ODD_ARRAYS.values(), ids=ODD_ARRAYS)
def test_an_odd_array_gives_what_a_clean_one_does(make, dtype):
    odd = make(np.arange(12, dtype=dtype).reshape(3, 4))
    clean = np.array(odd.tolist(), dtype)
    np.testing.assert_array_equal(pt.asarray(odd).numpy(), clean, strict=True)
    np.testing.assert_array_equal((pt.ones((), dtype) * odd).numpy(), clean, strict=True)


def test_layer_norm_far_from_zero():
    y = F.layer_norm(pt.asarray([40000.0, 40001.0, 40002.0, 40003.0]), (4,))
    np.testing.assert_allclose(y.numpy(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=5e-5)


def test_reductions_over_tens_of_millions_of_values():
    """One block repeated, so that the float64 answers need only that block."""
    block, copies = np.random.default_rng(0).random(10_000, np.float32), 2001
    x, wide = pt.tile(block, copies), block.astype(np.float64)
    answers = {
        pt.sum: wide.sum() * copies,
        pt.mean: wide.mean(),
        pt.var: wide.var(),
        pt.linalg.vector_norm: math.sqrt(wide @ wide * copies),
        pt.logsumexp: math.log(np.exp(wide).sum() * copies),
        lambda x: pt.cumsum(x)[-1]: wide.sum() * copies,
        lambda x: pt.vecdot(x, x): wide @ wide * copies,
        lambda x: x @ x: wide @ wide * copies,
        lambda x: x.reshape(-1, 2).sum(axis=0): wide.reshape(-1, 2).sum(axis=0) * copies,
    }
    for reduction, answer in answers.items():
        np.testing.assert_allclose(reduction(x).numpy(), answer, rtol=1e-6)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "argmax", "argmin", "sort", "argsort", "cumsum"])
def test_nan_in_a_reduction_or_a_sort(name):
    array = np.array([2, np.nan, -1, 5], np.float32)
    np.testing.assert_array_equal(getattr(pt, name)(pt.asarray(array)).numpy(), getattr(np, name)(array))


def test_nan_in_a_comparison():
    x = pt.asarray(math.nan)
    assert [bool(result) for result in (x == x, x < x, x <= x, x > 0, x >= 0, x != x)] == [False] * 5 + [True]


@pytest.mark.parametrize("additive", [False, True])
def test_attention_with_a_row_masked_entirely(additive):
    pt.manual_seed(0)
    operands = [pt.randn(1, 2, 3, 4, requires_grad=True) for _ in range(3)]
    mask = pt.asarray([[True, False, True], [False] * 3, [True] * 3])
    y = F.scaled_dot_product_attention(*operands, pt.where(mask, 0.0, -math.inf) if additive else mask)
    y.sum().backward()
    assert pt.all(y[:, :, 1] == 0) and pt.all(y[:, :, 0] != 0)
    assert all(pt.all(pt.isfinite(operand.grad)) for operand in operands)


def test_cross_entropy_with_every_label_ignored():
    logits = pt.randn(3, 5, requires_grad=True)
    loss = F.cross_entropy(logits, pt.full(3, -100))
    loss.backward()
    assert math.isnan(loss.item())
    assert logits.grad.tolist() == [[0] * 5] * 3


@pytest.mark.parametrize("squared_norm", [lambda x: pt.linalg.norm(x) ** 2, lambda x: x.norm() ** 2, lambda x: x @ x])
def test_gradient_of_the_squared_norm_at_zero(squared_norm):
    assert pt.grad(squared_norm)(pt.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("function", [pt.floor_divide, pt.remainder])
@pytest.mark.parametrize("dtype", [pt.int8, pt.int32, pt.int64, pt.uint64], ids=str)
def test_integer_division_by_zero(function, dtype):
    with pytest.raises(ZeroDivisionError):
        function(pt.ones(3, dtype), pt.asarray([1, 0, 2], dtype)).numpy()


def test_the_smallest_integer_divided_by_minus_one_wraps():
    x = pt.asarray([-(2**31)], pt.int32)
    assert ((x // -1).item(), (x % -1).item()) == (-(2**31), 0)


def test_sums_of_nothing():
    assert pt.sum(pt.zeros(0)).item() == 0
    assert (pt.ones((4, 0)) @ pt.ones((0, 4))).tolist() == [[0] * 4] * 4


def test_one_parameter_under_two_names(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, model = tied(), tied()
    saved[0].weight.data.fill_(3)
    pt.save(saved.state_dict(), tmp_path / "tied.safetensors")
    model.load_state_dict(pt.load(tmp_path / "tied.safetensors"))
    assert model[1].weight is model[0].weight

    model(pt.ones((1, 1))).sum().backward()
    pt.optim.SGD(model.parameters(), lr=0.25).step()
    assert [weight.item() for weight in model.state_dict().values()] == [3 - 0.25 * (2 * 3)] * 2


@pytest.mark.parametrize("optimizer_class", [pt.optim.SGD, pt.optim.AdamW])
def test_an_embedding_index_out_of_range(optimizer_class):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    line = inspect.currentframe().f_lineno + 4

    def step(index):
        optimizer.zero_grad()
        loss = model(pt.asarray([1, index])).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    def weights():
        return [parameter.tolist() for parameter in model.parameters()]

    before = weights()
    with pytest.raises(IndexError, match=rf"test_cases\.py\D+{line}\b"):
        step(20)
    assert weights() == before
    assert math.isfinite(step(2))
    assert all(now != then for now, then in zip(weights(), before, strict=True))
    pt.sync()
