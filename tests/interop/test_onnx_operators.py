"""The standard operators where ONNX's own node cases are thin, against ONNX Runtime or ONNX's reference."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi import onnxruntime_pybind11_state as state

import onnx
import pelton as pt
from interop.onnx_oracle import (
    Case,
    agree,
    assert_same,
    check_gradients,
    gradients,
    integers,
    node,
    normal,
    reference,
    runtime,
    seeded,  # noqa: F401
    stored,
    uniform,
)
from onnx import helper, parser


def floats(*values):
    return stored(values, np.float32)


def image():
    return normal(2, 4, 5, 6)


def per_channel(*shape):
    return [stored(uniform(0.5, 2, *shape)) for _ in range(4)]


OLD = {
    "Upsample-7": lambda: node("Upsample", image(), scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    "Upsample-7 linear": lambda: node("Upsample", image(), scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7),
    "Upsample-9": lambda: node("Upsample", image(), floats(1, 1, 1.7, 2.5), opset=9),
    "Upsample-9 linear": lambda: node("Upsample", image(), floats(1, 1, 1.7, 2.5), mode="linear", opset=9),
    "Resize-10": lambda: node("Resize", image(), floats(1, 1, 0.6, 1.5), opset=10),
    "Resize-10 linear": lambda: node("Resize", image(), floats(1, 1, 0.6, 1.5), mode="linear", opset=10),
    "Resize-11": lambda: node("Resize", image(), floats(), floats(), stored([2, 4, 7, 3]), mode="cubic", opset=11),
    "Slice-1": lambda: node("Slice", image(), starts=[1, -4], ends=[1000, -1], axes=[3, 1], opset=7),
    "Slice-10": lambda: node("Slice", image(), *(stored([at], np.int32) for at in (-1, -(2**31), 2, -2)), opset=10),
    "Pad-2": lambda: node("Pad", image(), pads=[0, 1, 2, -1, 0, 0, -2, 3], value=1.5, opset=7),
    "Pad-2 reflect": lambda: node("Pad", image(), pads=[0, 0, 2, 1, 0, 0, 1, 3], mode="reflect", opset=7),
    "Pad-2 edge": lambda: node("Pad", image(), pads=[0, 0, 2, -1, 0, 0, 1, 3], mode="edge", opset=7),
    "Clip-6": lambda: node("Clip", image(), min=-0.5, opset=7),
    "Clip-11": lambda: node("Clip", image(), None, stored(0.5, np.float32), opset=11),
    "TopK-1": lambda: node("TopK", image(), k=2, axis=2, outputs=2, opset=7),
    "TopK-10": lambda: node("TopK", image(), np.array([3]), outputs=2, opset=10),
    "BatchNormalization-7": lambda: node("BatchNormalization", image(), *per_channel(4), spatial=1, opset=7),
    "BatchNormalization-7 apart": lambda: node(
        "BatchNormalization", image(), *per_channel(4, 5, 6), spatial=0, opset=7
    ),
    "BatchNormalization-9": lambda: node("BatchNormalization", normal(3, 4), *per_channel(4), opset=9),
    "Dropout-7": lambda: node("Dropout", image(), ratio=0.3, opset=7),
    "Gemm-7": lambda: node("Gemm", normal(3, 4), normal(3, 5), normal(4, 1), transA=1, beta=0.5, opset=7),
    "Softmax-1": lambda: node("Softmax", image(), opset=7),
    "LogSoftmax-11": lambda: node("LogSoftmax", image(), axis=-2, opset=11),
    "Hardmax-1": lambda: node("Hardmax", image(), axis=2, opset=7),
    "Split-2": lambda: node("Split", image(), axis=2, split=[1, 4], outputs=2, opset=7),
    "Split-11": lambda: node("Split", image(), axis=-1, outputs=3, opset=11),
    "Squeeze-1": lambda: node("Squeeze", normal(1, 3, 1), axes=[2], opset=7),
    "Unsqueeze-1": lambda: node("Unsqueeze", image(), axes=[4, 0], opset=7),
    "ReduceSum-1": lambda: node("ReduceSum", image(), axes=[1, 3], keepdims=0, opset=7),
    "Scatter-9": lambda: node("Scatter", normal(3, 4), np.array([[2, 0], [1, 3]]), normal(2, 2), axis=1, opset=9),
    "OneHot-9": lambda: node("OneHot", np.array([0, 3, 7]), stored(4), floats(-1, 2), opset=9),
    "MaxPool-8": lambda: node("MaxPool", image(), kernel_shape=[2, 3], pads=[1, 1, 0, 1], outputs=2, opset=8),
    "AveragePool-7": lambda: node(
        "AveragePool", image(), kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER", count_include_pad=1, opset=7
    ),
    "AveragePool-10": lambda: node(
        "AveragePool", image(), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, opset=10
    ),
    "LpPool-2": lambda: node("LpPool", image(), kernel_shape=[2, 2], p=3, opset=7),
    "ConvTranspose-1": lambda: node(
        "ConvTranspose", image(), stored(normal(4, 2, 3, 3)), strides=[2, 2], output_shape=[10, 12], opset=7
    ),
    "ConvTranspose-11": lambda: node(
        "ConvTranspose", image(), stored(normal(4, 2, 3, 3)), strides=[2, 2], group=2, auto_pad="SAME_UPPER", opset=11
    ),
    "PRelu-7": lambda: node("PRelu", image(), stored(normal(4, 1, 1)), opset=7),
    "DepthToSpace-1": lambda: node("DepthToSpace", image(), blocksize=2, opset=7),
    "MeanVarianceNormalization-9": lambda: node("MeanVarianceNormalization", image(), opset=9),
    "RoiAlign-10": lambda: node(
        "RoiAlign",
        image(),
        np.float32([[0, 1, 4, 3.5], [1, 1, 1.2, 5]]),
        np.array([1, 0]),
        output_height=2,
        output_width=3,
        opset=10,
    ),
    "GridSample-16": lambda: node(
        "GridSample", image(), uniform(-1.3, 1.3, 2, 3, 3, 2), mode="bicubic", padding_mode="reflection", opset=16
    ),
    "GroupNormalization-18": lambda: node("GroupNormalization", image(), *per_channel(2)[:2], num_groups=2, opset=18),
    "MaxRoiPool-1": lambda: node(
        "MaxRoiPool",
        image(),
        np.float32([[1, 0, 1, 9, 7], [0, 3, 3, 3, 4], [0, 8, 5, 25, 19]]),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
        opset=7,
    ),
}


@pytest.mark.parametrize("name", OLD)
def test_old_opsets(name):
    agree(OLD[name]())


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "mapping", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, mapping):
    resize = partial(node, "Resize", mode=mode, coordinate_transformation_mode=mapping)
    for scales in (2, 3), (0.5, 1.5), (0.2, 1.3):
        agree(*(resize(normal(2, 3, *sizes), None, floats(1, 1, *scales)) for sizes in [(5, 6), (7, 11)]))


PLAIN = [
    np.bool_,
    np.int8,
    np.int16,
    np.int32,
    np.int64,
    np.uint8,
    np.uint16,
    np.uint32,
    np.uint64,
    np.float16,
    np.float32,
    np.float64,
    ml_dtypes.bfloat16,
]
UNARY = """Abs Acos Asinh Atan BitwiseNot Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Hardmax IsInf
IsNaN LeakyRelu Log LogSoftmax Mish Neg NonZero Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Softmax Softplus
Softsign Sqrt Tanh ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
Transpose Trilu Flatten GlobalAveragePool GlobalMaxPool Unique"""
BINARY = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul
Or PRelu Pow Sub Sum Xor"""
# Each makes a case from a function that gives data of a shape. The first axis of that may be empty.
GENERIC = {
    **{op: lambda x, op=op: node(op, x(2, 3, 4)) for op in UNARY.split()},
    **{op: lambda x, op=op: node(op, x(2, 3, 4), x(1, 4)) for op in BINARY.split()},
    "BitShift": lambda x: node("BitShift", x(2, 3), x(1, 3), direction="LEFT"),
    "Clip": lambda x: node("Clip", x(2, 3), x(), x()),
    "Compress": lambda x: node("Compress", x(2, 3), np.array([True, False, True]), axis=1),
    "Concat": lambda x: node("Concat", x(2, 3), x(2, 4), axis=1),
    "Conv": lambda x: node("Conv", x(2, 3, 5), stored(x(4, 3, 2))),
    "ConvTranspose": lambda x: node("ConvTranspose", x(2, 3, 5), stored(x(3, 4, 2))),
    "CumSum": lambda x: node("CumSum", x(2, 3), stored(1), exclusive=1, reverse=1),
    "Einsum": lambda x: node("Einsum", x(2, 3), x(3, 4), equation="ij,jk->ki"),
    "Expand": lambda x: node("Expand", x(2, 1), stored([3, 1, 4])),
    "EyeLike": lambda x: node("EyeLike", x(2, 3), k=1),
    "Gather": lambda x: node("Gather", x(2, 3), np.int32([[-1, 0]]), axis=1),
    "Gemm": lambda x: node("Gemm", x(2, 3), x(3, 4), x(4)),
    "LayerNormalization": lambda x: node("LayerNormalization", x(2, 5), x(5), x(5)),
    "MatMul": lambda x: node("MatMul", x(2, 3), x(3, 4)),
    "MaxPool": lambda x: node("MaxPool", x(2, 3, 6), kernel_shape=[2], strides=[2]),
    "Mod": lambda x: node("Mod", x(2, 3), x(3), fmod=1),
    "Pad": lambda x: node("Pad", x(2, 3), stored([0, 1, 0, 2]), x()),
    "Resize": lambda x: node("Resize", x(2, 3), None, floats(1, 2)),
    "ScatterElements": lambda x: node(
        "ScatterElements", x(3, 3), np.array([[1, 1, 0]] * 3), x(3, 3), axis=1, reduction="max"
    ),
    "ScatterND": lambda x: node("ScatterND", x(3, 3), np.array([[1], [1], [0]]), x(3, 3), reduction="add"),
    "Slice": lambda x: node("Slice", x(2, 5), *(stored([at]) for at in (4, 0, 1, -2))),
    "Split": lambda x: node("Split", x(2, 5), axis=1, num_outputs=2, outputs=2),
    "Tile": lambda x: node("Tile", x(2, 3), stored([2, 2])),
    "TopK": lambda x: node("TopK", x(2, 5), stored([3]), outputs=2),
    "Where": lambda x: node("Where", np.array([True, False, True]), x(2, 3), x(3)),
}


def allowed_dtypes(op):
    schema = onnx.defs.get_schema(op, 22)
    names = schema.inputs[op == "Where"].types
    codes = {dtype: helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in PLAIN}
    return [
        dtype for dtype, code in codes.items() if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" in names
    ]


def at_opset(case, opset):
    model = onnx.load_from_string(case.model)
    model.opset_import[0].version = opset
    return Case(model.SerializeToString(), case.feed)


def has_kernel(case):
    try:
        runtime(case.model).run(None, case.feed)
    except (state.NotImplemented, state.InvalidGraph, state.Fail, state.RuntimeException, RuntimeError):
        return False
    return True


# The reference fails on these, or gives another dtype than the specification.
def lacks_oracle(op, dtype):
    return (op, dtype) == ("Resize", np.bool_) or (op == "ReduceSumSquare" and dtype == np.uint32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", GENERIC)
def test_every_dtype(op):
    for dtype in allowed_dtypes(op):
        if lacks_oracle(op, dtype):
            continue
        kind = np.dtype(dtype).kind

        def data(*shape, dtype=dtype, kind=kind):
            if kind in "iu":
                signs = integers(0, 2, *shape) * 2 - 1 if kind == "i" and op != "Pow" else 1
                return np.asarray(integers(1, 4, *shape) * signs).astype(dtype)
            return np.asarray(normal(*shape) > 0) if kind == "b" else normal(*shape, dtype=dtype)

        case = at_opset(GENERIC[op](data), 22)
        agree(
            case,
            oracle=runtime if has_kernel(case) else reference,
            tolerance=3e-2 if kind == "V" and op not in ("ArgMax", "ArgMin") else None,
        )


@pytest.mark.parametrize("op", [op for op in GENERIC if op not in ("ArgMax", "ArgMin", "ReduceMean")])
def test_an_empty_batch(op):
    dtype = next(dtype for dtype in (np.float32, np.uint8, np.bool_) if dtype in allowed_dtypes(op))

    def make(rows):
        return GENERIC[op](
            lambda *shape: uniform(0.1, 0.9, *([rows, *shape[1:]] if shape[:1] == (2,) else shape)).astype(dtype)
        )

    agree(make(2), make(0), compilations=None)


def recurrent(op, direction="bidirectional", lens=None, steps=5, peepholes=False, **attributes):
    count, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = [stored(normal(count, *shape) / 2) for shape in [(gates * 4, 6), (gates * 4, 4), (gates * 8,)]]
    states = [normal(count, 3, 4) for _ in range(1 + (op == "LSTM"))]
    rest = [stored(normal(count, 12))] * peepholes
    return node(
        op,
        normal(steps, 3, 6),
        *weights,
        lens and np.int32(lens),
        *states,
        *rest,
        hidden_size=4,
        direction=direction,
        outputs=1 + len(states),
        **attributes,
    )


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    "options",
    [{"lens": [5, 2, 3]}, {"lens": [4, 0, 1]}, {"lens": [3, 2, 1], "direction": "reverse"}, {"clip": 0.7}],
    ids=str,
)
def test_recurrent_layers(op, options):
    agree(recurrent(op, **options), recurrent(op, steps=7, **options))
    if "clip" not in options:
        check_gradients(recurrent(op, **options), [1, 2, 3])


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"peepholes": True}),
        ("LSTM", {"peepholes": True, "clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "Elu", "Sigmoid", "Tanh", "Relu"],
                "activation_alpha": [0.3, 0.7],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", {"linear_before_reset": 1, "lens": [5, 1, 3]}),
        (
            "GRU",
            {
                "activations": ["Sigmoid", "ScaledTanh", "Sigmoid", "LeakyRelu"],
                "activation_alpha": [1.2, 0.1],
                "activation_beta": [0.6],
            },
        ),
        ("RNN", {"activations": ["Affine", "Softplus"], "activation_alpha": [0.5, 0.0], "activation_beta": [0.1, 0.0]}),
    ],
    ids=str,
)
def test_options_of_recurrent_layers(op, options):
    agree(recurrent(op, **options))


@pytest.mark.parametrize("length", [1, 2, 400, 513, 521, 1024, 2 * 1031, 10007])
def test_long_and_prime_transforms(length):
    x = normal(2, length, 2)
    signal = x[..., 0].astype(float) + 1j * x[..., 1]
    for case, expected in [
        (node("DFT", x), np.fft.fft(signal)),
        (node("DFT", x, inverse=1), np.fft.ifft(signal)),
        (node("DFT", x[..., :1], onesided=1), np.fft.rfft(signal.real)),
        (node("DFT", x, stored(length + 3)), np.fft.fft(signal, length + 3)),
    ]:
        parts = np.stack([expected.real, expected.imag], -1).astype(np.float32)
        assert_same(pt.onnx.InferenceSession(case.model).run(None, case.feed), [parts])


NARROW = [
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "saturate"), list(product(NARROW, [0, 1])))
def test_casts_of_every_float16_to_narrow_floats_and_back(name, saturate):
    dtype = np.dtype(getattr(ml_dtypes, name))
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    cast = node("Cast", x[~np.isnan(x)], to=helper.np_dtype_to_tensor_dtype(dtype), saturate=saturate, opset=28)
    agree(cast, oracle=reference)
    codes = np.arange(1 << int(name[5])).astype(np.uint8).view(dtype)
    agree(node("Cast", codes, to=onnx.TensorProto.FLOAT, opset=28), oracle=reference, tolerance=0)


def written(text, opset=17, **feed):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    return Case(model.SerializeToString(), feed)


def test_scan_with_a_batch_axis_and_lengths():
    text = """g (int64[B] lens, float[B,3] first, float[B,T,3] xs) => (float[B,3] last, float[B,T,3] ys) {
        last, ys = Scan <num_scan_inputs = 1, directions = [%d],
            body = step (float[3] s, float[3] x) => (float[3] t, float[3] y) {
                sum = Add(s, x) t = Tanh(sum) y = Mul(t, x)
        }> (lens, first, xs)
    }"""
    for direction in 0, 1:
        agree(written(text % direction, 8, lens=np.array([4, 2]), first=normal(2, 3), xs=normal(2, 4, 3)))


CONTROL = {
    "scan": """
        last, ys = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = step (float[3] s, float[3] row) => (float[3] t, float[3] y) {
                p = MatMul(s, w) sum = Add(p, row) t = Tanh(sum) y = Mul(t, row)
        }> (first, x)""",
    "counted loop": """
        shape = Shape(x) zero = Constant <value_int = 0> () count = Gather(shape, zero)
        last, ys = Loop <body = step (int64 i, bool on, float[3] s) => (bool next, float[3] t, float[3] y) {
            next = Identity(on) row = Gather(x, i) p = MatMul(s, w) sum = Add(p, row) t = Tanh(sum) y = Mul(t, row)
        }> (count, "", first)""",
    "loop that data ends": """
        yes = Constant <value = bool {1}> ()
        last, ys = Loop <body = step (int64 i, bool on, float[3] s) => (bool next, float[3] t, float[T,3] y) {
            limit = Constant <value_float = 9.0> () one = Constant <value_float = 1.0> ()
            p = MatMul(s, w) q = Sigmoid(p) r = Add(q, one) t = Add(s, r) y = Mul(x, q)
            top = ReduceMax <keepdims = 0> (t) next = Less(top, limit)
        }> ("", yes, first)""",
    "loop that appends to a list": """
        shape = Shape(x) zero = Constant <value_int = 0> () count = Gather(shape, zero) none = SequenceEmpty()
        last, list = Loop <body = step (int64 i, bool on, float[3] s, seq(float[3]) old) => (
                bool next, float[3] t, seq(float[3]) new) {
            next = Identity(on) row = Gather(x, i) p = MatMul(s, w) sum = Add(p, row) t = Tanh(sum)
            new = SequenceInsert(old, t)
        }> (count, "", first, none)
        ys = ConcatFromSequence <axis = 0, new_axis = 1> (list)""",
    "branch in a loop": """
        count = Constant <value_int = 4> ()
        last, ys = Loop <body = step (int64 i, bool on, float[3] s) => (bool next, float[3] t, float[3] y) {
            next = Identity(on) y = Gather(x, i) total = ReduceSum <keepdims = 0> (y)
            zero = Constant <value_float = 0.0> () is_up = Greater(total, zero)
            t = If <then_branch = a () => (float[3] u) { u = MatMul(s, w) },
                    else_branch = b () => (float[3] v) { v = Mul(s, y) }> (is_up)
        }> (count, "", first)""",
}


@pytest.mark.parametrize("name", CONTROL)
def test_gradients_of_loops(name):
    text = f"g (float[3] first, float[T,3] x, float[3,3] w) => (last, ys) {{ {CONTROL[name]} }}"
    cases = [written(text, first=normal(3), x=normal(steps, 3), w=normal(3, 3) / 2) for steps in (4, 6)]
    # A loop over a list is written out, for each length.
    agree(*cases, compilations=2 if "list" in name else 1)
    check_gradients(cases[0])


def test_a_weight_has_its_gradient_after_a_size_that_depends_on_data():
    text = """g (float[1,C,5] x, int64[3] sizes, float[2,3,2] w) => (y) {
        resized = Resize(x, "", "", sizes) y = Conv(resized, w)
    }"""
    check_gradients(written(text, x=normal(1, 3, 5), sizes=np.array([1, 3, 8]), w=normal(2, 3, 2)))


BLOCKS = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54),
    "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCKS)
def test_dequantize_packed_random_bytes(name):
    elements, size = BLOCKS[name]
    x = integers(0, 256, 300 * size, dtype=np.uint8)
    agree(
        node("DequantizePacked", x, format=f"gguf:{name}", shape=[150, 2 * elements], opset=29),
        oracle=reference,
        tolerance=0,
    )


def test_dequantize_packed_names_what_it_cannot_decode():
    x = np.zeros(66, np.uint8)
    with pytest.raises(NotImplementedError, match="gguf:iq2_xxs"):
        pt.onnx.InferenceSession(node("DequantizePacked", x, format="gguf:iq2_xxs", shape=[256], opset=29).model)
    short = node("DequantizePacked", x, format="gguf:q4_0", shape=[64], opset=29)
    with pytest.raises(ValueError, match="32 elements in 18 bytes"):
        pt.onnx.InferenceSession(short.model).run(None, short.feed)


@pytest.mark.parametrize("opset", [12, 19])
@pytest.mark.parametrize(
    ("op", "options"),
    [("MaxPool", {"outputs": 2}), ("LpPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
    ids=str,
)
def test_an_input_that_is_shorter_than_the_window(op, options, opset):
    """It has one window if it falls short by less than a stride, and else none."""
    pool = partial(node, op, kernel_shape=[7, 2], strides=[3, 2], pads=[1, 0, 0, 0], opset=opset, **options)
    agree(*(pool(normal(2, 3, height, 5)) for height in (9, 5, 4, 3, 12)), compilations=4)


def half_way_points():
    return integers(-6, 7, 2, 5, 5, 2).astype(np.float32) / 4


CORNERS = {
    "ceil_mode without padding": lambda: node(
        "MaxPool", image(), kernel_shape=[2, 2], strides=[2, 3], auto_pad="VALID", ceil_mode=1
    ),
    "a window that misses the input": lambda: node(
        "AveragePool", normal(1, 2, 5), kernel_shape=[2], dilations=[6], pads=[1, 1]
    ),
    "nothing but output padding": lambda: node(
        "ConvTranspose", normal(1, 1, 1), normal(1, 1, 1), normal(1), strides=[2], output_padding=[1], pads=[1, 0]
    ),
    "ties that are reflected": lambda: node(
        "GridSample", normal(2, 1, 4, 4), half_way_points(), mode="nearest", padding_mode="reflection"
    ),
    "a scale that is off in float32": lambda: node(
        "Resize", normal(1, 1, 8, 9), None, floats(1, 1, 0.6, 1.3), nearest_mode="floor"
    ),
    "no variance": lambda: node("MeanVarianceNormalization", image(), normalize_variance=0, opset=8),
    "across channels": lambda: node("MeanVarianceNormalization", image(), across_channels=1, opset=8),
    "within channels": lambda: node("MeanVarianceNormalization", image(), opset=8),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_of_layers(name):
    agree(CORNERS[name]())


def test_old_batch_normalization_trains_only_if_it_names_its_statistics():
    """ONNX Runtime crashes on outputs that are left out, so its answer is that for the node without them."""
    normalize = partial(node, "BatchNormalization", image(), *per_channel(4), opset=9)
    agree(normalize(outputs=["y", "", "", "", ""]), oracle=lambda _: runtime(normalize().model))


def sampled_at_the_corners(padding):
    corners = np.float32([[[[-1, -1], [1, 1], [-1, 0.3]]]])
    case = node("GridSample", stored(normal(1, 1, 3, 4)), corners, padding_mode=padding, align_corners=1)
    picture = torch.tensor(onnx.numpy_helper.to_array(onnx.load_from_string(case.model).graph.initializer[0]))
    return case, lambda grid: F.grid_sample(picture, grid, padding_mode=padding, align_corners=True)


PLATEAUS = np.float32([[[[0, 0, 2, 2], [0, 0, 2, 1]]]])
KINKS = {
    "LpPool": lambda: (
        node("LpPool", PLATEAUS, kernel_shape=[2, 2], strides=[2, 2], p=3),
        partial(F.lp_pool2d, norm_type=3, kernel_size=2),
    ),
    "GlobalLpPool": lambda: (node("GlobalLpPool", PLATEAUS * 0, p=3), partial(torch.linalg.vector_norm, ord=3)),
    "MaxPool": lambda: (
        node("MaxPool", PLATEAUS, kernel_shape=[2, 2], strides=[2, 2]),
        partial(F.max_pool2d, kernel_size=2),
    ),
    "GlobalMaxPool": lambda: (node("GlobalMaxPool", PLATEAUS), partial(F.adaptive_max_pool2d, output_size=1)),
    "MaxRoiPool": lambda: (
        node("MaxRoiPool", PLATEAUS, stored([[0, 0, 0, 3, 1]], np.float32), pooled_shape=[1, 2]),
        partial(F.max_pool2d, kernel_size=2),
    ),
    "GridSample at the border": lambda: sampled_at_the_corners("border"),
    "GridSample at a mirror": lambda: sampled_at_the_corners("reflection"),
}


@pytest.mark.parametrize("name", KINKS)
def test_gradients_at_kinks_are_those_of_pytorch(name):
    case, theirs = KINKS[name]()
    ((port, x),) = case.feed.items()
    x = torch.tensor(x, requires_grad=True)
    theirs(x).sum().backward()
    for jit in (False, True):
        ours = gradients(pt.onnx.load(case.model), case.feed, lambda results: results[0].sum(), jit)
        np.testing.assert_allclose(ours[port], x.grad, atol=1e-6)


def test_gradients_of_what_goes_in_chunks():
    boxes = stored([[0.3, 1.2, 4.1, 3.5], [1.1, 1.3, 1.9, 4.7]], np.float32)
    check_gradients(node("RoiAlign", image(), boxes, stored([1, 0]), output_height=2, output_width=3))
    shifts, weights = uniform(0.2, 0.8, 2, 8, 4, 5), uniform(0, 1, 2, 4, 4, 5)
    deformed = node("DeformConv", image(), stored(normal(3, 4, 2, 2)), shifts, None, weights, opset=22)
    agree(deformed)
    check_gradients(deformed)
