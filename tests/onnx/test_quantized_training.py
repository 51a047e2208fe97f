"""Gradients pass straight through a quantized file's rounding, and are zero where it clips."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pelton as pt
from onnx_models import build, floats, module, normal, session

MODES = pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
CODES = np.random.default_rng(0).integers(-60, 60, (12, 12)).astype(np.int8)
STEP, ZERO, BIAS = floats(0.02), np.int8(5), np.arange(12, dtype=np.int32) * 50
MATRIX = (CODES - floats(ZERO)) * STEP
NIBBLES = CODES[:, :8].view(np.uint8) & 15
# The scales and zero points of activations, none of which clips.
CONSTANTS = {"s": floats(0.04), "wide": floats(0.12), "coarse": floats(0.3), "fine": floats(1 / 256)}
CONSTANTS |= {"z": np.uint8(128), "none": np.uint8(0)}
# Each line has weights in a quantized form, and then the floats that they stand for.
CONSTANTS |= {"codes": CODES, "step": STEP, "zero": ZERO, "matrix": MATRIX}
CONSTANTS |= {"bias": BIAS, "shift": floats(BIAS) * STEP * CONSTANTS["s"]}
CONSTANTS |= {"taps": CODES.reshape(6, 4, 6), "filters": MATRIX.reshape(6, 4, 6)}
CONSTANTS |= {
    "gates": CODES[None, :3],
    "steps": STEP[None],
    "zeros": ZERO[None],
    "weights": MATRIX[None, :3].swapaxes(1, 2),
}
CONSTANTS |= {"packed": NIBBLES[:, None] * np.uint8(17), "scales": np.full(12, STEP)}
CONSTANTS |= {"unpacked": (np.repeat(NIBBLES[:, :6], 2, 1).T - floats(8)) * STEP}
CONSTANTS |= {"flat": [2, -1], "row": [-1, 12], "thin": [-1, 2, 3], "picks": [3, 3, 0]}
CONSTANTS |= {"yes": normal(12) > 0, "nothing": np.zeros(12, np.float32)}
Q, DYNAMIC = "q = QuantizeLinear(x, s, z)", "q, a, b = DynamicQuantizeLinear(x)"
SCALED = "f = Cast<to = 1>(i)  both = Mul(a, step)  y = Mul(f, both)"
BACK, MS = "y = DequantizeLinear(r, wide, z)", "com.microsoft"

# The quantized nodes, and the float ones that they stand for.
FORMS = {
    "a pair": (f"{Q}  y = DequantizeLinear(q, s, z)", "y = Identity(x)"),
    "a pair written out": (
        f"{Q}  i = Cast<to = 6>(q)  j = Cast<to = 6>(z)  k = Sub(i, j)  f = Cast<to = 1>(k)  y = Mul(f, s)",
        "y = Identity(x)",
    ),
    "MatMulInteger": (f"{DYNAMIC}  i = MatMulInteger(q, codes, b, zero)  {SCALED}", "y = MatMul(x, matrix)"),
    "MatMulInteger and a bias": (
        f"{DYNAMIC}  p = MatMulInteger(q, codes, b, zero)  i = Add(p, bias)  {SCALED}",
        "y = MatMul(x, matrix)",
    ),
    "ConvInteger": (
        f"{DYNAMIC}  i = ConvInteger<pads = [2, 1]>(q, taps, b, zero)  {SCALED}",
        "y = Conv<pads = [2, 1]>(x, filters)",
    ),
    "DynamicQuantizeMatMul": (f"y = {MS}.DynamicQuantizeMatMul(x, codes, step, zero)", "y = MatMul(x, matrix)"),
    "MatMulIntegerToFloat": (
        f"{DYNAMIC}  y = {MS}.MatMulIntegerToFloat(q, codes, a, step, b, zero)",
        "y = MatMul(x, matrix)",
    ),
    "two activations": (
        f"{Q}  t = Transpose<perm = [0, 2, 1]>(q)  r = QLinearMatMul(q, s, z, t, s, z, coarse, z)"
        "  y = DequantizeLinear(r, coarse, z)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)",
    ),
    "a chain": (
        f"""{Q}  c = QLinearConv(q, s, z, taps, step, zero, wide, z)  g = Gather<axis = 1>(c, picks)
        p = {MS}.QLinearAveragePool<kernel_shape = [2]>(g, wide, z, wide, z)  r = Reshape(p, flat)  {BACK}""",
        """c = Conv(x, filters)  g = Gather<axis = 1>(c, picks)
        p = AveragePool<kernel_shape = [2]>(g)  y = Reshape(p, flat)""",
    ),
    "elementwise": (
        f"""{Q}  g = {MS}.QLinearSigmoid(q, s, z, fine, none)  m = {MS}.QLinearMul(q, s, z, g, fine, none, s, z)
        t = {MS}.QLinearAdd(m, s, z, q, s, z, s, z)  w = {MS}.QLinearWhere(yes, t, s, z, q, s, z, s, z)
        r = {MS}.QLinearConcat<axis = 1>(wide, z, w, s, z, q, s, z)  {BACK}""",
        "g = Sigmoid(x)  m = Mul(x, g)  t = Add(m, x)  w = Where(yes, t, x)  y = Concat<axis = 1>(w, x)",
    ),
    "ReduceMax": (f"{Q}  r = ReduceMax(q)  y = DequantizeLinear(r, s, z)", "y = ReduceMax(x)"),
    "TopK": (
        f"{Q}  k = Constant<value_ints = [3]>()  r, at = TopK(q, k)  y = DequantizeLinear(r, s, z)",
        "k = Constant<value_ints = [3]>()  y, at = TopK(x, k)",
    ),
    "out of a branch": (
        f"""{Q}  top = ReduceMax<keepdims = 0>(x)  holds = Greater(top, s)
        r = If<then_branch = a() => (t) {{ t = Identity(q) }}, else_branch = b() => (e) {{ e = Max(q, z) }}>(holds)
        y = DequantizeLinear(r, s, z)""",
        "y = Identity(x)",
    ),
    "through a loop": (
        f"""{DYNAMIC}  p = MatMulInteger(q, codes, b, zero)  n = Constant<value_int = 2>()
        i = Loop<body = l(k, go, sum) => (on, next) {{ on = Identity(go)  next = Add(sum, p) }}>(n, "", p)  {SCALED}""",
        "p = MatMul(x, matrix)  y = Sum(p, p, p)",
    ),
    "through a scan": (
        f"""{Q}  r = Scan<num_scan_inputs = 1, body = l(item) => (turned) {{ turned = Transpose(item) }}>(q)
        y = DequantizeLinear(r, s, z)""",
        "y = Transpose<perm = [0, 2, 1]>(x)",
    ),
    "MaxPool": (
        f"{Q}  r = MaxPool<kernel_shape = [3]>(q)  y = DequantizeLinear(r, s, z)",
        "y = MaxPool<kernel_shape = [3]>(x)",
    ),
    "QGemm": (
        f"{Q}  m = Reshape(q, row)  r = {MS}.QGemm<transB = 1>(m, s, z, codes, step, zero, bias, wide, z)  {BACK}",
        "m = Reshape(x, row)  y = Gemm<transB = 1>(m, matrix, shift)",
    ),
    "QAttention": (
        f'{DYNAMIC}  y = {MS}.QAttention<num_heads = 2>(q, codes, nothing, a, step, "", b, zero)',
        f"y = {MS}.Attention<num_heads = 2>(x, matrix, nothing)",
    ),
    "DynamicQuantizeLSTM": (
        f"""t = Reshape(x, thin)
        y = {MS}.DynamicQuantizeLSTM(t, gates, gates, "", "", "", "", "", steps, zeros, steps, zeros)""",
        "t = Reshape(x, thin)  y = LSTM(t, weights, weights)",
    ),
    "MatMulNBits": (
        f"y = {MS}.MatMulNBits<K = 12, N = 12, block_size = 16>(x, packed, scales)",
        "y = MatMul(x, unpacked)",
    ),
}


def model_of(nodes):
    return build(f"(float[n, 4, 12] x) => (y) {{ {nodes} }}", 21, ir=10, **CONSTANTS)


def output_and_gradient(model, x, wrap, seed=None):
    network = module(model)

    def loss(x):
        y = network(x)
        return (y * pt.asarray(normal(*y.shape) if seed is None else seed)).sum(), y

    gradient, y = wrap(pt.grad(loss, has_aux=True))(pt.asarray(x))
    return y.numpy(), gradient.numpy()


@MODES
@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_is_that_of_the_float_model(form, wrap):
    quantized, exact = map(model_of, FORMS[form])
    # These lie on steps of their own, so that rounding makes no tie.
    x = (np.random.default_rng(0).permutation(96).reshape(2, 4, 12) - floats(48)) * CONSTANTS["s"] * floats(0.99)
    y, gradient = output_and_gradient(quantized, x, wrap)
    _, expected = output_and_gradient(exact, x, wrap)
    assert np.linalg.norm(gradient - expected) < 0.05 * np.linalg.norm(expected)
    assert_allclose(y, session(quantized).run(None, {"x": x})[0], atol=1e-5)


@MODES
@pytest.mark.parametrize(
    ("dtype", "inside", "outside"),
    [
        (np.uint8, [-0.4, 0, 17.3, 255.4], [-0.6, 255.6]),
        (ml_dtypes.int4, [-8.4, 0, 3.3, 7.4], [-8.6, 7.6]),
        (ml_dtypes.float8_e4m3fn, [-448, 0, 17.3, 440], [-500, 1e6]),
    ],
)
def test_it_is_zero_where_the_quantization_clips(dtype, inside, outside, wrap):
    nodes = "q = QuantizeLinear(x, s, z)  r = Reshape(q, flat)  y = DequantizeLinear(r, s, z)"
    model = build(f"(float[n] x) => (y) {{ {nodes} }}", 21, ir=10, s=floats(0.5), z=np.zeros((), dtype), flat=[2, 3])
    _, gradient = output_and_gradient(model, floats(inside + outside) / 2, wrap, floats(3))
    assert_array_equal(gradient, [3, 3, 3, 3, 0, 0])


def test_a_small_gradient_survives_a_half_precision_scale():
    nodes = "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)"
    model = build(f"(float16[n] x) => (y) {{ {nodes} }}", 21, ir=10, s=np.float16(1e-4))
    _, gradient = output_and_gradient(model, np.float16([0.01]), lambda f: f, np.float16(1e-4))
    assert_array_equal(gradient, np.float16([1e-4]))


def test_a_float_weight_trains_through_its_quantization():
    nodes = "q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d)"
    model = module(build(f"(float[n, 3] x) => (y) {{ {nodes} }}", w=normal(3, 4), s=floats(0.05), z=np.int8(0)))
    model(pt.ones((2, 3))).sum().backward()
    assert_allclose(model.w.grad.numpy(), np.full((3, 4), 2), rtol=1e-6)


def test_inference_takes_no_float_product():
    model, x = module(model_of(FORMS["MatMulInteger"][0])), pt.asarray(normal(2, 4, 12))
    assert " matmul" not in pt.jit(model).compile(x).text(optimized=False)
    assert " matmul" in pt.jit(pt.grad(lambda x: model(x).sum())).compile(x).text()
