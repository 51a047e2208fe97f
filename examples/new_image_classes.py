"""Cuts an image classifier's ONNX file before its last layer, trains a new one for other classes, and exports the two.

pip install huggingface_hub pillow scikit-learn
python examples/new_image_classes.py                                  # ResNet-18, on handwritten digits
python examples/new_image_classes.py --model my.onnx --images photos  # photos/cat/*.jpg, photos/dog/*.jpg, ...

The model must take (batch, 3, height, width), normalized as for ImageNet.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
STEPS = 300


def digits() -> Iterator[tuple[Image.Image, str]]:
    from sklearn.datasets import load_digits

    for pixels, digit in zip(*load_digits(return_X_y=True), strict=True):
        yield Image.fromarray((pixels.reshape(8, 8) * 255 / 16).astype(np.uint8)), str(digit)


def photos(folder: Path) -> Iterator[tuple[Image.Image, str]]:
    for file in sorted(folder.glob("[!.]*/[!.]*")):
        if file.suffix.lower() in Image.registered_extensions():
            with Image.open(file) as image:
                yield ImageOps.exif_transpose(image), file.parent.name


def as_input(image: Image.Image, height: int, width: int) -> np.ndarray:
    """A batch of one, which a file with a fixed batch size takes too."""
    pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (width, height)), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def before_last_layer(values: list[dict[str, Any]]) -> str:
    """Among the inner values that `pelton inspect` lists, the last before the last product that has a batch axis."""
    last = max(at for at, value in enumerate(values) if value["operator"] in ("Gemm", "MatMul", "Conv"))
    batch = values[last]["shape"][:1]
    return next(
        value["name"] for value in reversed(values[:last]) if value["shape"][:1] == batch and value["type"] == "float32"
    )


def train_head(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """On standardized features, which is then folded into the layer."""
    mean, deviation = features.mean(axis=0), (features.var(axis=0).mean() + 1e-12).sqrt()
    head, standardized = nn.Linear(features.shape[1], classes), (features - mean) / deviation
    optimizer = pt.optim.AdamW(head.parameters(), lr=3e-3, weight_decay=0.5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(head(standardized), labels).backward()
        optimizer.step()
    with pt.no_grad():
        head.weight /= deviation
        head.bias -= head.weight @ mean
    return head


def accuracy(scores: Callable[[Any], Any], inputs: list[Any], labels: list[int]) -> float:
    return float(np.mean([int(scores(x).argmax()) == label for x, label in zip(inputs, labels, strict=True)]))


def adapt(path: Path, options: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "pelton", "inspect", "--json", str(path)]
    about = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout or sys.exit(1))
    cut, (batch, _, *space) = options.cut or before_last_layer(about["values"]), about["inputs"][0]["shape"]
    height, width = (size if isinstance(size, int) else 224 if options.images else 64 for size in space)
    body = nn.Sequential(pt.onnx.load(path, outputs=cut), nn.Flatten())

    # The body stays as it is, so each image goes through it once. Every fifth is held out.
    extract, features, names, held_out = pt.jit(body), [], [], []
    with pt.no_grad():
        for at, (image, name) in enumerate(photos(options.images) if options.images else digits()):
            if at % 5 == 4:
                held_out.append((as_input(image, height, width), name))
            else:
                features.append(extract(as_input(image, height, width)))
                names.append(name)
    classes = sorted({*names, *(name for _, name in held_out)})
    if len(classes) < 2 or not held_out:
        sys.exit(
            f"{options.images} must hold a folder of images for each of at least two classes, and five images in all"
        )
    print(f"cut at {cut!r}; {len(names)} images to train on, {len(held_out)} held out; classes {classes}")
    head = train_head(pt.concat(features), pt.asarray([classes.index(name) for name in names]), len(classes))

    model, dynamic = nn.Sequential(*body, head), {} if isinstance(batch, int) else {"pixels": {0: "batch"}}
    inputs, labels = [x for x, _ in held_out], [classes.index(name) for _, name in held_out]
    with pt.no_grad():
        print(f"held-out accuracy: {accuracy(pt.jit(model), inputs, labels):.1%}")
    pt.onnx.export(model, inputs[0], options.output, dynamic, input_names=["pixels"], output_names=["logits"])
    options.output.with_suffix(".labels.json").write_text(json.dumps(classes))
    session = pt.onnx.InferenceSession(options.output)
    saved = accuracy(lambda x: session.run(None, {"pixels": x})[0], inputs, labels)
    print(f"held-out accuracy of {options.output}: {saved:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains an image classifier's ONNX file for new classes.")
    parser.add_argument("--model", type=Path, help="default: ResNet-18, as resnet18.py writes it")
    parser.add_argument("--cut", metavar="VALUE", help="as `pelton inspect` names it; default: the last layer's input")
    parser.add_argument("--images", type=Path, help="a folder with a folder for each class; default: digits")
    parser.add_argument("--output", type=Path, default="new_classes.onnx", help="the labels go beside it, as JSON")
    options = parser.parse_args()
    pt.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            import resnet18

            resnet18.write(Path(folder, "resnet18.onnx"))
        adapt(options.model or Path(folder, "resnet18.onnx"), options)


if __name__ == "__main__":
    main()
