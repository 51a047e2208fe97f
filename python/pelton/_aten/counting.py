"""Distinct values and histograms. Most wait for their operand, which decides the size of the result."""

from typing import Any

from pelton import _core
from pelton._array import sets
from pelton._array.creation import ones_like, zeros
from pelton._array.dtypes import INTEGERS, cast, float32, float64, int64
from pelton._aten.table import aten
from pelton._core import Tensor
from pelton.errors import InvalidValueError


def _wanted(values: Tensor, inverse: Tensor, counts: Tensor, return_inverse: bool, return_counts: bool) -> Any:
    extras = [inverse] * return_inverse + [counts] * return_counts
    return (values, *extras) if extras else values


@aten
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values or slices, ascending; then, if asked, each element's place among them, and their counts."""
    if dim is None:
        values, _, inverse, counts = sets.unique_all(input)
        return _wanted(values, inverse, counts, return_inverse, return_counts)
    slices = input.movedim(dim, 0)
    order = _core.arange(len(slices))
    # Stable sorts by each column in turn, the first one last, order the slices as words are ordered.
    for column in reversed(slices.unsqueeze(-1).flatten(1).unbind(1)):
        order = order[column[order].argsort()]
    values, runs, counts = unique_consecutive(input.index_select(dim, order), True, True, dim)
    return _wanted(values, runs[order.argsort()], counts, return_inverse, return_counts)


@aten
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique`, where only neighbours count as repeats."""
    slices = input.flatten() if dim is None else input.movedim(dim, 0)
    differs = (slices != slices.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    is_first = differs | (_core.arange(len(slices)) == 0)
    values, runs = slices[is_first], is_first.cumsum(0) - 1
    inverse = runs.reshape(input.shape) if dim is None else runs
    counts = _totals(runs, ones_like(runs), len(values))
    return _wanted(values.movedim(0, dim or 0), inverse, counts, return_inverse, return_counts)


def _totals(bins: Tensor, weights: Tensor, count: int) -> Tensor:
    return zeros(count, weights.dtype, device=bins.device).index_add(0, bins, weights)


@aten
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs in a vector, or the sum of its weights."""
    if input.ndim != 1 or input.dtype not in INTEGERS or minlength < 0 or (len(input) and input.min() < 0):
        raise InvalidValueError("bincount: needs a vector of integers, and neither they nor minlength may be negative")
    weights = (
        ones_like(input, int64) if weights is None else weights if weights.dtype is float32 else cast(weights, float64)
    )
    return _totals(cast(input, int64), weights, max(minlength, int(input.max()) + 1 if len(input) else 0))


@aten
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max`, or if these are equal, over the range of the values."""
    values = input.detach().flatten()
    if min == max and len(values):
        min, max = values.min().item(), values.max().item()
    min, max = (min - 1, max + 1) if min == max else (min, max)
    if not (bins > 0 and 0 < max - min < float("inf")):
        raise InvalidValueError(f"histc: cannot make {bins} bins from {min} to {max}")
    places = cast((values - min) * bins / (max - min), int64).clamp(0, bins - 1)
    return cast(_totals(places, cast((values >= min) & (values <= max), int64), bins), input.dtype)
