"""Stochastic gradient descent."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.optim._built_in import Gradients, as_settings, defaults_among
from pelton.optim._fused import FusedOptimizer, Operands, Update
from pelton.optim._limits import NOT_NEGATIVE
from pelton.optim._optimizer import Group, Params


class SGD(FusedOptimizer):
    """Steps along the gradient or, with `momentum`, along a velocity that begins as the first gradient.

    `foreach` and `fused` are hints that always hold: each update is one kernel.
    """

    _limits: ClassVar = dict.fromkeys(("lr", "momentum", "weight_decay"), NOT_NEGATIVE)
    _moments = ("momentum_buffer",)
    _scalars = ()

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise InvalidValueError(
                f"SGD: Nesterov momentum requires a momentum and zero dampening, not {momentum=} and {dampening=}"
            )
        super().__init__(params, defaults_among(locals()))
        # A velocity's first step is not dampened. Whether a step succeeded is not known at the call, so a tensor
        # remembers it: factors for the settings, which hide the dampening until a step has gone through.
        self._setting_factors: dict[Tensor, Tensor] = {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._setting_factors.clear()

    def _settings(self, group: Group) -> Iterable[float]:
        return group["lr"], group["momentum"], group["dampening"], group["weight_decay"]

    def _state_keys(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return self._moments if group["momentum"] != 0 else ()

    def _create_state(self, group: Group, params: list[Tensor]) -> None:
        for param in params if group["momentum"] != 0 and group["dampening"] != 0 else ():
            if self.state.get(param, {}).get("momentum_buffer") is None:
                self._setting_factors[param] = as_settings((1, 1, 0, 1))
        super()._create_state(group, params)

    def _updates(self, group: Group, gradients: Gradients, settings: Tensor) -> list[Update]:
        kernel, operands = "nesterov" if group["nesterov"] else "sgd", self._operands(group, gradients)
        if not self._setting_factors or group["dampening"] == 0:
            return [(kernel, settings, operands)]
        factors = [self._setting_factors.get(param) for param, _ in gradients]
        updates: list[Update] = [
            (kernel, settings if own is None else settings * own, [each])
            for own, each in zip(factors, operands, strict=True)
        ]
        # Subtracting `factors - 1` makes them ones. As a part of the step, that happens only if the rest does.
        resets: list[Operands] = [(own, None, (), own - 1) for own in factors if own is not None]
        return [*updates, ("sgd", as_settings((1, 0, 0, 0)), resets)]
