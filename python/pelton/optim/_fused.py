"""The step that the built-in optimizers share: one kernel for each parameter, and all or nothing."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any, ClassVar, TypeAlias

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit import numbers, session
from pelton._modes import enable_grad
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.optim._optimizer import Group, Optimizer

FLOAT64 = _core.DTYPES["float64"]

Updates: TypeAlias = list[tuple[Tensor, Tensor]]


class FusedOptimizer(Optimizer):
    # The entries of a parameter's state that have its shape.
    _moments: ClassVar[tuple[str, ...]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. `closure` is called first, and its result is returned.

        If the computation of any gradient has failed, all weights and moments stay as they were.
        """
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        work = [(group, _updates(group), self._settings_tensor(group)) for group in self.param_groups]
        grads = [grad for _, updates, _ in work for _, grad in updates]

        def create_state() -> None:
            for group, updates, _ in work:
                self._create_state(group, updates)

        session.create_state(self, create_state)
        for group, updates, settings in work:
            for device, part in groupby(updates, lambda update: update[0].device):
                self._update(group, [*part], _core.after(_core.to_device(settings, device), grads))
        return loss

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for group in state_dict.get("param_groups", ()):
            try:
                self._settings(group)
            except KeyError as key:
                raise InvalidValueError(
                    f"{self._name}: the state_dict has no {key}; was it saved from another kind of optimizer?"
                ) from None
        super().load_state_dict(state_dict)

    def _settings(self, group: Group) -> Iterable[float]:
        """The numbers that the kernel takes."""
        raise NotImplementedError

    def _settings_tensor(self, group: Group) -> Tensor:
        settings = [*self._settings(group)]
        return session.computed(lambda: map(numbers.present, settings), as_settings)

    def _create_state(self, group: Group, updates: Updates) -> None:
        """Adds what these parameters lack."""
        raise NotImplementedError

    def _update(self, group: Group, updates: Updates, settings: Tensor) -> None:
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        if group["differentiable"]:
            raise UnsupportedError(
                f"{self._name}: a step is not recorded on the tape; for a differentiable one, use pt.grad"
            )
        for key in ("lr", "eps", "momentum", "weight_decay"):
            if key in self.defaults and not float(group[key]) >= 0:
                raise InvalidValueError(f"{self._name}: {key} must be 0 or more, not {group[key]}")

    def _adopt_state(self, number: int, param: Tensor, state: dict[str, Any]) -> None:
        for key in self._moments:
            moment = state.get(key)
            if moment is not None and moment.shape != param.shape:
                raise InvalidValueError(
                    f"{self._name}: parameter {number} has the shape {param.shape}, but its {key} in the state_dict "
                    f"has {moment.shape}; give the same parameters, in the same order, as when it was saved"
                )


def as_settings(settings: Iterable[float]) -> Tensor:
    return _core.from_numpy(np.array([*map(float, settings)]), FLOAT64, False)


def _updates(group: Group) -> Updates:
    updates = [(param, grad) for param in group["params"] if (grad := param.grad) is not None]
    return [(param, -grad) for param, grad in updates] if group["maximize"] else updates
