"""The objects of `pelton.autograd`, and those that PyTorch keeps beside them."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pelton._core import Tensor, is_grad_enabled
from pelton._debug import anomalies
from pelton._state.modes import enable_grad as enable_grad
from pelton._state.modes import no_grad as no_grad
from pelton._state.modes import set_grad_enabled as set_grad_enabled
from pelton._utils.lacking import lacking, small_module, unsupported
from pelton.autograd import Function as Function
from pelton.autograd import FunctionCtx
from pelton.autograd import backward as backward
from pelton.autograd import grad as grad
from pelton.torch._types import MakesPeltons

detect_anomaly = anomalies.detect_anomaly
_detection = ExitStack()


class Variable(metaclass=MakesPeltons):
    """Gives a tensor with these elements that is not on the tape."""

    made = Tensor

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        return data.detach().requires_grad_(requires_grad)


def set_detect_anomaly(mode: bool, check_nan: bool = True) -> ExitStack:
    """Turns `detect_anomaly` on or off. As a context manager, it turns it off at the end."""
    _detection.close()
    if mode:
        _detection.enter_context(detect_anomaly())
    return _detection


def _once_differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def once(*args: Any) -> Any:
        if is_grad_enabled():
            raise unsupported("create_graph through a backward that is once_differentiable")
        return function(*args)

    return once


variable = small_module(f"{__name__}.variable", Variable=Variable)
function = small_module(
    f"{__name__}.function", Function=Function, FunctionCtx=FunctionCtx, once_differentiable=_once_differentiable
)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.autograd")
