"""Fine-tunes MiniLM as a text classifier from its ONNX file alone, and checks the saved model in ONNX Runtime.

pip install huggingface_hub tokenizers onnxruntime
python examples/finetune_text.py                 # which package is a docstring from?
python examples/finetune_text.py tickets.csv     # your own texts, in the columns "text" and "label"
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from labelled_texts import Example, docstrings, read_csv, split
from tokenizers import Tokenizer

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 16
MOST_TOKENS = 128
DYNAMIC = {"input_ids": {0: "batch", 1: "tokens"}, "attention_mask": {0: "batch", 1: "tokens"}}

# The tokens, their mask, and the labels.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.body = pt.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        self.head = nn.Linear(384, classes)

    def embed(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The mean of the tokens, at length 1, as the model was trained to give it."""
        tokens = self.body(input_ids, attention_mask, pt.zeros_like(input_ids))
        return F.normalize((tokens * attention_mask[..., None]).sum(axis=1), dim=-1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.embed(input_ids, attention_mask))


def make_batches(examples: list[Example], labels: list[str]) -> list[Batch]:
    """Texts of like length go together, so that little of the work is padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    examples, batches = random.Random(0).sample(examples, len(examples)), []
    examples.sort(key=lambda example: len(example.text) // 32)
    for start in range(0, len(examples), BATCH):
        texts, names = zip(*examples[start : start + BATCH], strict=True)
        encoded = tokenizer.encode_batch(texts)
        ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
        batches.append((ids, mask, np.array([labels.index(name) for name in names])))
    return batches


@pt.no_grad()
def start_from_class_means(model: Classifier, batches: list[Batch]) -> None:
    """The head then picks the nearest class, which is a fair baseline, as a random head is not."""
    sums, embed = pt.zeros_like(model.head.weight), pt.jit(model.embed, dynamic=DYNAMIC)
    for ids, mask, labels in batches:
        sums += F.one_hot(pt.asarray(labels), len(sums)).T.astype(pt.float32) @ embed(ids, mask)
    model.head.weight.copy_(20 * F.normalize(sums, dim=-1))
    model.head.bias.zero_()


def train(model: Classifier, batches: list[Batch], epochs: int) -> None:
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters()}]
    optimizer = pt.optim.AdamW(groups)
    schedule = pt.optim.lr_scheduler.OneCycleLR(optimizer, [1e-4, 1e-2], total_steps=epochs * len(batches))

    @pt.jit(dynamic=DYNAMIC | {"labels": {0: "batch"}})
    def step(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(input_ids, attention_mask), labels)
        loss.backward()
        optimizer.step()
        return loss

    for epoch in range(1, epochs + 1):
        losses = []
        for batch in random.Random(epoch).sample(batches, len(batches)):
            losses.append(step(*batch).item())
            schedule.step()
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)


@pt.no_grad()
def accuracy(scores: Callable[[np.ndarray, np.ndarray], object], batches: list[Batch]) -> float:
    hits = [np.asarray(scores(ids, mask)).argmax(axis=1) == labels for ids, mask, labels in batches]
    return float(np.concatenate(hits).mean())


def in_onnx_runtime(path: Path) -> Callable[[np.ndarray, np.ndarray], object]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda ids, mask: session.run(None, {"input_ids": ids, "attention_mask": mask})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes MiniLM's ONNX file as a text classifier.")
    parser.add_argument("csv", nargs="?", type=Path, help="default: the standard library's docstrings")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--epochs", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--output", type=Path, default="classifier.onnx", help="the labels go beside it, as JSON")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    try:
        examples = read_csv(options.csv, options.text_column, options.label_column) if options.csv else docstrings()
        training, held_out = split(examples)
    except (OSError, ValueError) as error:
        sys.exit(f"{options.csv or 'the docstrings'}: {error}")
    labels = sorted({example.label for example in training})
    repeats = len(examples) - len(training) - len(held_out)
    print(f"{len(training)} texts to train on, {len(held_out)} held out, {repeats} repeats dropped; labels {labels}")

    model, batches, tests = Classifier(len(labels)), make_batches(training, labels), make_batches(held_out, labels)
    compiled = pt.jit(model, dynamic=DYNAMIC)
    start_from_class_means(model, batches)
    print(f"held-out accuracy before: {accuracy(compiled, tests):.1%}", flush=True)
    train(model, batches, options.epochs)
    print(f"held-out accuracy after: {accuracy(compiled, tests):.1%}")

    pt.onnx.export(model, tests[0][:2], options.output, DYNAMIC, output_names=["logits"])
    options.output.with_suffix(".labels.json").write_text(json.dumps(labels))
    print(
        f"held-out accuracy of {options.output} in ONNX Runtime: {accuracy(in_onnx_runtime(options.output), tests):.1%}"
    )


if __name__ == "__main__":
    main()
