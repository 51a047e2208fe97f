"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from collections.abc import Iterable
from typing import Any

from pelton._core import Tensor
from pelton.optim._built_in import Gradients, defaults_among
from pelton.optim._fused import FusedOptimizer, Update
from pelton.optim._limits import ADAM
from pelton.optim._optimizer import Group, Params


class Adam(FusedOptimizer):
    """Steps along a running mean of the gradient, divided by the root of a running mean of its square.

    `foreach`, `fused` and `capturable` are hints that always hold: each update is one kernel, and never waits.
    """

    _limits = ADAM
    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _settings(self, group: Group) -> Iterable[float]:
        beta1, beta2 = group["betas"]
        return group["lr"], beta1, beta2, group["eps"], group["weight_decay"]

    def _state_keys(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return *self._moments[: 3 if group["amsgrad"] else 2], "step"

    def _updates(self, group: Group, gradients: Gradients, settings: Tensor) -> list[Update]:
        return [("adamw" if group["decoupled_weight_decay"] else "adam", settings, self._operands(group, gradients))]


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, instead of being added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # It stays an AdamW when it loads the state of an Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
