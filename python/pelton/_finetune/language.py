"""Fine-tunes a language model with LoRA."""

import math
import random
from pathlib import Path

import numpy as np

import pelton as pt
from pelton._finetune.conversations import Example
from pelton._finetune.training import epochs_for
from pelton.onnx._folders import check_replaceable
from pelton.text import LanguageModel
from pelton.text._loss import IGNORED

_BATCH = 8
_RANK, _ALPHA = 8, 16
_LEARNING_RATE = 5e-4
_EPOCHS, _FEWEST_STEPS = 2, 40
_MOST_HELD_OUT = 100


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Those to train on, and the tenth that is held out. No row is on both sides."""
    distinct = [*{tuple(example.tokens): example for example in examples}.values()]
    held_out = random.Random(0).sample(distinct, min(len(distinct) // 10, _MOST_HELD_OUT))
    held = {tuple(example.tokens) for example in held_out}
    return [example for example in examples if tuple(example.tokens) not in held], held_out


class LanguageJob:
    def __init__(
        self,
        model: LanguageModel,
        training: list[Example],
        tests: list[Example],
        epochs: int | None,
        rate: float | None,
        seed: int,
    ) -> None:
        self.module: pt.nn.Module = model
        self._model, self._tests = model, tests
        model.add_lora(_RANK, _ALPHA)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer: pt.optim.Optimizer = pt.optim.AdamW(self._weights, lr=rate or _LEARNING_RATE, weight_decay=0)
        shuffler, starts = random.Random(seed), range(0, len(training), _BATCH)
        orders = (
            shuffler.sample(training, len(training))
            for _ in range(epochs or epochs_for(len(starts), _EPOCHS, _FEWEST_STEPS))
        )
        self.batches = [order[start : start + _BATCH] for order in orders for start in starts]

    def prepare(self) -> None:
        """New adapters change nothing."""

    def _loss(self, batch: list[Example]) -> pt.Tensor:
        ids, mask, labels = np.zeros((3, len(batch), max(len(example.tokens) for example in batch)), np.int64)
        for row, (tokens, own_labels) in enumerate(batch):
            ids[row, : len(tokens)], mask[row, : len(tokens)], labels[row, : len(tokens)] = tokens, 1, own_labels
        return self._model.loss(ids, mask, labels)

    def step(self, batch: list[Example]) -> tuple[float, int]:
        self.optimizer.zero_grad()
        loss = self._loss(batch)
        loss.backward()
        pt.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self.optimizer.step()
        return float(loss.item()), sum(len(example.tokens) for example in batch)

    def evaluate(self) -> str:
        counts = [sum(label != IGNORED for label in example.labels[1:]) for example in self._tests]
        with pt.no_grad():
            losses = [self._loss([example]).item() for example in self._tests]
        loss = float(np.average(losses, weights=counts))
        return f"loss {loss:.3f}, perplexity {math.exp(min(loss, 100)):,.2f}"

    def check_output(self, folder: Path) -> None:
        check_replaceable(folder, self._model._folder.file, self._model._folder.companions)

    def save(self, folder: Path) -> None:
        self._model.save(folder)
