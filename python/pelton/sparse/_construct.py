"""Making sparse tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pelton._array.arguments import integers
from pelton._array.creation import asarray
from pelton._array.manipulation import stack
from pelton._array.searching import nonzero
from pelton._core import Tensor
from pelton._state.devices import DeviceLike
from pelton.errors import DTypeError, InvalidValueError
from pelton.sparse import _checks
from pelton.sparse._tensor import SparseTensor, assemble


def coo(indices: Any, values: Any, shape: Sequence[int], *, device: DeviceLike = None) -> SparseTensor:
    """`values[k]` lies at `indices[:, k]`: `indices` has a row for each axis. Values at one place add up."""
    shape, values = _shape(shape), _values(values, device, rank=1)
    indices = _checks.index_tensor(indices, "indices", values.device)
    if indices.shape != (expected := (len(shape), values.shape[0])):
        raise InvalidValueError(f"indices must have shape {expected}, a row for each axis, not {indices.shape}")
    return assemble("coo", shape, values, _checks.within(indices, shape, "indices"))


def csr(indptr: Any, indices: Any, values: Any, shape: Sequence[int], *, device: DeviceLike = None) -> SparseTensor:
    """Row `i` has the columns `indices[indptr[i]:indptr[i + 1]]`, with the same slice of `values`."""
    return _compressed("csr", indptr, indices, _values(values, device, rank=1), _shape(shape))


def csc(indptr: Any, indices: Any, values: Any, shape: Sequence[int], *, device: DeviceLike = None) -> SparseTensor:
    """As `csr`, column by column."""
    return _compressed("csc", indptr, indices, _values(values, device, rank=1), _shape(shape))


def bsr(indptr: Any, indices: Any, values: Any, shape: Sequence[int], *, device: DeviceLike = None) -> SparseTensor:
    """As `csr`, with rows and columns of blocks. `values` is `(blocks, height, width)`."""
    return _compressed("bsr", indptr, indices, _values(values, device, rank=3), _shape(shape))


def from_dense(x: Any) -> SparseTensor:
    """The elements that are not zero, by coordinates. Gradients flow back to them. It waits."""
    if hasattr(x, "tocoo"):
        raise DTypeError("from_dense: this is one of SciPy's sparse arrays; use from_scipy")
    x = asarray(x)
    _shape(x.shape)
    places = nonzero(x)
    return assemble("coo", x.shape, x[places], stack(places))


def from_scipy(matrix: Any, *, device: DeviceLike = None) -> SparseTensor:
    """A copy of one of SciPy's sparse arrays or matrices. CSR, CSC and BSR keep their format; others become COO."""
    if not hasattr(matrix, "tocoo"):
        raise DTypeError(f"from_scipy: expected one of SciPy's sparse arrays, not {type(matrix).__name__}")
    make = {"csr": csr, "csc": csc, "bsr": bsr}.get(matrix.format)
    if make is not None and matrix.ndim == 2:
        # SciPy allows unused room at the end.
        stored = slice(matrix.indptr[-1])
        return make(matrix.indptr, matrix.indices[stored], matrix.data[stored], matrix.shape, device=device)
    matrix = matrix.tocoo()
    coordinates = matrix.coords if hasattr(matrix, "coords") else (matrix.row, matrix.col)
    return coo(np.stack(coordinates), matrix.data, matrix.shape, device=device)


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(integers("the shape", shape))
    if not sizes or any(not 0 <= size < 2**63 for size in sizes):
        raise InvalidValueError(f"a sparse tensor needs one or more sizes from 0 up to 2**63, not {sizes}")
    return sizes


def _values(data: Any, device: DeviceLike, rank: int) -> Tensor:
    values = asarray(data, device=device)
    if values.ndim != rank:
        raise InvalidValueError(f"values must be {rank}-d, not of shape {values.shape}")
    return values


def _compressed(format: str, indptr: Any, indices: Any, values: Tensor, shape: tuple[int, ...]) -> SparseTensor:
    count, *block = values.shape
    if len(shape) != 2:
        raise InvalidValueError(f"{format} is for matrices, not for shape {shape}; use coo")
    if block and any(side == 0 or size % side for size, side in zip(shape, block, strict=True)):
        raise InvalidValueError(f"blocks of shape {tuple(block)} do not tile shape {shape}")
    grid = [size // side for size, side in zip(shape, block or (1, 1), strict=True)]
    lines, others = reversed(grid) if format == "csc" else grid
    indices = _checks.index_tensor(indices, "indices", values.device)
    if indices.shape != (count,):
        raise InvalidValueError(f"indices must have shape ({count},), to suit the values, not {indices.shape}")
    indptr = _checks.pointers(_checks.index_tensor(indptr, "indptr", values.device), lines, count)
    return assemble(format, shape, values, _checks.within(indices, [others], "indices"), indptr)
