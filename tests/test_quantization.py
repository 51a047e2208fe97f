"""Quantized modules and low-rank adapters, against NumPy in float64."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnx
import pelton as pt
from onnx_models import module, normal, perceptron
from pelton import nn
from pelton.nn import functional as F


def codes_of(packed, bits):
    fields = np.asarray(packed)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1).astype(float)


def numbers_of(weight):
    scales = weight.scales.astype(pt.float64).numpy()
    zeros = codes_of(weight.zero_points, weight.bits)[:, : scales.shape[1]]
    numbers = (codes_of(weight.codes, weight.bits) - zeros[..., None]) * scales[..., None]
    return numbers.reshape(len(numbers), -1)[:, : weight.shape[1]]


def plainly_rounded(blocks, bits):
    low, high = np.minimum(blocks.min(-1, keepdims=True), 0), np.maximum(blocks.max(-1, keepdims=True), 0)
    scale = (high - low) / (2**bits - 1)
    zero = np.round(-low / scale)
    return (np.clip(np.round(blocks / scale) + zero, 0, 2**bits - 1) - zero) * scale


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(70, 64, padding_idx=0), nn.Linear(64, 64), nn.Linear(64, 70)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = F.relu(self.hidden(self.table(ids)))
        return self.head(x) + x @ self.table.weight.T


def tied_of(model, ids):
    table, hidden = numbers_of(model.table.weight), numbers_of(model.hidden.weight)
    x = np.maximum(table[ids] @ hidden.T + model.hidden.bias.numpy(), 0)
    return 2 * x @ table.T + model.head.bias.numpy()


IDS = np.array([[0, 3, 69], [5, 5, 1]])


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (7,), (3, 30)])
@pytest.mark.parametrize(("bits", "block", "inputs"), [(2, 16, 50), (4, 32, 96), (4, 128, 300), (8, 32, 7)])
def test_values_and_gradients_are_those_of_the_numbers(bits, block, inputs, rows, wrap):
    layer = nn.Linear(inputs, 45)
    assert pt.quantize(layer, bits, block) == ["weight"]
    weight, x, grad = numbers_of(layer.weight), normal(*rows, inputs), normal(*rows, 45)
    assert_allclose(layer.weight.dequantize().numpy(), weight, rtol=1e-6)
    function = wrap(lambda x: pt.tanh(layer(x)))
    for _ in range(3):
        given, layer.bias.grad = pt.asarray(x).requires_grad_(), None
        (y := function(given)).backward(pt.asarray(grad))
        expected = np.tanh(x @ weight.T + layer.bias.numpy())
        inner = grad * (1 - expected**2)
        assert_allclose(y.numpy(), expected, atol=1e-5)
        assert_allclose(given.grad.numpy(), inner @ weight, atol=1e-5)
        assert_allclose(layer.bias.grad.numpy(), inner.reshape(-1, 45).sum(0), atol=1e-4)


def test_a_second_derivative_and_the_gradient_of_scales():
    weight, x = pt.QuantizedWeight(pt.asarray(normal(5, 32))), normal(3, 32)
    numbers = numbers_of(weight)
    second = pt.grad(lambda x: pt.grad(lambda x: (F.linear(x, weight) ** 2).sum())(x).sum())(pt.asarray(x))
    assert_allclose(second.numpy(), 2 * np.ones((3, 32)) @ numbers.T @ numbers, atol=1e-4)
    weight.scales.requires_grad_()
    F.linear(pt.asarray(x), weight).sum().backward()
    assert_allclose(weight.scales.grad.numpy()[:, 0], (x @ numbers.T).sum(0) / weight.scales.numpy()[:, 0], rtol=1e-4)


@pytest.mark.parametrize(("bits", "most"), [(2, 0.75), (4, 0.92), (8, 0.92)])
def test_the_search_beats_plain_rounding_in_every_block(bits, most):
    blocks = normal(200, 4, 32).astype(float) * np.logspace(-20, 20, 200)[:, None, None]
    found = numbers_of(pt.QuantizedWeight(pt.asarray(blocks.reshape(200, -1), dtype=pt.float32), bits))
    ours, plain = (((x.reshape(blocks.shape) - blocks) ** 2).sum(-1) for x in (found, plainly_rounded(blocks, bits)))
    assert (ours / plain).max() < 1.001
    assert (ours / plain).mean() < most


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16, pt.float32, pt.float64], ids=str)
def test_zeros_and_constants_survive_in_each_dtype(dtype):
    numbers = np.array([[0.0] * 32, [3.75] * 32, [-3.75] * 32, [0.0] * 31 + [7.5]])
    weight = pt.QuantizedWeight(pt.asarray(numbers).astype(dtype))
    assert_allclose(numbers_of(weight), numbers, rtol=1e-6)
    y = F.linear(pt.ones((2, 32), dtype=dtype), weight)
    assert y.dtype == dtype
    assert_allclose(y.astype(pt.float64).numpy(), [numbers.sum(1)] * 2, rtol=1e-6)


def test_autocast_gives_the_dtype_that_a_float_layer_would():
    layer = nn.Linear(32, 8)
    pt.quantize(layer)
    with pt.autocast(pt.bfloat16):
        assert layer(pt.ones((2, 32))).dtype == pt.bfloat16


def test_a_tied_table_is_held_once_and_survives_every_round_trip(tmp_path):
    model, other, ids = Tied(), Tied(), pt.asarray(IDS)
    assert pt.quantize(model) == ["table.weight", "hidden.weight", "head.weight"]
    assert model.head.weight is model.table.weight
    assert [name for name, _ in model.named_parameters()] == ["hidden.bias", "head.bias"]
    pt.quantize(other)
    pt.save(model.state_dict(), tmp_path / "state.safetensors")
    other.load_state_dict(pt.load(tmp_path / "state.safetensors"))
    pt.jit(model).compile(ids).save(tmp_path / "model.pelton")
    pt.onnx.export(model, (ids,), tmp_path / "model.onnx", dynamic={"ids": {0: "batch"}})
    exported = onnx.load(tmp_path / "model.onnx")
    assert [node.op_type for node in exported.graph.node].count("MatMulNBits") == 3
    assert sum(len(tensor.raw_data) for tensor in exported.graph.initializer) < 134 * 64
    copies = [other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), pt.onnx.load(tmp_path / "model.onnx")]
    for function in model, pt.jit(model), pt.load_executable(tmp_path / "model.pelton"), *copies:
        assert_allclose(function(ids).numpy(), tied_of(model, IDS), atol=2e-4)


@pytest.mark.parametrize(("inputs", "bits", "block"), [(32, 4, 64), (30, 8, 32)])
def test_a_state_of_another_scheme_is_refused_though_its_shapes_fit(inputs, bits, block):
    layer, other = nn.Linear(32, 8), nn.Linear(inputs, 8)
    pt.quantize(layer, 8, 32)
    pt.quantize(other, bits, block)
    assert layer.weight.codes.shape == other.weight.codes.shape
    before = layer.weight.dequantize().numpy()
    with pytest.raises(pt.Error, match="bits, block and inputs"):
        layer.load_state_dict(other.state_dict())
    assert_array_equal(layer.weight.dequantize().numpy(), before)


def test_new_scales_take_effect_after_the_old_ones_were_packed():
    layer, x = nn.Linear(64, 64, bias=False), pt.asarray(normal(2, 64))
    pt.quantize(layer)
    compiled = pt.jit(layer)
    before = [compiled(x).numpy() for _ in range(3)][-1]
    layer.weight.scales.mul_(2)
    assert_array_equal(compiled(x).numpy(), 2 * before)


def test_a_weight_stays_in_its_bits_through_training():
    def live():
        gc.collect()
        pt.sync()
        return pt.memory_stats()["live_bytes"]

    start, layer = live(), nn.Linear(2048, 1024, bias=False)
    pt.quantize(layer)
    pt.add_lora(layer, 2)
    assert live() - start < 0.7 * 2048 * 1024
    pt.reset_peak_memory()
    for rows in 1, 1, 16, 16:
        layer(pt.ones((rows, 2048), requires_grad=True)).sum().backward()
    live()
    assert pt.memory_stats()["peak_bytes"] - start < 1.5 * 2048 * 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "2, 4 or 8"),
        ({"block": 24}, "16, 32"),
        ({"match": ["hidden", "haed"]}, "'haed'; the first are"),
        ({"match": 5}, "a pattern is a string"),
        ({}, r"NaN.*\(in hidden.weight\)"),
    ],
)
def test_a_refusal_leaves_the_module_as_it_was(options, message):
    model = Tied()
    model.hidden.weight.data[3, 3] = float("nan")
    with pytest.raises(pt.Error, match=message):
        pt.quantize(model, **options)
    assert len(list(model.parameters())) == 4


@pytest.mark.parametrize("is_quantized", [False, True])
def test_lora_adds_a_scaled_update_and_freezes_the_rest(is_quantized):
    model, x = nn.Sequential(nn.Linear(32, 9), nn.Linear(9, 4)), normal(5, 32)
    if is_quantized:
        pt.quantize(model)
    before = model[0](pt.asarray(x)).numpy()
    assert pt.add_lora(model, 2, alpha=6, match=["0"]) == ["0.weight"]
    assert_array_equal(model[0](pt.asarray(x)).numpy(), before)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    down, up = trained.pop("0.weight.lora_A"), trained.pop("0.weight.lora_B")
    assert not trained
    up.data = pt.asarray(normal(9, 2))
    (y := pt.jit(model[0])(pt.asarray(x))).sum().backward()
    assert_allclose(y.numpy(), before + 3 * x @ (up.numpy() @ down.numpy()).T, atol=1e-5)
    assert_allclose(down.grad.numpy(), 3 * np.outer(up.numpy().sum(0), x.sum(0)), atol=1e-4)
    assert pt.add_lora(model, 1) == ["1.weight"]
    assert down.requires_grad


@pytest.mark.parametrize(
    ("make", "call", "names"),
    [
        (lambda: nn.Conv1d(4, 6, 3), lambda layer, x: layer(x), ["weight"]),
        (
            lambda: nn.MultiheadAttention(8, 2),
            lambda layer, x: layer(x, x, x)[0],
            ["in_proj_weight", "out_proj.weight"],
        ),
    ],
)
def test_lora_on_filters_and_attention_equals_the_merged_weights(make, call, names):
    layer, x = make(), pt.asarray(normal(2, 4, 8))
    merged = copy.deepcopy(layer)
    assert pt.add_lora(layer, 2) == names
    for name in names:
        down, up = (layer.get_parameter(f"{name}.lora_{letter}") for letter in "AB")
        up.data = pt.asarray(normal(*up.shape))
        weight = merged.get_parameter(name)
        weight.data = pt.asarray(weight.numpy() + (up.numpy() @ down.numpy()).reshape(weight.shape))
    assert_allclose(call(layer, x).numpy(), call(merged, x).numpy(), atol=1e-5)


def test_a_layer_whose_forward_may_ignore_an_adapter_gets_none():
    class Own(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight)

    assert pt.add_lora(nn.Sequential(Own(4, 4), nn.Linear(4, 4)), 2) == ["1.weight"]


def test_an_older_pickle_of_a_loaded_model_keeps_its_adapters():
    model, x = module(perceptron()), normal(3, 4)
    [name] = model.add_lora(2, alpha=6, match="w2")
    model.get_parameter(f"{name}.lora_B").data += 1
    older = copy.copy(model)
    vars(older)["_scales"] = {model._keys.index(name): vars(older).pop("_lora_scales")[name]}
    assert_array_equal(pickle.loads(pickle.dumps(older))(x).numpy(), model(x).numpy())
