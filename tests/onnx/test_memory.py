"""Operators whose obvious decomposition would need far more memory than their inputs and outputs."""

from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pelton as pt
from onnx_models import build, floats, module, normal, run, session

MODES = pytest.mark.parametrize("compiles", [True, False], ids=["compiled", "walked"])
TYPES = {"float32": "float", "float64": "double"}


@contextmanager
def within(megabytes):
    pt.sync()
    pt.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    yield
    pt.sync()
    assert pt.memory_stats()["peak_bytes"] - before < megabytes << 20


def model_of(node, feed, opset=24):
    """All sizes of its inputs are open."""
    shapes = {name: f"[{', '.join('?' * x.ndim)}]" if x.ndim else "" for name, x in feed.items()}
    ports = ", ".join(f"{TYPES.get(x.dtype.name, x.dtype)}{shapes[name]} {name}" for name, x in feed.items())
    return build(f"({ports}) => (y) {{ {node} }}", opset, ir=10)


def result(node, compiles, megabytes, opset=24, **feed):
    runner = session(model_of(node, feed, opset), compiles)
    with within(megabytes):
        (y,) = runner.run(None, feed)
    assert not compiles or "node by node" not in runner.explain(), runner.explain()
    return y


@MODES
@pytest.mark.parametrize(
    "geometry",
    [
        "kernel_shape = [2000, 2000], strides = [2000, 2000], ceil_mode = 1",
        "kernel_shape = [2000, 2000], strides = [2000, 2000]",
        'kernel_shape = [2000, 2000], strides = [7, 7], auto_pad = "SAME_UPPER"',
        "kernel_shape = [1000000000, 9], strides = [2000000000, 9], pads = [500000000, 1, 500000000, 1]",
    ],
)
def test_a_window_far_larger_than_the_image(geometry, compiles):
    x = normal(1, 64, 7, 7)
    pooled = {"AveragePool": x.mean((2, 3)), "MaxPool": x.max((2, 3)), "LpPool": np.linalg.norm(x, axis=(2, 3))}
    for op, expected in pooled.items():
        assert_allclose(result(f"y = {op}<{geometry}>(x)", compiles, 4, x=x), expected[..., None, None], atol=1e-5)


@MODES
@pytest.mark.parametrize(("taps", "dilation", "stride"), [(5000, 1, 997), (4100, 3, 1301), (30000, 2, 1999)])
def test_long_windows_that_overlap(taps, dilation, stride, compiles):
    """A huge value, too, has a bearing only on the windows that hold it."""
    x, reach = normal(1, 2, 20000) + 1, (taps - 1) * dilation + 1
    x[0, 0, 50], before = 1e30, reach - 10
    places = [np.arange(at, at + reach, dilation) for at in range(-before, 20000 + 77 - reach + 1, stride)]
    expected = np.stack([x[..., at[(at >= 0) & (at < 20000)]].mean(-1, dtype=float) for at in places], -1)
    geometry = f"kernel_shape = [{taps}], dilations = [{dilation}], strides = [{stride}], pads = [{before}, 77]"
    assert_allclose(result(f"y = AveragePool<{geometry}>(x)", compiles, 16, x=x), expected, rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_layers_that_pool_with_a_huge_window_and_their_gradients(wrap):
    x = normal(1, 64, 7, 7)
    for pool, expected in [
        (pt.nn.AvgPool2d(2000, ceil_mode=True), np.full(x.shape, 1 / 49)),
        (pt.nn.AvgPool2d(2000, padding=1000), np.full(x.shape, 1 / 2000**2)),
        (pt.nn.MaxPool2d(2000, padding=1000), x == x.max((2, 3), keepdims=True)),
    ]:
        with within(4):
            total, gradient = wrap(pt.value_and_grad(lambda x, pool=pool: pool(x).sum()))(pt.asarray(x))
        assert_allclose(gradient.numpy(), expected, rtol=1e-6)
        assert_allclose(total.item(), (x * expected).sum(), rtol=1e-4)


TOKENS, HEADS, WIDTH = 4099, 4, 2
ROWS = np.array([0, 1, 127, 241, 242, 2000, TOKENS - 1])
QUERY, KEY, VALUE = normal(1, HEADS, TOKENS, WIDTH), normal(1, 1, TOKENS, WIDTH), normal(1, 1, TOKENS, WIDTH, seed=1)
BEHIND = ROWS[:, None] - np.arange(TOKENS)


def joined(x):
    return x.swapaxes(1, 2).reshape(1, x.shape[2], -1)


def weights(is_seen, softcap=None):
    """Of the queries in ROWS."""
    scores = QUERY[:, :, ROWS].astype(float) @ KEY.swapaxes(2, 3) / WIDTH**0.5
    powers = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores) * is_seen
    return powers / powers.sum(-1, keepdims=True)


def grouped(attributes=""):
    node = f"y = com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = 1 {attributes}>"
    feed = {"q": joined(QUERY), "k": joined(KEY), "v": joined(VALUE)}
    return node + '(q, k, v, "", "", last, total)', feed | {
        "last": np.int32([TOKENS - 1]),
        "total": np.array(TOKENS, "i"),
    }


@MODES
@pytest.mark.parametrize(
    ("attributes", "is_seen", "softcap"),
    [("", BEHIND >= 0, None), (", local_window_size = 99, softcap = 2.0", (BEHIND >= 0) & (BEHIND < 99), 2)],
    ids=["causal", "capped window"],
)
def test_grouped_attention_on_a_long_prompt(attributes, is_seen, softcap, compiles):
    node, feed = grouped(attributes)
    y = result(node, compiles, 128, **feed)
    assert_allclose(y[:, ROWS], joined(weights(is_seen, softcap) @ VALUE), atol=1e-5)


def test_one_program_serves_short_and_long_prompts_after_a_cache():
    feed = {"q": QUERY[:, :, 1:], "k": KEY[:, :, 1:], "v": VALUE[:, :, 1:], "pk": KEY[:, :, :1], "pv": VALUE[:, :, :1]}
    runner = session(model_of('y = Attention<is_causal = 1>(q, k, v, "", pk, pv)', feed))
    expected = (weights(BEHIND >= 0) @ VALUE)[:, :, 1:]
    (short,) = runner.run(None, {name: x[:, :, :1] for name, x in feed.items()})
    with within(128):
        (long,) = runner.run(None, feed)
    assert_allclose(short, expected[:, :, :1], atol=1e-5)
    assert_allclose(long[:, :, ROWS[1:] - 1], expected, atol=1e-5)
    assert runner.compilations == 1 and "node by node" not in runner.explain()


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_the_gradient_of_attention_on_a_long_prompt(wrap):
    node, feed = grouped()
    model, inputs = module(model_of(node, feed)), {name: pt.asarray(x) for name, x in feed.items()}
    with within(128):
        gradient = wrap(pt.grad(lambda v: model(**inputs | {"v": v})[:, pt.asarray(ROWS)].sum()))(inputs["v"])
    assert_allclose(gradient.numpy()[0, :, 0], weights(BEHIND >= 0).sum((0, 1, 2)), atol=1e-5)


@MODES
def test_one_large_region_among_many_small_ones(compiles):
    """The mean of a ramp over a box is its value in the middle."""
    x = np.broadcast_to(np.arange(128, dtype=np.float32), (1, 16, 128, 128))
    left = np.arange(500, dtype=np.float32) % 100 + 1
    boxes = np.stack([left, left, left + 2, left + 2], 1)
    boxes[7] = 1, 1, 127, 127
    y = result("y = RoiAlign(x, boxes, images)", compiles, 128, x=x, boxes=boxes, images=np.zeros(500, np.int64))
    assert_allclose(y[:, 3, 0, 0], (boxes[:, 0] + boxes[:, 2] - 1) / 2, rtol=1e-4)


@MODES
def test_a_region_with_a_bin_for_each_pixel(compiles):
    x, box = normal(1, 4, 256, 256), floats([[0, 0, 0, 255, 255]])
    assert_array_equal(result("y = MaxRoiPool<pooled_shape = [256, 256]>(x, box)", compiles, 32, 21, x=x, box=box), x)


@MODES
def test_a_deformed_convolution_of_many_channels(compiles):
    """Offsets of one pixel make it an ordinary convolution of a shifted image."""
    x, filters = normal(1, 256, 66, 66), normal(2, 256, 5, 5)
    y = result("y = DeformConv(x, w, shifts)", compiles, 80, x=x, w=filters, shifts=np.ones((1, 50, 62, 62), "f"))
    expected = [[(x[0, :, at + 1 : at + 6, 3:8] * one).sum() for at in range(61)] for one in filters]
    assert_allclose(y[0, :, :61, 2], expected, atol=1e-3)


@MODES
def test_integer_convolutions_with_many_taps_or_much_padding(compiles):
    rng = np.random.default_rng(0)
    x, taps = rng.integers(0, 256, (1, 1, 20000), np.uint8), rng.integers(0, 256, (1, 1, 2000), np.uint8)
    y = result("y = ConvInteger(x, w, zero)", compiles, 8, x=x, w=taps, zero=np.array(3, np.uint8))
    assert_array_equal(y[0, 0], np.correlate(x[0, 0].astype(int) - 3, taps[0, 0].astype(int)))
    node = "y = ConvInteger<pads = [1000000000, 0], strides = [1000000000]>(x, w)"
    assert result(node, compiles, 8, x=x, w=taps[..., :1]).tolist() == [[[0, int(x[0, 0, 0]) * int(taps[0, 0, 0])]]]


@MODES
def test_resizing_a_column_into_a_row(compiles):
    x = normal(1, 1, 9000, 1)
    runner = session(
        build("(float[1, 1, h, 1] x) => (y) { y = Resize(x, , , sizes) }", sizes=[1, 1, 1, 9000]), compiles
    )
    with within(8):
        assert_array_equal(runner.run(None, {"x": x})[0], np.full((1, 1, 1, 9000), x[0, 0, 4499, 0]))


@MODES
@pytest.mark.parametrize(("mode", "expected"), [("avg", -((16 / 50_000) ** 2)), ("max", 0)])
def test_a_region_far_larger_than_the_image(mode, expected, compiles):
    """The samples lie a pixel apart. Those between -1 and 15 count for an image of 15, and all others are 0."""
    feed = {"x": np.full((1, 4, 15, 15), -1, "f"), "box": floats([[-20_000, -20_000, 30_000, 30_000]]) + 0.5}
    y = result(f'y = RoiAlign<mode = "{mode}">(x, box, images)', compiles, 8, images=np.zeros(1, np.int64), **feed)
    assert_allclose(y, np.full((1, 4, 1, 1), expected), rtol=1e-4)


def test_the_gradient_of_a_large_determinant():
    x = np.linalg.qr(normal(300, 300).astype(float))[0]
    model = module(model_of("y = Det(x)", {"x": x}))
    with within(24):
        gradient = pt.grad(model)(pt.asarray(x))
    assert_allclose(gradient.numpy(), np.linalg.det(x) * np.linalg.inv(x).T, atol=1e-9)


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_the_gradient_of_linear_attention_on_a_long_sequence(wrap):
    feed = {name: normal(1, 600, 128, seed=seed) for seed, name in enumerate("qkv")}
    node = 'y, s = LinearAttention<q_num_heads = 1, kv_num_heads = 1, update_rule = "linear", scale = 1.0>(q, k, v)'
    model, (q, k, v) = module(model_of(node, feed, 27)), map(pt.asarray, feed.values())
    with within(16):
        gradient = wrap(pt.grad(lambda q: model(q, k, v).sum()))(q)
    assert_allclose(gradient.numpy(), np.cumsum(feed["k"] * feed["v"].sum(2, keepdims=True), 1), atol=1e-2)


def test_sequences_that_are_appended_to_one_stay_apart():
    text = """(float[1] a, float[1] b) => (y) {
        one = SequenceConstruct(a)  two = SequenceInsert(one, a)  three = SequenceInsert(two, a)
        left = SequenceInsert(three, a)  right = SequenceInsert(three, b)
        l = ConcatFromSequence<axis = 0>(left)  r = ConcatFromSequence<axis = 0>(right)
        t = ConcatFromSequence<axis = 0>(three)  y = Concat<axis = 0>(l, r, t)
    }"""
    assert run(build(text), a=floats([1]), b=floats([2])).tolist() == [1] * 7 + [2] + [1] * 3
