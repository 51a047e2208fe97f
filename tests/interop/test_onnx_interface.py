"""Pelton's stand-in against the names of ONNX Runtime, and the names of weights against those of PyTorch's modules."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import pelton as pt

LACKING = """
import json, sys
import pelton as pt
pt.onnx.install_as_onnxruntime()
import onnxruntime as ort
names = json.load(sys.stdin)
lacking = [name for name in names if not hasattr(ort, name)]
for name in names.keys() - set(lacking):
    own = {*dir(getattr(ort, name)), *getattr(getattr(ort, name), "__annotations__", ())}
    lacking += [member for member in names[name] if member not in own]
print(json.dumps(lacking))
"""


def test_each_public_name_is_there_or_listed_as_missing():
    def public(owner):
        return [name for name in dir(owner) if not name.startswith("_")]

    names = {
        name: public(value) if inspect.isclass(value) and not hasattr(value, "__members__") else []
        for name in public(ort)
        if not inspect.ismodule(value := getattr(ort, name)) and name != "import_capi_exception"
    }
    done = subprocess.run([sys.executable, "-c", LACKING], input=json.dumps(names), capture_output=True, text=True)
    page = (Path(__file__).parents[2] / "docs/from-onnxruntime.md").read_text().partition("## What is missing")[2]
    assert not set(json.loads(done.stdout)) - set(re.findall(r"`(\w+)`", page))


def test_values_of_int4_and_bfloat16_are_laid_out_as_in_onnx_runtime():
    memory = np.array([0x21, 0x43, 0x65], np.uint8)
    ours, theirs = (engine.OrtValue.ortvalue_from_numpy_with_onnx_type(memory, 22) for engine in (pt.onnx, ort))
    for method in ("shape", "tensor_size_in_bytes", "data_type", "data_ptr"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    back = torch.from_dlpack(pt.onnx.OrtValue.from_dlpack(x))
    assert (back.dtype, back.data_ptr()) == (torch.bfloat16, x.data_ptr())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Sequential(nn.Conv1d(3, 6, 1, bias=False), nn.BatchNorm1d(6)), nn.ReLU())
        self.body = nn.ModuleDict({"layers": nn.ModuleList([nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 8, False))])})
        self.memory = nn.LSTM(8, 9, batch_first=True)

    def forward(self, x):
        return self.memory(self.body["layers"][0](self.stem(x)))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_weights_are_named_after_their_modules(dynamo, tmp_path):
    torch.manual_seed(0)
    network, path = Network().eval(), tmp_path / "m.onnx"
    nn.init.normal_(network.stem[0][1].bias)
    torch.onnx.export(network, (torch.randn(2, 3, 5),), path, dynamo=dynamo, verbose=False)
    model = pt.onnx.load(path)
    assert model.freeze("stem.0.0.*") and len(model.freeze("memory.*")) == 3
    assert set(model.freeze("body.*")) == {name for name, _ in network.named_parameters() if name.startswith("body")}
    assert not [name for name, weight in model.named_parameters() if weight.requires_grad]


def test_a_pattern_freezes_a_whole_layer_of_minilm():
    model = pt.onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model.freeze("encoder.layer.0.*")
    assert sum(weight.size for weight in model.parameters() if not weight.requires_grad) == 1_774_464
