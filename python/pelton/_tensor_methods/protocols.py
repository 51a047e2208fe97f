# mypy: disable-error-code="misc"
"""What Python, NumPy and the Array API standard ask of a tensor."""

import copy
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, SupportsIndex

import numpy as np

from pelton import _core
from pelton._array import dlpack, host
from pelton._array.arguments import Array, Operand
from pelton._array.dtypes import INTEGERS
from pelton._array.inspection import API_VERSIONS
from pelton._core import DType, Tensor
from pelton._tensor_methods.printing import describe
from pelton.errors import DTypeError, InvalidValueError


def _only_element(x: Tensor, target: str) -> Any:
    if x.numel() != 1:
        raise DTypeError(f"only a tensor of one element converts to {target}, but the shape is {x.shape}")
    return x.item()


def _rebuild(cls: type[Tensor], bits: Array, dtype: DType, requires_grad: bool, device: str = "cpu") -> Tensor:
    """Pickles name this function, so it must stay where it is."""
    return Tensor.__new__(cls, _core.from_numpy(host.row_major(bits), dtype, False).to_device(device), requires_grad)


class Protocols:
    def __bool__(self: Tensor) -> bool:
        if self.numel() != 1:
            raise InvalidValueError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return bool(self.item())

    def __int__(self: Tensor) -> int:
        return int(_only_element(self, "int"))

    def __complex__(self: Tensor) -> complex:
        return complex(_only_element(self, "complex"))

    def __index__(self: Tensor) -> int:
        if self.ndim or self.dtype not in INTEGERS:
            raise DTypeError(f"only a 0-d integer tensor is an index, not {self.dtype.name} of shape {self.shape}")
        return int(self.item())

    def __len__(self: Tensor) -> int:
        if self.ndim == 0:
            raise DTypeError("a 0-d tensor has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0) if self.ndim else self

    def __contains__(self: Tensor, value: Operand) -> bool:
        return bool(_core.binary("equal", self, value).any())

    def __repr__(self: Tensor) -> str:
        return describe(self)

    def __format__(self: Tensor, format_spec: str) -> str:
        if self.ndim and not format_spec:
            return str(self)
        return format(_only_element(self, f"the format {format_spec!r}"), format_spec)

    def __reduce_ex__(self: Tensor, protocol: SupportsIndex) -> tuple[Any, ...]:
        bits = _core.to_bytes(self).view(f"u{self.dtype.itemsize}").reshape(self.shape)
        if _core.shows_state(self):
            # This saves a model, which a late error that nobody has seen may have kept from training.
            _core.raise_unseen()
        arguments = type(self), bits, self.dtype, self.requires_grad, str(self.device)
        return _rebuild, arguments, getattr(self, "__dict__", None) or None

    def __copy__(self: Tensor) -> Tensor:
        twin = Tensor.__new__(type(self), _core.copy(self.detach()), self.requires_grad)
        if hasattr(self, "__dict__"):
            vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = Protocols.__copy__(self)
        if self.grad is not None:
            twin.grad = _core.copy(self.grad.detach())
        if hasattr(self, "__dict__"):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
        """NumPy gets here only if it could have no buffer."""
        _core.raise_swallowed()
        if copy is False:
            raise InvalidValueError(f"NumPy can get only a copy of this {self.dtype.name} tensor, so copy=False fails")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(
        self: Tensor, function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """NumPy's functions work as on any array-like. Only `nonzero` would call a method that has another meaning."""
        if function is np.nonzero:
            return np.nonzero(np.asarray(self))
        if not all(issubclass(each, Tensor | np.ndarray) for each in types):
            return NotImplemented
        return getattr(function, "__wrapped__", function)(*args, **kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidValueError(f"the Array API version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return sys.modules["pelton"]

    def __dlpack__(
        self: Tensor,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return dlpack.place_of(self.device)
