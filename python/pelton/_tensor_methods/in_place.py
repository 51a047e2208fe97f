# mypy: disable-error-code="misc"
"""Methods that point a tensor at a new value of the same shape and dtype, and return it."""

from typing import TypeVar

from pelton import _core
from pelton._array import random
from pelton._array.arguments import Number, Operand
from pelton._array.creation import as_tensor
from pelton._array.dtypes import kind_rank
from pelton._core import Tensor
from pelton._tensor_methods.torch_style import scaled, unrounded
from pelton.errors import DTypeError, InvalidValueError

_Tensor = TypeVar("_Tensor", bound=Tensor)


def _update(name: str, x: _Tensor, other: Operand) -> _Tensor:
    _core.update(name, x, other)
    return x


def _store(operation: str, x: _Tensor, result: Tensor) -> _Tensor:
    if kind_rank(result.dtype) > kind_rank(x.dtype):
        raise DTypeError(f"{operation}: a {result.dtype.name} result cannot be stored in {x.dtype.name}; use astype")
    if result.shape != x.shape:
        raise InvalidValueError(f"{operation}: a result of shape {result.shape} cannot be stored in shape {x.shape}")
    return x.copy_(result)


class InPlaceMethods:
    def requires_grad_(self: _Tensor, requires_grad: bool = True) -> _Tensor:
        """Sets whether gradients are computed for this tensor."""
        self.requires_grad = requires_grad
        return self

    def zero_(self: _Tensor) -> _Tensor:
        """Sets every element to zero."""
        return self.copy_(False)

    def fill_(self: _Tensor, value: Number | Tensor) -> _Tensor:
        """Sets every element to one value."""
        if getattr(value, "ndim", 0) or isinstance(value, list | tuple):
            raise InvalidValueError(f"fill_: takes one value, not shape {as_tensor(value).shape}; use copy_")
        return self.copy_(value)

    def add_(self: _Tensor, other: Operand, *, alpha: Number = 1) -> _Tensor:
        """Adds `alpha * other`."""
        return _update("add", self, scaled(other, alpha))

    def sub_(self: _Tensor, other: Operand, *, alpha: Number = 1) -> _Tensor:
        """Subtracts `alpha * other`."""
        return _update("subtract", self, scaled(other, alpha))

    def mul_(self: _Tensor, other: Operand) -> _Tensor:
        """Multiplies by `other`."""
        return _update("multiply", self, other)

    def div_(self: _Tensor, other: Operand) -> _Tensor:
        """Divides by `other`."""
        return _update("divide", self, other)

    def pow_(self: _Tensor, exponent: Operand) -> _Tensor:
        """Raises to a power."""
        return _update("pow", self, exponent)

    def addcmul_(self: _Tensor, tensor1: Operand, tensor2: Operand, *, value: Number = 1) -> _Tensor:
        """Adds `value * tensor1 * tensor2`."""
        return _update("add", self, _core.binary("multiply", scaled(unrounded(tensor1), value), tensor2))

    def addcdiv_(self: _Tensor, tensor1: Operand, tensor2: Operand, *, value: Number = 1) -> _Tensor:
        """Adds `value * tensor1 / tensor2`."""
        return _update("add", self, _core.binary("divide", scaled(unrounded(tensor1), value), tensor2))

    def neg_(self: _Tensor) -> _Tensor:
        """Negates each element."""
        return self.copy_(-self)

    def abs_(self: _Tensor) -> _Tensor:
        """Takes each element's absolute value."""
        return self.copy_(abs(self))

    def sign_(self: _Tensor) -> _Tensor:
        """Takes each element's sign."""
        return self.copy_(self.sign())

    def relu_(self: _Tensor) -> _Tensor:
        """Sets each negative element to zero."""
        return _store("relu_", self, self.relu())

    def sqrt_(self: _Tensor) -> _Tensor:
        """Takes each element's square root."""
        return _store("sqrt_", self, self.sqrt())

    def exp_(self: _Tensor) -> _Tensor:
        """Takes each element's exponential."""
        return _store("exp_", self, self.exp())

    def log_(self: _Tensor) -> _Tensor:
        """Takes each element's natural logarithm."""
        return _store("log_", self, self.log())

    def sigmoid_(self: _Tensor) -> _Tensor:
        """Takes each element's sigmoid."""
        return _store("sigmoid_", self, self.sigmoid())

    def tanh_(self: _Tensor) -> _Tensor:
        """Takes each element's hyperbolic tangent."""
        return _store("tanh_", self, self.tanh())

    def clamp_(self: _Tensor, min: Operand | None = None, max: Operand | None = None) -> _Tensor:
        """Limits the values to a range."""
        return _store("clamp_", self, self.clamp(min, max))

    def lerp_(self: _Tensor, end: Operand, weight: Operand) -> _Tensor:
        """Moves toward `end` by the fraction `weight`."""
        return _store("lerp_", self, self.lerp(end, weight))

    def masked_fill_(self: _Tensor, mask: Operand, value: Operand) -> _Tensor:
        """Sets the elements where the bool mask is true."""
        return _store("masked_fill_", self, self.masked_fill(mask, value))

    def scatter_(
        self: _Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: Number | None = None
    ) -> _Tensor:
        """Replaces the elements that `gather` would read."""
        return self.copy_(self.scatter(dim, index, src, value=value))

    def scatter_add_(self: _Tensor, dim: int, index: Tensor, src: Operand) -> _Tensor:
        """Adds to the elements that `gather` would read."""
        return self.copy_(self.scatter_add(dim, index, src))

    def index_add_(self: _Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> _Tensor:
        """Adds `alpha * source` to the slices that `index_select` would read."""
        return self.copy_(self.index_add(dim, index, source, alpha=alpha))

    def uniform_(self: _Tensor, a: float = 0.0, b: float = 1.0) -> _Tensor:
        """Fills with numbers drawn evenly from `a` to `b`."""
        if not a <= b:
            raise InvalidValueError(f"uniform_: the lower bound {a} must not exceed the upper bound {b}")
        return self.copy_(unrounded(random.rand_like(self)) * (b - a) + a)

    def normal_(self: _Tensor, mean: float = 0.0, std: float = 1.0) -> _Tensor:
        """Fills with numbers drawn from a normal distribution."""
        if not std >= 0:
            raise InvalidValueError(f"normal_: the standard deviation {std} must not be negative")
        return self.copy_(unrounded(random.randn_like(self)) * std + mean)

    def bernoulli_(self: _Tensor, p: float = 0.5) -> _Tensor:
        """Fills with ones, each with probability `p`, and zeros."""
        if not 0 <= p <= 1:
            raise InvalidValueError(f"bernoulli_: the probability {p} must be from 0 to 1")
        return self.copy_(random.rand(self.shape, device=self.device) < p)
