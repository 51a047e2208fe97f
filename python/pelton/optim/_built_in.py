"""What the built-in optimizers share: checked settings, float32 state for half-precision weights, and a whole step."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from pelton import _core
from pelton._array.dtypes import HALVES, cast, float32, float64, widened
from pelton._core import Device, DType, Tensor
from pelton._state.modes import enable_grad
from pelton._tracing import numbers, session
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.optim._limits import Limits
from pelton.optim._optimizer import Group, Optimizer

# The key of a half-precision parameter's float32 copy in its state.
MASTER = "master_weight"
# A step makes these entries of the state if a loaded one lacks them, since a setting may switch them on at any time.
_OPTIONAL = frozenset(("momentum_buffer", "max_exp_avg_sq", "grad_avg"))

Gradients: TypeAlias = list[tuple[Tensor, Tensor]]
# A group, its parameters that have a gradient, and its settings as a tensor.
Work: TypeAlias = tuple[Group, Gradients, Tensor]


class BuiltInOptimizer(Optimizer):
    # The settings that are numbers.
    _limits: ClassVar[dict[str, Limits]]

    def _check_settings(self, group: Group) -> None:
        if group.get("differentiable"):
            raise UnsupportedError(
                f"{self._name}: differentiable=True is a PyTorch feature that Pelton lacks; use pt.grad for such a step"
            )
        for key, limits in self._limits.items():
            if key in group and not limits.admit(group[key]):
                raise InvalidValueError(f"{self._name}: {key} must be {limits.words}, not {group[key]}")

    def _check_saved_settings(self, group: Group) -> None:
        for key in self._limits:
            if key not in group:
                raise self._from_another_kind(f"the state_dict has no {key!r}")

    def _from_another_kind(self, problem: str) -> InvalidValueError:
        return InvalidValueError(f"{self._name}: {problem}; was it saved from another kind of optimizer?")

    def _state_dtype(self, param: Tensor) -> DType:
        return float32 if param.dtype in HALVES else param.dtype


class FirstOrderOptimizer(BuiltInOptimizer):
    # The entries that a parameter's state can have: those that are tensors like it, and those that are one number.
    _moments: ClassVar[tuple[str, ...]]
    _scalars: ClassVar[tuple[str, ...]] = ("step",)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. `closure` is called first, and its result is returned.

        The step is whole or not at all: Ctrl-C takes effect before or after it, and if the computation of any gradient
        has failed, all weights and moments stay as they were.
        """
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        work = [(group, _gradients(group), self._settings_tensor(group)) for group in self.param_groups]

        def create_state() -> None:
            for group, gradients, _ in work:
                self._create_state(group, [param for param, _ in gradients])

        session.create_state(self, create_state)
        self._apply(work)
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold the moments of half-precision weights in half precision."""
        super().__setstate__(state)
        for entries in self.state.values():
            for key in self._moments if isinstance(entries, dict) else ():
                if isinstance(moment := entries.get(key), Tensor) and moment.dtype in HALVES:
                    entries[key] = _core.astype(moment, float32)
                    _core.mark_state(entries[key])

    def _apply(self, work: list[Work]) -> None:
        """Changes the weights and their state, whole or not at all."""
        raise NotImplementedError

    def _settings(self, group: Group) -> Iterable[float]:
        """The numbers that the update takes."""
        raise NotImplementedError

    def _settings_tensor(self, group: Group) -> Tensor:
        settings = [*self._settings(group)]
        return session.computed(lambda: map(numbers.present, settings), as_settings)

    def _state_keys(self, group: Group, param: Tensor) -> tuple[str, ...]:
        """The entries of a parameter's state that the update takes, in its order."""
        return *self._moments, *self._scalars

    def _moment_shape(self, key: str, param: Tensor) -> tuple[int, ...]:
        return param.shape

    def _scalar_home(self, param: Tensor) -> tuple[DType, Device]:
        return float32, param.device

    def _first_values(self, group: Group) -> dict[str, Any]:
        """The entries of the state that do not begin as zeros."""
        return {}

    def _create_state(self, group: Group, params: list[Tensor]) -> None:
        """Adds what these parameters lack.

        A step takes the weight itself wherever the master copy does not round to it, so zeros serve for that.
        """
        for param in params:
            keys, state, fresh = self._state_keys(group, param), self.state.get(param, {}), {}
            for key in (*keys, MASTER) if param.dtype in HALVES else keys:
                if state.get(key) is None:
                    fresh[key] = self._new_entry(key, param, numbers.present(self._first_values(group).get(key, 0)))
                    # If memory runs out, that must stop the step here, and not spoil this parameter's state for good.
                    if not _core.is_tracing():
                        _core.wait_for(fresh[key])
            if fresh:
                # One call adds it all, so that Ctrl-C cannot leave a part of it.
                self.state[param].update(fresh)

    def _new_entry(self, key: str, param: Tensor, value: Any) -> Tensor:
        if key in self._scalars:
            entry = _core.full((), float(value), *self._scalar_home(param))
        else:
            entry = _core.full(self._moment_shape(key, param), float(value), self._state_dtype(param), param.device)
        _core.mark_state(entry)
        return entry

    def _adopt_state(self, number: int, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        missing = [key for key in self._state_keys(group, param) if key not in state and key not in _OPTIONAL]
        if state and missing:
            raise self._from_another_kind(f"the state of parameter {number} has {[*state]}, but not {missing}")
        if param.dtype not in HALVES:
            state.pop(MASTER, None)
        for key in (*self._moments, MASTER):
            moment = state.get(key)
            if moment is not None and moment.shape != self._moment_shape(key, param):
                raise InvalidValueError(
                    f"{self._name}: parameter {number} has the shape {param.shape}, but its {key} in the state_dict "
                    f"has {moment.shape}; give the same parameters, in the same order, as when it was saved"
                )
        # PyTorch has also kept these as Python numbers, and in other dtypes.
        state.update({key: self._new_entry(key, param, state[key]) for key in self._scalars if key in state})


def defaults_among(variables: dict[str, Any]) -> dict[str, Any]:
    """The settings among the `locals()` of an `__init__`."""
    return {name: value for name, value in variables.items() if name not in ("self", "params") and name[0] != "_"}


def as_settings(settings: Iterable[float]) -> Tensor:
    return _core.from_numpy(np.array([*map(float, settings)]), float64, False)


def exact_weight(param: Tensor, master: Tensor | None) -> Tensor:
    """The master copy where it still rounds to the weight, and the weight where something else has changed that."""
    return widened(param) if master is None else _core.where(cast(master, param.dtype) != param, param, master)


def _gradients(group: Group) -> Gradients:
    return [(param, grad) for param in group["params"] if (grad := param.grad) is not None]
