"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

from typing import Any, ClassVar

from pelton._core import Tensor, where
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import NOT_NEGATIVE, Limits
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values
from pelton.optim._scalar import larger, smaller


class Rprop(RuleOptimizer):
    """Follows the gradient's sign. Each element's step grows while the sign stays, and shrinks when it flips."""

    _limits: ClassVar = {
        "lr": NOT_NEGATIVE,
        "etas": Limits(lambda down, up: 0 < down < 1 < up, "a factor between 0 and 1, and one above 1"),
        "step_sizes": Limits(lambda least, most: 0 <= least <= most, "two ascending numbers of 0 or more"),
    }
    _moments = ("prev", "step_size")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _first_values(self, group: Group) -> dict[str, Any]:
        return {"step_size": group["lr"]}

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        (down, up), (least, most) = given.etas, given.step_sizes
        agreement, size = grad * state.prev, state.step_size
        size = where(agreement > 0, size * up, where(agreement < 0, size * down, size))
        size = state.step_size = smaller(larger(size, least), most)
        grad = state.prev = where(agreement < 0, 0, grad)
        return where(grad > 0, weight - size, where(grad < 0, weight + size, weight))
