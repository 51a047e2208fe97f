"""The schedule that follows a metric instead of the clock."""

import math
from collections.abc import Sequence
from typing import Literal, SupportsFloat

from pelton.optim._optimizer import Optimizer
from pelton.optim.lr_scheduler._base import LRScheduler


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when a metric has not improved by `threshold` for more than `patience` epochs.

    Then it does not count for `cooldown` epochs. No rate goes below `min_lr`, or changes by less than `eps`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(0 <= factor < 1, f"factor must be from 0 to below 1, not {factor}")
        self._require_choice("mode", mode, "min", "max")
        self._require_choice("threshold_mode", threshold_mode, "rel", "abs")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.min_lrs: list[float] = self._per_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = self.mode_worse = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    @property
    def in_cooldown(self) -> bool:
        """Whether the rate was lowered so lately that bad epochs do not count."""
        return self.cooldown_counter > 0

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Ends an epoch, given its metric: a number, or a tensor for which it waits."""
        self._refuse_trace()
        metric = float(metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            rates = self._lowered(rates)
        self._set_rates(rates)

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def _lowered(self, rates: list[float]) -> list[float]:
        if self.default_min_lr is not None and len(self.min_lrs) != len(rates):
            self.min_lrs = [self.default_min_lr] * len(rates)
        lowered = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=False)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=False)]
