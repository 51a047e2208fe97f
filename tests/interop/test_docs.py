"""The manual's examples that need other libraries. They run in this process, which has paid for those imports."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import snapshot_download

import manual
import pelton as pt
from interop.decoders import write_with_builder

README, LANGUAGE = manual.ROOT / "README.md", manual.ROOT / "docs" / "language-models.md"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page):
    names = {"__name__": "__main__"}
    exec(compile(manual.program(page, "python interop"), page, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [each for each in manual.pages_with("python interop") if each.values[0] not in (README, LANGUAGE)]
)
def test_the_examples_run(page):
    run(page)


def test_the_readme_fine_tunes_and_exports():
    names = run(README)
    feed = {name: np.asarray(names[name]) for name in ("ids", "mask")}
    (logits,) = onnxruntime.InferenceSession("classifier.onnx").run(None, feed)
    assert logits.argmax(1).tolist() == names["labels"].tolist()


def test_a_published_language_model_answers_and_learns(tmp_path):
    write_with_builder(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "smol", "int4")
    names, question = run(LANGUAGE), [{"role": "user", "content": "What is the capital of France?"}]
    original, tuned = pt.text.load("smol"), pt.text.load("tuned")
    assert "Paris" in original.generate(question, 20)
    with pt.no_grad():
        before, after = (model.loss(names["input_ids"], names["attention_mask"]).item() for model in (original, tuned))
    assert after < before / 2
