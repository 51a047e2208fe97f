"""The augmented assignments of `Tensor`, such as `+=` and `@=`."""

from collections.abc import Callable
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError

_OPERATIONS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


def _augmented(operation: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any, /) -> Tensor:
        _core.update(operation, self, other)
        return self

    return method


def _augmented_matmul(self: Tensor, other: Any, /) -> Tensor:
    product = self @ other
    if product.shape != self.shape:
        raise InvalidValueError(f"matmul: cannot store a result of shape {product.shape} in one of {self.shape}")
    if product.dtype.is_floating_point != self.dtype.is_floating_point:
        raise DTypeError(f"matmul: cannot store a result of {product.dtype} in a tensor of {self.dtype}")
    return self.copy_(product)


def install() -> None:
    methods = {name: _augmented(operation) for name, operation in _OPERATIONS.items()} | {"matmul": _augmented_matmul}
    for name, method in methods.items():
        setattr(Tensor, f"__i{name}__", method)
