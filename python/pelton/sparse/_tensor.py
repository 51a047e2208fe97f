"""The sparse tensor."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from pelton import _core
from pelton._array.arguments import integers
from pelton._array.creation import arange, as_operand, zeros
from pelton._array.dtypes import bfloat16, float16, float32, int64
from pelton._array.dtypes import bool as bool_
from pelton._array.manipulation import broadcast_arrays, moveaxis, stack
from pelton._core import Device, DType, Tensor
from pelton._state.devices import DeviceLike, moved
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.sparse import _coordinates

_TRANSPOSED = {"coo": "coo", "csr": "csc", "csc": "csr", "bsr": "bsc", "bsc": "bsr"}
_COMPRESSED_AXIS = {"csr": 0, "bsr": 0, "csc": 1, "bsc": 1}


# A dataclass, so that jit and the transforms find the tensors in it.
@dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseTensor:
    """A tensor that is zero but for its `values`, through which gradients flow. Values at one place add up.

    `format` is "coo", "csr", "csc", "bsr", or "bsc" for a transposed "bsr". `values`, `indices` and `indptr` are as the
    function of that name takes them. "coo" has no `indptr`.
    """

    format: str
    shape: tuple[int, ...]
    values: Tensor
    indices: Tensor
    indptr: Tensor | None

    is_sparse: ClassVar[bool] = True
    # Makes NumPy's `@` give way to ours.
    __array_ufunc__: ClassVar[None] = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise DTypeError("make a sparse tensor with coo, csr, csc, bsr, from_dense or from_scipy")

    def __repr__(self) -> str:
        return f"<{self.format} tensor {self.dtype.name}{self.shape} with {self.nnz} stored values on {self.device}>"

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise DTypeError("a sparse tensor does not become dense by itself; call to_dense()")

    @property
    def dtype(self) -> DType:
        """That of the values."""
        return self.values.dtype

    @property
    def device(self) -> Device:
        """Where the values and the indices are."""
        return self.values.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of stored values, with any zeros among them."""
        return self.values.numel()

    @property
    def T(self) -> "SparseTensor":
        """With the axes reversed. Nothing is sorted: "csr" becomes "csc"."""
        values = self.values.swapaxes(1, 2) if self.values.ndim == 3 else self.values
        indices = self.indices[::-1] if self.indptr is None else self.indices
        return assemble(_TRANSPOSED[self.format], self.shape[::-1], values, indices, self.indptr)

    def with_values(self, values: Tensor) -> "SparseTensor":
        """Other values at the same places."""
        values = as_operand(values)
        if values.shape != self.values.shape:
            raise InvalidValueError(f"the values must have shape {self.values.shape}, not {values.shape}")
        return assemble(self.format, self.shape, moved(values, self.device), self.indices, self.indptr)

    def astype(self, dtype: DType) -> "SparseTensor":
        """With the values converted."""
        return self.with_values(self.values.astype(dtype))

    def to_device(self, device: DeviceLike) -> "SparseTensor":
        """The same on another device."""
        indptr = None if self.indptr is None else moved(self.indptr, device)
        return assemble(self.format, self.shape, moved(self.values, device), moved(self.indices, device), indptr)

    def to_dense(self) -> Tensor:
        """An ordinary tensor."""
        if self.format != "coo":
            return self.to_coo().to_dense()
        # Made first, so that a shape that is too large fails before its positions overflow.
        flat = zeros(self.shape, int64 if self.dtype is bool_ else self.dtype, device=self.device).reshape(-1)
        positions = self.indices[0]
        for axis in range(1, self.ndim):
            positions = positions * self.shape[axis] + self.indices[axis]
        flat = _core.put_along_axis(flat, positions, self.values.astype(flat.dtype), 0, True)
        return flat.reshape(self.shape).astype(self.dtype)

    def to_coo(self) -> "SparseTensor":
        """By coordinates, in the order in which the values are stored."""
        if self.indptr is None:
            return self
        if _COMPRESSED_AXIS[self.format] == 1:
            return self.T.to_coo().T
        count, height, width = self._blocks().shape
        rows = _coordinates.expanded(self.indptr, count)[:, None, None] * height
        rows = rows + arange(height, device=self.device)[:, None]
        columns = self.indices[:, None, None] * width + arange(width, device=self.device)
        indices = stack(broadcast_arrays(rows, columns)).reshape(2, self.nnz)
        return assemble("coo", self.shape, self.values.reshape(self.nnz), indices)

    def to_csr(self) -> "SparseTensor":
        """By compressed rows, which multiply fastest."""
        if self.format == "csr":
            return self
        values, rows, columns = self._entries()
        order = _coordinates.sorted_order(rows, columns)
        indptr = _coordinates.compressed(rows[order], self.shape[0])
        return assemble("csr", self.shape, values[order], columns[order], indptr)

    def to_csc(self) -> "SparseTensor":
        """By compressed columns."""
        return self.T.to_csr().T

    def to_bsr(self, blocksize: tuple[int, int]) -> "SparseTensor":
        """By compressed rows of blocks, `(height, width)` each. A block is stored if any value lies in it. It waits."""
        values, rows, columns = self._entries()
        sides = integers("to_bsr", blocksize)
        if len(sides) != 2 or any(side < 1 or size % side for size, side in zip(self.shape, sides, strict=True)):
            raise InvalidValueError(f"blocks of shape {tuple(sides)} do not tile shape {self.shape}")
        height, width = sides
        order = _coordinates.sorted_order(rows // height, columns // width)
        rows, columns = rows[order], columns[order]
        firsts, numbers = _coordinates.groups(rows // height, columns // width)
        places = stack([numbers, rows % height, columns % width])
        blocks = assemble("coo", (firsts.shape[0], height, width), values[order], places).to_dense()
        indptr = _coordinates.compressed(rows[firsts] // height, self.shape[0] // height)
        return assemble("bsr", self.shape, blocks, columns[firsts] // width, indptr)

    def to_scipy(self) -> Any:
        """A copy as one of SciPy's sparse arrays. SciPy has no half precision, so that comes as float32."""
        from scipy import sparse  # type: ignore[import-untyped, unused-ignore]

        if self.format == "bsc":
            return self.T.to_scipy().T
        values = self.values.astype(float32 if self.dtype in (float16, bfloat16) else self.dtype).numpy()
        if self.indptr is None:
            return sparse.coo_array((values, tuple(self.indices.numpy())), shape=self.shape)
        make = getattr(sparse, f"{self.format}_array")
        return make((values, self.indices.numpy(), self.indptr.numpy()), shape=self.shape)

    def __matmul__(self, other: Any) -> Tensor:
        x = self._other_factor(other, axis=-2, size=self.shape[-1])
        if x.ndim == 2:
            return self._times(x)
        return self._along_first_axis(x) if x.ndim == 1 else moveaxis(self._along_first_axis(moveaxis(x, -2, 0)), 0, -2)

    def __rmatmul__(self, other: Any) -> Tensor:
        x = self._other_factor(other, axis=-1, size=self.shape[0])
        return moveaxis(self.T._along_first_axis(moveaxis(x, -1, 0)), 0, -1)

    def _other_factor(self, other: Any, axis: int, size: int) -> Tensor:
        if isinstance(other, SparseTensor):
            raise UnsupportedError("matmul: one factor must be dense; call to_dense() on it")
        self._require_matrix()
        x = as_operand(other)
        if x.ndim == 0 or x.shape[max(axis, -x.ndim)] != size:
            raise InvalidValueError(f"matmul: shape {x.shape} does not fit a sparse matrix of shape {self.shape}")
        return x

    def _along_first_axis(self, x: Tensor) -> Tensor:
        first, *rest = x.shape
        return self._times(x.reshape(first, math.prod(rest))).reshape(self.shape[0], *rest)

    def _times(self, matrix: Tensor) -> Tensor:
        if self.dtype is bool_ and matrix.dtype is bool_:
            return self._times(matrix.astype(int64)).astype(bool_)
        blocks, axis = self._blocks(), _COMPRESSED_AXIS.get(self.format)
        if self.indptr is None:
            rows, columns = self.indices[0], self.indices[1]
        else:
            rows, columns = (self.indices, self.indptr) if axis else (self.indptr, self.indices)
        _, height, width = blocks.shape
        grid = self.shape[0] // height, self.shape[1] // width
        return _core.sparse_product((blocks, rows, columns, axis, grid), matrix)

    def _blocks(self) -> Tensor:
        return self.values if self.values.ndim == 3 else self.values[:, None, None]

    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The values, with the row and the column of each."""
        self._require_matrix()
        entries = self.to_coo()
        return entries.values, entries.indices[0], entries.indices[1]

    def _require_matrix(self) -> None:
        if self.ndim != 2:
            raise InvalidValueError(f"this needs a sparse matrix, not shape {self.shape}")


def assemble(
    format: str, shape: tuple[int, ...], values: Tensor, indices: Tensor, indptr: Tensor | None = None
) -> SparseTensor:
    """From parts that are known to be right."""
    sparse = object.__new__(SparseTensor)
    vars(sparse).update(format=format, shape=shape, values=values, indices=indices, indptr=indptr)
    return sparse
