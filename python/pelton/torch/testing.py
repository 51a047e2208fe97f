"""Assertions for tests."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import pelton as pt
from pelton._utils.lacking import lacking
from pelton.errors import InvalidValueError

# The relative and the absolute tolerance that PyTorch gives each dtype.
_TOLERANCES = {
    pt.float16: (1e-3, 1e-5),
    pt.bfloat16: (1.6e-2, 1e-5),
    pt.float32: (1.3e-6, 1e-5),
    pt.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises an AssertionError unless two tensors, arrays or numbers are close, or all those of two lists or dicts."""
    if (rtol is None) != (atol is None):
        raise InvalidValueError("assert_close: give both rtol and atol, or neither")
    checked = ["shape", *["dtype"] * check_dtype, *["device"] * check_device]

    def problem(actual: Any, expected: Any) -> str | None:
        if isinstance(actual, Mapping | Sequence) and isinstance(expected, Mapping | Sequence):
            keys = [{*each} if isinstance(each, Mapping) else {*range(len(each))} for each in (actual, expected)]
            if keys[0] != keys[1]:
                return f"only one has the items {keys[0] ^ keys[1]}"
            return next(
                (f"{why}, at [{key!r}]" for key in keys[0] if (why := problem(actual[key], expected[key]))), None
            )
        if actual is None or expected is None:
            return None if actual is expected else "only one is None"
        a, b = (x if isinstance(x, pt.Tensor) else pt.asarray(np.asarray(x)) for x in (actual, expected))
        for name in ["shape"] if isinstance(actual, int | float) else checked:
            if getattr(a, name) != getattr(b, name):
                return f"the {name} is {getattr(a, name)}, not {getattr(b, name)}"
        defaults = np.max([_TOLERANCES.get(x.dtype, (0, 0)) for x in (a, b)], axis=0)
        relative, absolute = defaults if rtol is None or atol is None else (rtol, atol)
        found, wanted = a.numpy(), b.numpy()
        is_far = (
            found != wanted
            if not (relative or absolute or equal_nan)
            else ~np.isclose(found, wanted, relative, absolute, equal_nan)
        )
        if not is_far.any():
            return None
        first = tuple(np.argwhere(is_far)[0].tolist())
        return f"{is_far.sum()} of {is_far.size} elements differ, first at {first}: {found[first]}, not {wanted[first]}"

    if why := problem(actual, expected):
        raise AssertionError(msg(why) if callable(msg) else msg or why)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.testing")
