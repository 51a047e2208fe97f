# mypy: disable-error-code="misc"
"""PyTorch's methods that read or write by index or by mask."""

import math

from pelton import _core
from pelton._array import creation, dtypes
from pelton._array.arguments import Number, Operand, axis_index, taking_scalars
from pelton._array.dtypes import cast, widened
from pelton._core import DType, Tensor
from pelton._tensor_methods.torch_style import scaled
from pelton.errors import DTypeError, InvalidValueError

# PyTorch's reductions, by the names that the operation has for them.
_MERGES = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "mean": "mean", "amax": "max", "amin": "min"}


def _in_dtype_of(x: Tensor, value: Operand) -> Operand:
    """A value to put into `x`. Where nothing is converted, a number stays one."""
    return value if type(value) in (int, float) and x.dtype.is_floating_point else creation.as_operand(value, x.dtype)


def _covered(operation: str, x: Tensor, index: Tensor, free_axis: int | None) -> tuple[slice, ...]:
    """The corner of `x` that an index reaches: PyTorch's indices may be smaller than `x`, and never broadcast."""
    sizes = list(enumerate(index.shape))
    if index.ndim != x.ndim or any(size > x.shape[axis] for axis, size in sizes if axis != free_axis):
        raise InvalidValueError(f"{operation}: an index of shape {index.shape} does not fit in shape {x.shape}")
    return tuple(slice(None if axis == free_axis else size) for axis, size in sizes)


def _scatter(operation: str, x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str | None) -> Tensor:
    axis = axis_index(operation, dim, x.ndim)
    corner, source = _covered(operation, x, index, axis), _in_dtype_of(x, source)
    if isinstance(source, Tensor) and source.ndim:
        source = source[_covered(operation, source, index, None)]
    places = _core.check_indices(index, x.shape[axis])
    if reduce is None or (merge := _MERGES.get(reduce)) == "add":
        part = _core.put_along_axis(x[corner], places, source, axis, reduce is not None)
    elif merge is None:
        raise InvalidValueError(f"{operation}: the reduction must be one of {', '.join(_MERGES)}, not {reduce!r}")
    else:
        part = _core.ops.scatter_by(
            x[corner], places, creation.as_operand(source, x.dtype).expand(index.shape), axis, merge
        )
    if part.shape == x.shape:
        return part
    whole = _core.copy(x)
    whole[corner] = part
    return whole


def _extremes(dtype: DType) -> tuple[Number, Number]:
    if dtype in dtypes.INTEGERS:
        return dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max
    return (False, True) if dtype is dtypes.bool else (-math.inf, math.inf)


class IndexedMethods:
    def masked_fill(self: Tensor, mask: Operand, value: Operand) -> Tensor:
        """`value` where the bool mask is true, and this tensor's values elsewhere."""
        mask = creation.as_tensor(mask)
        if mask.dtype is not dtypes.bool:
            raise DTypeError(f"masked_fill: the mask must be bool, not {mask.dtype.name}; compare it, as in mask == 0")
        return _core.where(mask, _in_dtype_of(self, value), self)

    @taking_scalars
    def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """The slices at some positions along an axis."""
        axis = axis_index("index_select", dim, self.ndim)
        if index.ndim > 1:
            raise InvalidValueError(f"index_select: the index must be a vector, but its shape is {index.shape}")
        return _core.take(self, _core.check_indices(index.reshape(-1), self.shape[axis]), axis)

    def gather(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
        """For each entry of `index`, the element at its own position but with that entry along `dim`."""
        if not (self.ndim and index.ndim):
            return self.reshape(self.shape or 1).gather(dim, index.reshape(index.shape or 1)).reshape(index.shape)
        axis = axis_index("gather", dim, self.ndim)
        corner = self[_covered("gather", self, index, axis)]
        return _core.take_along_axis(corner, _core.check_indices(index, self.shape[axis]), axis)

    @taking_scalars
    def scatter(
        self: Tensor,
        dim: int,
        index: Tensor,
        src: Operand | None = None,
        *,
        value: Number | None = None,
        reduce: str | None = None,
    ) -> Tensor:
        """A copy with the elements that `gather` would read replaced, by those of `src` or by one value."""
        source = value if src is None else src
        if source is None or (src is not None and value is not None):
            raise DTypeError("scatter: give either src or value")
        return _scatter("scatter", self, dim, index, source, reduce)

    @taking_scalars
    def scatter_add(self: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
        """A copy with `src` added to the elements that `gather` would read. Repeated positions accumulate."""
        return _scatter("scatter_add", self, dim, index, src, "add")

    @taking_scalars
    def scatter_reduce(
        self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
    ) -> Tensor:
        """`scatter`, where the values that meet are merged by "sum", "prod", "mean", "amax" or "amin"."""
        if include_self:
            return _scatter("scatter_reduce", self, dim, index, src, reduce)
        if reduce == "mean":
            counts = creation.zeros_like(self, dtypes.int64).scatter_add(dim, index, 1).clamp(min=1)
            sums = self.scatter(dim, index, 0).scatter_add(dim, index, src)
            return sums / counts if sums.dtype.is_floating_point else cast(sums // counts, sums.dtype)
        neutral = (
            _extremes(self.dtype)[reduce == "amin"] if reduce in ("amax", "amin") else _MERGES.get(reduce) == "mul"
        )
        return _scatter("scatter_reduce", self.scatter(dim, index, neutral), dim, index, src, reduce)

    @taking_scalars
    def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
        """A copy with `alpha * source` added to the slices that `index_select` would read. Repeats accumulate."""
        axis = axis_index("index_add", dim, self.ndim)
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if index.ndim > 1 or source.shape != (*before, index.numel(), *after):
            raise InvalidValueError(
                f"index_add: the index {index.shape} must be a vector, and the source {source.shape} must have "
                f"one slice along axis {dim} of shape {self.shape} for each of its entries"
            )
        places = _core.check_indices(index, self.shape[axis]).reshape(*[1] * axis, index.numel(), *[1] * len(after))
        return cast(_core.put_along_axis(widened(self), places, scaled(source, alpha), axis, True), self.dtype)
