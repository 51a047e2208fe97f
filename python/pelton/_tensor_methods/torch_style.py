# mypy: disable-error-code="misc"
"""PyTorch's methods that NumPy does not have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pelton import _core, linalg
from pelton._array import creation, dtypes, elementwise, manipulation, products, random, reductions, searching
from pelton._array.arguments import Axes, Ints, Number, Operand, all_if_empty, along, axis_index, spread, taking_scalars
from pelton._array.dtypes import as_real, cast, widened
from pelton._core import DType, Tensor
from pelton._tensor_methods.numpy_style import reduction_method
from pelton._tracing.numbers import is_open, surely_equal
from pelton.errors import InvalidValueError


def _product(operation: str, ndim: int, a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != ndim or b.ndim != ndim or a.shape[:-2] != b.shape[:-2]:
        raise InvalidValueError(
            f"{operation}: needs {ndim} dimensions each, and does not broadcast {a.shape} and {b.shape}; use @"
        )
    return a @ b


def _creator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, /, *sizes: Ints, size: Ints = (), dtype: DType | None = None, **options: Any) -> Tensor:
        return function(spread(function.__name__, sizes or [size]), dtype or x.dtype, **{"device": x.device} | options)

    method.__name__, method.__doc__ = (
        f"new_{function.__name__}",
        f"`pelton.{function.__name__}` in this tensor's dtype, and on its device.",
    )
    return method


def _of_two(name: str) -> Callable[[Tensor, Operand], Tensor]:
    def method(x: Tensor, /, other: Operand) -> Tensor:
        return _core.binary(name, x, other)

    method.__doc__ = getattr(elementwise, name).__doc__
    return method


class TorchMethods:
    abs, neg, sign = elementwise.abs, elementwise.negative, elementwise.sign
    floor, ceil, trunc = elementwise.floor, elementwise.ceil, elementwise.trunc
    square, sqrt, rsqrt, reciprocal = elementwise.square, elementwise.sqrt, elementwise.rsqrt, elementwise.reciprocal
    exp, expm1, log, log1p = elementwise.exp, elementwise.expm1, elementwise.log, elementwise.log1p
    log2, log10, erf, sigmoid = elementwise.log2, elementwise.log10, elementwise.erf, elementwise.sigmoid
    sin, cos, tan, tanh = elementwise.sin, elementwise.cos, elementwise.tan, elementwise.tanh
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    mul, remainder, clamp = _of_two("multiply"), _of_two("remainder"), elementwise.clip
    maximum, minimum, logical_not = _of_two("maximum"), _of_two("minimum"), elementwise.logical_not
    eq, ne, lt, le = _of_two("equal"), _of_two("not_equal"), _of_two("less"), _of_two("less_equal")
    gt, ge = _of_two("greater"), _of_two("greater_equal")
    matmul, logsumexp, topk = products.matmul, taking_scalars(reductions.logsumexp), taking_scalars(searching.topk)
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

    @property
    def real(self: Tensor) -> Tensor:
        """The tensor itself: there are no complex dtypes."""
        return self

    def numel(self: Tensor) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def dim(self: Tensor) -> int:
        """The number of axes."""
        return self.ndim

    def is_floating_point(self: Tensor) -> bool:
        """Whether the dtype is a float."""
        return self.dtype.is_floating_point

    def clone(self: Tensor, *, memory_format: object = None) -> Tensor:
        """The same values in row-major memory of their own. Gradients flow back through it."""
        return _core.copy(self)

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        """A view in the shape of `other`."""
        return self.view(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        """`reshape` to the shape of `other`."""
        return self.reshape(other.shape)

    def permute(self: Tensor, *unnamed: Ints, dims: Ints = ()) -> Tensor:
        """A view whose axis `i` is axis `dims[i]` of this tensor."""
        return _core.permute_dims(self, spread("permute", unnamed or [dims]))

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

    def expand(self: Tensor, *sizes: Ints, size: Ints = ()) -> Tensor:
        """A view broadcast to a shape, in which -1 keeps an axis's size."""
        shape = list(spread("expand", sizes or [size]))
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
        return manipulation.roll(self, shifts, all_if_empty(dims))

    def tile(self: Tensor, *unnamed: Ints, dims: Ints = ()) -> Tensor:
        """Repeats the whole, so many times along each of the last axes."""
        return manipulation.tile(self, spread("tile", unnamed or [dims]))

    def repeat_interleave(
        self: Tensor, repeats: Operand, dim: int | None = None, *, output_size: int | None = None
    ) -> Tensor:
        """Repeats each element along an axis; by default, of the flattened tensor. `output_size` is not needed."""
        return manipulation.repeat(self, repeats, dim)

    def tril(self: Tensor, diagonal: int = 0) -> Tensor:
        """Each matrix with zeros above a diagonal."""
        return creation.tril(self, diagonal)

    def triu(self: Tensor, diagonal: int = 0) -> Tensor:
        """Each matrix with zeros below a diagonal."""
        return creation.triu(self, diagonal)

    def add(self: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`self + alpha * other`."""
        return _with_scaled("add", self, other, alpha)

    def sub(self: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`self - alpha * other`."""
        return _with_scaled("subtract", self, other, alpha)

    def pow(self: Tensor, exponent: Operand) -> Tensor:
        """`self ** exponent`."""
        return _core.binary("pow", self, exponent)

    def div(self: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`self / other`, as it is or rounded by "trunc" or "floor"."""
        if rounding_mode == "trunc":
            return _core.ops.truncated_quotient(self, other)
        if rounding_mode not in (None, "floor"):
            raise InvalidValueError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
        return _core.binary("floor_divide" if rounding_mode else "divide", self, other)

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

    @taking_scalars
    def softmax(self: Tensor, dim: int | None = None, dtype: DType | None = None, *, axis: int | None = None) -> Tensor:
        """`exp(x)`, scaled to sum to 1 along an axis; by default, along the last."""
        return reductions.softmax(cast(self, dtype or self.dtype), axis, dim=dim)

    @taking_scalars
    def log_softmax(self: Tensor, dim: int = -1, dtype: DType | None = None) -> Tensor:
        """The logarithm of `softmax`, accurate also where that underflows."""
        return _core.ops.softmax(cast(self, dtype or self.dtype), dim, True)

    @taking_scalars
    def norm(
        self: Tensor, p: float | str | None = "fro", dim: Axes = None, keepdim: bool = False, dtype: DType | None = None
    ) -> Tensor:
        """The vector norm of order `p`, by default 2, over some axes; by default, over all. "nuc" is a matrix norm."""
        x = cast(self, dtype or self.dtype)
        if isinstance(p, str) and p != "fro":
            return linalg.norm(x, p, dim, keepdim)
        return linalg.vector_norm(x, axis=dim, keepdims=keepdim, ord=2 if p is None or isinstance(p, str) else p)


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
