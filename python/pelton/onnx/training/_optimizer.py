"""Updating a module's parameters, and scheduling the rate of that."""

import math
import numbers
import warnings

import numpy as np

from pelton._io import files
from pelton.errors import DTypeError
from pelton.onnx import _values
from pelton.onnx.training._checkpoint import Group
from pelton.onnx.training._errors import RefusedError
from pelton.onnx.training._module import Module
from pelton.onnx.training._state import as_float32
from pelton.onnx.training._update import Update

_GROUP = "group0"


class Optimizer:
    """AdamW or SGD, as its file says. It goes on from any state that the module's checkpoint has for it.

    The learning rate starts at 0.001, after loading a checkpoint too.
    """

    def __init__(self, optimizer_uri: files.Path, module: Module) -> None:
        if not isinstance(module, Module):
            raise DTypeError(f"Optimizer: the module must be an api.Module, not {type(module).__name__}")
        self._update = Update.read(files.as_path(optimizer_uri, "Optimizer"))
        self._checkpoint, blanks = module._checkpoint, module._chosen(trainable_only=True)
        self._group = group = self._checkpoint.groups.get(_GROUP) or Group()
        moments = group.moments or {
            name: {key: _values.from_array(blank, key, False) for key in self._update.moments}
            for name, blank in blanks.items()
        }
        for name, blank in blanks.items():
            for key in self._update.moments:
                moment = moments.get(name, {}).get(key)
                if moment is None or _values.describe(moment) != (blank.dtype.name, blank.shape):
                    raise RefusedError(
                        f"Optimizer: the checkpoint has no {key} that suits the parameter {name!r}; if it is another "
                        "optimizer's, save it with include_optimizer_state=False and load that"
                    )
        group.moments, self._checkpoint.groups[_GROUP] = moments, group

    def step(self) -> None:
        """Updates the parameters from their gradients, and leaves those: `Module.lazy_reset_grad` drops them."""
        self._checkpoint.check_complete("Optimizer.step")
        group, update, entries = self._group, self._update, self._checkpoint.parameters
        grads = {name: entry.grad for name, entry in entries.items() if entry.grad is not None}
        with np.errstate(all="ignore"):
            update.clip(list(grads.values()))
        for name, grad in grads.items():
            data, moments = entries[name].data, [group.moments[name][key] for key in update.moments]
            weight, gradient = (_values.from_array(array, name, True) for array in (data, grad))
            _values.read_into(update.applied(weight, gradient, moments, group.rate, group.step), data)
        group.step += 1

    def set_learning_rate(self, learning_rate: float) -> None:
        """It is kept as a float32."""
        self._group.rate = _as_rate(learning_rate, "set_learning_rate")

    def get_learning_rate(self) -> float:
        """The rate that the next step will use."""
        return self._group.rate


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` in `warmup_step_count` steps, and falls to 0 at `total_step_count`.

    That is what ONNX Runtime documents, though its 1.19.2 acts as if the two counts were swapped. The steps are the
    optimizer's, so a schedule goes on where a checkpoint with the optimizer's state left off.
    """

    def __init__(self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"LinearLRScheduler: needs an api.Optimizer, not {type(optimizer).__name__}")
        for count in (warmup_step_count, total_step_count):
            if not isinstance(count, numbers.Integral) or count < 0:
                raise RefusedError(f"LinearLRScheduler: a count of steps is a whole number from 0 up, not {count!r}")
        if warmup_step_count > total_step_count:
            warnings.warn(
                f"LinearLRScheduler: the warm-up of {warmup_step_count} steps is longer than all {total_step_count}. "
                "If they were swapped to suit ONNX Runtime 1.19.2, swap them back: Pelton takes them as documented.",
                UserWarning,
                stacklevel=2,
            )
        self._group, self._warmup, self._total = optimizer._group, int(warmup_step_count), int(total_step_count)
        self._group.initial_rate = _as_rate(initial_lr, "LinearLRScheduler")
        self.step()

    def step(self) -> None:
        """Sets the rate for the count of steps that the optimizer has taken. Call it after `optimizer.step()`."""
        if (taken := self._group.step) < self._warmup:
            share = taken / self._warmup
        else:
            share = max(self._total - taken, 0) / max(self._total - self._warmup, 1)
        self._group.rate = as_float32(self._group.initial_rate * share)


def _as_rate(rate: float, operation: str) -> float:
    if not hasattr(rate, "__float__"):
        raise DTypeError(f"{operation}: the learning rate must be a number, not {type(rate).__name__}")
    if not math.isfinite(rounded := as_float32(float(rate))):
        raise RefusedError(f"{operation}: the learning rate must be finite, not {rate}")
    return rounded
