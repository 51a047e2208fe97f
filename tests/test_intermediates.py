"""No function needs memory that grows faster than its operands and its result."""

import numpy as np
import pytest

import pelton as pt
from pelton import _core, nn
from pelton.nn import _distances
from pelton.nn import functional as F

N = 2000


def labels():
    return pt.arange(N)


# Each has a function and the shapes of its operands. A careless decomposition would need N times their memory or so.
CASES = {
    "resizing a row to a column": (lambda x: F.interpolate(x, (N, 1), mode="bilinear"), (1, 1, 1, N)),
    "the nearest of a row in a column": (lambda x: F.interpolate(x, (N, 1)), (1, 1, 1, N)),
    "pooling a column to a row": (lambda x: F.adaptive_max_pool2d(x, (1, N)), (1, 1, N, 1)),
    "a matrix for a batch of rows": (pt.matmul, (200, 1, 200), (1, 200, 200)),
    "a matrix for a batch of columns": (pt.matmul, (200, 200), (200, 200, 1)),
    "each row with each column": (pt.matmul, (50, 1, 1, N), (1, 50, N, 1)),
    "antialiasing": (lambda x: F.interpolate(x, (2, N // 3), mode="bicubic", antialias=True), (1, 1, 2, N)),
    "padding a row to a column": (lambda x: F.pad(x, (0, 1 - N, 0, N)), (1, N)),
    "the cosine of each pair": (lambda a, b: F.cosine_similarity(a[:, None], b[None], -1), (200, 200), (200, 200)),
    "the distance of each pair": (lambda a, b: F.pairwise_distance(a[:, None], b), (600, 100), (600, 100)),
    "the product of each pair": (lambda a, b: pt.vecdot(a[:, None], b), (200, 200), (200, 200)),
    "einsum that broadcasts": (lambda a, b: pt.einsum("ijk,ijk->ij", a, b), (200, 1, 200), (1, 200, 200)),
    "a chain in einsum": (lambda *x: pt.einsum("i,j,j->i", *x), (N,), (N,), (N,)),
    "smoothed labels": (lambda x: F.cross_entropy(x, labels()[:2], label_smoothing=0.1), (2, N)),
    "embedding": (lambda table: F.embedding(labels(), table, max_norm=1, scale_grad_by_freq=True), (N, 2)),
    "draws": (lambda x: pt.multinomial(x.abs(), N, True), (N,)),
    "searchsorted": (lambda x: pt.searchsorted(x, x), (N,)),
    "isin": (lambda x: pt.isin(x, x), (N,)),
    "unique": (lambda x: pt.unique_all(x).values, (N,)),
    "repeat": (lambda x: pt.repeat(x, labels() % 3), (N,)),
    "running product": (pt.cumulative_prod, (N,)),
    "diagonal": (pt.linalg.diagonal, (2, N)),
    "recurrence": (lambda x: nn.GRU(4, 4)(x)[0], (100, 20, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(name):
    function, *shapes = CASES[name]
    operands = [pt.rand(shape, requires_grad=True) for shape in shapes]
    pt.sync()
    _core.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    result = function(*operands)
    if result.requires_grad:
        result.sum().backward()
    pt.sync()
    elements = sum(x.numel() for x in (result, *operands))
    assert pt.memory_stats()["peak_bytes"] - before < 20 * 4 * elements


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_long_attention_with_a_bias_that_trains(wrap):
    """With equal scores, query `i` gives the mean of the values up to `i`."""
    length = 5000
    values, counts = np.random.default_rng(0).standard_normal((length, 1), np.float32), np.arange(1, length + 1)
    zeros, means = pt.zeros((length, 1)), values.cumsum(dtype=float) / counts

    def total(bias):
        return F.scaled_dot_product_attention(zeros, zeros, pt.asarray(values), bias, is_causal=True).sum()

    pt.sync()
    _core.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    gradient = wrap(pt.grad(total))(pt.zeros((1, length))).numpy()[0]
    assert pt.memory_stats()["peak_bytes"] - before < 6 * length**2
    later = [terms[::-1].cumsum()[::-1] for terms in (1 / counts, means / counts)]
    np.testing.assert_allclose(gradient, values[:, 0] * later[0] - later[1], atol=1e-3)


def test_a_tie_goes_to_the_first_element_where_pooling_widens():
    _, indices = F.adaptive_max_pool2d(pt.asarray([[[0.0, 1], [1, 0]]]), (1, 3), return_indices=True)
    assert indices.tolist() == [[[2, 1, 1]]]


@pytest.mark.parametrize(
    "shapes", [((3, 1, 2, 7, 5), (4, 1, 5, 1)), ((3, 1, 1, 9), (1, 2, 9, 8)), ((6, 9), (2, 3, 9, 1))]
)
def test_gradients_of_products_whose_batches_broadcast(shapes):
    """The product is linear in each factor, so a gradient must give the same sum as the product for any change."""
    rng = np.random.default_rng(0)
    a, b, other_a, other_b = (rng.standard_normal(shape) for shape in shapes * 2)
    seed, leaves = rng.standard_normal((a @ b).shape), [pt.asarray(x, requires_grad=True) for x in (a, b)]
    pt.matmul(*leaves).backward(pt.asarray(seed))
    np.testing.assert_allclose((leaves[0].grad.numpy() * other_a).sum(), (other_a @ b * seed).sum())
    np.testing.assert_allclose((leaves[1].grad.numpy() * other_b).sum(), (a @ other_b * seed).sum())


@pytest.mark.parametrize(
    ("first", "second", "axis"),
    [((3, 1, 5), (4, 5), -1), ((3, 5, 1), (1, 5, 4), 1), ((3, 1), (3, 5), 1), ((5,), (2, 5), 0)],
)
def test_cosines_of_operands_that_broadcast(first, second, axis):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal(first), rng.standard_normal(second)
    wide_a, wide_b = np.broadcast_arrays(a, b)
    expected = (wide_a * wide_b).sum(axis) / np.linalg.norm(wide_a, axis=axis) / np.linalg.norm(wide_b, axis=axis)
    np.testing.assert_allclose(F.cosine_similarity(pt.asarray(a), pt.asarray(b), axis).numpy(), expected)


@pytest.mark.parametrize("run", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_distances_of_each_pair_in_pieces(run, monkeypatch):
    monkeypatch.setattr(_distances, "_LEAST_PIECE_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((7, 1, 9)), rng.standard_normal((11, 9))
    x, y = pt.asarray(a).requires_grad_(), pt.asarray(b).requires_grad_()
    (found := run(F.pairwise_distance)(x, y)).sum().backward()
    expected = np.linalg.norm(difference := a - b + 1e-6, axis=-1)
    np.testing.assert_allclose(found.detach().numpy(), expected)
    np.testing.assert_allclose(y.grad.numpy(), -(difference / expected[..., None]).sum(0))
