"""Products and attention in bfloat16, against NumPy in float64. They run in pairs where the processor gains from it."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import pelton as pt
from pelton.nn import functional as F

# bfloat16 has eight significant bits, so a rounding changes a number by at most this share of it.
ROUNDING = 2.0**-8


def rounded(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def normal(*shape, seed=0):
    return rounded(np.random.default_rng([seed, *shape]).standard_normal(shape))


def whole(*shape, seed=0):
    """Small integers, whose sums are exact in float32 in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float64)


def narrow(x):
    return pt.asarray(np.asarray(x, np.float32)).to(pt.bfloat16)


def wide(x):
    return x.detach().float().numpy().astype(np.float64)


def among_nans(x):
    """A view that begins at an odd element, and whose neighbours in memory would spoil any sum that took them."""
    return narrow(np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1), (1, 2)], constant_values=np.nan))[..., 1:-1, 1:-2]


def with_gaps(x):
    return narrow(np.stack([x, np.full_like(x, np.nan)], -1))[..., 0]


LAYOUTS = [narrow, lambda x: narrow(x.mT.copy()).mT, among_nans, lambda x: among_nans(x.mT).mT, with_gaps]


def test_rounding_keeps_subnormal_numbers_and_nans():
    bits = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32)
    bits[::7] = bits[::7] & 0xFFFF0000 | 0x8000
    bits[1000::97] &= 0x807FFFFF
    for length in [*range(70), len(bits)]:
        x = bits[len(bits) - length :].view(np.float32)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(wide(narrow(x)), rounded(x))


@pytest.mark.parametrize("inner", [1, 2, 5, 6, 33, 64, 257, 1031])
@pytest.mark.parametrize(("rows", "columns"), [(1, 70), (13, 3), (17, 64), (53, 131)])
def test_products_of_any_inner_size_and_layout(rows, inner, columns):
    a, b = whole(rows, inner), whole(inner, columns, seed=1)
    for left in LAYOUTS:
        for right in LAYOUTS:
            x, weight = left(a), right(b)
            # The later products find the weight packed.
            for _ in range(3):
                np.testing.assert_array_equal(wide(x @ weight), rounded(a @ b))


@pytest.mark.parametrize("inner", [7, 8])
@pytest.mark.parametrize("batches", [((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)), ((2,), ())])
def test_batches_of_products_broadcast(batches, inner):
    a, b = whole(*batches[0], 15, inner), whole(*batches[1], inner, 67, seed=1)
    for layout in LAYOUTS:
        np.testing.assert_array_equal(wide(layout(a) @ layout(b)), rounded(a @ b))
    repeated = pt.broadcast_to(narrow(b[..., :1, :]), b.shape)
    np.testing.assert_array_equal(wide(narrow(a) @ repeated), rounded(a @ np.broadcast_to(b[..., :1, :], b.shape)))


def test_a_wide_weight_is_multiplied_in_several_blocks():
    a, b = whole(61, 1101), whole(1101, 1300, seed=1)
    np.testing.assert_array_equal(wide(narrow(a) @ narrow(b)), rounded(a @ b))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("inner", "columns"), [(33, 70), (64, 2)])
def test_a_compiled_function_rounds_a_frozen_weight_as_it_packs_it(rows, inner, columns):
    # Rounding takes away the small part, and leaves the integers.
    x, weight, bias = whole(rows, inner), whole(columns, inner, seed=1), whole(columns)
    stored, offsets = pt.asarray((weight * 1.001).astype(np.float32)), pt.asarray(bias.astype(np.float32))

    @pt.jit
    def layer(x):
        with pt.autocast():
            return F.linear(x, stored, offsets)

    for sign in (1, 1, -1, -1):
        y = layer(narrow(x))
        assert y.dtype == pt.bfloat16
        np.testing.assert_array_equal(wide(y), rounded(x @ weight.T + bias))
        weight *= sign
        if sign < 0:
            stored *= sign
    assert f"bfloat16({columns}, {inner})" not in layer.compile(narrow(x)).text()


def exact_attention(q, k, v, grad, mask, scale):
    """The result and the three gradients, and for each what its terms add up to without their signs."""
    scores = q @ k.mT * scale + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    y = weights @ v
    of_scores = weights * (grad @ v.mT - (grad * y).sum(-1, keepdims=True)) * scale
    most = weights * (abs(grad @ v.mT) + (abs(grad) * (weights @ abs(v))).sum(-1, keepdims=True)) * scale
    values = y, of_scores @ k, of_scores.mT @ q, weights.mT @ grad
    return values, (weights @ abs(v), most @ abs(k), most.mT @ abs(q), weights.mT @ abs(grad))


def check_attention(function, q, k, v, mask=0.0, layout=narrow, roundings=3):
    """The weights are rounded, and so is each sum of them. A gradient also sees the rounding of the result."""
    grad, leaves = normal(*q.shape[:-1], v.shape[-1], seed=3), [layout(x).requires_grad_() for x in (q, k, v)]
    y = function(*leaves)
    actual = y, *pt.autograd.grad(y, leaves, layout(grad))
    for got, exact, bound in zip(actual, *exact_attention(q, k, v, grad, mask, q.shape[-1] ** -0.5), strict=True):
        assert got.dtype == pt.bfloat16
        np.testing.assert_array_less(abs(wide(got) - exact), roundings * ROUNDING * bound + 1e-30)


def operands(heads, queries, keys, key_width, value_width):
    shapes = (queries, key_width), (keys, key_width), (keys, value_width)
    return [normal(1, heads, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (3, 64, 64, 32, 32),
        (2, 1, 1, 2, 2),
        (2, 1, 301, 64, 64),
        (2, 5, 17, 6, 20),
        (2, 33, 31, 18, 14),
        (2, 33, 31, 17, 15),
        (2, 129, 200, 72, 8),
        (1, 301, 65, 8, 130),
        (8, 531, 531, 4, 6),
        (1, 50, 2101, 8, 8),
    ],
    ids=str,
)
def test_attention_around_the_edges_of_pairs_and_tiles(sizes, causal):
    mask = np.where(np.tri(*sizes[1:3], dtype=bool) | (not causal), 0, -np.inf)
    check_attention(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal), *operands(*sizes), mask)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_on_any_layout(layout):
    check_attention(F.scaled_dot_product_attention, *operands(2, 19, 21, 8, 6), layout=layout)


@pytest.mark.parametrize("kind", ["bool", "float32", "bfloat16"])
@pytest.mark.parametrize("fill", [-np.inf, -(2.0**30)])
def test_attention_under_masks_that_hide_whole_tiles(kind, fill):
    visible = np.random.default_rng(0).random((37, 700)) < 0.7
    visible[1, :600] = visible[2, 100:] = False
    mask = np.where(visible, 0, fill)
    given = pt.asarray(visible) if kind == "bool" else narrow(mask).to(getattr(pt, kind))
    check_attention(lambda *qkv: F.scaled_dot_product_attention(*qkv, given), *operands(2, 37, 700, 8, 8), mask)


@pytest.mark.parametrize("slope", [-0.3, 0.02, 0.05, 0.5])
def test_attention_whose_scores_rise_or_fall_from_tile_to_tile(slope):
    mask = (slope * np.arange(900)).astype(np.float32)
    given = pt.asarray(mask)
    check_attention(lambda *qkv: F.scaled_dot_product_attention(*qkv, given), *operands(1, 20, 900, 8, 8), mask)


def test_a_query_that_sees_nothing_gives_zeros():
    q, k, v = (narrow(x).requires_grad_() for x in operands(1, 20, 300, 8, 8))
    y = F.scaled_dot_product_attention(q, k, v, pt.asarray(np.arange(20)[:, None] > np.zeros(300)))
    grads = pt.autograd.grad(y, (q, k, v), pt.ones_like(y))
    assert not wide(y)[0, 0, 0].any() and not wide(grads[0])[0, 0, 0].any()
    assert all(np.isfinite(wide(x)).all() for x in (y, *grads))


def test_a_key_that_no_query_sees_is_not_paired_with_one_that_is_seen():
    q, k, v = operands(1, 7, 12, 8, 8)
    k[..., 7:, :] = v[..., 7:, :] = np.nan
    q = narrow(q).requires_grad_()
    y = F.scaled_dot_product_attention(q, narrow(k), narrow(v), is_causal=True)
    assert all(np.isfinite(wide(x)).all() for x in (y, *pt.autograd.grad(y, q, pt.ones_like(y))))


def test_dropout_drops_the_same_weights_forward_and_backward():
    # With the identity for values the result is the weights, and the values' gradient is their transpose.
    q, k, _ = operands(1, 38, 38, 8, 8)
    identity = np.eye(38)[None, None]
    v = narrow(identity).requires_grad_()
    y = F.scaled_dot_product_attention(narrow(q), narrow(k), v, dropout_p=0.25)
    (grad,) = pt.autograd.grad(y, v, narrow(identity))
    kept, ((weights, *_), _) = wide(y) != 0, exact_attention(q, k, identity, identity, 0, 8**-0.5)
    assert 0.7 < kept.mean() < 0.8
    for actual in (wide(y), wide(grad).mT):
        np.testing.assert_allclose(actual, weights * kept / 0.75, rtol=2 * ROUNDING)


FUTURE = ~np.tri(20, dtype=bool)
HIDDEN = np.where(FUTURE, -np.inf, 0).astype(np.float32)
WRITTEN = {
    "plain": (lambda scores: scores / 4, 0.0),
    "selected": (lambda scores: (scores * 0.25).masked_fill(pt.asarray(FUTURE), -math.inf), HIDDEN),
    "added in float32": (lambda scores: scores / 4 + pt.asarray(HIDDEN), HIDDEN),
    "widened": (lambda scores: scores.float() / 4, 0.0),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_written_attention_is_fused_under_autocast(name):
    (change, mask), qkv = WRITTEN[name], operands(2, 20, 20, 16, 8)

    @pt.jit
    def attend(q, k, v):
        with pt.autocast():
            return pt.softmax(change(q @ k.mT), -1) @ v

    check_attention(attend, *qkv, mask)
    text = attend.compile(*(narrow(x).requires_grad_() for x in qkv)).text()
    operations = set(re.findall(r"= (\w+)\(", text))
    assert {"attention", "attention_grad"} <= operations and "softmax" not in operations


def test_scores_that_are_kept_from_autocast_are_not_rounded():
    def attend(q, k, v):
        weights = pt.softmax(q @ k.mT, -1)
        with pt.autocast():
            return weights @ v

    assert "attention" not in pt.jit(attend).compile(*[pt.ones((2, 20, 16))] * 3).text()
