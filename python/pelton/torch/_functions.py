"""The functions of the namespace, and the keywords that PyTorch lets all of them take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pelton._array.dtypes import float64, kind_rank
from pelton._aten import TABLE
from pelton._core import Tensor, is_grad_enabled
from pelton._utils.lacking import unsupported
from pelton.errors import DTypeError, ExecutionError
from pelton.torch._types import CONSTANTS, device

_SAME_AS_METHODS = (
    "abs_ argsort bmm chunk clamp_ clamp_max clamp_min clone detach exp_ fill_ flatten gather index_add index_select "
    "is_floating_point is_same_size is_signed lerp log_softmax masked_fill matmul mm movedim multinomial nan_to_num_ "
    "narrow neg_ nonzero norm numel permute ravel relu relu_ roll scatter scatter_add scatter_reduce sigmoid_ softmax "
    "sort sqrt_ squeeze t tanh_ tile topk tril triu unbind unflatten unsqueeze zero_"
)
_FOR_EACH = "abs add addcdiv addcmul clamp_max clamp_min div exp lerp mul neg pow reciprocal sign sqrt sub"
_RESPELLED = {"axis": "dim", "keepdims": "keepdim"}
# The second operand of functions whose own parameter has no name, or another.
_SECOND = ("other", "exponent", "mat2")


def public(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _with_keywords(function, args, kwargs) if kwargs else function(*args)

    call.__name__, call.__qualname__, call.__module__ = name, name, "pelton.torch"
    return call


def _with_keywords(function: Callable[..., Any], args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    if not args and "input" in given and "condition" not in given:
        args = (given.pop("input"),)
    if len(args) == 1 and "input" not in given:
        args += tuple([given.pop(name) for name in _SECOND if name in given])
    if given.pop("layout", None) not in (None, CONSTANTS["strided"]) or given.pop("names", None):
        raise unsupported("a tensor with another layout or with names")
    if given.get("dtype") is float:
        given["dtype"] = float64
    if isinstance(given.get("device"), int):
        given["device"] = device(given["device"])
    # These choose where and how the elements lie in memory, which changes no result.
    out, *_ = [given.pop(name, None) for name in ("out", "memory_format", "pin_memory")]
    result = function(*args, **{_RESPELLED.get(name, name): value for name, value in given.items()})
    return result if out is None else _stored(result, out)


def _stored(result: Any, out: Any) -> Any:
    if not isinstance(result, Tensor):
        parts = [_stored(*pair) for pair in zip(result, out, strict=True)]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    if result.requires_grad or (out.requires_grad and is_grad_enabled()):
        raise ExecutionError("a function with out= cannot be differentiated, but an argument requires a gradient")
    if kind_rank(result.dtype) > kind_rank(out.dtype):
        raise DTypeError(f"a {result.dtype.name} result cannot be stored in an `out` of {out.dtype.name}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _for_each(method: str) -> Callable[..., list[Tensor]]:
    """Optimizers call such functions on lists of tensors. Each other argument is a list too, or serves all."""

    def call(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        columns = [arg if isinstance(arg, list | tuple) else [arg] * len(tensors) for arg in args]
        # The factor of these is the last argument, where the method has a keyword.
        has_value = method.startswith("addc") and len(args) == 3
        return [
            getattr(x, method)(*(row[:2] if has_value else row), **({"value": row[2]} if has_value else kwargs))
            for x, *row in zip(tensors, *columns, strict=True)
        ]

    return call


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def is_tensor(obj: object) -> bool:
    """Whether it is a tensor."""
    return isinstance(obj, Tensor)


_ALL = {name: getattr(Tensor, name) for name in _SAME_AS_METHODS.split()} | {"is_tensor": is_tensor}
_ALL |= {name: function for name, function in TABLE.items() if not name.endswith("_")}
FUNCTIONS = {name: public(function, name) for name, function in _ALL.items()}
FUNCTIONS |= {f"_foreach_{name}": _for_each(name) for base in _FOR_EACH.split() for name in (base, f"{base}_")}
FUNCTIONS |= {f"_foreach_{name}": _for_each(name) for name in ("copy_", "maximum", "norm", "zero_")} | {
    "_assert": _assert
}
