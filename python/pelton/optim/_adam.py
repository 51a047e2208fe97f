"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from collections.abc import Iterable
from typing import Any

from pelton import _core
from pelton._array.dtypes import float32
from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.optim._fused import FusedOptimizer, Gradients, Update
from pelton.optim._optimizer import Group, Params


class Adam(FusedOptimizer):
    """Steps along a running mean of the gradient, divided by the root of a running mean of its square.

    `foreach`, `fused` and `capturable` are hints that always hold: each update is one kernel, and never waits.
    """

    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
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
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _settings(self, group: Group) -> Iterable[float]:
        beta1, beta2 = group["betas"]
        return group["lr"], beta1, beta2, group["eps"], group["weight_decay"]

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return *self._moments[: 3 if group["amsgrad"] else 2], "step"

    def _updates(self, group: Group, gradients: Gradients, settings: Tensor) -> list[Update]:
        return [("adamw" if group["decoupled_weight_decay"] else "adam", settings, self._operands(group, gradients))]

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        betas = group["betas"]
        if not isinstance(betas, Iterable) or [0 <= float(beta) < 1 for beta in betas] != [True, True]:
            raise InvalidValueError(f"{self._name}: betas must be two numbers, each from 0 to below 1, not {betas}")

    def _adopt_state(self, number: int, param: Tensor, state: dict[str, Any]) -> None:
        if not state:
            return
        if not {"step", "exp_avg", "exp_avg_sq"} <= state.keys():
            raise InvalidValueError(
                f"{self._name}: the state of parameter {number} has {[*state]}, not step, exp_avg and exp_avg_sq; "
                "was it saved from another kind of optimizer?"
            )
        super()._adopt_state(number, param, state)
        # PyTorch has also kept the count as a Python number and as a float64.
        state["step"] = _core.full((), float(state["step"]), float32, param.device)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, instead of being added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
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
