"""Schedules that multiply the rate by a factor."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from pelton.optim._optimizer import Optimizer
from pelton.optim.lr_scheduler._base import LRScheduler

_Factor: TypeAlias = Callable[[int], float]


class _FunctionScheduler(LRScheduler):
    _function_attributes = ("lr_lambdas",)

    def __init__(self, optimizer: Optimizer, lr_lambda: _Factor | Sequence[_Factor], last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas: list[_Factor] = self._per_group("lr_lambda", lr_lambda)
        self._require(all(map(callable, self.lr_lambdas)), f"lr_lambda must be a function of the epoch: {lr_lambda!r}")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * factor(self.last_epoch) for rate, factor in zip(rates, self.lr_lambdas, strict=False)]


class LambdaLR(_FunctionScheduler):
    """The initial rate times `lr_lambda(epoch)`. There may be one function for each group."""

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_FunctionScheduler):
    """The previous rate times `lr_lambda(epoch)`. There may be one function for each group."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


class _RatioScheduler(LRScheduler):
    """Scales the present rate rather than the initial one, so that several schedules can act on one optimizer."""

    # Given a `last_epoch`, PyTorch's stepwise schedules apply the next epoch's ratio at once; the smooth ones do not.
    _scales_on_resuming = False

    def _ratio(self, epoch: int) -> float:
        """The rate of this epoch over that of the one before, or over the initial rate."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        resuming = self._is_initial and self.last_epoch > 0 and not self._scales_on_resuming
        ratio = 1 if resuming else self._ratio(self.last_epoch)
        return [rate * ratio for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        factor = math.prod(map(self._ratio, range(self.last_epoch + 1)))
        return [rate * factor for rate in self.base_lrs]


class StepLR(_RatioScheduler):
    """Multiplies the rate by `gamma` once in `step_size` epochs."""

    _scales_on_resuming = True

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require_count("step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch > 0 and epoch % self.step_size == 0 else 1


class MultiStepLR(_RatioScheduler):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`."""

    _scales_on_resuming = True

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(map(math.ceil, milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_RatioScheduler):
    """Multiplies the rate by `gamma` at every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch > 0 else 1


class ConstantLR(_RatioScheduler):
    """Holds the rate at `factor` times its value for the first `total_iters` epochs."""

    _scales_on_resuming = True

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, f"factor must be from 0 to 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        if epoch == 0:
            return self.factor
        if epoch != self.total_iters:
            return 1
        self._require(
            self.factor > 0, "a factor of 0 cannot be undone; follow it with another schedule in SequentialLR"
        )
        return 1 / self.factor


class LinearLR(_RatioScheduler):
    """Scales the rate by a factor that goes straight from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, f"start_factor must be above 0 and at most 1, not {start_factor}")
        self._require(0 <= end_factor <= 1, f"end_factor must be from 0 to 1, not {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        return 1 if epoch > self.total_iters else self._height(epoch) / self._height(epoch - 1)

    def _height(self, epoch: int) -> float:
        return self.start_factor * (self.total_iters - epoch) + self.end_factor * epoch


class PolynomialLR(_RatioScheduler):
    """Scales the rate by `(1 - epoch / total_iters) ** power`, down to zero."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return 1 if epoch == 0 or left < 0 else math.pow(left / (left + 1), self.power)
