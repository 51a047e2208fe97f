"""The basic operators at the edges of their domains: values against ONNX Runtime, and gradients against PyTorch."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import pelton as pt
from interop.onnx_oracle import Case, agree, gradients, integers, node, normal, reference, seeded, stored  # noqa: F401
from onnx import helper, parser

f32, LARGEST = np.float32, 2**63 - 1


@pytest.mark.parametrize("step", [1, -1, -2])
def test_slices_whose_bounds_come_at_run_time(step):
    bounds = [-LARGEST, -4, -1, 0, 2, 5, 2**31 - 1, LARGEST]
    cases = [
        node("Slice", normal(length), np.array([start]), np.array([end]), stored([0]), stored([step]))
        for length, start, end in product([3, 1, 0], bounds, bounds)
    ]
    agree(*cases)


@pytest.mark.parametrize("length", ["n = Shape(x)", "found = NonZero(x)  n = Shape<start = 1>(found)"])
@pytest.mark.parametrize("bounds", ["at, far, axis, back", "axis, at, axis", "back, at, axis, back"])
def test_slices_whose_bounds_follow_from_sizes(length, bounds):
    text = f"""<ir_version: 8, opset_import: ["" : 18]> g (float[k] x) => (y)
        <int64[1] five = {{5}}, int64[1] far = {{-99}}, int64[1] axis = {{0}}, int64[1] back = {{-1}}> {{
        {length}  at = Sub(n, five)  y = Slice(x, {bounds})
    }}"""
    model = parser.parse_model(text).SerializeToString()
    agree(*(Case(model, {"x": normal(count)}) for count in (8, 4, 2)), compilations=2)


EDGES = {
    "Range": lambda: node("Range", f32(0), f32(1), f32(0.01)),
    "Range downwards": lambda: node("Range", f32(1), f32(0), f32(-0.1)),
    "Clip without a limit": lambda: node("Clip", f32([np.inf, 1]), f32(0)),
    "Clip of a scalar": lambda: node("Clip", f32(3), stored(0, f32), stored(1, f32)),
    "ReduceL2 whose squares overflow": lambda: node("ReduceL2", np.int32([60000, 80000])),
    "ReduceMean of nothing": lambda: node("ReduceMean", normal(2, 0), stored([1])),
    "Compress by a longer condition": lambda: node("Compress", normal(2), np.array([False, True, True])),
    "Trilu far off": lambda: node("Trilu", normal(3, 3), np.array(LARGEST), upper=0),
    "an attribute for internal use": lambda: node("Relu", normal(3), __hint=1),
    "QLinearMatMul of a vector with batched scales": lambda: node(
        "QLinearMatMul",
        *(np.uint8([1, 2, 3]), f32(1), np.uint8(0)),
        *(integers(0, 9, 2, 3, 4, dtype=np.uint8), integers(1, 4, 2, 1, 4, dtype=f32), np.zeros((2, 1, 4), np.uint8)),
        *(f32(1), np.uint8(0)),
    ),
    "RoiAlign beyond the image": lambda: node(
        "RoiAlign", normal(1, 2, 5, 6), f32([[-60, -9, 70, 90], [1, 1, 3, 4], [9, 9, 99, 99]]), np.zeros(3, int)
    ),
    "Affine": lambda: node("Affine", normal(3), alpha=2.0, beta=1.0, opset=8),
    "Crop": lambda: node("Crop", normal(2, 2, 4, 5), border=[1, 0, 2, 1], opset=8),
    "Crop to a size": lambda: node("Crop", normal(2, 2, 4, 5), border=[1, 2, 0, 0], scale=[2, 3], opset=8),
    "DynamicSlice": lambda: node("DynamicSlice", normal(2, 5), np.array([1]), np.array([-1]), stored([1]), opset=9),
    "ImageScaler": lambda: node("ImageScaler", normal(2, 2, 4, 5), scale=0.5, bias=[1.0, 2.0], opset=8),
    "ParametricSoftplus": lambda: node("ParametricSoftplus", normal(3), alpha=2.0, beta=0.5, opset=8),
    "Scale": lambda: node("Scale", normal(3), scale=3.0, opset=8),
    "ScaledTanh": lambda: node("ScaledTanh", normal(3), alpha=2.0, beta=0.5, opset=8),
    "ThresholdedRelu-1": lambda: node("ThresholdedRelu", normal(9), alpha=0.1, opset=8),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    agree(EDGES[name]())


def test_strings():
    agree(node("StringSplit", np.array([" a b c ", ""], object), maxsplit=1, outputs=2), compilations=None)
    with pytest.raises(NotImplementedError, match="ignoring case beyond ASCII"):
        pt.onnx.InferenceSession(node("RegexFullMatch", np.array(["é"], object), pattern="(?i)É").model)


@pytest.mark.parametrize("word", [np.uint8, np.uint32])
@pytest.mark.parametrize(
    "layout",
    [{"bits": 1}, {"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 5}, {"radix": 5, "group_size": 27}],
    ids=str,
)
def test_codes_that_straddle_words(layout, word):
    codes = integers(0, layout.get("radix") or 1 << layout["bits"], 61, 2, dtype=np.uint8)
    output_type = helper.np_dtype_to_tensor_dtype(np.dtype(word))
    packing = node("Pack", codes, axis=0, output_type=output_type, opset=29, **layout)
    agree(packing, oracle=reference)
    (words,) = reference(packing.model).run(None, packing.feed)
    agree(node("Unpack", words, stored(61), axis=0, opset=29, **layout), oracle=reference)


def test_multinomial_draws_each_row_by_its_own_probabilities():
    shares = f32([[0.2, 0, 0.8], [0, 1, 0], [0.5, 0.5, 0]])
    case = node("Multinomial", np.log(shares, out=np.full_like(shares, -np.inf), where=shares > 0), sample_size=20000)
    (draws,) = pt.onnx.InferenceSession(case.model).run(None, case.feed)
    found = np.stack([np.bincount(row, minlength=3) for row in draws]) / 20000
    np.testing.assert_allclose(found, shares, rtol=0.1)


def scattered(reduction, name):
    inputs = f32([1, 0, 2, 5]), np.array([0, 0, 1, 1, 1, 2, 2]), f32([1, 1, 3, 3, 3, 0, 0])
    return "ScatterElements", inputs, {"reduction": reduction}, lambda x, i, u: x.scatter_reduce(0, i, u, name)


X, ROWS = f32([0, 3, -3, 0.5, -0.5, 1, -1, 100, -100]), f32([[0, 0, 0], [1, 1, 0], [2, 0, -2]])
KINKS = [
    ("Abs", [X], {}, torch.abs),
    ("Celu", [X], {"alpha": 2.0}, lambda x: F.celu(x, 2.0)),
    ("Clip", [X, stored(0, f32), stored(3, f32)], {}, lambda x: F.hardtanh(x, 0, 3)),
    ("Clip", [X, f32(-1), f32(3)], {}, torch.clamp),
    ("Elu", [X], {"alpha": 2.0}, lambda x: F.elu(x, 2.0)),
    ("HardSigmoid", [X], {"alpha": 1 / 6}, F.hardsigmoid),
    ("HardSwish", [X], {}, F.hardswish),
    ("LeakyRelu", [X], {}, F.leaky_relu),
    ("Max", [X, f32(0)], {}, torch.maximum),
    ("Mod", [X, f32(1.5)], {"fmod": 1}, torch.fmod),
    ("Pow", [X[:2], f32([2, 0])], {}, torch.pow),
    ("PRelu", [X, f32([0.3])], {}, F.prelu),
    ("ReduceL1", [ROWS, stored([1])], {}, lambda x: x.norm(1, 1, True)),
    ("ReduceL2", [ROWS, stored([1])], {}, lambda x: x.norm(2, 1, True)),
    ("ReduceMax", [ROWS, stored([1])], {}, lambda x: x.amax(1, True)),
    ("ReduceProd", [ROWS, stored([1])], {}, lambda x: x.prod(1, True)),
    ("Selu", [X], {}, F.selu),
    ("Shrink", [X], {"bias": 0.5}, F.softshrink),
    ("Softplus", [X], {}, F.softplus),
    scattered("max", "amax"),
    scattered("min", "amin"),
    scattered("mul", "prod"),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "function"), KINKS, ids=[kink[0] for kink in KINKS])
def test_gradients_at_kinks(op, inputs, attributes, function):
    case = node(op, *inputs, **attributes)
    theirs = {name: torch.tensor(x, requires_grad=x.dtype == f32) for name, x in case.feed.items()}
    y = function(*theirs.values())
    weights = normal(*y.shape)
    (y * torch.tensor(weights)).sum().backward()
    for jit in False, True:
        ours = gradients(pt.onnx.load(case.model), case.feed, lambda y: (y[0] * pt.asarray(weights)).sum(), jit)
        for name, gradient in ours.items():
            np.testing.assert_allclose(gradient, theirs[name].grad, rtol=1e-5, atol=1e-6, err_msg=name)
