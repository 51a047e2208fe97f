"""Fine-tunes an encoder as a classifier of texts."""

import json
import random
from collections.abc import Iterator
from math import inf
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pelton as pt
from pelton import Tensor, _core, nn
from pelton._finetune.tables import Example
from pelton._finetune.training import epochs_for
from pelton._io import files
from pelton.errors import UnsupportedError
from pelton.nn import functional as F
from pelton.onnx._folders import Folder, check_replaceable
from pelton.onnx._graph import Graph
from pelton.onnx._module import OnnxModule
from pelton.text._tokenizer import open_tokenizer

_BATCH = 32
_EPOCHS, _FEWEST_STEPS = 2, 100
# For the encoder's weights, for adapters on a quantized one, and for the head.
_BODY_RATE, _ADAPTER_RATE, _HEAD_RATE = 3e-4, 1e-3, 1e-2
_RANK = 16
# The embeddings have length 1, so the head's rows need this length to give confident answers.
_SHARPNESS = 10
_MOST_TOKENS = 512
_MODEL, _TOKENIZER, _CONFIG = map(PurePosixPath, ("model.onnx", "tokenizer.json", "config.json"))
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_SIZES = {name: {0: "batch", 1: "tokens"} for name in _INPUTS[:2]}


class Batch(NamedTuple):
    ids: NDArray[np.int64]
    mask: NDArray[np.int64]
    labels: NDArray[np.int64]


class Classifier(nn.Module):
    def __init__(self, body: OnnxModule, classes: int) -> None:
        super().__init__()
        self.body = body
        with pt.no_grad():
            width = self.embed(*pt.ones((2, 1, 2), pt.int64)).shape[-1]
        self.head = nn.Linear(width, classes)

    def embed(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The mean of the tokens, at length 1, as models for sentence embeddings are trained to give it."""
        given = zip(_INPUTS, (input_ids, attention_mask, pt.zeros_like(input_ids)), strict=True)
        outputs = self.body(**{name: value for name, value in given if name in self.body.input_names})
        tokens = (outputs[0] if isinstance(outputs, tuple) else outputs).astype(pt.float32)
        if tokens.ndim != 3:
            raise UnsupportedError(f"an encoder's first output must be (batch, tokens, width), not {tokens.shape}")
        return F.normalize((tokens * attention_mask[..., None]).sum(axis=1), dim=-1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(input_ids, attention_mask))
        return logits


class ClassifierJob:
    def __init__(
        self,
        model: _core.OnnxModel,
        folder: Folder,
        training: list[Example],
        tests: list[Example],
        epochs: int | None,
        rate: float | None,
        seed: int,
    ) -> None:
        body = OnnxModule(Graph(model, None)).to(pt.get_default_device())
        if not set(_INPUTS[:2]) <= set(body.input_names) <= set(_INPUTS):
            raise UnsupportedError(
                f"the model is neither a decoder with a cache nor an encoder of text; it takes {body.input_names[:6]}"
            )
        self._labels, self._tokenizer = sorted({example.label for example in training}), open_tokenizer(folder)
        # Some models keep their first two positions for padding.
        positions = folder.settings("config.json").get("max_position_embeddings", _MOST_TOKENS)
        self._tokenizer.enable_truncation(min(positions - 2, _MOST_TOKENS))
        self._classifier = Classifier(body, len(self._labels))
        self.module: nn.Module = self._classifier
        is_quantized = bool(body._graph.quantized_layers())
        if is_quantized:
            body.add_lora(_RANK)
        else:
            for weight in _earlier_half(body, model):
                weight.requires_grad_(False)
        trained = [weight for weight in body.parameters() if weight.requires_grad]
        groups = [
            {"params": trained, "lr": rate or (_ADAPTER_RATE if is_quantized else _BODY_RATE)},
            {"params": [*self._classifier.head.parameters()], "lr": _HEAD_RATE},
        ]
        self.optimizer: pt.optim.Optimizer = pt.optim.AdamW(groups)
        shuffler, rows = random.Random(seed), self._encoded(training)
        self._training, self._tests = [*_batches(rows, shuffler)], [*_batches(self._encoded(tests), shuffler)]
        epochs = epochs or epochs_for(len(self._training), _EPOCHS, _FEWEST_STEPS)
        self.batches = [batch for _ in range(epochs) for batch in _batches(rows, shuffler)]
        self._embed = pt.jit(self._classifier.embed, dynamic=_SIZES)
        self._step = pt.jit(self._train, dynamic=_SIZES | {"labels": {0: "batch"}})

    def _encoded(self, examples: list[Example]) -> list[tuple[list[int], int]]:
        numbers = {label.casefold(): number for number, label in enumerate(self._labels)}
        return [(self._tokenizer.encode(example.text).ids, numbers[example.label.casefold()]) for example in examples]

    def prepare(self) -> None:
        """The head starts by picking the class with the nearest mean. A random one would first harm the encoder."""
        head, sums = self._classifier.head, pt.zeros_like(self._classifier.head.weight)
        with pt.no_grad():
            for ids, mask, labels in self._training:
                sums = sums + F.one_hot(pt.asarray(labels), len(sums)).T.astype(pt.float32) @ self._embed(ids, mask)
            head.load_state_dict({"weight": _SHARPNESS * F.normalize(sums, dim=-1), "bias": pt.zeros(len(sums))})

    def _train(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self._classifier(input_ids, attention_mask), labels)
        loss.backward()
        self.optimizer.step()
        return loss

    def step(self, batch: Batch) -> tuple[float, int]:
        return float(self._step(*batch).item()), int(batch.mask.sum())

    def evaluate(self) -> str:
        with pt.no_grad():
            answers = [self._classifier.head(self._embed(ids, mask)).argmax(-1).numpy() for ids, mask, _ in self._tests]
        hits = np.concatenate(answers) == np.concatenate([batch.labels for batch in self._tests])
        return f"accuracy {hits.mean():.1%}"

    def check_output(self, folder: Path) -> None:
        check_replaceable(folder, _MODEL, (_TOKENIZER, _CONFIG))

    def save(self, folder: Path) -> None:
        example = (np.ones((2, 3), np.int64), np.ones((2, 3), np.int64))
        pt.onnx.export(self._classifier, example, folder / _MODEL, _SIZES, output_names=["logits"])
        config: dict[str, Any] = {"id2label": dict(enumerate(self._labels))}
        config["label2id"] = {label: number for number, label in enumerate(self._labels)}
        for name, text in (_TOKENIZER, self._tokenizer.to_str()), (_CONFIG, json.dumps(config, indent=2)):
            with files.replacing(str(folder / name)) as file:
                file.write(text.encode())


def _earlier_half(body: OnnxModule, model: _core.OnnxModel) -> list[Tensor]:
    """The weights that are used before the middle matrix. Training them too takes a third longer, and gains nothing."""
    order = {node: place for place, (*_, node) in enumerate(model.inner_values) if node}
    uses = [
        (min(order.get(node, inf) for node in weight.nodes or [""]), key, weight) for key, weight in body._weights()
    ]
    matrices = sorted(place for place, _, weight in uses if weight.has_outputs_first is not None)
    middle = matrices[len(matrices) // 2] if matrices else 0
    return [getattr(body, key) for place, key, _ in uses if place < middle]


def _batches(rows: list[tuple[list[int], int]], shuffler: random.Random) -> Iterator[Batch]:
    """In a random order. Texts of like length go together, so that little of the work is padding."""
    ordered = sorted(shuffler.sample(rows, len(rows)), key=lambda row: len(row[0]))
    count = -(-len(rows) // _BATCH)
    for at in shuffler.sample(range(count), count):
        part = ordered[at * len(rows) // count : (at + 1) * len(rows) // count]
        ids, mask = np.zeros((2, len(part), len(part[-1][0])), np.int64)
        for row, (tokens, _) in enumerate(part):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        yield Batch(ids, mask, np.array([label for _, label in part]))
