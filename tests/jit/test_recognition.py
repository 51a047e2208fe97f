"""Composites that were written out: a compiled function runs their kernels, and behaves as the written form does."""

import math
import re

import numpy as np
import pytest

import pelton as pt

COMPOSITES = {"softmax", "log_softmax", "gelu", "silu", "layer_norm", "rms_norm", "attention"}
ROWS, FEATURES, HEADS = (3, 5, 8), (8,), (2, 3, 5, 4)
FUTURE = np.triu(np.ones((5, 5), bool), 1)


def samples(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def operations(function, arguments):
    return set(re.findall(r"= (\w+)\(", pt.jit(function).compile(*arguments).text()))


def weighted_sum(y):
    return (y * pt.cos(pt.arange(y.shape[-1]) * 1.0)).sum()


def with_gradients(function):
    def step(*leaves):
        y = function(*leaves)
        return y.detach(), pt.autograd.grad(weighted_sum(y), leaves, allow_unused=True)

    return step


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), rtol=2e-5, atol=1e-5)


def leaves_of(arrays):
    return [pt.asarray(array).requires_grad_() for array in arrays]


def check(function, arrays):
    """Compares it with eager code, and gives the operations of its compiled graph."""
    assert_same(pt.jit(function)(*leaves_of(arrays)), function(*leaves_of(arrays)))
    return operations(function, leaves_of(arrays))


def top(x):
    return x.max(axis=-1, keepdims=True)


def total(x):
    return x.sum(axis=-1, keepdims=True)


def mean(x):
    return x.mean(axis=-1, keepdims=True)


def softmax(x, find_top=top):
    powers = pt.exp(x - find_top(x))
    return powers / total(powers)


def softmax_with_repeats(x):
    peak = top(x)
    return pt.exp(x - peak) / pt.exp(x - peak).sum(axis=-1)[..., None]


def log_softmax(x, find_top=top):
    shifted = x - find_top(x)
    return shifted - pt.log(total(pt.exp(shifted)))


def log_softmax_in_one_step(x):
    peak = top(x)
    return x - (pt.log(total(pt.exp(x - peak))) + peak)


def layer_norm(x):
    centered = x - mean(x)
    return centered / pt.sqrt(mean(centered * centered) + 1e-3)


def rms_norm(x):
    return x * pt.rsqrt(mean(x**2) + 1e-3)


def variance(x, correction=0):
    return pt.var(x, axis=-1, keepdims=True, correction=correction)


def attend(change=lambda scores: scores / 2, normalize=pt.softmax):
    return lambda q, k, v: normalize(change(q @ k.mT)) @ v


def hiding(hidden, fill=-math.inf):
    return lambda scores: (scores * 0.5).masked_fill(pt.asarray(hidden), fill)


def adding(hidden, fill=-math.inf):
    return lambda scores: scores * 0.5 + pt.asarray(np.where(hidden, fill, 0.25).astype(np.float32))


def hiding_in_place(scores):
    scores.masked_fill_(pt.asarray(FUTURE), -math.inf)
    scores /= 2
    return scores


def by_einsum(q, k, v):
    return pt.einsum("bhls,bhsd->bhld", pt.softmax(pt.einsum("bhld,bhsd->bhls", q, k) / 2), v)


def constant(value):
    """As an ONNX file holds one: an array, and no Python number."""
    return pt.asarray(np.array(value, np.float32))


def exported_layer_norm(x, weight, bias):
    centered = x - mean(x)
    return centered / pt.sqrt(mean(centered ** constant(2)) + constant(1e-12)) * weight + bias


def exported_rms_norm(x, weight):
    return weight * (x * (constant(1) / pt.sqrt(mean(x ** pt.asarray(2).float()) + constant([1e-6])))).float()


def exported_gelu_tanh(x):
    inner = (x + x ** constant(3) * constant(0.044715)) * constant(math.sqrt(2 / math.pi))
    return x * constant(0.5) * (pt.tanh(inner) + constant(1))


def guarded_softmax(scores):
    weights = pt.softmax(scores)
    return pt.where(pt.isnan(weights), constant([0]), weights)


def exported_sdpa(q, k, v, mask=None):
    """Takes projections (batch, length, heads, width)."""
    root = pt.sqrt(constant([1]) / pt.sqrt(pt.asarray([4]).float()))
    scores = (q.permute(0, 2, 1, 3) * root) @ (k.permute(0, 2, 3, 1) * root)
    return guarded_softmax(scores if mask is None else scores + mask) @ v.permute(0, 2, 1, 3)


def with_merged_heads(q, k, v):
    scores = q @ k.mT
    for mask in (FUTURE * -1e4, np.arange(10).reshape(2, 1, 1, 5)):
        scores = (scores.reshape(2, 3, 5, 5) + constant(mask)).reshape(6, 5, 5)
    return pt.softmax(scores) @ v


def flat_softmax(scores):
    return pt.softmax(scores.reshape(-1, 5)).reshape(scores.shape)


LOWEST = float(np.finfo(np.float32).min)
BLIND = np.stack([FUTURE, FUTURE | (np.arange(5) == 2)[:, None], FUTURE])
QKV = [HEADS] * 3
RECOGNISED = {
    "softmax": [
        (softmax, [ROWS]),
        (softmax, [FEATURES]),
        (lambda x: softmax(x, lambda x: top(x).detach()), [ROWS]),
        (lambda x: softmax(x, lambda x: top(x.detach())), [ROWS]),
        (lambda x: softmax(x, lambda x: x.max(dim=-1, keepdim=True).values), [ROWS]),
        (softmax_with_repeats, [ROWS]),
    ],
    "log_softmax": [
        (log_softmax, [ROWS]),
        (lambda x: log_softmax(x, lambda x: top(x).detach()), [ROWS]),
        (log_softmax_in_one_step, [ROWS]),
    ],
    "gelu": [
        (lambda x: 0.5 * x * (1 + pt.erf(x / math.sqrt(2))), [ROWS]),
        (lambda x: x * (pt.erf(x / 1.4142135381698608) + 1) * 0.5, [ROWS]),
        (lambda x: x * ((1 + pt.erf(0.70710678 * x)) / 2), [ROWS]),
        (lambda x: x / 2 * (1 + pt.erf(x / pt.sqrt(pt.asarray(2.0)))), [ROWS]),
        (lambda x: 0.5 * x * (1 + pt.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), [ROWS]),
        (lambda x: 0.5 * x * (1 + pt.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), [ROWS]),
        (exported_gelu_tanh, [ROWS]),
        (lambda x: x * (pt.erf(x / constant(2**0.5)) + constant(1)) * constant([0.5]), [ROWS]),
        (lambda a, b: (x := a * b + 1) * 0.5 * (1 + pt.erf(x * math.sqrt(0.5))), [ROWS, FEATURES]),
    ],
    "silu": [(lambda x: x * pt.sigmoid(x), [ROWS]), (lambda x: pt.sigmoid(x) * x, [FEATURES])],
    "layer_norm": [
        (layer_norm, [ROWS]),
        (exported_layer_norm, [ROWS, FEATURES, FEATURES]),
        (lambda x, w: w * layer_norm(x), [ROWS, FEATURES]),
        (lambda x, b: layer_norm(x) + b, [ROWS, FEATURES]),
        (lambda x, w, b: b + layer_norm(x) * w, [ROWS, (1, 1, 8), (1, 8)]),
        (lambda x, w, b: (x - mean(x)) / pt.sqrt(variance(x) + 1e-5) * w + b, [ROWS, FEATURES, FEATURES]),
        (lambda x: (x - mean(x)) * (mean((x - mean(x)) ** 2) + 1e-5) ** -0.5, [ROWS]),
    ],
    "rms_norm": [
        (rms_norm, [ROWS]),
        (exported_rms_norm, [ROWS, FEATURES]),
        (lambda x, w: (1 + w) * rms_norm(x), [ROWS, FEATURES]),
        (lambda x, w, b: x / pt.sqrt(1e-6 + total(x * x) * 0.125) * w + b, [ROWS, FEATURES, FEATURES]),
    ],
    "attention": [
        (attend(), QKV),
        (attend(normalize=softmax), QKV),
        (lambda q, k, v: pt.softmax((q * 0.5) @ k.mT) @ v, QKV),
        (attend(hiding(FUTURE)), QKV),
        (attend(adding(FUTURE)), QKV),
        (attend(hiding_in_place), QKV),
        (attend(lambda scores: pt.where(pt.asarray(~FUTURE), adding(FUTURE)(scores), -math.inf)), QKV),
        (attend(hiding(FUTURE)), [(5, 4), (5, 4), (5, 6)]),
        (attend(hiding(np.stack([FUTURE, FUTURE.T, FUTURE]))), [HEADS, (2, 1, 5, 4), (5, 4)]),
        (attend(), [(2, *HEADS)] * 3),
        (by_einsum, QKV),
        (exported_sdpa, [(2, 5, 3, 4)] * 3),
        (lambda *qkv: exported_sdpa(*qkv, constant(np.where(FUTURE, -np.inf, 0))), [(2, 5, 3, 4)] * 3),
        (with_merged_heads, [(6, 5, 4)] * 3),
        (attend(adding(FUTURE), flat_softmax), QKV),
        (attend(adding(BLIND, -3)), [(1, 4), (1, 4), (5, 4)]),
        (attend(lambda scores: pt.where(pt.asarray(~BLIND), scores / constant(2), constant(LOWEST))), QKV),
        (attend(hiding(BLIND, -1e9)), QKV),
        (attend(adding(BLIND, LOWEST)), QKV),
    ],
}


@pytest.mark.parametrize(
    ("name", "function", "shapes"), [(name, *case) for name, cases in RECOGNISED.items() for case in cases]
)
def test_usual_spellings_become_one_composite_forward_and_backward(name, function, shapes):
    arrays = samples(*shapes)
    training = check(with_gradients(function), arrays)
    inference = operations(function, [pt.asarray(array) for array in arrays])
    assert training & COMPOSITES == inference & COMPOSITES == {name}
    assert any(operation.endswith("_grad") for operation in training)
    assert not (training | inference) & {"exp", "erf", "tanh", "sigmoid", "matmul"}


def test_a_norm_takes_in_its_weight_and_bias():
    arguments = [pt.asarray(array) for array in samples(ROWS, FEATURES, FEATURES)]
    assert operations(lambda x, w, b: layer_norm(x) * w + b, arguments) == {"layer_norm"}


def without_gradient(function, x):
    with pt.no_grad():
        return function(x)


class Reversed(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


NEAR_MISSES = [
    lambda x: pt.exp(x) / total(pt.exp(x)),
    lambda x: softmax(x, mean),
    lambda x: softmax(x, lambda x: x.max(axis=-1)),
    lambda x: (powers := pt.exp(x - top(x))) / powers.sum(axis=-1),
    lambda x: (powers := pt.exp(x - top(x))) / powers.sum(axis=0)[:, None],
    lambda x: 0.5 * x * (1 + pt.erf(x / 1.4142)),
    lambda x: 0.5 * x * (1 + pt.tanh(0.7978845608 * (x + 0.0447 * x**3))),
    lambda x: 0.5 * x.mT * (1 + pt.erf(x / math.sqrt(2))),
    lambda x: x * pt.sigmoid(1.702 * x),
    lambda x: (x - mean(x)) / pt.sqrt(variance(x, correction=1) + 1e-5),
    lambda x: (x - mean(x)) / (pt.sqrt(variance(x)) + 1e-5),
    lambda x: x * pt.rsqrt(total(x * x) + 1e-5),
    lambda x: x * pt.rsqrt((x * x).mean(axis=-1) + 1e-5),
    # The values of these are a composite's, but their gradients are not.
    lambda x: x * pt.sigmoid(x).detach(),
    lambda x: x.detach() * pt.sigmoid(x),
    lambda x: x * without_gradient(pt.sigmoid, x),
    lambda x: x * Reversed.apply(pt.sigmoid(x)),
    lambda x: (powers := pt.exp(x - top(x))) / total(powers).detach(),
    lambda x: x * pt.rsqrt(mean(x * x.detach()) + 1e-5),
]


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_near_misses_stay_as_written(function):
    assert not check(with_gradients(function), samples((6, 6))) & COMPOSITES


def test_a_maximum_that_is_detached_in_one_place_keeps_its_gradient():
    def function(x):
        peak = top(x)
        return pt.exp(x - peak) / total(pt.exp(x - peak.detach()))

    assert "softmax_grad" not in check(with_gradients(function), samples((6, 6)))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: pt.softmax(q @ k.mT, -2) @ v,
        lambda q, k, v: pt.softmax(q @ k.mT).detach() @ v,
        lambda q, k, v: pt.softmax(q @ k.mT + v[..., :1]) @ v,
        lambda q, k, v: (weights := pt.softmax(q @ k.mT + v.detach()[..., :1])) @ weights,
        attend(lambda scores: scores.masked_fill(pt.asarray(FUTURE), -5.0)),
        attend(hiding(BLIND, -1e4)),
        attend(lambda scores: hiding(BLIND, -1e9)(scores) * 1e-9),
        attend(normalize=lambda scores: pt.softmax(scores.reshape(2, 3, 25)).reshape(2, 3, 5, 5)),
        attend(lambda scores: (scores + pt.asarray(FUTURE * 1.0, dtype=pt.float32)) / 2),
    ],
)
def test_near_misses_of_attention_stay_as_written(function):
    assert "attention" not in check(with_gradients(function), samples(*QKV))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_dtypes_stay_as_written(dtype):
    assert not operations(softmax, leaves_of(samples(ROWS, dtype=dtype))) & COMPOSITES


def test_autocast_keeps_its_roundings():
    def mixed(*operands):
        with pt.autocast(dtype=pt.bfloat16):
            return attend()(*operands).float()

    assert "attention" not in check(mixed, samples(*QKV))


@pytest.mark.parametrize("mask", [hiding, adding])
def test_a_query_that_sees_nothing_gives_nan_where_it_did(mask):
    function, arrays = attend(mask(BLIND)), samples(*QKV)
    assert "attention" in check(with_gradients(function), arrays)
    assert np.isnan(pt.jit(function)(*map(pt.asarray, arrays)).numpy()).sum() == 2 * 4


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e10, 1e30])
@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e9])
def test_what_a_hidden_key_holds_matters_only_where_it_did(junk, fill):
    hidden = np.arange(5) >= 3
    for operand in (1, 2):
        arrays = samples(*QKV)
        arrays[operand][..., 3:, :] = junk
        assert "attention_grad" in check(with_gradients(attend(hiding(hidden, fill))), arrays)
        # A sum hides nothing from a NaN.
        assert "attention" in check(attend(adding(hidden, fill)), arrays)


@pytest.mark.parametrize("operand", [0, 1])
def test_a_key_that_takes_all_the_weight_leaves_the_scores_no_gradient(operand):
    arrays = samples(*QKV)
    arrays[operand][..., 2, :] *= 1e10
    assert "attention_grad" in check(with_gradients(attend(hiding(FUTURE))), arrays)


def test_a_guard_keeps_a_nan_query_from_the_values_that_alone_train():
    q, k, v = samples(*QKV)
    q[..., 0, :] = math.nan
    gradient = pt.grad(lambda v, q, k: attend(normalize=guarded_softmax)(q, k, v).sum())
    arguments = [pt.asarray(x) for x in (v, q, k)]
    assert np.isfinite(gradient(*arguments).numpy()).all()
    assert_same(pt.jit(gradient)(*arguments), gradient(*arguments))


def test_masks_apply_in_their_order():
    def change(scores):
        return (scores + constant([1e9, 0, 0, 0, math.nan])).masked_fill(pt.arange(5) == 4, -1e9) + constant(-1e9)

    assert "attention_grad" in check(with_gradients(attend(change)), samples(*QKV))


def test_a_scale_that_keeps_the_product_in_range_stays_on_its_factor():
    q, k, v = samples(*QKV)
    assert "attention" in check(lambda q, k, v: pt.softmax((q * 1e-20) @ (k * 1e-20).mT) @ v, [q * 1e20, k * 1e20, v])


def test_a_guard_against_nan_gives_zeros():
    function, arrays = attend(adding(BLIND), guarded_softmax), samples(*QKV)
    arrays[0][0, 0, 3], arrays[0][1, 2, 1] = math.nan, math.inf
    assert "attention" in check(function, arrays)


def test_a_finite_fill_competes_with_the_padding_of_a_whole_row():
    padding = constant([LOWEST, LOWEST, 0, 0, 0])
    function, arrays = attend(lambda scores: hiding(FUTURE, LOWEST)(scores) + padding), samples(*QKV)
    assert "attention" in check(with_gradients(function), arrays)


def test_a_mild_added_mask_leaves_a_row_its_scores():
    function, operands = attend(adding(BLIND, -1e4)), leaves_of(samples(*QKV))
    assert "attention" in operations(function, operands)
    # A score beside -1e4 is rounded to 2 ** -10, by either form.
    np.testing.assert_allclose(pt.jit(function)(*operands).numpy(), function(*operands).numpy(), atol=2**-9)


@pytest.mark.parametrize("name", sorted(RECOGNISED.keys() - {"attention"}))
def test_infinities_and_nan_spread_as_they_did(name):
    function, _ = RECOGNISED[name][0]
    rows = [[-math.inf] * 3, [0, -math.inf, 1], [0, math.inf, 1], [0, math.nan, 1], [7, 7, 7], [-200, 0, 200]]
    x = pt.asarray(rows, dtype=pt.float32)
    assert_same(pt.jit(function)(x), function(x))


def exposed_attention(q, k, v):
    scores = q @ k.mT / 2
    powers = pt.exp(scores - top(scores))
    weights = powers / total(powers)
    return weights @ v, {"scores": scores, "powers": powers, "weights": weights}


def by_hook(loss, inner, leaves):
    inner.register_hook(lambda grad: grad * grad)
    return pt.autograd.grad(loss, leaves)


def by_retain_grad(loss, inner, leaves):
    inner.retain_grad()
    loss.backward()
    return inner.grad


def by_grad(loss, inner, leaves):
    return pt.autograd.grad(loss, [inner, *leaves])


def by_second_derivative(loss, inner, leaves):
    grads = pt.autograd.grad(loss, leaves, create_graph=True)
    return pt.autograd.grad(sum((grad * grad).mean() for grad in grads), [inner])


def by_second_use(loss, inner, leaves):
    return pt.autograd.grad(loss + weighted_sum(inner), leaves)


@pytest.mark.parametrize("watch", [by_hook, by_retain_grad, by_grad, by_second_derivative, by_second_use])
@pytest.mark.parametrize("inner", ["scores", "powers", "weights"])
def test_a_value_inside_keeps_its_gradient(watch, inner):
    def step(*leaves):
        y, values = exposed_attention(*leaves)
        return watch(weighted_sum(y * y), values[inner], leaves)

    assert "attention_grad" not in check(step, samples(*QKV))


def test_watching_a_leaf_or_the_result_keeps_the_composite():
    def step(a):
        x = a + 1
        y = softmax(x)
        for watched in (x, y):
            watched.register_hook(lambda grad: grad * 2)
        return pt.autograd.grad(weighted_sum(y), [a, x, y])

    assert "softmax_grad" in check(step, samples(ROWS))


def test_a_value_inside_can_be_returned_too():
    assert "attention" in check(
        lambda *qkv: (lambda y, inner: (y, *inner.values()))(*exposed_attention(*qkv)), samples(*QKV)
    )


def test_inside_a_branch():
    def step(x):
        return pt.cond(x.sum() > 0, softmax, lambda x: layer_norm(x) * 2, x)

    for sign in (1, -1):
        assert {"softmax_grad", "norm_grad"} <= check(with_gradients(step), [sign * samples(ROWS)[0]])


def test_exported_blocks_with_hidden_weights_and_sizes_of_many_names():
    weight, bias, projection = map(pt.nn.Parameter, map(pt.asarray, samples(FEATURES, FEATURES, (8, 8))))

    def block(x, mask):
        heads = (exported_layer_norm(x, weight, bias) @ projection / 4).reshape(*x.shape[:2], 2, 4)
        y = exported_gelu_tanh(exported_sdpa(heads, heads, heads, (1 - mask[:, None, None]) * LOWEST))
        return y.detach(), pt.autograd.grad(weighted_sum(y), [weight, bias, projection])

    compiled = pt.jit(block, dynamic={"x": {0: "batch", 1: "length"}, "mask": {0: "rows", 1: "keys"}})
    for x in map(pt.asarray, samples((2, 5, 8), (3, 7, 8))):
        mask = (x[..., 0] > 0).float()
        assert_same(compiled(x, mask), block(x, mask))
    assert compiled.traces == 1
    assert {"attention_grad", "norm_grad"} <= set(re.findall(r"(\w+)\(%", compiled.compile(x, mask).text()))


def test_gradients_taken_outside_or_through_a_checkpoint():
    def block(x, w):
        return softmax(layer_norm(x) * w)

    arrays = samples(ROWS, FEATURES)
    assert_same(with_gradients(pt.jit(block))(*leaves_of(arrays)), with_gradients(block)(*leaves_of(arrays)))
    assert {"norm_grad", "softmax_grad"} <= check(with_gradients(lambda *xs: pt.checkpoint(block, *xs)), arrays)


def test_one_trace_serves_every_length():
    def block(x):
        x = layer_norm(x)
        position = pt.cumulative_sum(pt.ones_like(x[:, 0]))
        return attend(lambda scores: scores.masked_fill(position > position[:, None], -math.inf))(x, x, x)

    compiled = pt.jit(block, dynamic={"x": {0: "length", 1: "width"}})
    for x in map(pt.asarray, samples((5, 8), (1, 8), (9, 3))):
        assert_same(compiled(x), block(x))
    assert compiled.traces == 1
    assert re.search(r"(?s)layer_norm\(.*attention\(", compiled.compile(x).text())


def test_a_long_chain_is_traced_and_dropped():
    def chain(x):
        for _ in range(20_000):
            x = x + 1
        return x

    assert pt.jit(chain)(pt.zeros(())).item() == 20_000


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(), (37,)])
def test_rounding_to_bytes_and_back_is_two_steps_with_the_same_bits(shape, dtype):
    x = np.arange(-37 * 20, 37 * 20, dtype=np.float32).reshape(-1, 37) / 4
    x[0, :4] = np.inf, -np.inf, 1e30, -0.0
    scale, zero, limits = np.full(shape, 0.5, np.float32), np.full(shape, 3, np.float32), np.iinfo(dtype)

    @pt.jit
    def rounded(x, scale, zero):
        levels = pt.minimum(pt.maximum(pt.round(x / scale) + zero, int(limits.min)), int(limits.max))
        return (levels.astype(getattr(pt, limits.dtype.name)).astype(pt.float32) - zero) * scale

    arguments = [pt.asarray(array) for array in (x, scale, zero)]
    expected = (np.clip(np.round(x / scale) + zero, limits.min, limits.max) - zero) * scale
    np.testing.assert_array_equal(rounded(*arguments).numpy(), expected)
    assert rounded.compile(*arguments).text().count("quantize_bytes(") == 2


@pytest.mark.parametrize("second_half", [1, 2], ids=["one angle for a pair", "two angles"])
def test_rotary_embedding_is_recognised_only_if_it_is_one(second_half):
    def rotated(x, angles, xp=pt):
        both = xp.concat([angles, angles if second_half == 1 else angles * second_half], axis=-1)
        return x * (xp.cos(both) * 1.5)[:, None] + xp.concat([-x[..., 2:], x[..., :2]], axis=-1) * xp.sin(both)[:, None]

    arrays = samples(HEADS, (1, 5, 2))
    arguments = [*map(pt.asarray, arrays)]
    assert ("rotary" in operations(rotated, arguments)) == (second_half == 1)
    np.testing.assert_allclose(pt.jit(rotated)(*arguments).numpy(), rotated(*arrays, np), atol=1e-6)
