"""The tensors that a model learns or keeps."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self, SupportsIndex

from pelton import _core
from pelton._array.creation import zeros
from pelton._core import Device, DType, Tensor
from pelton.errors import InvalidValueError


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


class Buffer(Tensor):
    """A tensor that a `Module` registers as a buffer on assignment. It shares the elements of `data`."""

    persistent = True

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        self = super().__new__(cls, zeros(0) if data is None else data, getattr(data, "requires_grad", False))
        if isinstance(data, Tensor) and data.device == self.device:
            self.data = data
        self.persistent = persistent
        return self


class _Uninitialized(Tensor):
    _becomes: ClassVar[type[Tensor]]

    def materialize(self, shape: Sequence[int], device: Device | str | None = None, dtype: DType | None = None) -> None:
        """Makes this very object an ordinary tensor of zeros, so that an optimizer that has it keeps it."""
        self.data = zeros(shape, dtype or self.dtype, device=device or self.device)
        self.__class__ = self._becomes  # type: ignore[assignment]

    @property
    def shape(self) -> NoReturn:
        """It has none yet, so this raises."""
        raise InvalidValueError(f"an {type(self).__name__} has no shape yet; call its lazy layer on a batch first")

    # A trace that saw `zero_grad` touch it would take it in with no elements.
    grad = property(lambda self: None, lambda self, value: None, doc="None, until it is initialized.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        cls, arguments = self.__reduce_ex__(0)
        return cls(*arguments)


class UninitializedParameter(_Uninitialized, Parameter):
    """A parameter whose shape a lazy layer has yet to learn."""

    _becomes = Parameter

    def __new__(
        cls, requires_grad: bool = True, device: Device | str | None = None, dtype: DType | None = None
    ) -> Self:
        return Parameter.__new__(cls, zeros(0, dtype, device=device), requires_grad)


class UninitializedBuffer(_Uninitialized, Buffer):
    """A buffer whose shape a lazy layer has yet to learn."""

    _becomes = Buffer

    def __new__(
        cls,
        requires_grad: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
        persistent: bool = True,
    ) -> Self:
        return Buffer.__new__(cls, zeros(0, dtype, device=device, requires_grad=requires_grad), persistent=persistent)


def is_lazy(param: object) -> bool:
    """Whether it is an `UninitializedParameter` or an `UninitializedBuffer`."""
    return isinstance(param, _Uninitialized)


def new_parameter(shape: tuple[int, ...], device: Device | str | None, dtype: DType | None) -> Parameter:
    """Zeros, for a layer's `reset_parameters` to fill."""
    return Parameter(zeros(shape, dtype=dtype, device=device))
