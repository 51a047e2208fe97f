"""Graphs in QDQ and QOperator form run in integers, and give what their float definition gives."""

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

import pelton as pt
from onnx_models import build, normal, session

RNG = np.random.default_rng(0)
BYTES = [np.uint8, np.int8]


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def middle(dtype, shift=0):
    return dtype(shift + (128 if dtype is np.uint8 else 0))


def qdq(x, nodes, output_scale, **parts):
    """`nodes` make the floats `v` from `u`, which is `x` dequantized. The model's output is `v` quantized."""
    name, dtype = x.dtype.name, x.dtype.type
    text = f"""({name}[n,{",".join(map(str, x.shape[1:]))}] x) => ({name}[] y) {{
        u = DequantizeLinear(x, xs, xz) {nodes} y = QuantizeLinear(v, ys, yz) }}"""
    units = {"xs": np.float32(0.03), "xz": middle(dtype, -9), "ys": np.float32(output_scale), "yz": middle(dtype, 5)}
    return build(text, opset=21, ir=10, **units | parts)


def in_floats(model, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def check(model, x, *kernels, without=()):
    """Floats round some sums to the other side of a tie, so a few levels may differ by one."""
    compiled, expected = session(model), in_floats(model, x)
    found = compiled.run(None, {"x": x})[0]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert len(np.unique(expected)) > 20
    differences = np.abs(found.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.mean() < 0.002
    assert_array_equal(session(model, compiles=False).run(None, {"x": x})[0], found)
    assert_array_equal(compiled.run(None, {"x": x[1:2]})[0], found[1:2])
    program = compiled._session.text(True)
    assert all(kernel in program for kernel in kernels), program
    assert not any(kernel in program for kernel in without), program


# The input without its batch, the filters, and the attributes.
CONVOLUTIONS = {
    "stem": ((3, 33, 30), (24, 3, 3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    "pointwise": ((40, 14, 14), (70, 40, 1, 1), "group=1"),
    "deep": ((330, 7, 7), (20, 330, 3, 3), "pads=[1,0,2,1]"),
    "depthwise": ((35, 15, 17), (35, 1, 3, 3), "pads=[1,1,1,1], group=35"),
    "wide depthwise": ((16, 20, 20), (16, 1, 5, 5), "pads=[4,4,4,4], dilations=[2,2], strides=[2,1], group=16"),
    "grouped": ((12, 13, 13), (18, 4, 3, 2), 'group=3, auto_pad="SAME_UPPER"'),
    "line": ((10, 200), (17, 10, 5), "pads=[2,2]"),
    "volume": ((5, 6, 7, 8), (9, 5, 2, 3, 3), "pads=[1,1,1,0,1,1]"),
}
# The filters' dtype, whether each has its own scale and zero point, and whether those zero points vary.
FILTERS = [(np.int8, True, False), (np.int8, False, False), (np.uint8, False, False), (np.int8, True, True)]


def convolution(name, dtype, filters=FILTERS[0], bias="integers", after="v = Identity(c)"):
    (image, shape, attributes), (filter_dtype, is_per_channel, varies) = CONVOLUTIONS[name], filters
    each = shape[:1] if is_per_channel else ()
    scales = RNG.uniform(0.005, 0.02, each).astype(np.float32)
    zeros = RNG.integers(-9, 9, each, np.int8) if varies else np.full(each, middle(filter_dtype))
    parts = {"w": integers(filter_dtype, *shape), "ws": scales, "wz": zeros}
    nodes = "f = DequantizeLinear<axis=0>(w, ws, wz)"
    if bias == "integers":
        parts |= {"steps": RNG.integers(-9000, 9000, shape[0], np.int32), "bs": np.float32(0.03) * scales}
        nodes += " b = DequantizeLinear<axis=0>(steps, bs)"
    elif bias == "floats":
        parts["b"] = normal(shape[0])
    nodes += f" c = Conv<{attributes}>(u, f{', b' * bool(bias)}) {after}"
    x = integers(dtype, 3, *image)
    return qdq(x, nodes, 0.04 * np.prod(shape[1:]) ** 0.5, **parts), x


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_sums_in_integers(name, dtype, filters):
    check(*convolution(name, dtype, filters), "integer_conv")


@pytest.mark.parametrize("bias", [None, "floats"])
@pytest.mark.parametrize("name", ["stem", "depthwise"])
def test_a_convolution_takes_any_bias(name, bias):
    check(*convolution(name, np.uint8, bias=bias), "integer_conv")


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "after",
    [
        "v = Relu(c)",
        "low = Constant<value_float=-1.3>() high = Constant<value_float=6.0>() v = Clip(c, low, high)",
        "v = HardSwish(c)",
        "v = Add(c, u)",
    ],
)
def test_an_operator_may_stand_between_a_convolution_and_its_rounding(after, dtype):
    check(*convolution("depthwise", dtype, after=after), "integer_conv")


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("activation", ["v = Sigmoid(u)", "v = Gelu(u)", "s = Sigmoid(u) v = Mul(u, s)", "v = Tanh(u)"])
def test_an_activation_is_a_table(activation, dtype):
    x = integers(dtype, 3, 7, 211)
    check(qdq(x, activation, 0.013), x, "look_up")


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "nodes",
    [
        "v = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(u)",
        "v = GlobalMaxPool(u)",
        "v = Transpose<perm=[0,2,3,1]>(u)",
        "v = DepthToSpace<blocksize=2>(u)",
        "v = Flatten(u)",
        'twice = Constant<value_floats=[1.0,1.0,2.0,2.0]>() v = Resize<mode="nearest">(u, , twice)',
    ],
)
def test_selecting_among_bytes_makes_no_floats(nodes, dtype):
    x = integers(dtype, 3, 200, 3, 3)
    check(qdq(x, nodes, 0.03, yz=middle(dtype, -9)), x, without=["quantize_bytes"])
    check(qdq(x, nodes, 0.0371), x)


def test_a_negative_scale_turns_the_order_of_bytes():
    x = integers(np.int8, 3, 20, 9, 9)
    check(qdq(x, "v = MaxPool<kernel_shape=[2,2]>(u)", 0.0371, xs=np.float32(-0.03)), x)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "nodes",
    [
        "v = Add(u, w)",
        "v = Mul(u, w)",
        "v = Concat<axis=1>(u, w, u)",
        "v = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(u)",
        "v = GlobalAveragePool(u)",
    ],
)
def test_bytes_are_joined_and_averaged(nodes, dtype):
    x = integers(dtype, 3, 200, 5, 5)
    other = "t = Transpose<perm=[0,1,3,2]>(x) w = DequantizeLinear(t, ws, yz)"
    check(qdq(x, f"{other} {nodes}", 0.03713, ws=np.float32(0.01739)), x)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("product", ["v = MatMul(u, f)", "p = MatMul(u, f) v = Add(p, b)"])
def test_a_product_sums_in_integers(product, dtype, rows):
    x, scales = integers(dtype, 3, rows, 90), RNG.uniform(0.005, 0.02, 333).astype(np.float32)
    nodes = f"f = DequantizeLinear<axis=1>(w, ws) {product}"
    check(qdq(x, nodes, 0.4, w=integers(np.int8, 90, 333), ws=scales, b=normal(333)), x, "integer_matmul")


@pytest.mark.parametrize("filter_dtype", BYTES)
@pytest.mark.parametrize("dtype", BYTES)
def test_an_integer_convolution_is_exact_and_exports(dtype, filter_dtype, tmp_path):
    x, name = integers(dtype, 2, 6, 9, 9), np.dtype(dtype).name
    x[0] = np.iinfo(dtype).max
    text = f"({name}[2,6,9,9] x) => (int32[] y) {{ y = ConvInteger<pads=[1,1,1,1], group=2>(x, w, xz, wz) }}"
    model = build(text, w=integers(filter_dtype, 8, 3, 3, 3), xz=middle(dtype, -70), wz=middle(filter_dtype, 3))
    expected = ReferenceEvaluator(model).run(None, {"x": x})[0]
    assert_array_equal(session(model).run(None, {"x": x})[0], expected, strict=True)
    pt.onnx.export(pt.onnx.load(model.SerializeToString()), (pt.asarray(x),), tmp_path / "again.onnx")
    assert_array_equal(ort.InferenceSession(tmp_path / "again.onnx").run(None, {"x": x})[0], expected, strict=True)
