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
from pelton._utils.lacking import lacking, unsupported
from pelton.autograd import Function as Function
from pelton.autograd import FunctionCtx
from pelton.autograd import backward as backward
from pelton.autograd import grad as grad
from pelton.torch._modules import submodule

detect_anomaly = anomalies.detect_anomaly
_detection = ExitStack()


class _AnyTensor(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor)


class Variable(metaclass=_AnyTensor):
    """Gives a tensor with these elements that is not on the tape."""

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


variable = submodule("autograd.variable", Variable=Variable)
function = submodule(
    "autograd.function", Function=Function, FunctionCtx=FunctionCtx, once_differentiable=_once_differentiable
)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.autograd")
