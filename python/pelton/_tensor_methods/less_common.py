# mypy: disable-error-code="misc"
"""The methods that `deferred` names. Most are PyTorch's functions, whose first argument is the tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pelton._array.arguments import Ints, Number, Operand, spread
from pelton._aten import TABLE, creation, pointwise
from pelton._core import Tensor
from pelton._state.devices import DeviceLike
from pelton._tensor_methods.in_place import storing
from pelton._utils.lacking import unsupported


def _reshaping(name: str) -> Callable[..., Tensor]:
    def method(x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if x.requires_grad and not x.is_leaf:
            raise unsupported(f"{name}_ of a tensor on the tape (write x = x.{name}(...))")
        x.data = getattr(x.data, name)(*args, **kwargs)
        return x

    method.__doc__ = f"`{name}` in place."
    return method


class _OnlyMethods:
    ndimension, nelement = Tensor.dim, Tensor.numel
    squeeze_, unsqueeze_, t_, transpose_ = map(_reshaping, ("squeeze", "unsqueeze", "t", "transpose"))

    def where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
        """This tensor where the condition holds, and `other` elsewhere."""
        chosen: Tensor = pointwise.where(condition, self, other)
        return chosen

    def element_size(self: Tensor) -> int:
        """The bytes in one element."""
        return self.itemsize

    def is_signed(self: Tensor) -> bool:
        """Whether the dtype has negative numbers."""
        return self.dtype.is_signed

    def is_same_size(self: Tensor, other: Tensor) -> bool:
        """Whether both have one shape."""
        return self.shape == other.shape

    def get_device(self: Tensor) -> int:
        """The index of its device, or -1 for the CPU."""
        return -1 if self.is_cpu else self.device.index

    def pin_memory(self: Tensor) -> Tensor:
        """The tensor itself: a provider stages its own transfers."""
        return self

    def is_pinned(self: Tensor) -> bool:
        """False: a provider stages its own transfers."""
        return False

    def record_stream(self: Tensor, stream: object) -> None:
        """Does nothing, since memory always lives as long as the work that uses it."""

    def new_tensor(
        self: Tensor, data: Any, dtype: Any = None, device: DeviceLike = None, requires_grad: bool = False
    ) -> Tensor:
        """A copy of the data, in this tensor's dtype and on its device."""
        return creation.tensor(
            data, dtype=dtype or self.dtype, device=device or self.device, requires_grad=requires_grad
        )

    def new(self: Tensor, *args: Any, device: DeviceLike = None) -> Tensor:
        """A tensor of these sizes or with this data, in this tensor's dtype and on its device."""
        return creation.legacy(self.dtype, args, device or self.device)

    def fill_diagonal_(self: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
        """Sets the elements whose indices are all equal."""
        if wrap:
            raise unsupported("fill_diagonal_(wrap=True)")
        self[(TABLE["arange"](min(self.shape)),) * self.ndim] = fill_value
        return self

    def resize_(self: Tensor, *sizes: Ints) -> Tensor:
        """Gives it another shape in place. It keeps its first elements, and any new ones are zeros."""
        if self.requires_grad:
            raise unsupported("resize_ of a tensor that requires a gradient")
        resized = self.new_zeros(spread("resize_", sizes))
        if (kept := min(self.numel(), resized.numel())) == self.numel() == resized.numel():
            resized = self.data.reshape(resized.shape)
        else:
            resized.view(-1)[:kept] = self.flatten()[:kept]
        self.data = resized
        return self

    def resize_as_(self: Tensor, tensor: Tensor) -> Tensor:
        """`resize_` to the shape of another tensor."""
        return _OnlyMethods.resize_(self, tensor.shape)

    def apply_(self: Tensor, function: Callable[[Any], Any]) -> Tensor:
        """Replaces each element by what a Python function makes of it."""
        return self.copy_(np.reshape([*map(function, self.flatten().tolist())], self.shape))


def method_named(name: str) -> Any:
    if found := vars(_OnlyMethods).get(name) or TABLE.get(name):
        return found
    return storing(name, getattr(Tensor, name[:-1]), f"`{name[:-1]}` in place.")
