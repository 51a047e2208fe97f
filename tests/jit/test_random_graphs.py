"""Random programs give the same values and gradients compiled as eagerly, at every size of one trace."""

import math
import random

import numpy as np
import pytest

import pelton as pt
from pelton.nn import functional as F
from twins import assert_same

WIDTH = 6
SIZES = ((3, 5), (1, 1), (2, 17), (4, 4), (9, 70))
EXTREMES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e10, -1e9, 1e-30, 1e30, -3e38)


def looped(a, b):
    return pt.while_loop(lambda s: s[0] < a.shape[0], lambda s: (s[0] + 1, pt.tanh(s[1]) + b), (0, a))[1]


def assigned(a, b):
    a = a.clone()
    a[:, ::2, 1:] = b[:, ::2, :-1]
    return a


def attention_written_out(a, b):
    hidden = pt.arange(a.shape[1])[:, None] < pt.arange(a.shape[1])
    return pt.softmax((a @ b.mT / WIDTH**0.5).masked_fill(hidden, -float("inf"))) @ b


def attention_beside_extremes(a, b, fill):
    hidden = ~(pt.abs(b) < 100).all(axis=-1)[:, None]
    return pt.softmax((a @ b.mT).masked_fill(hidden, fill)) @ pt.tanh(a)


def softmax_written_out(a):
    powers = pt.exp(a - a.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def norm_written_out(a, w):
    centred = a - a.mean(axis=-1, keepdims=True)
    return centred / pt.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-2) * w[0] + w[1]


# Each takes two tensors of (batch, length, WIDTH), a square weight and one of those three axes, and gives that shape.
STEPS = [
    lambda a, b, w, axis: a + b,
    lambda a, b, w, axis: a - b * 1 + 0,
    lambda a, b, w, axis: pt.tanh(a) * b,
    lambda a, b, w, axis: a / (1 + b * b),
    lambda a, b, w, axis: pt.exp(-(a**2)) + pt.sin(b),
    lambda a, b, w, axis: F.relu(a + 0.1) - F.gelu(b),
    lambda a, b, w, axis: F.silu(a) * pt.sigmoid(b),
    lambda a, b, w, axis: pt.where(a > 0.3, b, -a),
    lambda a, b, w, axis: a * b.detach().tanh(),
    lambda a, b, w, axis: a + w[0] * (pt.ones(WIDTH) * 2 - pt.arange(WIDTH)),
    lambda a, b, w, axis: a - b.mean(axis=axis, keepdims=True),
    lambda a, b, w, axis: a + b.sum(axis=axis, keepdims=True) / b.shape[axis],
    lambda a, b, w, axis: a - b.max(axis=axis, keepdims=True),
    lambda a, b, w, axis: a / pt.sqrt(pt.var(b, axis=axis, keepdims=True) + 1),
    lambda a, b, w, axis: a * pt.softmax(b, axis),
    lambda a, b, w, axis: a - pt.logsumexp(b, axis, keepdims=True),
    lambda a, b, w, axis: pt.cumsum(a, axis) / a.shape[axis],
    lambda a, b, w, axis: pt.flip(a, axis) + pt.roll(b, 1, axis),
    lambda a, b, w, axis: pt.concat([a, b], axis=1)[:, ::2],
    lambda a, b, w, axis: pt.pad(a, ((0, 0), (1, 0), (0, 0)))[:, :-1] + b[:, :1],
    lambda a, b, w, axis: (a.reshape(-1, WIDTH) + b.swapaxes(0, 1).reshape(-1, WIDTH)).reshape(a.shape),
    lambda a, b, w, axis: a[:, pt.arange(a.shape[1]) // 2],
    lambda a, b, w, axis: a + (b[b > 0.3] ** 2).sum() / b.numel(),
    lambda a, b, w, axis: a @ w,
    lambda a, b, w, axis: F.gelu(F.linear(a, w, w[1]), approximate="tanh") + b,
    lambda a, b, w, axis: pt.tanh(a @ b.mT) @ a / a.shape[1],
    lambda a, b, w, axis: F.relu(F.conv1d(a.mT, pt.stack([w, w.T, -w], 2), w[2], padding=1) + 0.1).mT,
    lambda a, b, w, axis: F.layer_norm(a, (WIDTH,), w[0], w[1], 1e-2),
    lambda a, b, w, axis: norm_written_out(a, w),
    lambda a, b, w, axis: F.scaled_dot_product_attention(a, b, a, is_causal=axis == 1),
    lambda a, b, w, axis: attention_written_out(a, b),
    lambda a, b, w, axis: attention_beside_extremes(a, b, (-math.inf, -1e9, -3e38)[axis]),
    lambda a, b, w, axis: F.scaled_dot_product_attention(a, b, a, b[..., 0][:, None] < 1, dropout_p=0.25),
    lambda a, b, w, axis: softmax_written_out(a) * b,
    lambda a, b, w, axis: a * pt.sigmoid(a) + 0.5 * b * (1 + pt.erf(b / math.sqrt(2))),
    lambda a, b, w, axis: a * pt.rsqrt((a * a).mean(axis=-1, keepdims=True) + 1e-2) * w[0],
    lambda a, b, w, axis: pt.where(pt.isfinite(a), a, b),
    lambda a, b, w, axis: F.dropout(a, 0.25),
    lambda a, b, w, axis: assigned(a, b),
    lambda a, b, w, axis: pt.checkpoint(lambda a, b: pt.cos(a @ w) * b, a, b),
    lambda a, b, w, axis: pt.cond(a.mean() > 0.05, lambda: pt.sin(a) + b, lambda: b @ w),
    lambda a, b, w, axis: looped(a, b),
]


def program(seed):
    def run(x, y, w):
        rng, values = random.Random(seed), [x, y]
        for _ in range(rng.randint(2, 10)):
            values.append(rng.choice(STEPS)(rng.choice(values[-3:]), rng.choice(values), w, rng.randrange(3)))
        return (values[-1] * pt.cos(rng.choice(values))).mean(), (values[-1], rng.choice(values))

    return run


@pytest.mark.parametrize("seed", range(200))
def test_compiled_equals_eager(seed):
    def differentiated(function):
        return lambda x, y, w: pt.value_and_grad(function, (0, 1, 2), has_aux=True)(x, y, w)

    dtype, tolerance = (pt.float64, 1e-9) if seed % 3 else (pt.float32, 1e-3)
    dynamic = dict.fromkeys("xy", {0: "batch", 1: "length"})  # noqa: RUF024
    eager = differentiated(program(seed))
    # The gradient is taken inside the compiled function, or by the eager tape around it.
    compiled = pt.jit(eager if seed % 2 else program(seed), dynamic=dynamic)
    for size in SIZES:
        arguments = (*pt.randn((2, *size, WIDTH), dtype=dtype), pt.randn((WIDTH, WIDTH), dtype=dtype) / 2)
        stream = pt.get_rng_state()
        expected = eager(*arguments)
        pt.set_rng_state(stream)
        assert_same((compiled if seed % 2 else differentiated(compiled))(*arguments), expected, tolerance)
    assert compiled.traces == 1, compiled.explain()


@pytest.mark.parametrize("seed", range(200))
def test_extreme_values_spread_as_they_do_eagerly(seed):
    rng, step = np.random.default_rng(seed), STEPS[seed % len(STEPS)]

    def function(x, y, w):
        return step(x, y, w, seed % 3)

    compiled = pt.jit(function)
    for extreme in EXTREMES:
        x, y = operands = rng.standard_normal((2, 4, 5, WIDTH), np.float32)
        operands[rng.random(operands.shape) < 0.01] = extreme
        operands[rng.random(operands.shape[:-1]) < 0.04] = extreme
        arguments = map(pt.asarray, (x, y, rng.standard_normal((WIDTH, WIDTH), np.float32) / 2))
        arguments, stream = list(arguments), pt.get_rng_state()
        expected = function(*arguments)
        pt.set_rng_state(stream)
        assert_same(compiled(*arguments), expected, 1e-3)
