"""Stochastic gradient descent."""

from collections.abc import Iterable, Mapping
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.optim._fused import FusedOptimizer, Updates, as_settings
from pelton.optim._optimizer import Group, Params, zeros_like


class SGD(FusedOptimizer):
    """Steps along the gradient or, with `momentum`, along a velocity that begins as the first gradient.

    `foreach` and `fused` are hints that always hold: each update is one kernel.
    """

    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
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
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)
        # A velocity's first step is not dampened. Whether a step succeeded is not known at the call, so a tensor
        # remembers it: factors for the settings, which hide the dampening until a step has gone through.
        self._setting_factors: dict[Tensor, Tensor] = {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._setting_factors.clear()

    def _settings(self, group: Group) -> Iterable[float]:
        return group["lr"], group["momentum"], group["dampening"], group["weight_decay"]

    def _create_state(self, group: Group, updates: Updates) -> None:
        dampened = group["dampening"] != 0
        for param, _ in updates if group["momentum"] != 0 else ():
            if self.state[param].get("momentum_buffer") is None:
                if dampened:
                    self._setting_factors[param] = as_settings((1, 1, 0, 1))
                self.state[param]["momentum_buffer"] = zeros_like(param)

    def _update(self, group: Group, updates: Updates, settings: Tensor) -> None:
        if group["momentum"] == 0:
            for param, grad in updates:
                _core.sgd((param,), grad, settings, False)
            return
        nesterov, dampened = bool(group["nesterov"]), group["dampening"] != 0
        ones = _core.after(as_settings((1, 1, 1, 1)), [settings]) if dampened else None
        for param, grad in updates:
            velocity = self.state[param]["momentum_buffer"]
            if ones is None or (factors := self._setting_factors.get(param)) is None:
                _core.sgd((param, velocity), grad, settings, nesterov)
            else:
                _core.sgd((param, velocity), grad, settings * factors, nesterov)
                _core.mark_state(factors)
                factors.copy_(ones)
