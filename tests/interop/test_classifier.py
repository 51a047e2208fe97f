"""`pelton finetune` on a published encoder."""

import csv
import json
import re
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from pelton._cli import main

TOPICS = ("formatstrings", "compound", "debugger")


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_the_classifier_learns_and_onnx_runtime_agrees(file, tmp_path, capsys):
    """The task is to tell from which topic of Python's language reference a passage is."""
    passages = {topic: re.findall(r"(?:\w+\W+){12}", topics[topic])[:60] for topic in TOPICS}
    rows = [(" ".join(text.split()), topic) for topic in TOPICS for text in passages[topic]]
    for name, part in ("train.csv", rows[::3] + rows[1::3]), ("test.csv", rows[2::3]):
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows([("body", "label"), *part])
    options = ["--file", file, "--text-column", "body", "--test", str(tmp_path / "test.csv"), "--epochs", "3"]
    assert (
        main(["finetune", "Xenova/all-MiniLM-L6-v2", str(tmp_path / "train.csv"), "-o", str(tmp_path), *options]) == 0
    )
    output = capsys.readouterr().out
    losses, after = re.findall(r"loss (\S+),", output), float(re.search(r"After: +accuracy (\S+)%", output)[1])
    assert float(losses[-1]) < float(losses[0]) and after > 80

    labels, tokenizer = (
        json.loads((tmp_path / "config.json").read_text())["id2label"],
        Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
    )
    session, hits = onnxruntime.InferenceSession(tmp_path / "model.onnx"), []
    for text, topic in rows[2::3]:
        ids = np.array([tokenizer.encode(text).ids])
        hits.append(
            labels[str(session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0].argmax())] == topic
        )
    # A dynamically quantized file rounds each batch by its own range, so a close case may fall the other way.
    assert 100 * np.mean(hits) == pytest.approx(after, abs=0.1 if file == "model.onnx" else 4)
