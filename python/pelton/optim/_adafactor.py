# mypy: disable-error-code="no-any-return"
"""Adafactor (Shazeer and Stern, 2018), in PyTorch's form."""

from typing import ClassVar

from pelton._array.dtypes import finfo
from pelton._array.elementwise import maximum, sqrt
from pelton._array.reductions import mean
from pelton._core import Tensor
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import NOT_NEGATIVE, Limits
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values, with_decay
from pelton.optim._scalar import larger, smaller


class Adafactor(RuleOptimizer):
    """Keeps the mean squares of a matrix's gradient only by row and by column, and steps in proportion to the weight.

    `lr` is the largest relative step, and `d` clips the root mean square of the update. `eps` has the floors of the
    gradient's size, by default the precision of its dtype, and of the weight's.
    """

    _limits: ClassVar = {
        "lr": NOT_NEGATIVE,
        "beta2_decay": Limits(lambda x: x <= 0, "0 or less"),
        "eps": Limits(lambda a, b: (a is None or a >= 0) and b >= 0, "two numbers of 0 or more, or None and one"),
        "d": Limits(lambda x: x >= 1, "1 or more"),
        "weight_decay": NOT_NEGATIVE,
    }
    _moments = ("row_var", "col_var", "variance")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _state_keys(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("step", "row_var", "col_var") if param.ndim > 1 else ("step", "variance")

    def _moment_shape(self, key: str, param: Tensor) -> tuple[int, ...]:
        if key == "row_var":
            return *param.shape[:-1], 1
        return (*param.shape[:-2], 1, *param.shape[-1:]) if key == "col_var" else param.shape

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        floor = finfo(weight).eps if given.eps[0] is None else given.eps[0].like(weight)
        fraction, squares = (state.step**given.beta2_decay).like(grad), grad * grad
        if weight.ndim > 1:
            state.row_var = state.row_var.lerp(mean(squares, -1, keepdims=True), fraction)
            state.col_var = state.col_var.lerp(mean(squares, -2, keepdims=True), fraction)
            variance = state.row_var / maximum(mean(state.row_var, -2, keepdims=True), floor) * state.col_var
        else:
            variance = state.variance = state.variance.lerp(squares, fraction)
        update = grad / sqrt(maximum(variance, floor * floor))
        rate = larger(_root_mean_square(weight), given.eps[1]) * smaller(given.lr, state.step**-0.5)
        weight, _ = with_decay(weight, grad, given, is_decoupled=True)
        return weight - update * (rate / maximum(_root_mean_square(update) / given.d, 1))


def _root_mean_square(x: Tensor) -> Tensor:
    return sqrt(mean(x * x))
