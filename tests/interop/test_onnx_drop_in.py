"""Programs that were written for ONNX Runtime give its results on Pelton, unmodified."""

import os
import subprocess
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw, ImageFont

# Each program leaves its sessions in `sessions`, and arrays in `results`.
AROUND = """
import sys
import numpy as np
engine, output, file = sys.argv[1:]
if engine == "pelton":
    import pelton
    pelton.onnx.install_as_onnxruntime()
{program}
assert all(type(session).__module__.split(".")[0] == engine for session in sessions), sessions
assert engine != "pelton" or all(session.explain() == "it ran compiled" for session in sessions)
np.savez(output, **results)
"""
PIPER = """
from piper import PiperVoice, SynthesisConfig
voice = PiperVoice.load(file)
text = "The jet strikes the buckets. A wheel of this kind turns a generator, high in the mountains."
chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
results, sessions = {str(at): chunk.audio_float_array for at, chunk in enumerate(chunks)}, [voice.session]
"""
RAPIDOCR = """
from importlib.resources import files
from rapidocr import RapidOCR
# With the paths of its bundled models it has nothing to download.
models = sorted(files("rapidocr").joinpath("models").glob("*.onnx"))
paths = {part: next(path for path in models if f"_{part.lower()}_" in path.name) for part in ("Det", "Cls", "Rec")}
ocr = RapidOCR(params={f"{part}.model_path": str(path) for part, path in paths.items()})
found = ocr(file)
results = {"texts": found.txts, "scores": found.scores, "boxes": found.boxes}
sessions = [stage.session.session for stage in (ocr.text_det, ocr.text_cls, ocr.text_rec)]
"""


def on_both(program, file, folder):
    """The results on Pelton, and on ONNX Runtime."""
    for engine in ("pelton", "onnxruntime"):
        command = [sys.executable, "-c", AROUND.format(program=program), engine, folder / f"{engine}.npz", file]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        assert done.returncode == 0, done.stderr
        with np.load(folder / f"{engine}.npz") as results:
            yield dict(results)


def test_piper_says_the_same(tmp_path):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    _, file = (hf_hub_download("rhasspy/piper-voices", name) for name in (f"{voice}.json", voice))
    ours, theirs = on_both(PIPER, file, tmp_path)
    assert list(ours) == list(theirs) == ["0", "1"]
    for sentence, expected in theirs.items():
        assert ours[sentence].shape == expected.shape and len(expected) > 22_050
        assert np.linalg.norm(ours[sentence] - expected) < 2e-3 * np.linalg.norm(expected)


def test_rapidocr_reads_the_same(tmp_path):
    lines = ["Water wheels in 1880", "The jet splits in two", "Invoice 4721: 96.50 EUR"]
    image = Image.new("RGB", (640, 260), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((30, 30 + 75 * row), line, "black", ImageFont.load_default(40))
    image.save(tmp_path / "page.png")
    ours, theirs = on_both(RAPIDOCR, tmp_path / "page.png", tmp_path)
    assert ours["texts"].tolist() == theirs["texts"].tolist() == lines
    assert_allclose(ours["boxes"], theirs["boxes"])
    assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
