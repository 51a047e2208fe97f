"""The examples that adapt published ONNX models."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracies(script, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(figure) for figure in re.findall(r"accuracy.*: (\S+)%", done.stdout)]


def test_an_image_classifier_learns_digits(tmp_path):
    trained, saved = accuracies("new_image_classes.py", "--output", tmp_path / "model.onnx")
    assert 93 < trained == saved
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"pixels": np.zeros((3, 3, 64, 64), np.float32)})[0].shape == (3, 10)


def test_an_image_classifier_learns_a_folder(tmp_path):
    rng = np.random.default_rng(0)
    for shape in ("ellipse", "rectangle"):
        (tmp_path / "photos" / shape).mkdir(parents=True)
        for number in range(20):
            image = Image.new("RGB", (120, 100), "white")
            corners = [*rng.integers(15, 35, 2), *rng.integers(65, 95, 2)]
            getattr(ImageDraw.Draw(image), shape)(corners, tuple(rng.integers(0, 150, 3)))
            image.save(tmp_path / "photos" / shape / f"{number}.png")
    arguments = ["--images", tmp_path / "photos", "--output", tmp_path / "model.onnx"]
    assert accuracies("new_image_classes.py", *arguments) == [100, 100]
