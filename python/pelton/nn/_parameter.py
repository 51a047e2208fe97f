"""The tensors that a model learns."""

import copy
from typing import Any, Self, SupportsIndex

from pelton import _core
from pelton._array.creation import zeros
from pelton._core import Device, DType, Tensor


class Parameter(Tensor):
    """A tensor that a `Module` registers on assignment. It keeps its value if an in-place update of it fails.

    It shares the elements of `data`, as `detach()` does.
    """

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        self = super().__new__(cls, zeros(0) if data is None else data, requires_grad)
        if isinstance(data, Tensor) and data.device == self.device:
            self.data = data
        _core.mark_state(self)
        return self

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The attributes come second, since one of them may lead back here.
        return _restore, (type(self), self.detach(), self.requires_grad), vars(self) or None

    def __copy__(self) -> "Parameter":
        twin = _restore(type(self), Tensor(self), self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parameter":
        # Copied, because the value may be in memory that NumPy can change.
        twin = memo[id(self)] = _restore(type(self), _core.copy(self.data), self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _restore(cls: type[Parameter], data: Tensor, requires_grad: bool) -> Parameter:
    """Pickles name this function, so it must stay where it is."""
    return Parameter.__new__(cls, data, requires_grad)


def new_parameter(shape: tuple[int, ...], device: Device | str | None, dtype: DType | None) -> Parameter:
    """Zeros, for a layer's `reset_parameters` to fill."""
    return Parameter(zeros(shape, dtype=dtype, device=device))
