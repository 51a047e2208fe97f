"""Quantized files against ONNX Runtime and ONNX's reference evaluator: running them, making them and adapting them."""

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnx
import pelton as pt
from onnx import TensorProto, helper
from onnx_models import build, normal, session, stored
from pelton import nn

RNG = np.random.default_rng(0)


def in_ort(model, **feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feed)[0]


def in_pelton(path, **feed):
    return pt.onnx.InferenceSession(path).run(None, feed)[0]


def error_of(actual, desired):
    return np.linalg.norm(actual.astype(float) - desired) / np.linalg.norm(desired.astype(float))


def check_in_bits(model, x, expected, tolerance=1e-5):
    compiled = session(model)
    for runner in compiled, compiled, session(model, compiles=False):
        assert error_of(runner.run(None, {"x": x})[0], expected) < tolerance
    assert "quantized_linear" in compiled._session.text(True)


def nbits(bits, block, level, zero_points, inputs=200, outputs=70):
    blocks = -(-inputs // block)
    parts = {
        "codes": RNG.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        "scales": normal(outputs * blocks),
    }
    if zero_points:
        parts["zeros"] = RNG.integers(0, 256, outputs * -(-blocks * bits // 8), np.uint8)
    settings = f"K={inputs}, N={outputs}, bits={bits}, block_size={block}, accuracy_level={level}"
    product = f"layer = com.microsoft.MatMulNBits<{settings}>(x, {', '.join(parts)})"
    model = build(f"(float[rows,{inputs}] x) => (float[rows,{outputs}] y) {{ {product} y = Relu(layer) }}", **parts)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(2, 32), (4, 16), (4, 32), (4, 128), (8, 32), (8, 256)])
def test_activations_are_rounded_only_where_the_file_allows_it(bits, block, zero_points, rows):
    exact, x = nbits(bits, block, 0, zero_points), normal(rows, 200)
    check_in_bits(exact, x, in_ort(exact, x=x))
    rounding = onnx.ModelProto.FromString(exact.SerializeToString())
    next(it for it in rounding.graph.node[0].attribute if it.name == "accuracy_level").i = 4
    blocks = np.pad(x, [(0, 0), (0, -200 % block)]).reshape(rows, -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    rounded = (np.round(blocks * (127 / largest)) * (largest / 127)).reshape(rows, -1)[:, :200]
    check_in_bits(rounding, x, in_ort(exact, x=np.ascontiguousarray(rounded)))


@pytest.mark.parametrize("name", ["codes", "scales", "zeros"])
def test_a_part_of_the_wrong_size_names_the_node(name):
    model = nbits(4, 32, 4, True)
    model.graph.node[0].name = "projection"
    part = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    part.CopyFrom(onnx.numpy_helper.from_array(stored(model)[name].ravel()[1:], name))
    with pytest.raises(ValueError, match=r"projection.*must have shape"):
        session(model).run(None, {"x": normal(2, 200)})


PRODUCTS = {
    "matmul": ("y = MatMul(x, w)", 0),
    "gemm": ("y = Gemm<transB=1>(x, w)", 1),
    "transposed": ("t = Transpose(w) y = MatMul(x, t)", 1),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(
    ("element", "low", "high"), [("INT8", -128, 128), ("UINT8", 0, 256), ("INT4", -8, 8), ("UINT4", 0, 16)]
)
def test_dequantized_weights_stay_in_their_bits(element, low, high, has_zero, granularity, product):
    nodes, summed = PRODUCTS[product]
    shape, settings = {
        "tensor": ((), ""),
        "channel": ((20,), f"<axis={1 - summed}>"),
        "block": ((3, 20)[:: 1 - 2 * summed], f"<axis={summed}, block_size=32>"),
    }[granularity]
    dequantize = f"w = DequantizeLinear{settings}(codes, scale{', zero' * has_zero})"
    text = f"(float[rows,75] x) => (float[rows,20] y) {{ {dequantize} {nodes} }}"
    model, x = build(text, opset=21, ir=10, scale=normal(*shape)), normal(3, 75)
    for name, dims in {"codes": (75, 20)[:: 1 - 2 * summed], "zero": shape}.items():
        integers = RNG.integers(low, high, dims).ravel()
        model.graph.initializer.append(helper.make_tensor(name, getattr(TensorProto, element), dims, integers))
    check_in_bits(model, x, ReferenceEvaluator(model).run(None, {"x": x})[0])


GGUF = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54),
    "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36),
}  # fmt: skip


@pytest.mark.parametrize("name", GGUF)
def test_gguf_blocks_stay_in_their_bits(name):
    elements, size = GGUF[name]
    # Without this bit, no scale is infinite.
    blocks = RNG.integers(0, 256, 9 * 512 // elements * size, np.uint8) & (0x7F if name == "mxfp4" else 0xBF)
    dequantize = f'w = DequantizePacked<format="gguf:{name}", shape=[9, 512]>(blocks)'
    model = build(f"(float[3,512] x) => (float[3,9] y) {{ {dequantize} y = Gemm<transB=1>(x, w) }}", 29, blocks=blocks)
    check_in_bits(model, normal(3, 512), ReferenceEvaluator(model).run(None, {"x": normal(3, 512)})[0])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = (
            nn.Embedding(4100, 64),
            nn.Sequential(nn.Linear(64, 200), nn.GELU(), nn.Linear(200, 64)),
        )

    def forward(self, x):
        return self.hidden(self.table(x))


class TiedText(Text):
    def forward(self, x):
        return super().forward(x) @ self.table.weight.T


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block, self.head = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))


def exported(kind, path):
    pt.manual_seed(0)
    x = normal(8, 3, 12, 12) if kind is Images else RNG.integers(0, 4100, (8, 16))
    pt.onnx.export(kind().eval(), (pt.asarray(x),), path / "float.onnx", dynamic={"x": {0: "batch"}})
    return path / "float.onnx", path / "small.onnx", x


@pytest.mark.parametrize("kind", [Text, TiedText, Images])
@pytest.mark.parametrize(("bits", "most_error", "most_size"), [(8, 0.02, 0.5), (4, 0.2, 0.5)])
def test_a_quantized_file_runs_alike_in_both_runtimes(bits, most_error, most_size, kind, tmp_path):
    source, target, x = exported(kind, tmp_path)
    pt.onnx.quantize(source, target, bits)
    onnx.checker.check_model(target)
    assert target.stat().st_size < source.stat().st_size * (0.7 if kind is Images else most_size)
    assert error_of(in_pelton(target, x=x), in_ort(source, x=x)) < most_error
    assert error_of(in_pelton(target, x=x), in_ort(target, x=x)) < 2e-3
    with pytest.raises(ValueError, match="quantized already"):
        pt.onnx.quantize(target, tmp_path / "again.onnx")


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_four_bits_are_more_accurate_than_by_onnx_runtimes_tool(is_symmetric, tmp_path):
    model = build("(float[n,256] x) => (float[n,128] y) { y = MatMul(x, w) }", w=normal(256, 128))
    pt.onnx.quantize(model.SerializeToString(), tmp_path / "ours.onnx", bits=4)
    x = normal(64, 256)
    expected = in_ort(model, x=x)
    tool = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=is_symmetric, accuracy_level=4)
    tool.process()
    assert error_of(in_ort(tmp_path / "ours.onnx", x=x), expected) < error_of(in_ort(tool.model.model, x=x), expected)


@pytest.mark.parametrize(("kind", "fused"), [(Images, "QLinearConv"), (Text, "MatMulIntegerToFloat")])
def test_a_calibrated_file_runs_in_integers(kind, fused, tmp_path):
    source, target, x = exported(kind, tmp_path)
    pt.onnx.quantize(source, target, calibration=({"x": part} for part in np.split(x, 2)))
    onnx.checker.check_model(target)
    assert error_of(in_pelton(target, x=x), in_ort(source, x=x)) < 0.03
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert error_of(in_pelton(target, x=x), ort.InferenceSession(target, options).run(None, {"x": x})[0]) < 2e-3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(target, options)
    operators = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node}
    assert fused in operators
    assert not operators & {"Conv", "FusedConv", "MatMul", "Gemm"}


def test_a_quantized_module_exports_for_onnx_runtime(tmp_path):
    model, x = TiedText(), RNG.integers(0, 4100, (2, 5))
    pt.quantize(model)
    pt.add_lora(model, 2)
    pt.onnx.export(model, (pt.asarray(x),), tmp_path / "model.onnx")
    assert error_of(in_ort(tmp_path / "model.onnx", x=x), model(pt.asarray(x)).numpy()) < 1e-5


def quantize_dynamically(source, target, _):
    """The tool takes only matrices that are stored as their layers read them, so the transposes are folded first."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(source, options)
    quantization.quantize_dynamic(target, target, ["MatMul"], reduce_range=True)


QUANTIZERS = {
    "blocks": lambda source, target, x: pt.onnx.quantize(source, target, bits=4),
    "calibrated": lambda source, target, x: pt.onnx.quantize(source, target, calibration=[{"x": x}]),
    "dynamic": quantize_dynamically,
}


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_lora_trains_a_quantized_file_and_is_saved_as_branches(quantizer, tmp_path):
    source, target, x = exported(Text, tmp_path)
    QUANTIZERS[quantizer](source, target, x)
    model = pt.onnx.load(target)
    before = model(x).numpy()
    assert len(model.add_lora(4, alpha=8)) == 2
    assert_allclose(model(x).numpy(), before, atol=1e-6)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = pt.optim.AdamW(trained, lr=0.01)
    assert len(trained) == 4

    @pt.jit
    def step():
        optimizer.zero_grad()
        (loss := ((model(x) - 1) ** 2).mean()).backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(40)]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    old, new = stored(onnx.load(target)), stored(onnx.load(tmp_path / "tuned.onnx"))
    for name, array in old.items():
        assert_array_equal(new[name], array, strict=True)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert (
        error_of(ort.InferenceSession(tmp_path / "tuned.onnx", options).run(None, {"x": x})[0], model(x).numpy()) < 2e-3
    )


AWKWARD = {
    "a branch that hides a weight": (
        """(float[n,32] x) => (float[n,32] y) { h = MatMul(x, v) c = Constant<value=bool {1}>()
            y = If(c) <then_branch = a () => (float[n,32] t) { w = Neg(v) t = MatMul(h, w) },
                       else_branch = b () => (float[n,32] e) { e = MatMul(h, w) }> }""",
        {},
    ),
    "weights as inputs in IR 3": (
        "(float[n,32] x, float[32,32] v, float[32,32] w) => (float[n,32] y) { h = MatMul(x, v) y = MatMul(h, w) }",
        {"ir": 3, "opset": 11},
    ),
}


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_graph_keeps_its_meaning(name, calibrates, tmp_path):
    text, versions = AWKWARD[name]
    model, x = build(text, **versions, v=normal(32, 32), w=normal(32, 32, seed=1)), normal(50, 32)
    expected = session(model).run(None, {"x": x})[0]
    model.graph.node.append(helper.make_node("MatMul", ["x", "w"], []))
    pt.onnx.quantize(model.SerializeToString(), tmp_path / "small.onnx", calibration=[{"x": x}] if calibrates else None)
    assert error_of(in_pelton(tmp_path / "small.onnx", x=x), expected) < 0.04


def test_a_calibrated_file_with_a_dead_filter_is_right_in_onnx_runtime(tmp_path):
    filters, x = normal(16, 4, 3, 3), normal(4, 4, 9, 9)
    filters[3] = 0
    text = "(float[n,4,9,9] x) => (float[n,8,5,5] y) { h = Conv(x, v, b) r = Relu(h) y = Conv(r, w) }"
    model = build(text, v=filters, b=np.full(16, 9, np.float32), w=normal(8, 16, 3, 3))
    pt.onnx.quantize(model.SerializeToString(), tmp_path / "small.onnx", calibration=[{"x": x}])
    assert error_of(in_ort(tmp_path / "small.onnx", x=x), in_ort(model, x=x)) < 0.02


def test_calibration_needs_an_opset_with_quantize_linear(tmp_path):
    model = build("(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", opset=9, w=normal(32, 32))
    with pytest.raises(NotImplementedError, match="opset 9"):
        pt.onnx.quantize(model.SerializeToString(), tmp_path / "small.onnx", calibration=[{"x": normal(2, 32)}])


def test_an_exported_integer_product_does_not_saturate_in_onnx_runtime(tmp_path):
    x, w = np.full((4, 64), 255, np.uint8), RNG.integers(-128, 128, (64, 16)).astype(np.int8)
    model = build("(uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }", w=w)
    pt.onnx.export(pt.onnx.load(model.SerializeToString()), (pt.asarray(x),), tmp_path / "again.onnx")
    assert_array_equal(in_ort(tmp_path / "again.onnx", x=x), x.astype(int) @ w)


def test_lora_leaves_out_layers_that_the_outputs_do_not_need_and_saved_adapters(tmp_path):
    text = "(float[n,32] x) => (float[n,32] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    pt.onnx.quantize(build(text, w=normal(32, 32)).SerializeToString(), tmp_path / "small.onnx")
    first = pt.onnx.load(tmp_path / "small.onnx", outputs="h")
    assert first.add_lora(2) == ["w_quantized"]
    assert first(normal(3, 32)).shape == (3, 32)
    first.save(tmp_path / "tuned.onnx")
    assert pt.onnx.load(tmp_path / "tuned.onnx").add_lora(2) == ["w_quantized", "w_quantized#1"]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_adapter_beside_a_quantized_convolution_is_an_update_of_its_filters(is_dynamic, tmp_path):
    text = "(float[n,8,9,9] x) => (float[n,12,5,5] y) { y = Conv<group=2, strides=[2,2], pads=[1,1,1,1]>(x, w) }"
    source, target, x = tmp_path / "float.onnx", tmp_path / "small.onnx", normal(3, 8, 9, 9)
    onnx.save(build(text, w=normal(12, 4, 3, 3)), source)
    if is_dynamic:
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        pt.onnx.quantize(source, target)
    model = pt.onnx.load(target)
    before, [name] = model(x).numpy(), model.add_lora(3)
    down, up = (model.get_parameter(name + suffix) for suffix in (".lora_A", ".lora_B"))
    with pt.no_grad():
        up.copy_(pt.asarray(normal(12, 3)))
    expected = before + in_ort(build(text, w=(up.numpy() @ down.numpy()).reshape(12, 4, 3, 3)), x=x)
    assert_allclose(model(x).numpy(), expected, atol=1e-4)
    model(x).sum().backward()
    assert down.grad.abs().max() > 0
    model.save(tmp_path / "tuned.onnx")
    assert_allclose(in_ort(tmp_path / "tuned.onnx", x=x), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("node", "x", "w", "message"),
    [
        ("QLinearConv(x, s, z, w, scales, wz, s, z)", (2, 4, 6, 6), (1, 4, 3, 3), "w_scale has 6 numbers, not 1"),
        ("QLinearConv(x, s, z, w, s, zeros, s, z)", (2, 4, 6, 6), (5, 4, 3, 3), "w_zero_point has 6 numbers, not 5"),
        ("ConvInteger(x, w, z, zeros)", (2, 4, 6, 6), (1, 4, 3, 3), "w_zero_point has 6 numbers, not 1"),
        ("QLinearMatMul(x, s, z, w, scales, wz, s, z)", (3, 4), (4, 1), "b_scale of shape"),
        ("QLinearMatMul(x, scales, z, w, s, wz, s, z)", (1, 4), (4, 2), "a_scale of shape"),
        ("MatMulInteger(x, w, z, zeros)", (3, 4), (4, 1), "b_zero_point of shape"),
    ],
)
def test_parameters_of_the_wrong_size_are_refused(node, x, w, message):
    parts = {"s": np.float32(0.1), "z": np.uint8(0), "wz": np.int8(0), "w": np.ones(w, np.int8)}
    parts |= {"scales": np.full(6, 0.1, np.float32), "zeros": np.zeros(6, np.int8)}
    operator = node.partition("(")[0]
    model = build(f"(uint8[] x) => ({'int32' if 'Integer' in node else 'uint8'}[] y) {{ y = {node} }}", **parts)
    with pytest.raises(ValueError, match=f"{operator}.*{message}"):
        session(model).run(None, {"x": np.ones(x, np.uint8)})
