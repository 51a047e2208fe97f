"""The step that the built-in optimizers share: one kernel for each parameter, and all or nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from pelton import _core
from pelton._array.dtypes import HALVES, float32, float64
from pelton._core import DType, Tensor
from pelton._state.modes import enable_grad
from pelton._tracing import numbers, session
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.optim._optimizer import Group, Optimizer

# The key of a half-precision parameter's float32 copy in its state.
MASTER = "master_weight"

# A parameter, its master copy or None, the rest of its state, and its gradient.
Operands: TypeAlias = tuple[Tensor, Tensor | None, Sequence[Tensor], Tensor]
# The name of a kernel, its settings, and what it updates.
Update: TypeAlias = tuple[str, Tensor, list[Operands]]
Gradients: TypeAlias = list[tuple[Tensor, Tensor]]


class FusedOptimizer(Optimizer):
    # The entries of a parameter's state that have its shape.
    _moments: ClassVar[tuple[str, ...]]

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
        _core.optimizer_step([update for each in work for update in self._updates(*each)])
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold the moments of half-precision weights in half precision."""
        super().__setstate__(state)
        for entries in self.state.values():
            for key in self._moments if isinstance(entries, dict) else ():
                if isinstance(moment := entries.get(key), Tensor) and moment.dtype in HALVES:
                    entries[key] = _core.astype(moment, float32)
                    _core.mark_state(entries[key])

    def _settings(self, group: Group) -> Iterable[float]:
        """The numbers that the kernel takes."""
        raise NotImplementedError

    def _settings_tensor(self, group: Group) -> Tensor:
        settings = [*self._settings(group)]
        return session.computed(lambda: map(numbers.present, settings), as_settings)

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        """The entries of a parameter's state that the kernel takes, in its order."""
        raise NotImplementedError

    def _updates(self, group: Group, gradients: Gradients, settings: Tensor) -> list[Update]:
        raise NotImplementedError

    def _state_dtype(self, param: Tensor) -> DType:
        return float32 if param.dtype in HALVES else param.dtype

    def _create_state(self, group: Group, params: list[Tensor]) -> None:
        """Adds what these parameters lack, as zeros.

        A step takes the weight itself wherever the master copy does not round to it, so zeros serve for that too.
        """
        keys = self._state_keys(group)
        for param in params:
            state, fresh = self.state.get(param, {}), {}
            for key in (*keys, MASTER) if param.dtype in HALVES else keys:
                if state.get(key) is None:
                    shape, dtype = ((), float32) if key == "step" else (param.shape, self._state_dtype(param))
                    fresh[key] = _core.full(shape, 0, dtype, param.device)
                    _core.mark_state(fresh[key])
                    # If memory runs out, that must stop the step here, and not spoil this parameter's state for good.
                    if not _core.is_tracing():
                        _core.wait_for(fresh[key])
            if fresh:
                # One call adds it all, so that Ctrl-C cannot leave a part of it.
                self.state[param].update(fresh)

    def _operands(self, group: Group, gradients: Gradients) -> list[Operands]:
        keys, operands = self._state_keys(group), list[Operands]()
        for param, grad in gradients:
            state = self.state.get(param, {})
            operands.append((param, state[MASTER] if param.dtype in HALVES else None, [state[k] for k in keys], grad))
        return operands

    def _check_settings(self, group: Group) -> None:
        if group["differentiable"]:
            raise UnsupportedError(
                f"{self._name}: a step is not recorded on the tape; for a differentiable one, use pt.grad"
            )
        for key in ("lr", "eps", "momentum", "weight_decay"):
            if key in self.defaults and not float(group[key]) >= 0:
                raise InvalidValueError(f"{self._name}: {key} must be 0 or more, not {group[key]}")

    def _adopt_state(self, number: int, param: Tensor, state: dict[str, Any]) -> None:
        if param.dtype not in HALVES:
            state.pop(MASTER, None)
        for key in (*self._moments, MASTER):
            moment = state.get(key)
            if moment is not None and moment.shape != param.shape:
                raise InvalidValueError(
                    f"{self._name}: parameter {number} has the shape {param.shape}, but its {key} in the state_dict "
                    f"has {moment.shape}; give the same parameters, in the same order, as when it was saved"
                )


def as_settings(settings: Iterable[float]) -> Tensor:
    return _core.from_numpy(np.array([*map(float, settings)]), float64, False)


def _gradients(group: Group) -> Gradients:
    pairs = [(param, grad) for param in group["params"] if (grad := param.grad) is not None]
    return [(param, -grad) for param, grad in pairs] if group["maximize"] else pairs
