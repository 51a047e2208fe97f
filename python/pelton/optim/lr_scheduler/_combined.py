"""Schedules that are made of others."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from pelton._messages import type_name
from pelton.optim._optimizer import Optimizer
from pelton.optim.lr_scheduler._base import LRScheduler
from pelton.optim.lr_scheduler._plateau import ReduceLROnPlateau


class _Combination(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        self._schedulers = list(schedulers)
        self._require(bool(self._schedulers), "needs at least one schedule")
        for part in self._schedulers:
            self._require(isinstance(part, LRScheduler), f"{type_name(part)} is not a schedule")
            self._require(
                not isinstance(part, ReduceLROnPlateau), "ReduceLROnPlateau needs a metric; step it by itself"
            )
        self._attach(self._schedulers[0].optimizer if optimizer is None else optimizer)
        shared = all(part.optimizer is self.optimizer for part in self._schedulers)
        self._require(shared, "all schedules must belong to the same optimizer")
        self._last_lr = self._rates()

    def step(self, epoch: int | None = None) -> None:
        """Sets the rates of the next epoch."""
        self._refuse_trace()
        self._require(epoch is None, f"step takes no epoch, but got {epoch}")
        self._advance()
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all attributes but the optimizer, with the `state_dict` of each part."""
        state = {key: copy(value) for key, value in vars(self).items() if key != "optimizer"}
        return state | {"_schedulers": [part.state_dict() for part in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved, count = state_dict.get("_schedulers", []), len(self._schedulers)
        self._require(len(saved) == count, f"has {count} schedules, but the state_dict has {len(saved)}")
        super().load_state_dict({key: value for key, value in state_dict.items() if key != "_schedulers"})
        for part, state in zip(self._schedulers, saved, strict=True):
            part.load_state_dict(state)

    def _advance(self) -> None:
        raise NotImplementedError

    def _starting(self) -> list[LRScheduler]:
        """The parts that act at epoch 0."""
        return self._schedulers

    def _begin(self) -> None:
        for part in self._starting():
            part._begin()
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        for part in self._starting():
            part._rewind()

    def _jump_to(self, epoch: int) -> None:
        # Only SequentialLR calls this, and only with epoch 0.
        self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])
        self._begin()


class SequentialLR(_Combination):
    """Follows one schedule after another. At each of the epochs in `milestones`, the next starts from its epoch 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        self._milestones, needed = list(milestones), len(self._schedulers) - 1
        self._require(len(self._milestones) == needed, f"needs {needed} milestones, not {self._milestones}")
        self._require(sorted(self._milestones) == self._milestones, f"milestones must ascend: {self._milestones}")
        self.last_epoch = last_epoch + 1
        # Each part set its own first rates when it was made.
        for part in self._schedulers:
            part._rewind()
        self._jump_to(0)

    def _advance(self) -> None:
        self.last_epoch += 1
        part = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            part._jump_to(0)
        else:
            part.step()

    def _starting(self) -> list[LRScheduler]:
        return [self._schedulers[bisect_right(self._milestones, 0)]]


class ChainedScheduler(_Combination):
    """Steps all of the schedules at every epoch, each on the rates that the one before has left."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)

    def _advance(self) -> None:
        for part in self._schedulers:
            part.step()
