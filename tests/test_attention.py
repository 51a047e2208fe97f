"""Attention's masks, shared heads and dropout, against the formula in NumPy."""

import math
import re

import numpy as np
import pytest

import pelton as pt
from pelton.nn import functional as F


def samples(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def weights_of(q, k, visible=True):
    scores = np.where(visible, q.astype(float) @ k.astype(float).swapaxes(-1, -2) / math.sqrt(q.shape[-1]), -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def largest_value(function, *arguments):
    """The most elements that any value of the compiled function has, broadcasts and other views aside."""
    lines = pt.jit(function).compile(*arguments).text().splitlines()
    computed = [line for line in lines if not re.search(r"= (broadcast_to|reshape|permute_dims|slice)\(", line)]
    shapes = re.findall(r"(?:float32|bool)\((\d+(?:, \d+)+)\)", "\n".join(computed))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("dtype", [pt.float32, pt.float64])
def test_a_hidden_key_has_no_bearing(junk, dtype):
    q, k, v = samples((2, 3, 20, 8), (2, 3, 40, 8), (2, 3, 40, 4))
    visible = np.arange(40) < 20
    expected = [weights_of(q, k, seen) @ v for seen in (visible, np.tri(20, 40, dtype=bool))]
    k[..., 20:, :] = junk
    operands = [pt.asarray(x, dtype=dtype) for x in (q, k, v)]
    np.testing.assert_allclose(F.scaled_dot_product_attention(*operands, pt.asarray(visible)), expected[0], atol=1e-5)
    np.testing.assert_allclose(F.scaled_dot_product_attention(*operands, is_causal=True), expected[1], atol=1e-5)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_layer_ignores_padded_keys(need_weights):
    layer, (query, key, value) = pt.nn.MultiheadAttention(8, 2), map(pt.asarray, samples(*[(5, 8)] * 3))
    expected, _ = layer(query, key[:3], value[:3])
    padding = pt.arange(5) >= 3
    found, _ = layer(query, key.masked_fill(padding[:, None], math.nan), value, padding, need_weights)
    np.testing.assert_allclose(found.detach(), expected.detach(), atol=1e-6)


def test_huge_values_behind_a_finite_mask_do_not_overflow():
    q, k, v = samples((3, 8), (600, 8), (600, 4))
    visible = np.arange(600) >= 300
    expected = weights_of(q, k, visible) @ v
    v[:300] = 3e38
    operands = map(pt.asarray, (q, k, v, np.where(visible, 0, -1e9).astype(np.float32)))
    np.testing.assert_allclose(F.scaled_dot_product_attention(*operands), expected, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [pt.float32, pt.float64])
def test_dropout_drops_the_same_weights_in_both_directions(compiled, dtype):
    q, k, grad = samples((2, 2, 70, 8), (2, 2, 67, 8), (2, 2, 70, 67))

    def attend(q, k, v):
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)
        return y.detach(), pt.autograd.grad(y, (q, k, v), pt.asarray(grad, dtype=dtype))

    # With the identity for its values, the result shows the weights.
    leaves = [pt.asarray(x, dtype=dtype).requires_grad_() for x in (q, k, np.eye(67))]
    run, visible = pt.jit(attend) if compiled else attend, np.tri(70, 67, dtype=bool)
    pt.manual_seed(0)
    dropped, grads = run(*leaves)
    weights, factors = weights_of(q, k, visible), (dropped.numpy() != 0) / 0.75
    assert 0.97 < factors[..., visible].mean() < 1.03
    assert not np.array_equal(run(*leaves)[0], dropped)
    of_scores = weights * (grad * factors - (grad * factors * weights).sum(-1, keepdims=True)) / math.sqrt(8)
    of_values = ((weights * factors).swapaxes(-1, -2) @ grad).sum((0, 1))
    expected = [weights * factors, of_scores @ k, of_scores.swapaxes(-1, -2) @ q, of_values]
    for found, wanted in zip([dropped, *grads], expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


def test_half_precision_scores_do_not_overflow():
    x = pt.full((2, 5, 64), 200, pt.float16).requires_grad_()
    y = F.scaled_dot_product_attention(x, x, x, pt.full((5, 5), -1e9), dropout_p=1e-7)
    assert y.dtype is pt.float16 and (y == 200).all()
    assert pt.isfinite(pt.autograd.grad(y.sum(), [x])[0]).all()
    layer = pt.nn.MultiheadAttention(64, 1, dropout=0.5, dtype=pt.float16)
    assert all(result.dtype is pt.float16 and pt.isfinite(result).all() for result in layer(x * 5, x * 5, x))


@pytest.mark.parametrize("mask", [None, (5, 7), (2, 1, 1, 7), (6, 5, 7), (2, 1, 5, 1)])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_grouped_heads(mask, groups):
    q, k, v, noise = samples((2, 6, 5, 4), (2, groups, 7, 4), (2, groups, 7, 3), mask or ())
    visible = noise >= noise.mean(-1, keepdims=True) if mask else True
    expected = weights_of(q, k.repeat(6 // groups, 1), visible) @ v.repeat(6 // groups, 1)
    operands = map(pt.asarray, (q, k, v, visible) if mask else (q, k, v))
    np.testing.assert_allclose(F.scaled_dot_product_attention(*operands, enable_gqa=True), expected, atol=1e-5)


@pytest.mark.parametrize("extra", [False, True])
def test_training_holds_no_matrix_of_scores(extra):
    layer = pt.nn.MultiheadAttention(8, 2, dropout=0.1, add_bias_kv=extra, add_zero_attn=extra).requires_grad_(False)

    def loss(x, padding):
        return layer(x, x, x, padding, need_weights=False, is_causal=True)[0].sum()

    assert largest_value(pt.grad(loss), pt.ones((1000, 3, 8)), pt.zeros((3, 1000), pt.bool)) <= 1000 * 3 * 24


def test_a_layer_does_not_join_its_masks():
    layer, x = pt.nn.MultiheadAttention(8, 2), pt.ones((500, 3, 8))
    masks = pt.zeros((3, 500), pt.bool), pt.zeros((500, 500), pt.bool)
    assert largest_value(lambda x, padding, mask: layer(x, x, x, padding, False, mask)[0], x, *masks) == 500 * 500
