"""Writes ResNet-18, with its published ImageNet weights, as an ONNX file for images of any size.

pip install huggingface_hub
python examples/resnet18.py resnet18.onnx
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F


# The names are those of the published file.
class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = map(stage, (64, 64, 128, 256), (64, 128, 256, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, pixels: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(pixels))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(2, 3)))


def write(path: Path) -> None:
    model = ResNet18().eval()
    model.load_state_dict(pt.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    dynamic = {"pixels": {0: "batch", 2: "height", 3: "width"}}
    pt.onnx.export(model, pt.zeros((1, 3, 224, 224)), path, dynamic, output_names=["logits"])


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "resnet18.onnx"))
