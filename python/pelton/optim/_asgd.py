# mypy: disable-error-code="no-any-return"
"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

from typing import Any, ClassVar

from pelton._core import Tensor
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import ANY_NUMBER, NOT_NEGATIVE
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values, lerp, with_decay
from pelton.optim._scalar import larger


class ASGD(RuleOptimizer):
    """SGD at a falling rate. `ax` in its state is the mean of the weights since step `t0`."""

    _limits: ClassVar = dict.fromkeys(("lr", "lambd", "alpha", "weight_decay"), NOT_NEGATIVE) | {"t0": ANY_NUMBER}
    _moments = ("ax",)
    _scalars = ("step", "eta", "mu")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _first_values(self, group: Group) -> dict[str, Any]:
        return {"eta": group["lr"], "mu": 1}

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        weight, grad = with_decay(weight, grad, given)
        weight = weight * (1 - given.lambd * state.eta) - grad * state.eta
        state.ax = lerp(state.ax, weight, state.mu)
        state.eta = given.lr / (1 + given.lambd * given.lr * state.step) ** given.alpha
        state.mu = 1 / larger(state.step - given.t0, 1)
        return weight
