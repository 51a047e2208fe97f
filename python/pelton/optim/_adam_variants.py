# mypy: disable-error-code="no-any-return"
"""Relatives of Adam: Adamax, NAdam and RAdam."""

from typing import Any, ClassVar

from pelton import _core
from pelton._array.elementwise import maximum, sqrt
from pelton._core import Tensor
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import ADAM, NOT_NEGATIVE
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values, lerp, mean_square, with_decay


class Adamax(RuleOptimizer):
    """Adam that divides by a decaying maximum of the gradient's size (Kingma and Ba, 2015)."""

    _limits = ADAM
    _moments = ("exp_avg", "exp_inf")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        beta1, beta2 = given.betas
        weight, grad = with_decay(weight, grad, given)
        state.exp_avg = lerp(state.exp_avg, grad, 1 - beta1)
        state.exp_inf = maximum(state.exp_inf * beta2, abs(grad) + given.eps)
        return weight - state.exp_avg * (given.lr / (1 - beta1**state.step)) / state.exp_inf


class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum, which rises at a pace that `momentum_decay` sets (Dozat, 2016)."""

    _limits: ClassVar = ADAM | {"momentum_decay": NOT_NEGATIVE}
    _moments = ("exp_avg", "exp_avg_sq")
    _scalars = ("step", "mu_product")
    _options = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _first_values(self, group: Group) -> dict[str, Any]:
        return {"mu_product": 1}

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        beta1, beta2 = given.betas
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * given.momentum_decay)) for t in (state.step, state.step + 1))
        state.mu_product *= mu
        correction = (1 - beta2**state.step) ** 0.5
        weight, grad = _advance_moments(weight, grad, state, given)
        present = grad * (given.lr * correction * (1 - mu) / (1 - state.mu_product))
        ahead = state.exp_avg * (given.lr * correction * next_mu / (1 - state.mu_product * next_mu))
        return weight - (present + ahead) / (sqrt(state.exp_avg_sq) + given.eps * correction)


class RAdam(RuleOptimizer):
    """Adam that warms up by itself: it is SGD with momentum until the variance can be trusted (Liu et al., 2020)."""

    _limits = ADAM
    _moments = ("exp_avg", "exp_avg_sq")
    _options = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        beta1, beta2 = given.betas
        # How many gradients the mean of the squares rests on, in effect: in the end, and now.
        most, correction = 2 / (1 - beta2) - 1, 1 - beta2**state.step
        count = most - 2 * state.step * beta2**state.step / correction
        rectifier = (correction * (count - 4) * (count - 2) * most / ((most - 4) * (most - 2) * count)) ** 0.5
        weight, grad = _advance_moments(weight, grad, state, given)
        scale = _core.where((count - 5).like(weight) > 0, rectifier / (sqrt(state.exp_avg_sq) + given.eps), 1)
        return weight - state.exp_avg * (given.lr / (1 - beta1**state.step)) * scale


def _advance_moments(weight: Tensor, grad: Tensor, state: Values, given: Values) -> tuple[Tensor, Tensor]:
    """Gives the weight and the gradient after the decay."""
    weight, grad = with_decay(weight, grad, given, given.decoupled_weight_decay)
    state.exp_avg = lerp(state.exp_avg, grad, 1 - given.betas[0])
    state.exp_avg_sq = mean_square(state.exp_avg_sq, grad, given.betas[1])
    return weight, grad
