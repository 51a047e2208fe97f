"""Choosing the next token from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from pelton.errors import ExecutionError, InvalidValueError


@dataclass(frozen=True)
class Sampler:
    """The settings have the meanings, and apply in the order, that they have in transformers."""

    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    def __post_init__(self) -> None:
        def is_finite(number: object) -> bool:
            return isinstance(number, Real) and math.isfinite(number)

        rules = {
            "temperature": (is_finite(self.temperature) and self.temperature >= 0, "0 or more"),
            "top_k": (isinstance(self.top_k, Integral) and self.top_k >= 0, "a whole number, or 0 for all tokens"),
            "top_p": (is_finite(self.top_p) and 0 <= self.top_p <= 1, "from 0 to 1"),
            "repetition_penalty": (is_finite(self.repetition_penalty) and self.repetition_penalty > 0, "above 0"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InvalidValueError(f"{name} must be {rule}, not {getattr(self, name)!r}")

    @property
    def is_greedy(self) -> bool:
        return not self.do_sample or self.temperature == 0

    def choose(self, logits: NDArray[np.float32], earlier: Sequence[int], generator: np.random.Generator) -> int:
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ExecutionError(f"the model gave a logit of {logits[best]}; its weights may have diverged in training")
        if self.is_greedy:
            return best
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(float) - logits[best]) / self.temperature)
        if self.top_p < 1:
            # The tokens under this weight make up less than the share that is left out, and so need no sorting.
            total = weights.sum()
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights) / 2)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        bounds = weights.cumsum()
        return int(tokens[np.searchsorted(bounds, generator.random() * bounds[-1], side="right")])
