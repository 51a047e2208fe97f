# mypy: disable-error-code="misc"
"""The methods that move a module's tensors, or change their dtype. Each tensor stays the same object."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pelton._array import dtypes
from pelton._array.creation import zeros
from pelton._core import Device, DType, Tensor
from pelton._utils.lacking import unsupported
from pelton._utils.pytree import map_leaves
from pelton.errors import DTypeError

if TYPE_CHECKING:
    from pelton.nn._module import Module

_Module = TypeVar("_Module", bound="Module")


def moved_tree(tree: Any, device: Device) -> Any:
    return map_leaves(lambda leaf: leaf.to_device(device) if isinstance(leaf, Tensor) else leaf, tree)


class ConversionMethods:
    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        """All conversions come through here, so that a subclass can convert other tensors along."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for tensor in [*self.parameters(recurse=False), *self.buffers(recurse=False)]:
            grad = None if tensor.grad is None else fn(tensor.grad.detach())
            tensor.data = fn(tensor.detach())
            tensor.grad = grad
        return self

    def to(
        self: _Module,
        device: Device | str | DType | Tensor | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
        *,
        memory_format: object = None,
    ) -> _Module:
        """Moves parameters, gradients and buffers, and converts those that are floats. Each stays the same object.

        The first argument may also be the dtype, or a tensor that gives both. A move never blocks, and Pelton chooses
        the layout in memory itself.
        """
        if isinstance(device, Tensor):
            dtype, device = device.dtype, device.device
        elif isinstance(device, DType):
            device, dtype = None, device
        if dtype is not None and not (isinstance(dtype, DType) and dtype.is_floating_point):
            raise DTypeError(f"{type(self).__name__}.to: the dtype must be a floating-point one, not {dtype!r}")
        place = None if device is None else zeros(0).to(device=device).device
        return self._apply(lambda x: x.to(device=place, dtype=dtype if x.dtype.is_floating_point else None))

    def to_empty(self: _Module, *, device: Device | str | None, recurse: bool = True) -> _Module:
        """Moves the tensors without their values."""
        return self._apply(lambda x: zeros(x.shape, x.dtype).to(device=x.device if device is None else device), recurse)

    def type(self: _Module, dst_type: DType | str) -> _Module:
        """Converts all tensors, those of integers too."""
        return self._apply(lambda x: x.type(dst_type))

    def share_memory(self: _Module) -> _Module:
        """Raises, since other processes cannot change a module's tensors."""
        raise unsupported("Module.share_memory(), for training one model from several processes,")

    def cpu(self: _Module) -> _Module:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self: _Module, device: Device | str | int | None = None) -> _Module:
        """Moves the tensors to a GPU, as `Tensor.cuda` does."""
        return self.to(zeros(0).cuda(device).device)

    def float(self: _Module) -> _Module:
        """The same as `to(pelton.float32)`."""
        return self.to(dtypes.float32)

    def double(self: _Module) -> _Module:
        """The same as `to(pelton.float64)`."""
        return self.to(dtypes.float64)

    def half(self: _Module) -> _Module:
        """The same as `to(pelton.float16)`."""
        return self.to(dtypes.float16)

    def bfloat16(self: _Module) -> _Module:
        """The same as `to(pelton.bfloat16)`."""
        return self.to(dtypes.bfloat16)
