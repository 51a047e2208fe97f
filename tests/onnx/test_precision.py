"""The CPU's option `precision`. It allows bfloat16, which only a processor that gains from it then uses."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx
import pelton as pt
from onnx_models import build, normal, perceptron, session
from pelton.onnx import GraphOptimizationLevel, InferenceSession, OrtValue, SessionOptions

PROVIDERS = [("CPUExecutionProvider", {"precision": "bfloat16"})]


def has_fast_dot_product():
    """AMD's processors with the instruction. They alone have SSE4a."""
    with open("/proc/cpuinfo") as file:
        return {"avx512_bf16", "sse4a"} <= set(file.read().split()) and pt.build_info()["isa"] == "avx512"


ROUNDS = has_fast_dot_product()


def allowing(model, options=None):
    return InferenceSession(model.SerializeToString(), options, PROVIDERS)


def operand(x):
    """What a product that may round takes for `x` on this processor."""
    return (x.astype(ml_dtypes.bfloat16) if ROUNDS else x).astype(np.float64)


def layer(inner, columns, node="p = MatMul(x, w) y = Add(p, b)", transposed=False):
    w, b = normal(inner, columns), normal(columns)
    text = f"(float[rows, {inner}] x) => (float[rows, {columns}] y) {{ {node} }}"
    return build(text, w=w.T.copy() if transposed else w, b=b), w, b


def assert_near(model, feed):
    """Within what a few roundings do to ONNX's own reference, and rounded wherever the processor gains."""
    prepared = allowing(model)
    for y, expected in zip(prepared.run(None, feed), ReferenceEvaluator(model).run(None, feed), strict=True):
        assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
        assert np.linalg.norm(y - expected) <= (2**-6 if ROUNDS else 1e-5) * np.linalg.norm(expected)
    assert prepared.explain() == "it ran compiled"
    assert ("bfloat16" in prepared.text()) == ROUNDS
    return prepared.text()


def assert_unchanged(model, **feed):
    for y, expected in zip(allowing(model).run(None, feed), session(model).run(None, feed), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("value", ["float16", "bf16", "", None, 16, pt.bfloat16])
def test_an_unknown_precision_is_refused(value):
    with pytest.raises(ValueError, match="precision must be 'float32' or 'bfloat16'"):
        InferenceSession(perceptron().SerializeToString(), providers=[("CPUExecutionProvider", {"precision": value})])


@pytest.mark.parametrize("gemm", [False, True])
@pytest.mark.parametrize(("inner", "columns"), [(8, 5), (33, 70), (300, 129)])
def test_a_layer_rounds_its_factors_and_nothing_else(inner, columns, gemm, tmp_path):
    model, w, b = layer(inner, columns, "y = Gemm<transB = 1>(x, w, b)", True) if gemm else layer(inner, columns)
    onnx.save(model, tmp_path / "model.onnx")
    prepared = InferenceSession(tmp_path / "model.onnx", providers=PROVIDERS)
    for rows in (20, 1, 0, 101):
        x = normal(rows, inner)
        (y,) = prepared.run(None, {"x": x})
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, operand(x) @ operand(w) + b, rtol=1e-5, atol=1e-4)
    assert prepared.compilations == 1
    # No run converts the weight.
    assert not any(f"bfloat16{shape}" in prepared.text() for shape in (w.shape, w.T.shape))


def test_the_default_is_the_files_own_and_providers_can_be_set_again():
    (model, w, b), x = layer(64, 64), normal(20, 64)
    prepared = session(model)
    for providers, convert in ((None, np.float64), (PROVIDERS, operand), (None, np.float64)):
        prepared.set_providers(providers)
        np.testing.assert_allclose(prepared.run(None, {"x": x})[0], convert(x) @ convert(w) + b, rtol=1e-5, atol=1e-4)
    assert allowing(model).get_provider_options() == {"CPUExecutionProvider": {"precision": "bfloat16"}}


def test_a_run_node_by_node_stays_in_float32():
    (model, w, b), x, options = layer(64, 64), normal(20, 64), SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    np.testing.assert_allclose(allowing(model, options).run(None, {"x": x})[0], x @ w + b, rtol=1e-5, atol=1e-4)


def test_filters_in_the_callers_memory_are_read_in_each_run():
    w, x, options = normal(8, 8, 1), normal(1, 8, 9), SessionOptions()
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(w))
    prepared = allowing(build("(float[1, 8, 9] x) => (float[1, 8, 9] y) { y = Conv(x, w) }", w=w), options)
    for _ in range(2):
        np.testing.assert_allclose(prepared.run(None, {"x": x})[0], w[..., 0] @ x, rtol=1e-5, atol=1e-5)
        w *= -2


def test_convolutions_get_their_filters_in_bfloat16():
    text = """(float[batch, 16, 9, 9] x) => (float[batch, 8, 18, 18] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b)
        r = Relu(a)
        left, right = Split<axis = 1, num_outputs = 2>(r)
        c = Conv(right, w2)
        d = Add(c, right)
        joined = Concat<axis = 1>(left, d)
        y = ConvTranspose<strides = [2, 2]>(joined, w3)
    }"""
    model = build(text, w1=normal(16, 16, 3, 3), b=normal(16), w2=normal(8, 8, 1, 1), w3=normal(16, 8, 2, 2))
    inputs = assert_near(model, {"x": normal(2, 16, 9, 9)}).splitlines()[0]
    assert ("bfloat16(16, 16, 3, 3)" in inputs) == ROUNDS


def test_attention_is_fused_and_rounded():
    text = """(float[2, length, 16] x, float[2, 1, length] mask) => (float[2, length, 16] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        turned = Transpose<perm = [0, 2, 1]>(k)
        products = MatMul(q, turned)
        scaled = Mul(products, scale)
        scores = Add(scaled, mask)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }"""
    weights = {name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate(["wq", "wk", "wv"])}
    feed = {"x": normal(2, 37, 16), "mask": np.where(normal(2, 1, 37) > 1, -1e9, 0).astype(np.float32)}
    text = assert_near(build(text, scale=np.float32(0.25), **weights), feed)
    (line,) = (line for line in text.splitlines() if "= attention(" in line)
    assert ("bfloat16" in line) == ROUNDS


def test_a_product_of_two_inputs():
    model = build("(float[3, 40, 33] a, float[3, 33, 20] b) => (float[3, 40, 20] y) { y = MatMul(a, b) }")
    assert_near(model, {"a": normal(3, 40, 33), "b": normal(3, 33, 20)})


def test_a_weight_that_a_loop_captures():
    text = """(float[4, 16] x, int64 count) => (float[4, 16] y) {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[4, 16] h) => (bool on, float[4, 16] next) {
            on = Identity(go)
            p = MatMul(h, w)
            next = Tanh(p)
        }>
    }"""
    w, x = normal(16, 16) / 8, normal(4, 16)
    prepared = allowing(build(text, w=w))
    (y,) = prepared.run(None, {"x": x, "count": np.array(1)})
    np.testing.assert_allclose(y, np.tanh(operand(x) @ operand(w)), rtol=1e-5, atol=1e-6)


def test_short_sums_and_other_types_are_not_rounded():
    assert_unchanged(layer(1, 64)[0], x=np.arange(1000, dtype=np.float32)[:, None])
    for name, dtype in (("double", np.float64), ("float16", np.float16), ("int64", np.int64)):
        w, x = ((normal(*shape) * 9).astype(dtype) for shape in ((64, 64), (40, 64)))
        assert_unchanged(build(f"({name}[40, 64] x) => ({name}[40, 64] y) {{ y = MatMul(x, w) }}", w=w), x=x)


def test_a_cache_of_keys_is_not_rounded_for_one_query():
    text = "(float[1, 2, 1, 16] q, float[1, 2, n, 16] k) => (float[1, 2, 1, 16] y) { y = Attention(q, k, k) }"
    assert_unchanged(build(text, opset=23, ir=11), q=normal(1, 2, 1, 16), k=normal(1, 2, 50, 16))


@pytest.mark.parametrize(
    ("element", "nodes"),
    [
        ("int32", "y = ConvInteger(x, w, zero)"),
        ("int32", "y = MatMulInteger(x, m, zero)"),
        ("uint8", "y = QLinearConv(x, scale, zero, w, scale, zero, scale, zero)"),
        ("uint8", "y = QLinearMatMul(x, scale, zero, m, scale, zero, scale, zero)"),
        ("float", "a = DequantizeLinear(x, scale, zero) b = DequantizeLinear(w, scale, zero) y = Conv(a, b)"),
        ("float", "a = DequantizeLinear(x, scale, zero) b = DequantizeLinear(m, scale, zero) y = MatMul(a, b)"),
        ("float", "a = DequantizeLinear(x, scale, zero) y = MatMul(a, a)"),
    ],
)
def test_quantized_operators_are_unaffected(element, nodes):
    x, w, m = (
        np.random.default_rng(0).integers(0, 256, size, np.uint8)
        for size in [(1, 16, 40, 40), (16, 16, 1, 1), (40, 40)]
    )
    text = f"(uint8[1, 16, 40, 40] x) => ({element}[1, 16, 40, 40] y) {{ {nodes} }}"
    assert_unchanged(build(text, w=w, m=m, scale=np.float32(0.003), zero=np.uint8(121)), x=x)
