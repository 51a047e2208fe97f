"""How a tensor is shown. NumPy's print options apply."""

import numpy as np

from pelton import _core
from pelton._array.arguments import Array, along
from pelton._array.dtypes import PYTHON_DTYPES, float32
from pelton._core import Tensor
from pelton._state.devices import CPU
from pelton.errors import Error

_PREFIX = "Tensor("


def describe(x: Tensor) -> str:
    if _core.is_tracing():
        return f"{_PREFIX}shape={x.shape}, dtype={x.dtype.name}, traced)"
    options = np.get_printoptions()
    is_large = x.size > options["threshold"]
    facts = [f"shape={x.shape}"] if is_large or (x.size == 0 and x.ndim > 1) else []
    if x.dtype not in PYTHON_DTYPES.values() or (x.size == 0 and x.dtype is not float32):
        facts.append(f"dtype={x.dtype.name}")
    if x.device != CPU:
        facts.append(f"device='{x.device}'")
    if x.requires_grad:
        facts.append("requires_grad=True")
    try:
        shown = _corners(x.detach().cpu(), options["edgeitems"]) if is_large else x.numpy()
    except Error as error:
        return f"{_PREFIX}shape={x.shape}, dtype={x.dtype.name}, failed with {type(error).__name__}: {error})"
    values = np.array2string(shown, separator=", ", prefix=_PREFIX, threshold=0 if is_large else None)
    return f"{_PREFIX}{', '.join([values, *facts])})"


def _corners(x: Tensor, edge: int, axis: int = 0) -> Array:
    """The ends of each long axis, with one more line between them for NumPy to replace by an ellipsis."""
    if axis == x.ndim:
        return x.numpy()
    size = x.shape[axis]
    ends = [slice(edge + 1), slice(size - edge, None)] if size > 2 * edge else [slice(None)]
    return np.concatenate([_corners(x[along(axis, end)], edge, axis + 1) for end in ends], axis)
