"""Between users' arrays and the extension's values."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._array.host import can_share, row_major
from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError

NUMPY_NAMES = {onnx_name: numpy_name for _, onnx_name, numpy_name, _ in _core.onnx_elements()}
ONNX_NAMES = {numpy_name: onnx_name for onnx_name, numpy_name in NUMPY_NAMES.items()}
CODES = {numpy_name: code for code, _, numpy_name, _ in _core.onnx_elements()}
BITS = {numpy_name: bits for _, _, numpy_name, bits in _core.onnx_elements()}
STRINGS = NUMPY_NAMES["string"]


def is_in_numpy(name: str) -> bool:
    return name in (STRINGS, "bool") or hasattr(np, name)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if is_in_numpy(name):
        return np.dtype(name)
    try:
        import ml_dtypes  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        raise UnsupportedError(f"NumPy has no {name} without the ml_dtypes package; pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@cache
def element_name(dtype: np.dtype[Any]) -> str:
    return STRINGS if dtype.kind in "OUST" else dtype.name


def as_array(data: Any, subject: str) -> NDArray[Any]:
    try:
        array = np.asarray(data)
    except (ValueError, OverflowError) as error:
        raise InvalidValueError(f"{subject} is not an array: {error}") from None
    if element_name(array.dtype) not in CODES:
        raise DTypeError(f"{subject} has dtype {array.dtype}, which ONNX models cannot take")
    return array


def converted(array: NDArray[Any], element: str, subject: str) -> NDArray[Any]:
    """As another element type, where that loses nothing but the precision of floats."""
    own = element_name(array.dtype)
    if own == element:
        return array
    problem = f"{subject} is {'string' if own == STRINGS else own}, but the model needs {ONNX_NAMES[element]}"
    if STRINGS in (own, element) and array.size:
        raise DTypeError(problem)
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(element))
        if "float" in element:
            is_kept = np.isfinite(result) == np.isfinite(array)
        else:
            is_kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    if not np.all(is_kept):
        raise DTypeError(f"{problem}, which cannot hold its value {array[~is_kept].flat[0]}")
    return result


def from_array(array: NDArray[Any], subject: str, share: bool) -> Any:
    name = element_name(array.dtype)
    if name == STRINGS:
        return name, list(array.shape), [_text(item, subject) for item in array.flat]
    dtype = _core.DTYPES.get(name)
    # NumPy lets a bool hold any byte, which only a copy puts right.
    share = share and name != "bool" and can_share(array)
    array = array if share else row_major(array)
    if dtype is None:
        return name, _core.from_numpy(array.view(np.uint8), _core.DTYPES["uint8"], share)
    return _core.from_numpy(array.view(np.uint16) if name == "bfloat16" else array, dtype, share)


def _text(item: object, subject: str) -> str:
    try:
        if isinstance(item, str | bytes):
            return (item.encode() if isinstance(item, str) else item).decode()
    except UnicodeError as error:
        raise InvalidValueError(f"{subject} holds a string that is not Unicode text: {error}") from None
    raise DTypeError(f"{subject} must hold strings, not {type(item).__name__}")


def describe(value: Any) -> tuple[str, tuple[int, ...]]:
    """The element type and the shape of a value that is a tensor."""
    if isinstance(value, Tensor):
        return value.dtype.name, value.shape
    return value[0], (tuple(value[1]) if value[0] == STRINGS else value[1].shape)


def read_into(value: Any, target: NDArray[Any]) -> None:
    """`target` has the value's element type and shape."""
    if isinstance(value, tuple) and value[0] == STRINGS:
        target.flat[:] = value[2]
    elif target.flags.c_contiguous and target.dtype.isnative:
        _core.read_into(value if isinstance(value, Tensor) else value[1], target.reshape(-1).view(np.uint8))
    else:
        target[...] = to_numpy(value)


def to_numpy(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [to_numpy(item) for item in value]
    element, shape = describe(value)
    array = np.empty(shape, numpy_dtype(element))
    read_into(value, array)
    return array
