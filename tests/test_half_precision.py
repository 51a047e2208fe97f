"""One operation on 16-bit floats neither overflows nor underflows inside, and rounds once. So does its gradient."""

import copy

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from pelton.nn import functional as F

each_half = pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16], ids=str)


def normal(*shape, scale=1.0, mean=0.0):
    return lambda rng: rng.standard_normal(shape) * scale + mean


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def with_outlier(*shape):
    """Its square overflows float16, but the mean of the squares does not."""
    return lambda rng: rng.standard_normal(shape) + 600 * (np.arange(np.prod(shape)) == 1).reshape(shape)


X, LARGE, SMALL = normal(6, 40, scale=3), normal(6, 40, scale=400), normal(6, 40, scale=1e-4)
POSITIVE, IMAGES, FOUR = between(300, 900, 40), normal(2, 4, 5, 6, scale=300), normal(4)
LABELS, SIGNS = pt.asarray([0, 3, -100, 39, 7, 7]), pt.asarray([1, -1, 1, 1, -1, -1])
ACTIVATIONS = ["elu", "celu", "selu", "mish", "logsigmoid", "hardsigmoid", "hardswish", "softplus", "softsign", "glu"]

CASES = {
    **{name: (getattr(F, name), X) for name in [*ACTIVATIONS, "gelu", "silu", "leaky_relu"]},
    **{name: (getattr(pt, name), POSITIVE) for name in ["atan", "asinh", "acosh", "log2", "log10", "log1p", "rsqrt"]},
    **{name: (getattr(pt, name), between(-0.99, 0.99, 40)) for name in ["asin", "acos", "atanh", "erf"]},
    **{name: (getattr(pt, name), LARGE, LARGE) for name in ["atan2", "hypot", "logaddexp"]},
    **{name: (getattr(F, name), with_outlier(6, 40), X) for name in ["mse_loss", "smooth_l1_loss", "huber_loss"]},
    "steep softplus": (lambda x: F.softplus(x, beta=300), X),
    "prelu": (F.prelu, X, normal(40)),
    "tiny factor": (lambda x: x * 1e-8, LARGE),
    "huge divisor": (lambda x: x / 1e5, LARGE),
    "huge dividend": (lambda x: 1e5 / x, POSITIVE),
    "quotient": (lambda a, b: a / b, normal(40), between(0.02, 0.04, 40)),
    "shared factor": (lambda x, factor: x * factor, X, normal(1)),
    "power": (lambda a, b: a**b, between(1, 4, 40), between(-2, 2, 40)),
    "product": (lambda x: x.prod(axis=1), between(0.5, 2, 6, 12)),
    "running product": (lambda x: pt.cumulative_prod(x, axis=1), between(0.5, 2, 6, 12)),
    "running sum": (lambda x: pt.cumsum(x, 1), X),
    "third difference": (lambda x: pt.diff(x, 3), X),
    "mean": (pt.mean, between(1e4, 6e4, 100)),
    "variance": (pt.var, with_outlier(100)),
    "deviation": (lambda x: pt.std(x, axis=1), LARGE),
    "logsumexp": (lambda x: pt.logsumexp(x, 1), X),
    "norm": (lambda x: x.norm(dim=1), LARGE),
    "small norm": (lambda x: pt.linalg.vector_norm(x, axis=1, ord=3), SMALL),
    "normalize": (F.normalize, LARGE),
    "cosine": (F.cosine_similarity, LARGE, LARGE),
    "cosine of each pair": (lambda a, b: F.cosine_similarity(a[:, None], b, -1), LARGE, LARGE),
    "distance": (F.pairwise_distance, SMALL, SMALL),
    "lerp": (lambda a, b: a.lerp(b, 0.3), between(4e4, 6e4, 40), between(-6e4, -4e4, 40)),
    "add with alpha": (lambda a, b: a.add(b, alpha=100), between(-6e4, -5e4, 40), POSITIVE),
    "addcmul_": (lambda a, b, c: a.clone().addcmul_(b, c, value=1e-3), X, LARGE, LARGE),
    "addcdiv_": (lambda a, b, c: a.clone().addcdiv_(b, c, value=1e-3), SMALL, SMALL, between(1e-3, 2e-3, 40)),
    "index_add": (lambda a, b: a.index_add(0, pt.arange(40), b, alpha=100), between(-6e4, -5e4, 40), POSITIVE),
    "vecdot": (pt.vecdot, X, X),
    "einsum of three": (lambda *x: pt.einsum("ij,kj,kl->il", *x), LARGE, LARGE, SMALL),
    "einsum with a sum": (lambda *x: pt.einsum("i,j->j", *x), between(1e3, 2e3, 100), between(1e-3, 2e-3, 4)),
    "linear": (F.linear, between(40, 41, 2, 64), between(40, 41, 3, 64), between(-6e4, -5e4, 3)),
    "linear, wide bias": (F.linear, between(40, 41, 2, 64), between(40, 41, 3, 64), between(-6e4, -5e4, 2, 3)),
    "conv": (F.conv1d, between(40, 41, 1, 32, 3), between(40, 41, 3, 32, 2), between(-6e4, -5e4, 3)),
    "conv_transpose": (
        F.conv_transpose1d,
        between(40, 41, 1, 64, 3),
        between(40, 41, 64, 3, 1),
        between(-6e4, -5e4, 3),
    ),
    "layer_norm": (lambda x, weight: F.layer_norm(x, (40,), weight), LARGE, normal(40)),
    "rms_norm": (lambda x: F.rms_norm(x, (40,), eps=1e-6), LARGE),
    "group_norm": (lambda x, *affine: F.group_norm(x, 2, *affine), IMAGES, FOUR, FOUR),
    "instance_norm": (F.instance_norm, IMAGES),
    "batch_norm": (lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True), IMAGES, FOUR, FOUR),
    "bicubic": (lambda x: F.interpolate(x, (9, 4), mode="bicubic"), IMAGES),
    "embedding": (lambda table: F.embedding(pt.arange(70_000) // 69_999, table, scale_grad_by_freq=True), normal(2, 1)),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), X),
    "smoothed": (lambda x, weight: F.cross_entropy(x, LABELS, weight, label_smoothing=0.1), LARGE, between(5, 9, 40)),
    "soft labels": (F.cross_entropy, X, between(0, 0.05, 6, 40)),
    "nll_loss": (lambda x, weight: F.nll_loss(x, LABELS, weight), LARGE, POSITIVE),
    "binary": (F.binary_cross_entropy, between(0.01, 0.99, 40), between(0, 1, 40)),
    "binary logits": (F.binary_cross_entropy_with_logits, X, between(0, 1, 6, 40)),
    "kl_div": (lambda *x: F.kl_div(*x, reduction="batchmean"), between(-900, -600, 6, 40), between(0.1, 1, 6, 40)),
    "l1_loss": (F.l1_loss, between(-1, 6e4, 40), between(-3e4, 1, 40)),
    "cosine loss": (lambda a, b: F.cosine_embedding_loss(a, b, SIGNS), LARGE, LARGE),
    "ranking loss": (lambda a, b: F.margin_ranking_loss(a, b, SIGNS, 0.1), normal(6), normal(6)),
    "triplet loss": (F.triplet_margin_loss, LARGE, LARGE, LARGE),
}


def assert_rounded_once(got, exact, dtype):
    """Within half a unit in the last place, and float32's own error in a sum that cancels."""
    limits, exact = pt.finfo(dtype), exact.numpy()
    assert got.dtype is dtype and np.abs(exact).max() < limits.max
    floor = max(2e-6 * np.abs(exact).max(), 0.51 * limits.smallest_normal * limits.eps)
    np.testing.assert_allclose(got.double().numpy(), exact, rtol=0.51 * limits.eps, atol=floor)


@each_half
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_float64(name, dtype):
    (function, *operands), rng = CASES[name], np.random.default_rng(0)
    narrow = [pt.asarray(operand(rng), dtype, requires_grad=True) for operand in operands]
    wide = [pt.asarray(x.detach(), pt.float64, requires_grad=True) for x in narrow]
    got, exact = function(*narrow), function(*wide)
    seed = pt.asarray(rng.uniform(0.005, 0.01, exact.shape), dtype)
    got.backward(seed)
    exact.backward(seed.double())
    for pair in [(got, exact), *((x.grad, twin.grad) for x, twin in zip(narrow, wide, strict=True))]:
        assert_rounded_once(*pair, dtype)


@each_half
@pytest.mark.parametrize(
    "make",
    [lambda: nn.LSTM(3, 4, 2, proj_size=2), lambda: nn.GRU(3, 4, bidirectional=True), lambda: nn.GRUCell(3, 4)],
    ids=["LSTM", "GRU", "GRUCell"],
)
def test_a_recurrent_layer_carries_its_state_in_float32(make, dtype):
    pt.manual_seed(0)
    layer, x = make().to(dtype), pt.randn(30, 3).astype(dtype)
    twin = copy.deepcopy(layer).double()
    got, exact = (output[0] if isinstance(output, tuple) else output for output in (layer(x), twin(x.double())))
    assert_rounded_once(got, exact, dtype)
    got.sum().backward()
    exact.sum().backward()
    for weight, wide in zip(layer.parameters(), twin.parameters(), strict=True):
        assert_rounded_once(weight.grad, wide.grad, dtype)


@each_half
@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d])
def test_dropout_does_not_round_its_scale(dropout, dtype):
    x = pt.linspace(1, 2, 600).reshape(2, 30, 10).astype(dtype)
    y = dropout(x, 0.1)
    assert_rounded_once(y, pt.where(y == 0, 0, x.double() / 0.9), dtype)


@each_half
def test_a_float_that_changes_under_jit_is_not_rounded(dtype):
    holder, x = nn.Module(), pt.asarray([3e4, 700], dtype)
    scaled = pt.jit(lambda holder, x: x * holder.factor)
    for holder.factor in (1e-8, 2e-8, 3e-8, 4e-8, 5e-8):
        assert_rounded_once(scaled(holder, x), x.double() * holder.factor, dtype)


@each_half
def test_clipping_measures_a_norm_that_float16_cannot_hold(dtype):
    weight = pt.zeros(100, dtype, requires_grad=True)
    weight.grad = pt.full(100, 2.0**15, dtype)
    assert nn.utils.clip_grad_norm_(weight, 0.01).item() == 10 * 2**15
    assert_rounded_once(weight.grad, pt.full(100, 0.001, pt.float64), dtype)


def test_a_float32_operand_or_autocast_gives_a_float32_loss():
    x = pt.ones(2, pt.float16)
    assert F.mse_loss(x, x.float()).dtype is F.mse_loss(x.float(), x).dtype is pt.float32
    with pt.autocast():
        assert F.mse_loss(x, x).dtype is pt.float32
