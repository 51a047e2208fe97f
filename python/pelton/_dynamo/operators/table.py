"""The table of lowerings, and what several of them need.

A lowering takes its operator's arguments, with Pelton's tensors and dtypes for PyTorch's. PyTorch has checked their
shapes. Where the operator has a `dtype` argument it is always given, and results are converted to the traced dtypes
afterwards. An error of Pelton's leaves that one call to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

import pelton as pt
from pelton import DType, Tensor, _core

aten, prims = torch.ops.aten, torch.ops.prims

# The dtype to which the tensor operands are converted first: that of the result, computed in at least single
# precision, or the one that PyTorch promotes them to, for comparisons.
Promotion: TypeAlias = Literal["result", "common"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Lowering(NamedTuple):
    function: Callable[..., Any]
    promotion: Promotion | None


_TABLE: dict[Any, Lowering] = {}


def lowers(*operators: Any, promotion: Promotion | None = None) -> Callable[[_Function], _Function]:
    """An operator that is named without an overload stands for all of them."""

    def register(function: _Function) -> _Function:
        _TABLE.update(dict.fromkeys(operators, Lowering(function, promotion)))
        return function

    return register


def with_defaults(function: Callable[..., Any], operator: Any) -> Callable[..., Any]:
    """Adapts a function that takes every argument of the operator's schema by position. A node may omit some."""
    parameters = operator.default._schema.arguments

    def call(*arguments: Any, **keywords: Any) -> Any:
        rest = parameters[len(arguments) :]
        return function(*arguments, *(keywords.get(parameter.name, parameter.default_value) for parameter in rest))

    return call


# The composed operations whose rows in the `ops` crate name an operator of PyTorch's.
for _operation in vars(_core.ops).values():
    if isinstance(_operation, _core.Operation) and _operation.aten:
        _operator = getattr(aten, _operation.aten)
        lowers(_operator.default, promotion="result")(with_defaults(_operation, _operator))


def lowering_of(operator: Any) -> Lowering | None:
    return _TABLE.get(operator) or _TABLE.get(getattr(operator, "overloadpacket", None))


def converted(x: Tensor, dtype: DType) -> Tensor:
    """PyTorch's narrow integers wrap, where Pelton's would saturate."""
    if x.dtype.is_floating_point and pt.isdtype(dtype, "integral") and dtype.itemsize < 4:
        x = x.astype(pt.int32)
    return _core.astype(x, dtype)


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor be addressed as if it had one axis."""
    return x if x.ndim else x.reshape(1)


def linear_gradient(function: Callable[[Tensor], Tensor], shape: Sequence[int], grad: Tensor) -> Tensor:
    """Pelton's own derivative of a linear function. It reads nothing of the forward pass, which is dead code."""
    _, pullback = pt.vjp(function, pt.zeros(shape, grad.dtype))
    gradient: Tensor = pullback(grad)[0]
    return gradient
