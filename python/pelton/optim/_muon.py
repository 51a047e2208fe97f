# mypy: disable-error-code="no-any-return"
"""Muon (Jordan et al., 2024)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from pelton._array import reductions
from pelton._array.dtypes import bfloat16, cast, float32
from pelton._array.elementwise import sqrt
from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.optim._built_in import defaults_among
from pelton.optim._limits import NOT_NEGATIVE, Limits
from pelton.optim._optimizer import Group, Params
from pelton.optim._rule import RuleOptimizer, Values, with_decay
from pelton.optim._scalar import larger

# By `adjust_lr_fn`, the factor of the rate for a matrix of so many rows and columns.
_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class Muon(RuleOptimizer):
    """Momentum whose update is made nearly orthogonal, by `ns_steps` Newton-Schulz iterations in bfloat16.

    It takes only matrices, and is meant for hidden layers: give the other parameters to `AdamW`. `adjust_lr_fn` scales
    the rate by the matrix's shape: "original" (the default), "match_rms_adamw" or "spectral_unclamped".
    """

    _limits: ClassVar = dict.fromkeys(("lr", "weight_decay", "momentum", "eps"), NOT_NEGATIVE) | {
        "ns_coefficients": Limits(lambda a, b, c: not math.isnan(a + b + c), "three numbers"),
        "ns_steps": Limits(lambda count: count in range(100), "an integer from 0 to 99"),
    }
    _moments = ("momentum_buffer",)
    _scalars = ()
    _options = ("nesterov", "adjust_lr_fn")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, defaults_among(locals()))

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if (adjustment := group["adjust_lr_fn"]) not in (None, *_ADJUSTMENTS):
            raise InvalidValueError(f"{self._name}: adjust_lr_fn must be one of {[*_ADJUSTMENTS]}, not {adjustment!r}")
        for param in group["params"]:
            if param.ndim != 2:
                raise InvalidValueError(
                    f"{self._name}: only supports 2D parameters, not one of shape {param.shape}; give that to AdamW"
                )

    def _choices(self, group: Group) -> dict[str, Any]:
        return super()._choices(group) | {"iterations": int(group["ns_steps"]), "maximize": False}

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        if 0 in weight.shape:
            return weight
        update = state.momentum_buffer = state.momentum_buffer.lerp(grad, (1 - given.momentum).like(grad))
        if given.nesterov:
            update = grad.lerp(update, given.momentum.like(grad))
        rows, columns = weight.shape
        update = _orthogonalized(update.T, given).T if rows > columns else _orthogonalized(update, given)
        weight, _ = with_decay(weight, grad, given, is_decoupled=True)
        rate = given.lr * _ADJUSTMENTS[given.adjust_lr_fn or "original"](rows, columns)
        return weight - cast(update, weight.dtype) * rate


def _orthogonalized(wide: Tensor, given: Values) -> Tensor:
    """Takes each singular value near to 1.

    The iteration magnifies rounding errors, so it rounds just where PyTorch does: once for each product with its sum.
    """
    a, b, c = given.ns_coefficients
    x = _rounded(wide)
    x = _rounded(x / _rounded(larger(sqrt(reductions.sum(x * x)), given.eps)))
    for _ in range(given.iterations):
        gram = _rounded(x @ x.T)
        x = _rounded(x * a + _rounded(gram * b + gram @ gram * c) @ x)
    return x


def _rounded(x: Tensor) -> Tensor:
    return cast(cast(x, bfloat16), float32)
