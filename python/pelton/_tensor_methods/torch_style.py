# mypy: disable-error-code="misc"
"""PyTorch's methods that NumPy does not have."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from pelton import _core, linalg
from pelton._array import creation, dtypes, elementwise, manipulation, products, random, reductions, searching
from pelton._array.arguments import Axes, Ints, Number, Operand, along, axis_index, spread
from pelton._array.dtypes import as_dtype, as_real, cast, widened
from pelton._core import Device, DType, Tensor
from pelton._state.devices import DeviceLike
from pelton._tensor_methods.numpy_style import reduction_method
from pelton._tracing.numbers import is_open, surely_equal
from pelton.errors import DTypeError, InvalidValueError


def _in_dtype_of(x: Tensor, value: Operand) -> Operand:
    """A value to put into `x`. Where nothing is converted, a number stays one."""
    return value if type(value) in (int, float) and x.dtype.is_floating_point else creation.as_operand(value, x.dtype)


def _covered(operation: str, x: Tensor, index: Tensor, free_axis: int | None) -> tuple[slice, ...]:
    """The corner of `x` that an index reaches: PyTorch's indices may be smaller than `x`, and never broadcast."""
    sizes = list(enumerate(index.shape))
    if index.ndim != x.ndim or any(size > x.shape[axis] for axis, size in sizes if axis != free_axis):
        raise InvalidValueError(f"{operation}: an index of shape {index.shape} does not fit in shape {x.shape}")
    return tuple(slice(None if axis == free_axis else size) for axis, size in sizes)


def _scatter(operation: str, x: Tensor, dim: int, index: Tensor, source: Operand, add: bool) -> Tensor:
    axis = axis_index(operation, dim, x.ndim)
    corner, source = _covered(operation, x, index, axis), _in_dtype_of(x, source)
    if isinstance(source, Tensor) and source.ndim:
        source = source[_covered(operation, source, index, None)]
    part = _core.put_along_axis(x[corner], _core.check_indices(index, x.shape[axis]), source, axis, add)
    if part.shape == x.shape:
        return part
    whole = _core.copy(x)
    whole[corner] = part
    return whole


def _product(operation: str, ndim: int, a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != ndim or b.ndim != ndim or a.shape[:-2] != b.shape[:-2]:
        raise InvalidValueError(
            f"{operation}: needs {ndim} dimensions each, and does not broadcast {a.shape} and {b.shape}; use @"
        )
    return a @ b


def _creator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, /, *size: Ints, dtype: DType | None = None, **options: Any) -> Tensor:
        return function(spread(function.__name__, size), dtype or x.dtype, **{"device": x.device} | options)

    method.__name__, method.__doc__ = (
        f"new_{function.__name__}",
        f"`pelton.{function.__name__}` in this tensor's dtype, and on its device.",
    )
    return method


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(x: Tensor, /) -> Tensor:
        return cast(x, dtype)

    method.__doc__ = f"The tensor as {dtype.name}: itself, if it has that dtype already."
    return method


class TorchMethods:
    abs, neg, sign = elementwise.abs, elementwise.negative, elementwise.sign
    floor, ceil, trunc = elementwise.floor, elementwise.ceil, elementwise.trunc
    square, sqrt, rsqrt, reciprocal = elementwise.square, elementwise.sqrt, elementwise.rsqrt, elementwise.reciprocal
    exp, expm1, log, log1p = elementwise.exp, elementwise.expm1, elementwise.log, elementwise.log1p
    log2, log10, erf, sigmoid = elementwise.log2, elementwise.log10, elementwise.erf, elementwise.sigmoid
    sin, cos, tan, tanh = elementwise.sin, elementwise.cos, elementwise.tan, elementwise.tanh
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    mul, div, pow, remainder = elementwise.multiply, elementwise.divide, elementwise.pow, elementwise.remainder
    maximum, minimum, clamp = elementwise.maximum, elementwise.minimum, elementwise.clip
    eq, ne, lt, le = elementwise.equal, elementwise.not_equal, elementwise.less, elementwise.less_equal
    gt, ge, logical_not = elementwise.greater, elementwise.greater_equal, elementwise.logical_not
    matmul, softmax, logsumexp, topk = products.matmul, reductions.softmax, reductions.logsumexp, searching.topk
    asin, acos, atan, atan2 = elementwise.asin, elementwise.acos, elementwise.atan, elementwise.atan2
    sinh, cosh, asinh = elementwise.sinh, elementwise.cosh, elementwise.asinh
    acosh, atanh = elementwise.acosh, elementwise.atanh
    logical_and, logical_or, logical_xor = elementwise.logical_and, elementwise.logical_or, elementwise.logical_xor
    movedim, multinomial = manipulation.moveaxis, random.multinomial
    amax, amin = reduction_method(reductions.max), reduction_method(reductions.min)
    new_zeros, new_ones, new_empty = _creator(creation.zeros), _creator(creation.ones), _creator(creation.empty)

    def new_full(self: Tensor, size: Ints, fill_value: Number, *, dtype: DType | None = None, **options: Any) -> Tensor:
        """`pelton.full` in this tensor's dtype, and on its device."""
        options.setdefault("device", self.device)
        return creation.full(size, fill_value, dtype or self.dtype, **options)

    def numel(self: Tensor) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def dim(self: Tensor) -> int:
        """The number of axes."""
        return self.ndim

    def is_floating_point(self: Tensor) -> bool:
        """Whether the dtype is a float."""
        return self.dtype.is_floating_point

    def clone(self: Tensor) -> Tensor:
        """The same values in row-major memory of their own. Gradients flow back through it."""
        return _core.copy(self)

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        """A view in the shape of `other`."""
        return self.view(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        """`reshape` to the shape of `other`."""
        return self.reshape(other.shape)

    def permute(self: Tensor, *dims: Ints) -> Tensor:
        """A view whose axis `i` is axis `dims[i]` of this tensor."""
        return _core.permute_dims(self, spread("permute", dims))

    def t(self: Tensor) -> Tensor:
        """The transpose of a matrix, as a view."""
        if self.ndim > 2:
            raise InvalidValueError(f"t: the shape {self.shape} has more than 2 dimensions; use mT or swapaxes")
        return self.T

    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        """A view with an axis of size 1 inserted."""
        shape, axis = self.shape, axis_index("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*shape[:axis], 1, *shape[axis:])

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """`reshape` with a run of axes merged into one; by default, all of them."""
        shape = self.shape or (1,)
        start, stop = axis_index("flatten", start_dim, len(shape)), axis_index("flatten", end_dim, len(shape)) + 1
        if start >= stop:
            raise InvalidValueError(f"flatten: axis {start_dim} comes after axis {end_dim} in shape {self.shape}")
        return self.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])

    def unflatten(self: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """A view with one axis divided into several."""
        axis = axis_index("unflatten", dim, self.ndim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def expand(self: Tensor, *sizes: Ints) -> Tensor:
        """A view broadcast to a shape, in which -1 keeps an axis's size."""
        shape = list(spread("expand", sizes))
        for axis in range(-min(self.ndim, len(shape)), 0):
            shape[axis] = self.shape[axis] if surely_equal(shape[axis], -1) else shape[axis]
        return _core.broadcast_to(self, shape)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        """A view broadcast to the shape of `other`."""
        return _core.broadcast_to(self, other.shape)

    def narrow(self: Tensor, dim: int, start: int, length: int) -> Tensor:
        """A view of `length` positions along an axis."""
        axis = axis_index("narrow", dim, self.ndim)
        first = start + self.shape[axis] if start < 0 else start
        if not 0 <= first <= first + length <= self.shape[axis]:
            raise InvalidValueError(f"narrow: {length} positions from {start} leave axis {dim} of shape {self.shape}")
        return self[along(axis, slice(first, first + length))]

    def chunk(self: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Views of at most so many parts of one size, of which the last may be smaller."""
        if chunks < 1:
            raise InvalidValueError(f"chunk: cannot make {chunks} parts")
        length = self.shape[axis_index("chunk", dim, self.ndim)]
        if not length:
            manipulation.check_part_count("chunk", chunks)
        return self.split(-(-length // chunks) if length else [0] * chunks, dim)

    def unbind(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """A view for each position along an axis, without that axis."""
        return manipulation.unstack(self, dim)

    def flip(self: Tensor, *unnamed: Ints, dims: Ints = ()) -> Tensor:
        """The order reversed along some axes. As in PyTorch, and unlike `pelton.flip`, the result is no view."""
        return _core.snapshot(manipulation.flip(self, spread("flip", unnamed) + spread("flip", [dims])))

    def roll(self: Tensor, shifts: Ints, dims: Axes = None) -> Tensor:
        """Shifts elements, and brings those that leave at one end in at the other."""
        return manipulation.roll(self, shifts, dims)

    def tile(self: Tensor, *dims: Ints) -> Tensor:
        """Repeats the whole, so many times along each of the last axes."""
        return manipulation.tile(self, spread("tile", dims))

    def repeat_interleave(self: Tensor, repeats: Operand, dim: int | None = None) -> Tensor:
        """Repeats each element along an axis; by default, of the flattened tensor."""
        return manipulation.repeat(self, repeats, dim)

    def tril(self: Tensor, diagonal: int = 0) -> Tensor:
        """Each matrix with zeros above a diagonal."""
        return creation.tril(self, diagonal)

    def triu(self: Tensor, diagonal: int = 0) -> Tensor:
        """Each matrix with zeros below a diagonal."""
        return creation.triu(self, diagonal)

    def masked_fill(self: Tensor, mask: Operand, value: Operand) -> Tensor:
        """`value` where the bool mask is true, and this tensor's values elsewhere."""
        mask = creation.as_tensor(mask)
        if mask.dtype is not dtypes.bool:
            raise DTypeError(f"masked_fill: the mask must be bool, not {mask.dtype.name}; compare it, as in mask == 0")
        return _core.where(mask, _in_dtype_of(self, value), self)

    def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """The slices at some positions along an axis."""
        axis = axis_index("index_select", dim, self.ndim)
        if index.ndim > 1:
            raise InvalidValueError(f"index_select: the index must be a vector, but its shape is {index.shape}")
        return _core.take(self, _core.check_indices(index.reshape(-1), self.shape[axis]), axis)

    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """For each entry of `index`, the element at its own position but with that entry along `dim`."""
        axis = axis_index("gather", dim, self.ndim)
        corner = self[_covered("gather", self, index, axis)]
        return _core.take_along_axis(corner, _core.check_indices(index, self.shape[axis]), axis)

    def scatter(
        self: Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: Number | None = None
    ) -> Tensor:
        """A copy with the elements that `gather` would read replaced, by those of `src` or by one value."""
        source = value if src is None else src
        if source is None or (src is not None and value is not None):
            raise DTypeError("scatter: give either src or value")
        return _scatter("scatter", self, dim, index, source, False)

    def scatter_add(self: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
        """A copy with `src` added to the elements that `gather` would read. Repeated positions accumulate."""
        return _scatter("scatter_add", self, dim, index, src, True)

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

    def add(self: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`self + alpha * other`."""
        return _with_scaled("add", self, other, alpha)

    def sub(self: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`self - alpha * other`."""
        return _with_scaled("subtract", self, other, alpha)

    def mm(self: Tensor, mat2: Tensor) -> Tensor:
        """The product of two matrices."""
        return _product("mm", 2, self, mat2)

    def bmm(self: Tensor, mat2: Tensor) -> Tensor:
        """The products of two equally long batches of matrices."""
        return _product("bmm", 3, self, mat2)

    def clamp_min(self: Tensor, min: Operand) -> Tensor:
        """`clamp` from below only."""
        return elementwise.clip(self, min, None)

    def clamp_max(self: Tensor, max: Operand) -> Tensor:
        """`clamp` from above only."""
        return elementwise.clip(self, None, max)

    def lerp(self: Tensor, end: Operand, weight: Operand) -> Tensor:
        """`self + weight * (end - self)`, which is exact at both ends."""
        start, end = map(as_real, elementwise.promoted(self, end))
        start, end, dtype = widened(start), widened(end), start.dtype
        gap = end - start
        if type(weight) is float:
            return cast(start + gap * weight if weight < 0.5 else end - gap * (1 - weight), dtype)
        weight = creation.as_operand(weight, start.dtype)
        return cast(_core.where(weight < 0.5, start + gap * weight, end - gap * (1 - weight)), dtype)

    def relu(self: Tensor) -> Tensor:
        """Zero in place of each negative value."""
        return _core.ops.relu(self)

    def log_softmax(self: Tensor, dim: int = -1) -> Tensor:
        """The logarithm of `softmax`, accurate also where that underflows."""
        return _core.ops.softmax(self, dim, True)

    def norm(self: Tensor, p: float | str | None = "fro", dim: Axes = None, keepdim: bool = False) -> Tensor:
        """The vector norm of order `p`, by default 2, over some axes; by default, over all."""
        if isinstance(p, str) and p != "fro":
            raise InvalidValueError(f"norm: the order must be a number or 'fro', not {p!r}")
        return linalg.vector_norm(self, axis=dim, keepdims=keepdim, ord=2 if p is None or isinstance(p, str) else p)


def unrounded(value: Any) -> Any:
    """A half-precision tensor in float32, so that a product of it is not rounded before it is added."""
    return widened(value) if isinstance(value, Tensor) else value


def _with_scaled(operation: str, x: Tensor, other: Operand, factor: Number) -> Tensor:
    term = scaled(other, factor)
    result = _core.binary(operation, x, term)
    if term is not other and isinstance(other, Tensor) and other.dtype in dtypes.HALVES:
        return cast(result, dtypes.result_type(x, other))
    return result


def scaled(value: Operand, factor: Number) -> Operand:
    if not is_open(factor) and factor == 1:
        return value
    value = unrounded(value)
    return value * factor if isinstance(value, dtypes.PYTHON_NUMBERS) else _core.binary("multiply", value, factor)


class Conversions:
    half, bfloat16 = _converter(dtypes.float16), _converter(dtypes.bfloat16)
    float, double = _converter(dtypes.float32), _converter(dtypes.float64)
    bool, int, long = _converter(dtypes.bool), _converter(dtypes.int32), _converter(dtypes.int64)

    def to(
        self: Tensor,
        *targets: DType | Device | Tensor | str,
        dtype: DType | None = None,
        device: DeviceLike = None,
        copy: builtins.bool = False,
    ) -> Tensor:
        """The tensor in a dtype, on a device, or like another tensor: itself, if nothing changes."""
        for target in targets:
            if isinstance(target, Device | str):
                device = target
            elif dtype is None:
                device = target.device if isinstance(target, Tensor) else device
                dtype = target.dtype if isinstance(target, Tensor) else as_dtype(target)
            else:
                raise DTypeError("to: give one dtype")
        return dtypes.astype(self, dtype or self.dtype, copy=copy, device=device)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        """The tensor in the dtype of `other`: itself, if it has that already."""
        return cast(self, other.dtype)

    def cpu(self: Tensor) -> Tensor:
        """The tensor on the CPU: itself, if it is there already."""
        return self.to_device("cpu")
