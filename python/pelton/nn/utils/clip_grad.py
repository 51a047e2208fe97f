"""Gradient clipping. The functions are listed under `nn.utils`."""

import math
from collections.abc import Iterable

from pelton import _core
from pelton._array.dtypes import cast, float32, widened
from pelton._core import DType, Tensor
from pelton._state.modes import no_grad
from pelton.errors import ExecutionError, InvalidValueError
from pelton.linalg import vector_norm

__all__: list[str] = []


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    once = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    return [grad for parameter in once if (grad := parameter.grad) is not None]


def _total_norm(gradients: list[Tensor], p: float) -> Tensor:
    gradients = [widened(grad) for grad in gradients if 0 not in grad.shape]
    if not gradients:
        return _core.full((), 0, float32)
    if p == 2:  # The usual case needs only one root.
        squares = [_core.reduce("sum", grad * grad, None, False) for grad in gradients]
        return _core.reduce("sum", _stacked(squares), None, False).sqrt()
    return vector_norm(_stacked([vector_norm(grad, ord=p) for grad in gradients]), ord=p)


def _stacked(numbers: list[Tensor]) -> Tensor:
    """Joins 0-d tensors on the first one's device, since a pipeline's weights are on several devices."""
    device = numbers[0].device
    return _core.concat([number.to_device(device)[None] for number in numbers], 0)


@no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """The norm of the tensors as one vector, in `dtype` if given. It waits only with `error_if_nonfinite`."""
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    total = _total_norm([cast(tensor, dtype or tensor.dtype) for tensor in tensors], float(norm_type))
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise ExecutionError(f"the norm of the gradients is {total.item()}, so they cannot be scaled")
    return cast(total, dtype or total.dtype)


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """The second half of `clip_grad_norm_`, for gradients whose norm is known."""
    if not max_norm >= 0:
        raise InvalidValueError(f"clip_grad_norm_: max_norm must not be negative, but is {max_norm}")
    factor = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
    for grad in _gradients(parameters):
        grad.mul_(factor.to_device(grad.device))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their norm, as one vector, is at most `max_norm`. Returns the norm they had.

    It waits only with `error_if_nonfinite`.
    """
    parameters = parameters if isinstance(parameters, Tensor) else list(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clips every element of the gradients to within `clip_value` of zero."""
    if not clip_value >= 0:
        raise InvalidValueError(f"clip_grad_value_: clip_value must not be negative, but is {clip_value}")
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)
