"""Stand-ins for the names that pickles of Python's containers and of NumPy's numbers refer to."""

import re
from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from pelton._io.pickles import Deferred, key, keyed
from pelton.errors import InvalidValueError


class _DType(Deferred):
    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[biufc]\d\d?", code):
            raise InvalidValueError(f"it holds NumPy data of type {code[:20]!r}, and only numbers are read")
        self._dtype = np.dtype(code)

    def take_state(self, state: Any) -> None:
        self._dtype = self._dtype.newbyteorder(state[1])

    def make(self) -> np.dtype[Any]:
        return self._dtype


class _Array(Deferred):
    def __init__(self, *_empty: object) -> None:
        self._array: Any = None

    def take_state(self, state: Any) -> None:
        _version, shape, dtype, is_fortran, data = state
        self._array = _array(data, dtype, shape, "F" if is_fortran else "C")

    def make(self) -> Any:
        return self._array


def _array(data: bytes, dtype: _DType, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(data, _DType.make(dtype)).reshape(shape, order=order).copy("K")


def _scalar(dtype: _DType, data: bytes) -> Any:
    """It is a Python number, as it is when `save` has written it."""
    return np.frombuffer(data, _DType.make(dtype)).item()


def _pairs(source: Any) -> list[tuple[Any, Any]]:
    return keyed(source.items() if isinstance(source, dict) else source)


_BUILT_IN = {
    "set": lambda items: set(map(key, items)),
    "frozenset": lambda items: frozenset(map(key, items)),
    "bytes": lambda: b"",
    "bytearray": lambda data=b"": bytearray(memoryview(data)),
    "complex": lambda real, imaginary: complex(real, imaginary),
}
_NUMPY = {"multiarray._reconstruct": _Array, "multiarray.scalar": _scalar, "numeric._frombuffer": _array}

NAMES: dict[str, Any] = {
    "collections.OrderedDict": lambda pairs=(): OrderedDict(_pairs(pairs)),
    "collections.Counter": lambda counts: Counter(dict(_pairs(counts))),
    # This is how protocol 2 spells bytes.
    "_codecs.encode": lambda text, _encoding: str.encode(text, "latin-1"),
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    **{f"{module}.{name}": each for module in ("builtins", "__builtin__") for name, each in _BUILT_IN.items()},
    **{f"numpy.{module}.{name}": each for module in ("core", "_core") for name, each in _NUMPY.items()},
}
