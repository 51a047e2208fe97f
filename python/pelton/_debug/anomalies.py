import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pelton._core import Tensor
from pelton._debug import observers
from pelton._debug.observers import Operation
from pelton.errors import AnomalyError


def detect_anomaly() -> AbstractContextManager[None]:
    """Within it, the first operation that gives a NaN, or makes an infinity, raises an error that names its line.

    In a backward pass, that is the line of the forward operation, if the block has seen it.
    Infinities that are given, as in a mask, pass.
    """
    return observers.installed(observers.checks, _check)


def _check(operation: Operation) -> AnomalyError | None:
    name, is_elementwise, site, _, operands, results, _ = operation
    if not operands or not _has(results, lambda values: ~np.isfinite(values)):
        return None
    if _has(results, np.isnan):
        finding = "passed on a NaN that it was given" if _has(operands, np.isnan) else "gave a NaN"
    elif _were_given_infinities(operands, results[0] if is_elementwise else None):
        return None
    else:
        finding = "gave an infinity"
    where = f" at {site}" if site else ""
    return AnomalyError(f"{name}{where} {finding}; its operands were {', '.join(map(_described, operands))}")


def _were_given_infinities(operands: list[Tensor], elementwise_result: Tensor | None) -> bool:
    if elementwise_result is None:
        return _has(operands, np.isinf)
    is_given = functools.reduce(np.logical_or, (np.isinf(operand.numpy()) for operand in operands))
    return not (np.isinf(elementwise_result.numpy()) & ~is_given).any()


def _has(tensors: list[Tensor], test: Callable[[Any], Any]) -> bool:
    return any(test(tensor.numpy()).any() for tensor in tensors if tensor.dtype.is_floating_point)


def _described(tensor: Tensor) -> str:
    values = tensor.numpy().astype(np.float64)
    numbers = values[~np.isnan(values)]
    gaps = values.size - numbers.size
    extent = f" from {numbers.min():.4g} to {numbers.max():.4g}" if numbers.size else ""
    return f"{tensor.dtype.name}{tensor.shape}{extent}" + f" with {gaps:,} NaN" * bool(gaps)
