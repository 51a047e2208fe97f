# mypy: disable-error-code="misc"
"""Methods that point a tensor at a new value of the same shape and dtype, and return it."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from pelton import _core
from pelton._array import elementwise, random
from pelton._array.arguments import Number, Operand
from pelton._array.creation import as_tensor
from pelton._array.dtypes import kind_rank, widened
from pelton._array.generators import Generator
from pelton._core import Tensor
from pelton._tensor_methods.indexed import IndexedMethods
from pelton._tensor_methods.torch_style import TorchMethods, scaled, unrounded
from pelton.errors import DTypeError, InvalidValueError

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Rest = ParamSpec("_Rest")


def _update(name: str, x: _Tensor, other: Operand) -> _Tensor:
    _core.update(name, x, other)
    return x


def storing(
    name: str, function: Callable[Concatenate[Tensor, _Rest], Tensor], doc: str
) -> Callable[Concatenate[_Tensor, _Rest], _Tensor]:
    """The in-place form of `function`, which stores the result in its first argument."""

    def method(x: _Tensor, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Tensor:
        result = function(x, *args, **kwargs)
        if kind_rank(result.dtype) > kind_rank(x.dtype):
            raise DTypeError(f"{name}: a {result.dtype.name} result cannot be stored in {x.dtype.name}; use astype")
        if result.shape != x.shape:
            raise InvalidValueError(f"{name}: a result of shape {result.shape} cannot be stored in shape {x.shape}")
        return x.copy_(result)

    method.__name__, method.__qualname__, method.__doc__ = name, name, doc
    vars(method)["__wrapped__"] = function  # This gives `inspect` the signature.
    return method


class InPlaceMethods:
    neg_ = storing("neg_", elementwise.negative, "Negates each element.")
    abs_ = storing("abs_", elementwise.abs, "Takes each element's absolute value.")
    sign_ = storing("sign_", elementwise.sign, "Takes each element's sign.")
    relu_ = storing("relu_", TorchMethods.relu, "Sets each negative element to zero.")
    sqrt_ = storing("sqrt_", elementwise.sqrt, "Takes each element's square root.")
    exp_ = storing("exp_", elementwise.exp, "Takes each element's exponential.")
    log_ = storing("log_", elementwise.log, "Takes each element's natural logarithm.")
    sigmoid_ = storing("sigmoid_", elementwise.sigmoid, "Takes each element's sigmoid.")
    tanh_ = storing("tanh_", elementwise.tanh, "Takes each element's hyperbolic tangent.")
    clamp_ = storing("clamp_", elementwise.clip, "Limits the values to a range.")
    lerp_ = storing("lerp_", TorchMethods.lerp, "Moves toward `end` by the fraction `weight`.")
    masked_fill_ = storing("masked_fill_", IndexedMethods.masked_fill, "Sets the elements where the bool mask is true.")
    scatter_ = storing("scatter_", IndexedMethods.scatter, "Replaces the elements that `gather` would read.")
    scatter_add_ = storing("scatter_add_", IndexedMethods.scatter_add, "Adds to the elements that `gather` would read.")
    index_add_ = storing(
        "index_add_", IndexedMethods.index_add, "Adds `alpha * source` to the slices that `index_select` would read."
    )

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

    def div_(self: _Tensor, other: Operand, *, rounding_mode: str | None = None) -> _Tensor:
        """Divides by `other`."""
        return (
            self.copy_(self.div(other, rounding_mode=rounding_mode))
            if rounding_mode
            else _update("divide", self, other)
        )

    def pow_(self: _Tensor, exponent: Operand) -> _Tensor:
        """Raises to a power."""
        return _update("pow", self, exponent)

    def addcmul_(self: _Tensor, tensor1: Operand, tensor2: Operand, *, value: Number = 1) -> _Tensor:
        """Adds `value * tensor1 * tensor2`."""
        return _update("add", self, _core.binary("multiply", scaled(unrounded(tensor1), value), tensor2))

    def addcdiv_(self: _Tensor, tensor1: Operand, tensor2: Operand, *, value: Number = 1) -> _Tensor:
        """Adds `value * tensor1 / tensor2`."""
        return _update("add", self, _core.binary("divide", scaled(unrounded(tensor1), value), tensor2))

    def uniform_(self: _Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> _Tensor:
        """Fills with numbers drawn evenly from `a` to `b`."""
        if not a <= b:
            raise InvalidValueError(f"uniform_: the lower bound {a} must not exceed the upper bound {b}")
        return self.copy_(widened(random.rand_like(self, generator=generator)) * (b - a) + a)

    def normal_(self: _Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> _Tensor:
        """Fills with numbers drawn from a normal distribution."""
        if not std >= 0:
            raise InvalidValueError(f"normal_: the standard deviation {std} must not be negative")
        return self.copy_(widened(random.randn_like(self, generator=generator)) * std + mean)

    def bernoulli_(self: _Tensor, p: float | Tensor = 0.5, *, generator: Generator | None = None) -> _Tensor:
        """Fills with ones, each with probability `p`, and zeros."""
        if isinstance(p, Tensor):
            p = _core.require(p, (p >= 0) & (p <= 1), "bernoulli: the probabilities must be from 0 to 1")
        elif not 0 <= p <= 1:
            raise InvalidValueError(f"bernoulli_: the probability {p} must be from 0 to 1")
        return self.copy_(random.rand(self.shape, device=self.device, generator=generator) < p)
