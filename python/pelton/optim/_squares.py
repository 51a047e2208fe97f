# mypy: disable-error-code="no-any-return"
"""Optimizers that divide the gradient by the root of its past squares: Adagrad, RMSprop and Adadelta."""

from typing import Any, ClassVar

from pelton._array.elementwise import sqrt
from pelton._core import Tensor
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import FRACTION, NOT_NEGATIVE
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values, lerp, mean_square, with_decay


class Adagrad(RuleOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far (Duchi, Hazan and Singer, 2011)."""

    _limits: ClassVar = dict.fromkeys(
        ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"), NOT_NEGATIVE
    )
    _moments = ("sum",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_among(locals()))
        # As in PyTorch, its state is there before the first step.
        for group in self.param_groups:
            self._create_state(group, group["params"])

    def _first_values(self, group: Group) -> dict[str, Any]:
        return {"sum": self.defaults["initial_accumulator_value"]}

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        weight, grad = with_decay(weight, grad, given)
        state.sum = state.sum + grad * grad
        rate = given.lr / (1 + (state.step - 1) * given.lr_decay)
        return weight - grad * rate / (sqrt(state.sum) + given.eps)


class RMSprop(RuleOptimizer):
    """Divides the gradient by the root of a running mean of its square or, if `centered`, of its variance."""

    _limits: ClassVar = dict.fromkeys(("lr", "eps", "weight_decay", "momentum"), NOT_NEGATIVE) | {"alpha": FRACTION}
    _moments = ("square_avg", "momentum_buffer", "grad_avg")
    _options = ("centered",)
    _switches = ("weight_decay", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _state_keys(self, group: Group, param: Tensor) -> tuple[str, ...]:
        velocity = ("momentum_buffer",) if group["momentum"] != 0 else ()
        return "step", "square_avg", *velocity, *(("grad_avg",) if group["centered"] else ())

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        weight, grad = with_decay(weight, grad, given)
        spread = state.square_avg = mean_square(state.square_avg, grad, given.alpha)
        if given.centered:
            state.grad_avg = lerp(state.grad_avg, grad, 1 - given.alpha)
            spread = spread - state.grad_avg * state.grad_avg
        direction = grad / (sqrt(spread) + given.eps)
        if given.momentum is not None:
            direction = state.momentum_buffer = state.momentum_buffer * given.momentum + direction
        return weight - direction * given.lr


class Adadelta(RuleOptimizer):
    """Scales the gradient by the ratio of the sizes of recent updates and of recent gradients (Zeiler, 2012)."""

    _limits: ClassVar = dict.fromkeys(("lr", "eps", "weight_decay"), NOT_NEGATIVE) | {"rho": FRACTION}
    _moments = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        weight, grad = with_decay(weight, grad, given)
        state.square_avg = mean_square(state.square_avg, grad, given.rho)
        delta = sqrt((state.acc_delta + given.eps) / (state.square_avg + given.eps)) * grad
        state.acc_delta = mean_square(state.acc_delta, delta, given.rho)
        return weight - delta * given.lr
