"""Times an epoch of Pelton's DataLoader against PyTorch's, in turns. A ratio above 1 is a win for Pelton.

An epoch includes shuffling, and starting and stopping the workers. Each batch is summed, as a model would read it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

import pelton as pt

ROUNDS = 3
WORKERS = [0, 2]

rng = np.random.default_rng(0)
DIGITS, LABELS = rng.random((8_000, 784), np.float32), rng.integers(0, 10, 8_000)
TOKENS = rng.integers(0, 30_000, (8_000, 128))
PHOTOS = rng.random((32, 3, 224, 224), np.float32)


class Samples:
    def __init__(self, count: int, sample: Callable[[int], Any]) -> None:
        self.count, self.sample = count, sample

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)


def datasets(xp: ModuleType) -> dict[str, tuple[Any, int]]:
    """Each dataset, with its batch size."""
    digits, labels, photos = xp.asarray(DIGITS), xp.asarray(LABELS), xp.asarray(PHOTOS)
    table = xp.utils.data.TensorDataset(digits, labels)
    return {
        "TensorDataset": (table, 64),
        "split TensorDataset": (xp.utils.data.random_split(table, [0.8, 0.2])[0], 64),
        "array, int": (Samples(8_000, lambda at: (DIGITS[at], int(LABELS[at]))), 64),
        "tensor, tensor": (Samples(8_000, lambda at: (digits[at], labels[at])), 64),
        "scaled tensor, int": (Samples(8_000, lambda at: ((digits[at] - 0.5) / 0.25, at % 10)), 64),
        "dict of arrays": (Samples(8_000, lambda at: {"ids": TOKENS[at], "mask": TOKENS[at] > 9, "label": at}), 32),
        "image array, int": (Samples(768, lambda at: (PHOTOS[at % 32], at % 10)), 32),
        "image tensor, int": (Samples(768, lambda at: (photos[at % 32], at % 10)), 32),
    }


def seconds(xp: ModuleType, dataset: Any, batch_size: int, workers: int) -> float:
    began = time.perf_counter()
    for batch in xp.utils.data.DataLoader(dataset, batch_size, shuffle=True, num_workers=workers):
        batch["ids" if isinstance(batch, dict) else 0].sum().item()
    return time.perf_counter() - began


def main() -> None:
    """The arguments choose the datasets whose names contain one of them."""
    cases = {xp: datasets(xp) for xp in (torch, pt)}
    print(f"{'samples':22}{'workers':>8}{'PyTorch ms':>12}{'Pelton ms':>12}{'ratio':>8}")
    for name in [name for name in cases[pt] if any(word in name for word in sys.argv[1:] or [""])]:
        for workers in WORKERS:
            turns = [[seconds(xp, *cases[xp][name], workers) for xp in cases] for _ in range(ROUNDS)]
            theirs, ours = map(statistics.median, zip(*turns, strict=True))
            print(f"{name:22}{workers:8}{theirs * 1e3:12.0f}{ours * 1e3:12.0f}{theirs / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()
