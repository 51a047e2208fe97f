"""The GPU's kernels at the edges of their tiles, runs and levels, which the conformance suite's sizes do not reach."""

import itertools

import numpy as np
import pytest

import pelton as pt
import pelton.nn.functional as F
from conformance import references
from conformance.harness import EXACT, POINTWISE, SUMMED, assert_close
from gpus import GPU


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def on_gpu(function, *arrays):
    return function(*(pt.asarray(array, device=GPU) for array in arrays))


def check(function, reference, *arrays, accuracy=SUMMED, tolerance=1e-6):
    """`reference` gets floats as float64."""
    actual = on_gpu(function, *arrays)
    expected = reference(*(array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays))
    if not isinstance(expected, tuple):
        actual, expected = [actual], [expected]
    for tensor, array in zip(actual, expected, strict=True):
        assert_close(tensor, np.asarray(array), tolerance, accuracy)


def check_gradients(function, *arrays):
    """Against the CPU's, in float64."""

    def gradients(*tensors):
        return pt.grad(lambda *xs: pt.sum(pt.sin(function(*xs))), tuple(range(len(arrays))))(*tensors)

    def reference(*wide):
        return tuple(gradient.numpy() for gradient in gradients(*map(pt.asarray, wide)))

    check(gradients, reference, *arrays, tolerance=2e-5)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 300, 70), (70, 300, 2), (3, 1, 3), (31, 7, 33), (32, 8, 32), (33, 9, 63), (64, 16, 64), (65, 17, 129),
        (127, 513, 64), (5, 4097, 5), (4, 70_001, 3), (4, 0, 4), (0, 4, 4),
    ],
)  # fmt: skip
def test_matrix_products(rng, rows, depth, columns):
    a, b = floats(rng, rows, depth), floats(rng, depth, columns)
    check(pt.matmul, np.matmul, a, b)
    check(lambda a, b: a.T @ b.T, lambda a, b: a.T @ b.T, a.T.copy(), b.T.copy())


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 5, 9), (9, 7)), ((5, 9), (3, 9, 7)), ((2, 1, 5, 9), (3, 9, 7)), ((2, 3, 65, 9), (2, 3, 9, 66))],
)
def test_batches_of_products(rng, left, right):
    check(pt.matmul, np.matmul, floats(rng, *left), floats(rng, *right))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_products_wrap(rng, dtype):
    limits = np.iinfo(dtype)
    check(
        pt.matmul, np.matmul, *(rng.integers(limits.min, limits.max, shape, dtype) for shape in [(65, 600), (600, 64)])
    )


@pytest.mark.parametrize(
    ("x", "weight", "settings"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 3), {"padding": 1}),
        ((2, 6, 11, 10), (8, 3, 3, 2), {"stride": 2, "padding": 2, "groups": 2}),
        ((1, 4, 12, 13), (4, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 4}),
        ((3, 4, 16, 15), (3, 4, 3, 4), {"stride": 3, "dilation": 2}),
        ((1, 4, 16, 15), (3, 4, 4, 3), {"stride": 4, "dilation": 2, "padding": 5}),
        ((2, 5, 7, 7), (66, 5, 1, 1), {"stride": 2}),
        ((2, 3, 40), (4, 3, 5), {"stride": 2, "padding": 3}),
        ((1, 3, 5, 6, 4), (4, 3, 2, 3, 2), {"stride": 2, "padding": 1}),
    ],
)
def test_convolutions(rng, x, weight, settings):
    def convolve(x, weight):
        return {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.ndim](x, weight, **settings)

    arrays = floats(rng, *x), floats(rng, *weight) / 4
    check(convolve, lambda x, weight: references.conv(x, weight, **settings), *arrays)
    check_gradients(convolve, *arrays)


def test_max_pooling_picks_the_first_maximum_or_the_last_nan():
    x = np.array([[[-np.inf, -np.inf, 1, 1, np.nan, np.nan, 2, 5]]], np.float32)
    expected = np.array([[[-np.inf, 1, np.nan, np.nan]]]), np.array([[[0, 2, 5, 5]]])
    check(lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True), lambda _: expected, x, accuracy=EXACT)


def test_max_pooling_over_a_large_window(rng):
    x = floats(rng, 1, 2, 260, 260)
    check(lambda x: F.max_pool2d(x, 260), lambda x: x.max((2, 3), keepdims=True), x, accuracy=EXACT)


def test_the_gradient_of_overlapping_pooling(rng):
    check_gradients(lambda x: F.max_pool2d(x, 3, 2, 1), floats(rng, 2, 3, 9, 10))


@pytest.mark.parametrize("shape", [(1, 1), (3, 15), (3, 16), (130, 17), (2, 2048), (3, 2049), (4100, 33)])
def test_reductions_along_each_axis(rng, shape):
    x, ties = floats(rng, *shape), rng.integers(0, 50, shape)
    for axis in (0, 1, None):
        check(lambda x, axis=axis: pt.sum(x, axis=axis), lambda x, axis=axis: x.sum(axis), np.abs(x))
        check(lambda x, axis=axis: pt.argmax(x, axis=axis), lambda x, axis=axis: x.argmax(axis), ties)


@pytest.mark.parametrize(("shape", "axis"), [((5_000_000,), 0), ((1_000_000, 3), 0)])
def test_long_sums_keep_their_accuracy(shape, axis):
    check(lambda x: pt.sum(x, axis=axis), lambda x: x.sum(axis), np.full(shape, 0.1, np.float32), accuracy=POINTWISE)


def test_a_fused_loop_with_stores_and_several_totals(rng):
    def statistics(xp, x, scale):
        y = x * scale + 1
        return y, xp.sum(y * y, axis=1), xp.max(y, axis=1), xp.concat([y - 1, y * 2], axis=1)

    compiled = pt.jit(lambda x, scale: statistics(pt, x, scale))
    for width in (5, 3000):
        check(compiled, lambda x, scale: statistics(np, x, scale), floats(rng, 7, width), floats(rng, 7, 1))


@pytest.mark.parametrize("shape", [(3, 1), (130, 4), (67, 5), (3, 513), (2, 4096), (2, 4097)])
def test_softmax_and_norms_along_rows(rng, shape):
    x, weight = floats(rng, *shape), floats(rng, shape[1])
    check(lambda x: F.softmax(x.T, -1), lambda x: references.softmax(x.T, -1), x.T.copy(), accuracy=POINTWISE)
    check(lambda x: F.log_softmax(x, -1), lambda x: references.log_softmax(x, -1), x)
    check(lambda x, w: F.layer_norm(x, shape[1:], w, w), lambda x, w: references.standardized(x, -1) * w + w, x, weight)
    check(lambda x, w: F.rms_norm(x, shape[1:], w, 1e-5), references.rms_norm, x, weight)
    check_gradients(lambda x, w: F.softmax(x, -1) * w, x, weight)


@pytest.mark.parametrize("length", [1, 16, 17, 256, 257, 70_000])
def test_scans(rng, length):
    for axis, x in [(0, rng.integers(-9, 9, (length, 3))), (1, rng.random((2, length), np.float32))]:
        check(lambda x, axis=axis: pt.cumulative_sum(x, axis=axis), lambda x, axis=axis: x.cumsum(axis), x)


@pytest.mark.parametrize("length", [0, 1, 2, 127, 128, 129, 70_000])
def test_sorts_are_stable(rng, length):
    x = rng.choice(np.float32([-np.inf, -1, -0.0, 0, 2, 3, np.inf, np.nan]), (2, length))
    check(pt.argsort, lambda x: np.argsort(x, stable=True), x)
    check(lambda x: pt.argsort(x.T, axis=0, descending=True).T, references.descending_order, x)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searches(rng, side):
    arrays = np.sort(rng.integers(0, 500, 1000)), rng.integers(-5, 505, (3, 200))
    check(lambda *xs: pt.searchsorted(*xs, side=side), lambda *xs: np.searchsorted(*xs, side=side), *arrays)


def test_nonzero(rng):
    check(pt.nonzero, np.nonzero, rng.random((70, 90)) < 0.3)


@pytest.mark.parametrize(("size", "updates"), [(1, 70_000), (7, 8193), (300, 100)])
def test_scatters_apply_their_updates_in_order(rng, size, updates):
    x, indices, values = floats(rng, 2, size), rng.integers(0, size, (2, updates)), floats(rng, 2, updates)
    # The same additions in the same order give the same bits.
    added, replaced = (references.scatter(x, indices, values, add) for add in (True, False))
    check(lambda x, *rest: x.scatter_add(1, *rest), lambda *_: added, x, indices, values, accuracy=EXACT)
    check(lambda x, *rest: x.scatter(1, *rest), lambda *_: replaced, x, indices, values, accuracy=EXACT)


def test_indexing_several_axes_of_a_transposed_tensor(rng):
    def pick(x, rows, columns):
        return x.mT[:, rows, columns]

    x, rows, columns = floats(rng, 3, 6, 5), rng.integers(-5, 5, 40), rng.integers(-6, 6, 40)
    check(pick, pick, x, rows, columns, accuracy=EXACT)
    check_gradients(lambda x: pick(x, *(pt.asarray(index, device=x.device) for index in (rows, columns))), x)


def test_a_compiled_update_spares_a_value_that_is_still_needed(rng):
    def updates(copy, x):
        first = x * 2
        row, second = first[1], copy(first)
        second[1] = 5
        second[:, 0] = second[:, 1]
        second[2] += 1
        return row + 1, second

    compiled = pt.jit(lambda x: updates(lambda x: x.reshape(3, 4).clone(), x))
    check(compiled, lambda x: updates(np.copy, x), floats(rng, 3, 4))


def test_concatenating_more_parts_than_a_kernel_has_buffers(rng):
    compiled = pt.jit(lambda *parts: pt.concat([-part for part in parts], axis=1))
    check(compiled, lambda *parts: -np.concatenate(parts, 1), *floats(rng, 70, 2, 3), accuracy=EXACT)


def test_many_axes_that_cannot_be_merged(rng):
    order = list(range(64))[::-1]
    x = floats(rng, *[2] * 12, *[1] * 52)
    check(lambda x: pt.permute_dims(x, order) + 1, lambda x: x.transpose(order) + 1, x)
    check(lambda x: pt.sum(x, axis=(0, 2, 4, 63)), lambda x: x.sum((0, 2, 4, 63)), x)


OPTIMIZERS = {
    "adam": lambda weights: pt.optim.Adam(weights, 0.01, (0.9, 0.999999), weight_decay=0.1, amsgrad=True),
    "adam without momentum": lambda weights: pt.optim.Adam(weights, 0.01, (0.0, 0.9)),
    "adamw": lambda weights: pt.optim.AdamW(weights, 0.01),
    "sgd": lambda weights: pt.optim.SGD(weights, 0.1, weight_decay=0.1),
    "nesterov": lambda weights: pt.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
    "dampened": lambda weights: pt.optim.SGD(weights, 0.1, momentum=0.9, dampening=0.3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_follow_float64(rng, name):
    def train(start, *gradients):
        weight = pt.nn.Parameter(start)
        optimizer = OPTIMIZERS[name]([weight])
        for gradient in itertools.chain(gradients, gradients):
            weight.grad = gradient
            optimizer.step()
        return weight.detach()

    # Small weights, so that the updates' errors are not lost in them.
    arrays = floats(rng, 3, 50) / 100, *floats(rng, 2, 3, 50)
    check(train, lambda *wide: train(*map(pt.asarray, wide)).numpy(), *arrays)
