"""`pt.onnx.export`, read back by Pelton's own session and loader."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import onnx
import pelton as pt
from exported import SUBJECTS, LanguageModel, check_subject, convolutional, floats, integers
from pelton import nn
from pelton._utils import pytree
from pelton.nn import functional as F


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def ports(path):
    session = pt.onnx.InferenceSession(path)
    return [{port.name: port.shape for port in side} for side in (session.get_inputs(), session.get_outputs())]


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_session_gives_the_eager_results_at_every_size(name, path):
    check_subject(SUBJECTS[name], path, pt.onnx.InferenceSession)


@pytest.mark.parametrize("name", ["convolutional", "language model", "transformer layer", "lstm"])
def test_the_loaded_model_has_the_same_parameters_and_gradients(name, path):
    subject = SUBJECTS[name]
    module, arguments = subject.make(), subject.arguments(3, 12)
    pt.onnx.export(module, subject.arguments(2, 9), path, subject.dynamic)
    loaded = pt.onnx.load(path)
    own = dict(module.named_parameters())
    assert dict(loaded.named_parameters()).keys() == own.keys()
    for model in (module, pt.jit(loaded)):
        sum((output**2).sum() for output in pytree.leaves(model(*arguments))).backward()
    for key, parameter in loaded.named_parameters():
        assert_allclose(parameter.grad, own[key].grad, rtol=1e-3, atol=1e-4 * max(1, own[key].grad.abs().max().item()))


def test_layers_become_their_own_operators(path):
    pt.onnx.export(convolutional()[:4], floats(1, 3, 8, 8), path)
    assert operators(path) == {"Conv": 1, "BatchNormalization": 1, "Clip": 1, "MaxPool": 1}
    pt.onnx.export(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(-1)), floats(1, 4), path)
    assert operators(path) == {"Gemm": 1, "LayerNormalization": 1, "Softmax": 1}
    pt.onnx.export(lambda x: F.leaky_relu(x.clip(-1, 2)).mean(axis=1), floats(2, 4), path)
    assert operators(path) == {"Clip": 1, "LeakyRelu": 1, "ReduceMean": 1}
    pt.onnx.export(LanguageModel(), integers(11, 2, 5), path)
    assert "tokens.weight" in [node.input[0] for node in onnx.load(path).graph.node if node.op_type == "Gather"]


def test_a_loaded_model_keeps_its_layers_and_what_trains(path, tmp_path):
    layers = nn.Sequential(convolutional()[:3], nn.LayerNorm(8), nn.LeakyReLU())
    pt.onnx.export(layers, floats(1, 3, 8, 8), tmp_path / "first.onnx")
    pt.onnx.export(pt.onnx.load(tmp_path / "first.onnx"), floats(1, 3, 8, 8), path)
    assert operators(path) == operators(tmp_path / "first.onnx")
    assert dict(pt.onnx.load(path).named_parameters()).keys() == dict(layers.named_parameters()).keys()


def test_a_loaded_model_goes_out_with_a_new_head_and_its_adapters(path, tmp_path):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = pt.onnx.load(tmp_path / "body.onnx"), nn.Linear(11, 3)

        def forward(self, ids):
            return {"scores": self.head(self.body(ids).mean(axis=1))}

    dynamic = {"ids": {0: "batch", 1: "length"}}
    pt.onnx.export(LanguageModel(), integers(11, 1, 4), tmp_path / "body.onnx", dynamic)
    model = Classifier()
    model.body.add_lora(2, match="mix.*")
    adapter = getattr(model.body, "mix.weight.lora_B")
    adapter.data.copy_(floats(*adapter.shape))
    pt.onnx.export(model, integers(11, 1, 4), path, dynamic)
    assert ports(path) == [{"ids": ["batch", "length"]}, {"scores": ["batch", 3]}]
    assert {key for key, _ in model.named_parameters()} <= {each.name for each in onnx.load(path).graph.initializer}
    ids = integers(11, 3, 20)
    assert_allclose(pt.onnx.load(path)(ids).detach(), model(ids)["scores"].detach(), rtol=1e-4, atol=1e-5)


def test_names(path, tmp_path):
    def function(weight, past, scale=2, *, extra):
        return weight, (layer(weight) * scale + past[0] + extra["a"],) * 2, None

    layer, x = nn.Linear(3, 3), floats(2, 3)
    pt.onnx.export(function, (x, [x, x], 5), path, {"past": {0: "n"}}, kwargs={"extra": {"a": x}})
    inputs, outputs = ports(path)
    assert inputs == {"weight": [2, 3], "past_0": ["n", 3], "past_1": ["n", 3], "extra_a": [2, 3]}
    assert list(outputs) == ["output_0", "output_1_0", "output_1_1"]
    same, first, second = pt.onnx.load(path)(x, x, x, x)
    assert same.tolist() == x.tolist() and first.tolist() == second.tolist()
    assert_allclose(first.detach(), (layer(x) * 5 + 2 * x).detach(), rtol=1e-5)

    pt.onnx.export(pt.jit(layer), x.numpy(), path, {"größe": {0: "n"}}, ["größe"], ["Gemm"])
    assert ports(path) == [{"größe": ["n", 3]}, {"Gemm": ["n", 3]}]
    pt.onnx.export(pt.onnx.load(path), x, tmp_path / "again.onnx", {"größe": {0: "m"}})
    assert ports(tmp_path / "again.onnx") == [{"größe": ["m", 3]}, {"Gemm": ["m", 3]}]


def test_what_the_trace_relied_on_is_checked_when_the_model_runs(path):
    pt.onnx.export(lambda x: x * 2 if x.shape[0] > 3 else x, floats(5), path, {"x": {0: "n"}})
    assert pt.onnx.load(path)(pt.ones(4)).tolist() == [2] * 4
    with pytest.raises(IndexError, match="the model needs n - 4 >= 0"):
        pt.onnx.InferenceSession(path).run(None, {"x": np.ones(3, np.float32)})
    with pytest.warns(UserWarning, match="only where n - 1 != 0"):
        pt.onnx.export(lambda x: x if x.shape[0] == 1 else x * 2, floats(5), path, {"x": {0: "n"}})
    pt.onnx.export(nn.Embedding(5, 2), integers(5, 1), path)
    with pytest.raises(IndexError, match=r"indices in range\(5\)"):
        pt.onnx.InferenceSession(path).run(None, {"input": np.array([-1])})


def test_random_numbers_stay_random(path):
    with pytest.warns(UserWarning, match="training mode"):
        pt.onnx.export(nn.Dropout(0.25), floats(4000), path)
    first, second = (pt.onnx.load(path)(pt.ones(4000)).numpy() for _ in range(2))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and abs(first.mean() - 1) < 0.06 and (first != second).any()
    pt.onnx.export(lambda: (pt.randn(4000), pt.randint(-2, 3, (4000,))), (), path)
    normal, whole = pt.onnx.load(path)()
    assert abs(normal.std().item() - 1) < 0.08 and np.unique(whole).tolist() == [-2, -1, 0, 1, 2]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = pt.zeros((0, 3))

    def forward(self, x):
        self.seen = pt.concat([self.seen, x])
        return self.seen


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (nn.BatchNorm1d(3), {}, NotImplementedError, r"changes \"(running_|num_batches).*call eval"),
        (Cache(), {}, NotImplementedError, r"assigns to Cache\.seen"),
        (lambda x: x.mul_(2), {}, NotImplementedError, 'changes "x"'),
        (lambda x: pt.host_callback(np.sin, pt.Spec((2, 3), pt.float32), x), {}, NotImplementedError, "host callback"),
        (lambda x: pt.nextafter(x, x + 1), {}, NotImplementedError, "no operator for nextafter"),
        (lambda x: x * len(x), {"dynamic": {"x": {0: "n"}}}, NotImplementedError, "n is dynamic.*where it is 2"),
        (lambda x: x * x.sum().item(), {}, RuntimeError, "Python cannot read"),
        (lambda x: None, {}, ValueError, "returns no tensor"),
        (F.relu, {"dynamic": {"y": {0: "n"}}}, ValueError, "dynamic names.*'y'"),
        (F.relu, {"input_names": ["a", "b"]}, ValueError, "input_names has 2 names"),
        (F.relu, {"output_names": "y"}, TypeError, "list of strings"),
        (F.relu, {"input_names": ["a"], "output_names": ["a"]}, ValueError, "a name of its own"),
        ("model.onnx", {}, TypeError, "a function or a Module"),
    ],
)
def test_what_cannot_be_exported_leaves_no_file(function, options, error, message, path):
    with pytest.raises(error, match=message) as raised:
        pt.onnx.export(function, floats(2, 3), path, **options)
    assert isinstance(raised.value, pt.Error) and os.listdir(path.parent) == []


def test_external_data(path):
    layer, x = nn.Linear(64, 64), floats(2, 64)
    pt.onnx.export(layer, x, path, external_data=True)
    assert path.stat().st_size < 1000 and len(os.listdir(path.parent)) == 2
    assert_allclose(pt.onnx.load(path)(x).detach(), layer(x).detach(), rtol=1e-5, atol=1e-6)


def test_it_needs_no_other_package(path):
    program = (
        "import sys; sys.modules.update(onnx=None, torch=None, google=None); import pelton as pt;"
        "pt.onnx.export(pt.nn.Linear(2, 2), pt.ones((1, 2)), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
    onnx.checker.check_model(path, full_check=True)
