"""When weights are packed, and how many bytes that takes, by the allocator's counts."""

import gc

import numpy as np
import pytest

import pelton as pt
from pelton import nn

SIDE = 512
HALVES = pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16], ids=str)


def integers(*shape):
    """Their sums are exact in any order, and in half precision too."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(np.float32)


def layer_of(dtype):
    layer = nn.Linear(SIDE, SIDE, bias=False)
    layer.load_state_dict({"weight": pt.asarray(integers(SIDE, SIDE))})
    return layer.to(dtype).requires_grad_(False)


def expected(rows):
    return integers(rows, SIDE) @ integers(SIDE, SIDE).T


def bytes_per_weight(work):
    """The bytes that `work` leaves live, and its peak, for each number of a weight."""
    gc.collect()
    pt.sync()
    before = pt.memory_stats()["live_bytes"]
    pt.reset_peak_memory()
    work()
    pt.sync()
    return tuple(int((pt.memory_stats()[name] - before) / SIDE**2 + 0.1) for name in ("live_bytes", "peak_bytes"))


def check(function, rows, dtype=pt.float32):
    np.testing.assert_array_equal(function(pt.asarray(integers(rows, SIDE)).astype(dtype)).numpy(), expected(rows))


@pytest.mark.parametrize(("dtype", "size"), [(pt.float32, 4), (pt.float16, 2), (pt.bfloat16, 2)], ids=str)
def test_compiling_packs_a_weight_in_its_own_size(dtype, size):
    compiled, x = pt.jit(layer_of(dtype)), pt.zeros((16, SIDE), dtype=dtype)
    assert bytes_per_weight(lambda: compiled.compile(x)) == (size, size)
    assert bytes_per_weight(lambda: [check(compiled, 16, dtype) for _ in range(4)]) == (0, 0)


def test_a_weight_in_a_loop_is_packed_by_compiling():
    layer = layer_of(pt.float32)
    compiled = pt.jit(lambda x: pt.while_loop(lambda x: x.sum() > 0, layer, x))
    assert bytes_per_weight(lambda: compiled.compile(pt.zeros((16, SIDE))))[0] == 4


@pytest.mark.parametrize(("dtype", "size"), [(pt.float32, 4), (pt.float16, 2)], ids=str)
def test_one_run_of_a_session_packs_for_every_batch_size(dtype, size, tmp_path):
    path = tmp_path / "layer.onnx"
    pt.onnx.export(layer_of(dtype), (pt.zeros((2, SIDE), dtype=dtype),), path, dynamic={"input": {0: "rows"}})
    session = pt.onnx.InferenceSession(path)

    def run(x):
        return pt.asarray(session.run(None, {"input": x.numpy()})[0])

    assert bytes_per_weight(lambda: check(run, 1, dtype)) == (size, size)
    assert bytes_per_weight(lambda: [check(run, rows, dtype) for rows in (1, 1, 7, 7, 16, 16)]) == (0, 0)


@HALVES
@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_eager_product_never_widens_a_weight_whole(dtype, is_mixed):
    layer, x_dtype = layer_of(dtype), pt.float32 if is_mixed else dtype
    for function in layer, lambda x: x @ layer.weight.T:
        assert bytes_per_weight(lambda f=function: [check(f, rows, x_dtype) for rows in (1, 1, 7, 7, 16, 16)]) == (0, 0)


@HALVES
def test_a_gradient_passes_through_a_half_weight_in_float32(dtype):
    x = pt.asarray(integers(3, SIDE)).requires_grad_()
    layer_of(dtype)(x).sum().backward()
    assert x.grad.dtype == pt.float32
    np.testing.assert_array_equal(x.grad.numpy(), np.ones((3, SIDE)) @ integers(SIDE, SIDE))


@pytest.mark.parametrize("update", ["inside", "outside", "functional"])
def test_a_weight_that_changes_after_each_call_is_never_packed(update):
    weight, x = pt.asarray(integers(SIDE, SIDE)).astype(pt.float32, copy=True), pt.ones((16, SIDE))

    @pt.jit
    def step(*argument):
        y = nn.functional.linear(x, *argument or [weight])
        if update == "inside":
            weight.add_(1)
        return y

    def train():
        for _ in range(4):
            step(*[weight] if update == "functional" else []).numpy()
            if update != "inside":
                with pt.no_grad():
                    weight.add_(1)
                pt.sync()

    weight.requires_grad_(update == "outside")
    assert bytes_per_weight(train) == (0, 0)


def test_compiling_packs_filters():
    conv = nn.Conv2d(SIDE, SIDE, 1, bias=False).requires_grad_(False)
    compiled, x = pt.jit(conv), pt.ones((1, SIDE, 2, 2))
    assert bytes_per_weight(lambda: compiled.compile(x))[0] == 4
    assert bytes_per_weight(lambda: [compiled(x).numpy() for _ in range(3)]) == (0, 0)
