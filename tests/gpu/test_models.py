"""Whole models on the GPU, against the CPU. Nothing allows a fallback, so an operation that left it would raise."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import pelton as pt
from gpus import GPU, counting
from onnx_models import build


def benchmark_models():
    spec = importlib.util.spec_from_file_location("models", Path(__file__).parents[2] / "benchmarks" / "models.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


models = benchmark_models()


def train(name, device, compiles):
    """The losses of three steps, and the step."""
    with pt.default_device(device):
        model = models.build(name, pt)
        optimizer = pt.optim.AdamW(model.parameters(), lr=1e-3)

        def step(x, y):
            optimizer.zero_grad()
            loss = model(x, y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        batches = [[pt.asarray(array) for array in models.batch(name, seed)] for seed in (0, 0, 1)]
        step = pt.jit(step).compile(*batches[0]) if compiles else step
        losses = [step(*batch) for batch in batches]
        assert {tensor.device for tensor in [*losses, *model.parameters(), *model.buffers()]} == {pt.Device(device)}
        return [loss.item() for loss in losses], step


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt", "rnn"])
def test_three_steps_give_the_losses_of_the_cpu(name, compiles):
    expected, _ = train(name, "cpu", False)
    losses, step = train(name, GPU, compiles)
    assert expected[1] < expected[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    if compiles:
        assert [*step.placement] == [GPU]
        batch = [pt.asarray(array, device=GPU) for array in models.batch(name, 0)]
        with counting(settles=False) as changes:
            step(*batch)
            pt.sync(GPU)
        assert changes["waits"] <= 1
        assert (changes["pipelines"], changes["plans"], changes["live_bytes"]) == (0, 0, 0)


def test_dropout_draws_the_numbers_of_the_cpu():
    def dropped(device):
        pt.manual_seed(3)
        x = pt.ones((40, 50), device=device)
        return [pt.nn.functional.dropout(x, 0.3).tolist(), pt.jit(pt.nn.functional.dropout)(x, 0.3).tolist()]

    assert dropped(GPU) == dropped("cpu")


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_recurrent_layer_over_a_dynamic_length(compiles):
    def gradients(device):
        pt.manual_seed(0)
        layer = pt.nn.LSTM(5, 7).to(device)

        def pull(x):
            return pt.autograd.grad(layer(x)[0].square().sum(), [*layer.parameters()])

        pull = pt.jit(pull, dynamic={"x": {0: "steps"}}) if compiles else pull
        return [grad.numpy() for steps in (4, 9) for grad in pull(pt.randn(steps, 2, 5).to(device))]

    for found, expected in zip(gradients(GPU), gradients("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def minilm():
    import huggingface_hub

    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(count, length):
    ids = np.random.default_rng(length).integers(1000, 30_000, (count, length))
    mask = (np.arange(length) < length - np.arange(count)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm_gives_the_output_of_the_cpu(minilm):
    on_cpu, on_gpu = (pt.onnx.InferenceSession(minilm, providers=[name]) for name in ("cpu", GPU))
    for feed in (sentences(2, 9), sentences(1, 21)):
        np.testing.assert_allclose(on_gpu.run(None, feed)[0], on_cpu.run(None, feed)[0], atol=2e-5)
    assert (on_gpu.explain(), on_gpu.compilations, [*on_gpu.placement]) == ("it ran compiled", 1, [GPU])


def test_minilm_has_the_gradients_of_the_cpu(minilm):
    def gradient(device):
        model = pt.onnx.load(minilm).to(device)
        output = model(**sentences(2, 9))
        assert output.device == pt.Device(device)
        output[:, 0].square().mean().backward()
        return next(weight.grad for name, weight in model.named_parameters() if "position" in name).numpy()

    expected = gradient("cpu")
    np.testing.assert_allclose(gradient(GPU), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_convolution_of_bytes_is_exact(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (2, 6, 9, 8), dtype, endpoint=True)
    weight = rng.integers(-128, 127, (10, 3, 3, 3), np.int8, endpoint=True)
    text = f"({x.dtype}[2,6,9,8] x) => (int32[] y) {{ y = ConvInteger<group=2, pads=[1,1,1,1]>(x, w, zero) }}"
    model = build(text, w=weight, zero=dtype(7))
    found = pt.onnx.InferenceSession(model.SerializeToString(), providers=[GPU]).run(None, {"x": x})[0]
    np.testing.assert_array_equal(found, ReferenceEvaluator(model).run(None, {"x": x})[0])
