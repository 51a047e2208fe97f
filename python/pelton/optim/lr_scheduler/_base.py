"""What all schedules share. Attributes have PyTorch's names, since they are the keys of `state_dict`."""

import inspect
from collections.abc import Mapping, Sequence
from copy import deepcopy
from numbers import Integral
from typing import Any, ClassVar, TypeVar

from pelton import _core
from pelton._utils.pytree import map_leaves
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError
from pelton.optim._optimizer import Optimizer

_Value = TypeVar("_Value")


class LRScheduler:
    """The base of all schedules. A subclass defines `get_lr`, and calls `__init__` last, which sets the first rates.

    An epoch is whatever lies between two calls of `step`. To resume, make the optimizer and the schedule as at
    first, and then load the `state_dict` of each.
    """

    # Attributes that hold the user's functions, alone or in a list. Code is not saved; a callable object's fields are.
    _function_attributes: ClassVar[tuple[str, ...]] = ()
    _is_initial = False
    # Schedules that are written for PyTorch look at this in `get_lr`, and warn if it is false.
    _get_lr_called_within_step = True
    _step_count: int
    _last_lr: list[float]

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            self._require("initial_lr" in group, f"to resume at {last_epoch=}, load the optimizer's state_dict first")
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._begin()

    def get_lr(self) -> list[float]:
        """Computes the rate of each group for epoch `last_epoch`. Only `step` should call it: see `get_last_lr`."""
        raise UnsupportedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rate that the last step gave each group."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Sets the rates of the next epoch, or of the given one."""
        self._refuse_trace()
        self._step_count += 1
        if epoch is None:
            self.last_epoch += 1
            self._set_rates(self.get_lr())
        else:
            self._require_count("epoch", epoch, least=0)
            self._jump_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all attributes but the optimizer."""
        state = {key: value for key, value in vars(self).items() if key != "optimizer"}
        for key in self._function_attributes:
            state[key] = map_leaves(_fields, state[key])
        return self._copied(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a copy of what `state_dict` gave. The present rates are part of the optimizer's state, not of this."""
        is_schedule = "_last_lr" in state_dict or "last_epoch" in state_dict
        self._require(is_schedule, f"this is not the state_dict of a schedule: {[*state_dict][:8]}")
        state = self._copied(dict(state_dict))
        for key in self._function_attributes:
            for function, fields in zip(_as_list(getattr(self, key)), _as_list(state.pop(key, None)), strict=False):
                if fields is not None:
                    vars(function).update(fields)
        vars(self).update(state)

    def _copied(self, state: dict[str, Any]) -> dict[str, Any]:
        """A subclass may hold another schedule, which must go on with the same optimizer."""
        return deepcopy(state, {id(self.optimizer): self.optimizer})

    def _begin(self) -> None:
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def _rewind(self) -> None:
        """Undoes the step that `_begin` counted."""
        self.last_epoch -= 1

    def _jump_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        """The rates of `last_epoch`, whatever the present ones are."""
        return self.get_lr()

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        groups = self.optimizer.param_groups
        if len(rates) != len(groups):
            raise self._error(f"has rates for {len(rates)} parameter groups, not {len(groups)}; add all groups first")
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = list(rates)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"{type(self).__name__}: needs a pelton.optim.Optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer

    def _per_group(self, name: str, value: _Value | Sequence[_Value]) -> list[_Value]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, Sequence) else [value] * count
        self._require(len(values) == count, f"{name} has {len(values)} values for {count} parameter groups")
        return values

    def _error(self, problem: str) -> InvalidValueError:
        return InvalidValueError(f"{type(self).__name__}: {problem}")

    def _refuse_trace(self) -> None:
        if _core.is_tracing():
            raise ExecutionError(
                f"{type(self).__name__}: call step() outside the compiled function, which then sees the new rates"
            )

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise self._error(problem)

    def _require_count(self, name: str, value: object, least: int = 1) -> None:
        valid = isinstance(value, Integral) and int(value) >= least
        self._require(valid, f"{name} must be an integer of {least} or more, not {value!r}")

    def _require_choice(self, name: str, value: str, *choices: str) -> None:
        self._require(value in choices, f"{name} must be one of {choices}, not {value!r}")


def _fields(function: object) -> dict[str, Any] | None:
    return None if inspect.isroutine(function) else getattr(function, "__dict__", None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
