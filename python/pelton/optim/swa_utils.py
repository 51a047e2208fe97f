"""Weight averaging: the plain mean of SWA (Izmailov et al., 2018), and the exponential moving average, EMA."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pelton._array.creation import as_tensor, zeros
from pelton._array.dtypes import as_real, cast, int64, widened
from pelton._control_flow import cond
from pelton._core import Tensor
from pelton._state.devices import DeviceLike, moved
from pelton._state.modes import no_grad
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError
from pelton.nn import Module
from pelton.nn._normalization_layers import _BatchNorm
from pelton.optim._optimizer import Optimizer
from pelton.optim._program import Program
from pelton.optim._scalar import Scalar
from pelton.optim.lr_scheduler import LRScheduler

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

# Both take the average, the present value, and the count of values in the average.
_Average: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
_MultiAverage: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def get_swa_avg_fn() -> _Average:
    """The `avg_fn` that weighs all models the same."""
    return _mean


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """The `avg_fn` that gives `decay * average + (1 - decay) * current`."""
    if not 0 <= decay <= 1:
        raise InvalidValueError(f"the decay of a moving average must be from 0 to 1, not {decay}")
    return partial(_moving_mean, decay)


def get_swa_multi_avg_fn() -> _MultiAverage:
    """The `multi_avg_fn` that weighs all models the same. It updates all tensors in one fused program."""
    return partial(_average_all, Program(partial(_store_averages, get_swa_avg_fn())))


def get_ema_multi_avg_fn(decay: float = 0.999) -> _MultiAverage:
    """The `multi_avg_fn` for a moving average. It updates all tensors in one fused program."""
    return partial(_average_all, Program(partial(_store_averages, get_ema_avg_fn(decay))))


@no_grad()
def _mean(average: Tensor, current: Tensor, count: Any) -> Tensor:
    average, current = (widened(as_real(each)) for each in (average, current))
    return average + (current - average) / (Scalar(as_tensor(count)) + 1)  # type: ignore[no-any-return]


@no_grad()
def _moving_mean(decay: float, average: Tensor, current: Tensor, count: Any) -> Tensor:
    if not average.dtype.is_floating_point:
        return average * decay + current * (1 - decay)
    return average.lerp(cast(current, average.dtype), 1 - decay)


def _average_all(program: Program, averages: Sequence[Tensor], currents: Sequence[Tensor], count: Any) -> None:
    pairs = zip(averages, currents, strict=True)
    program([as_tensor(count), *(tensor for pair in pairs for tensor in pair)])


def _store_averages(average_of: _Average, tensors: list[Tensor]) -> None:
    for average, current in zip(tensors[1::2], tensors[2::2], strict=True):
        average.copy_(average_of(average, current, tensors[0]))


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are an average of all that `update_parameters` has seen.

    The average is the plain mean, unless `avg_fn(average, current, count)` returns another, or `multi_avg_fn` stores
    one, given lists. Buffers are copied, or with `use_buffers` averaged too.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: _Average | None = None,
        multi_avg_fn: _MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise InvalidValueError("AveragedModel: takes avg_fn or multi_avg_fn, not both")
        self.module = deepcopy(model) if device is None else deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers
        self._plain_mean = get_swa_multi_avg_fn()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Takes the present parameters of `model` into the average. The first call copies them."""
        averaged = _pairs("parameters", self.module.parameters(), model.parameters())
        buffers = _pairs("buffers", self.module.buffers(), model.buffers())
        if self.use_buffers:
            averaged, buffers = averaged + buffers, []
        cond(self.n_averaged == 0, _copy, self._average, averaged)
        _copy(buffers)
        self.n_averaged.add_(1)

    def _average(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self.avg_fn is not None:
            for average, current in pairs:
                average.copy_(self.avg_fn(average, current, moved(self.n_averaged, average.device)))
            return
        # As in PyTorch, the function gets tensors of one device and dtype at a time.
        for device, dtype in dict.fromkeys((average.device, average.dtype) for average, _ in pairs):
            alike = [pair for pair in pairs if (pair[0].device, pair[0].dtype) == (device, dtype)]
            averages, currents = map(list, zip(*alike, strict=True))
            (self.multi_avg_fn or self._plain_mean)(averages, currents, moved(self.n_averaged, device))


def _pairs(kind: str, averages: Iterable[Tensor], currents: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    averages, currents = list(averages), list(currents)
    if [each.shape for each in averages] != [each.shape for each in currents]:
        raise InvalidValueError(f"AveragedModel: the {kind} of this model differ in count or shape from the averaged")
    return [(average, moved(current, average.device)) for average, current in zip(averages, currents, strict=True)]


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        target.copy_(source)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Computes the statistics of all batch norms anew, in one pass over `loader`.

    A batch is the model's input, or a list or tuple that begins with it.
    """
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    if not momenta:
        return
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.train()
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in loader:
            given = batch[0] if isinstance(batch, list | tuple) else batch
            model(given if device is None else given.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        # A layer comes after each of its parents, whose `train` also sets it.
        for _, layer in model.named_modules(remove_duplicate=False):
            if layer.training != modes.get(layer, layer.training):
                layer.train(modes[layer])


class SWALR(LRScheduler):
    """Takes the rate to `swa_lr` in `anneal_epochs` epochs, along a half cosine or a line, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._require_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self._require_count("anneal_epochs", anneal_epochs, least=0)
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        before, now = self._remaining(self._step_count - 2), self._remaining(self._step_count - 1)
        kept = now / before if now else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in self.optimizer.param_groups]

    def _remaining(self, epochs: int) -> float:
        """The part of the way to `swa_lr` that is left after so many epochs."""
        if epochs >= self.anneal_epochs:
            return 0
        progress = max(epochs, 0) / max(self.anneal_epochs, 1)
        return 1 - progress if self._anneal_strategy == "linear" else (1 + math.cos(math.pi * progress)) / 2


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.optim.swa_utils")
