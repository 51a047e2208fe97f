"""Schedules that fall and rise."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pelton.optim._optimizer import Group, Optimizer
from pelton.optim.lr_scheduler._base import LRScheduler


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine from the initial rate down to `eta_min` at epoch `T_max`, and then up again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        if self._step_count == 1:
            return self._get_closed_form_lr()
        # The present rate is scaled, so that what other schedules have done to it lasts.
        low, before, now = self.eta_min, self._height(self.last_epoch - 1), self._height(self.last_epoch)
        if before == 0:
            return [rate + (base - low) * now for rate, base in zip(self._rates(), self.base_lrs, strict=False)]
        return [low + (rate - low) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_linear(self.eta_min, base, self._height(self.last_epoch)) for base in self.base_lrs]

    def _height(self, epoch: int) -> float:
        if epoch == 0:
            return 1
        self._require(self.T_max > 0, f"T_max must be above 0, not {self.T_max}")
        return _cosine(1, 0, epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_0` epochs, and starts again, each time `T_mult` times as slowly."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._require_count("T_0", T_0)
        self._require_count("T_mult", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        # The length of the present descent, and how far it has gone.
        self.T_i = T_0
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Sets the rates of the next epoch, or of the given one, which may have a fraction."""
        self._refuse_trace()
        self._jump_to(self.last_epoch + 1 + self.T_cur % 1 if epoch is None else epoch)

    def _jump_to(self, epoch: float) -> None:
        self._require(0 <= epoch < math.inf, f"the epoch must be 0 or more, not {epoch}")
        self.last_epoch, self.T_i = math.floor(epoch), self.T_0
        self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


class _MomentumScheduler(LRScheduler):
    """Lowers SGD's momentum, or Adam's first beta, while the rate rises."""

    def _bound_momentum(self, lows: list[float], highs: list[float], resuming: bool) -> None:
        defaults = self.optimizer.defaults
        self._require(
            "momentum" in defaults or "betas" in defaults,
            f"{type(self.optimizer).__name__} has neither momentum nor betas; pass cycle_momentum=False",
        )
        self.use_beta1 = "betas" in defaults
        if not resuming:
            for group, low, high in zip(self.optimizer.param_groups, lows, highs, strict=True):
                group.update(max_momentum=high, base_momentum=low)

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_MomentumScheduler):
    """Goes straight from `base_lr` up to `max_lr` and down again, over and over.

    The peaks stay level (`"triangular"`), halve with each cycle (`"triangular2"`) or shrink by `gamma` with each step
    (`"exp_range"`). `scale_fn` replaces `mode`; it gets the cycle or the step, as `scale_mode` says.
    """

    _function_attributes = ("_scale_fn_custom",)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        down = step_size_up if step_size_down is None else step_size_down
        self._require(step_size_up > 0 and down >= 0, f"cannot rise for {step_size_up} steps and fall for {down}")
        self._require_choice("scale_mode", scale_mode, "cycle", "iterations")
        if scale_fn is None:
            self._require_choice("mode", mode, "triangular", "triangular2", "exp_range")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode, self._scale_fn_custom = mode, gamma, scale_mode, scale_fn
        base_lrs: list[float] = self._per_group("base_lr", base_lr)
        self.max_lrs: list[float] = self._per_group("max_lr", max_lr)
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            self.base_momentums: list[float] = self._per_group("base_momentum", base_momentum)
            self.max_momentums: list[float] = self._per_group("max_momentum", max_momentum)
            self._bound_momentum(self.base_momentums, self.max_momentums, resuming=last_epoch != -1)
        if last_epoch == -1:
            self._set_rates(base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def get_lr(self) -> list[float]:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        phase, peak = steps / self.total_size, self.step_ratio
        height = phase / peak if phase <= peak else (1 - phase) / (1 - peak)
        height *= self._peak_height(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, high, low in zip(groups, self.max_momentums, self.base_momentums, strict=False):
                self._set_momentum(group, _linear(high, low, height))
        return [_linear(low, high, height) for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def _peak_height(self, count: int) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(count)
        if self.mode == "exp_range":
            return self.gamma**count
        return 0.5 ** (count - 1) if self.mode == "triangular2" else 1


class OneCycleLR(_MomentumScheduler):
    """Rises from `max_lr / div_factor` to `max_lr`, and ends `final_div_factor` times lower than it began.

    The rise takes the part `pct_start` of all steps: `total_steps`, or `epochs * steps_per_epoch`. With `three_phase`,
    the rate first falls back to where it began, as fast as it rose.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise self._error("needs total_steps, or both epochs and steps_per_epoch")
            self._require_count("epochs", epochs)
            self._require_count("steps_per_epoch", steps_per_epoch)
            total_steps = epochs * steps_per_epoch
        self._require_count("total_steps", total_steps)
        self._require(0 <= pct_start <= 1, f"pct_start must be from 0 to 1, not {pct_start}")
        self._require_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self.total_steps, self._anneal_func_type, self.cycle_momentum = total_steps, anneal_strategy, cycle_momentum

        peak = float(pct_start * total_steps) - 1
        self._schedule_phases = [_phase(peak, "initial_lr", "max_lr")]
        if three_phase:
            self._schedule_phases.append(_phase(2 * peak, "max_lr", "initial_lr"))
        self._schedule_phases.append(_phase(total_steps - 1, self._schedule_phases[-1]["end_lr"], "min_lr"))

        max_lrs: list[float] = self._per_group("max_lr", max_lr)
        if cycle_momentum:
            lows: list[float] = self._per_group("base_momentum", base_momentum)
            self._bound_momentum(lows, self._per_group("max_momentum", max_momentum), resuming=last_epoch != -1)
        if last_epoch == -1:
            for group, high in zip(optimizer.param_groups, max_lrs, strict=True):
                group.update(initial_lr=high / div_factor, max_lr=high, min_lr=high / div_factor / final_div_factor)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise self._error(f"was stepped {self.last_epoch} times, but total_steps is {self.total_steps}")
        start = end = 0
        for phase in self._schedule_phases:
            start, end = end, phase["end_step"]
            if self.last_epoch <= end:
                break
        progress = (self.last_epoch - start) / (end - start) if end != start else 1
        anneal = _cosine if self._anneal_func_type == "cos" else _linear
        groups = self.optimizer.param_groups[: len(self.base_lrs)]
        if self.cycle_momentum:
            for group in groups:
                self._set_momentum(
                    group, anneal(group[phase["start_momentum"]], group[phase["end_momentum"]], progress)
                )
        return [anneal(group[phase["start_lr"]], group[phase["end_lr"]], progress) for group in groups]


def _phase(end_step: float, start_lr: str, end_lr: str) -> dict[str, Any]:
    """A stretch of `OneCycleLR` between two of a group's rates. Momentum is low where the rate is at its peak."""
    start, end = ("base_momentum" if lr == "max_lr" else "max_momentum" for lr in (start_lr, end_lr))
    return {"end_step": end_step, "start_lr": start_lr, "end_lr": end_lr, "start_momentum": start, "end_momentum": end}
