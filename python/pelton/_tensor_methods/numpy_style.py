# mypy: disable-error-code="misc"
"""NumPy's and the standard's methods. Reductions take PyTorch's `dim=` and `keepdim=` too."""

import functools
from collections.abc import Callable
from typing import Any, cast

from pelton import _core
from pelton._array import dtypes, elementwise, products, reductions, searching
from pelton._array.arguments import Axes, Operand, Spellings, axis_or_dim, respelled, taking_scalars
from pelton._array.creation import as_tensor
from pelton._core import DType, Tensor
from pelton._state.devices import DeviceLike, moved
from pelton.errors import InvalidValueError


def reduction_method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def method(x: Tensor, /, axis: Axes = None, keepdims: bool = False, **options: Any) -> Tensor:
        if not x.ndim and options.get("dim", axis) in (0, -1):
            axis, options["dim"] = None, None
        if not options:
            return function(x, axis, keepdims=keepdims)
        dtype = {"dtype": options.pop("dtype")} if "dtype" in options else {}
        axis, keepdims = respelled(function.__name__, axis, keepdims, cast(Spellings, options))
        return function(x, axis, keepdims=keepdims, **dtype)

    return method


class NumPyMethods:
    clip = elementwise.clip
    cumsum = taking_scalars(reductions.cumsum)
    round = elementwise.round
    take = searching.take
    sum = reduction_method(reductions.sum)
    prod = reduction_method(reductions.prod)
    mean = reduction_method(reductions.mean)
    any = reduction_method(reductions.any)
    all = reduction_method(reductions.all)
    argmax = reduction_method(searching.argmax)
    argmin = reduction_method(searching.argmin)

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the axes in reverse order."""
        return _core.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two axes exchanged."""
        return products.matrix_transpose(self)

    @property
    def itemsize(self: Tensor) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Tensor) -> int:
        """The bytes in all elements."""
        return self.size * self.dtype.itemsize

    def astype(self: Tensor, dtype: DType, *, copy: bool = True) -> Tensor:
        """Converts to a dtype. Integers wrap; a float becomes an integer by truncation, and saturates."""
        return dtypes.astype(self, dtype, copy=copy)

    def to_device(self: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """The tensor on a device: itself, if it is there already. A gradient finds its way back."""
        if stream is not None:
            raise InvalidValueError(f"to_device: a device orders its own work, so stream must be None, not {stream!r}")
        return moved(self, device)

    def tolist(self: Tensor) -> Any:
        """The values as nested lists of Python numbers. It waits for them."""
        return self.numpy().tolist()

    def copy(self: Tensor) -> Tensor:
        """The same values in row-major memory of their own. Gradients flow back through it."""
        return _core.copy(self)

    def ravel(self: Tensor) -> Tensor:
        """`reshape` to one axis."""
        return self.reshape(-1)

    def dot(self: Tensor, other: Operand) -> Tensor:
        """The product with a vector or a matrix."""
        if as_tensor(other).ndim > 2:
            raise InvalidValueError("dot: takes a vector or a matrix; for more dimensions use @ or tensordot")
        return self @ other

    @taking_scalars
    def argsort(
        self: Tensor,
        axis: int | None = None,
        descending: bool = False,
        *,
        stable: bool | None = True,
        dim: int | None = None,
    ) -> Tensor:
        """The positions that sort along an axis; by default, along the last."""
        return searching.argsort(self, axis_or_dim("argsort", axis, dim, -1), descending=descending)

    @taking_scalars
    def cumprod(self: Tensor, axis: int | None = None, *, dtype: DType | None = None, dim: int | None = None) -> Tensor:
        """Running products along an axis; by default, of the flattened tensor."""
        axis = axis_or_dim("cumprod", axis, dim, None)
        return reductions.cumulative_prod(self.reshape(-1) if axis is None else self, axis, dtype=dtype)
