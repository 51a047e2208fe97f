"""Sorting, and what is read from a sorted tensor."""

from collections.abc import Callable
from typing import Any

from pelton import _core
from pelton._array import dtypes, searching
from pelton._array.arguments import Operand, axis_index, taking_scalars
from pelton._array.creation import as_operand, as_tensor, zeros
from pelton._array.dtypes import cast, int64
from pelton._array.elementwise import promoted
from pelton._array.searching import ValuesAndIndices
from pelton._aten.shapes import positions_along
from pelton._aten.table import TABLE, aten
from pelton._core import Tensor
from pelton.errors import InvalidValueError, OutOfRangeError


@aten
def msort(input: Tensor) -> Tensor:
    """The values in order along the first axis."""
    return input.sort(0).values


def _at_rank(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor | int]) -> ValuesAndIndices:
    """`rank` gets the sorted values, and says which one of each line is wanted."""
    ordered = x.sort(dim)
    place = as_tensor(rank(ordered.values.detach()))
    picked = (
        _core.take_along_axis(part, place if place.ndim else place.reshape([1] * x.ndim), dim) for part in ordered
    )
    return ValuesAndIndices(*(part if keepdim else part.squeeze(dim) for part in picked))


@aten
@taking_scalars
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`th smallest value along an axis, counted from 1, and its index."""
    if not 1 <= k <= input.size(dim):
        raise OutOfRangeError(f"kthvalue: axis {dim} of shape {input.shape} has no value number {k}")
    return _at_rank(input, dim, keepdim, lambda _: k - 1)


def _median(skips_nan: bool) -> Callable[..., Any]:
    @taking_scalars
    def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the middle values of all elements; with `dim`, those along it and their indices."""
        if dim is None:
            return median(input.flatten(), 0).values if input.numel() else input.sum() + float("nan")

        def rank(ordered: Tensor) -> Tensor:
            numbers = (ordered == ordered).sum(dim, keepdims=True)
            middle = (numbers - 1).clamp(min=0) // 2
            return middle if skips_nan else _core.where(numbers < ordered.shape[dim], numbers, middle)

        return _at_rank(input, dim, keepdim, rank)

    return median


def _quantile(skips_nan: bool) -> Callable[..., Tensor]:
    def quantile(
        input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
    ) -> Tensor:
        """The quantiles of all elements, or along an axis. If `q` is a vector, they lie along a new first axis."""
        shares, kept = as_operand(q, input.dtype), [1] * input.ndim
        if not input.dtype.is_floating_point or shares.ndim > 1 or not input.numel():
            raise InvalidValueError("quantile: needs a float tensor that is not empty, and one q or a vector of them")
        shares = _core.require(shares, (shares >= 0) & (shares <= 1), "quantile: q must be from 0 to 1")
        lines = input.flatten() if dim is None or not input.ndim else input.movedim(dim, -1)
        ordered, last = searching.sort(lines), (lines == lines).sum(-1, keepdims=True) - 1
        ranks = shares.reshape(-1) * last.clamp(min=0)
        # NaN is sorted to the end.
        ranks = ranks if skips_nan else _core.where(last < lines.shape[-1] - 1, lines.shape[-1] - 1, ranks)

        def at(rounded: Tensor) -> Tensor:
            return _core.take_along_axis(ordered, cast(rounded, int64), -1)

        if interpolation in ("linear", "midpoint"):
            found = at(ranks.floor()).lerp(
                at(ranks.ceil()), ranks - ranks.floor() if interpolation == "linear" else 0.5
            )
        elif rounding := {"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round}.get(interpolation):
            found = at(rounding(ranks))
        else:
            raise InvalidValueError(f"quantile: there is no interpolation {interpolation!r}")
        if dim is not None and input.ndim:
            kept = [*lines.shape[:-1]]
            kept.insert(axis_index("quantile", dim, input.ndim), 1)
        return found.movedim(-1, 0).reshape((*shares.shape, *(kept if keepdim else lines.shape[:-1])))

    return quantile


TABLE.update(median=_median(False), nanmedian=_median(True), quantile=_quantile(False), nanquantile=_quantile(True))


@aten
@taking_scalars
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The least of the most frequent values along an axis, and its last index."""

    def end_of_longest_run(ordered: Tensor) -> Tensor:
        places = positions_along(ordered, dim)
        starts = _core.scan("max", (ordered != ordered.roll(1, dim)) * places, dim)
        return (places - starts).argmax(dim, keepdims=True)

    return _at_rank(input, dim, keepdim, end_of_longest_run)


@aten
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in an ascending vector, or in the line along the last axis that has its own place."""
    if side not in (None, "right", "left" if not right else None):
        raise InvalidValueError(f"searchsorted: side={side!r} does not suit right={right}")
    (ordered, values), right = promoted(sorted_sequence.detach(), input), right or side == "right"
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    found = _core.searchsorted(ordered, values, right) if ordered.ndim == 1 else _bisected(ordered, values, right)
    return cast(found, dtypes.int32 if out_int32 else int64)


def _bisected(lines: Tensor, values: Tensor, right: bool) -> Tensor:
    """A binary search in all the lines at once, which settles one bit of the answers in each step."""
    if lines.shape[:-1] != values.shape[:-1]:
        raise InvalidValueError(f"searchsorted: only the last axes of {lines.shape} and {values.shape} may differ")
    found, length = zeros(values.shape, int64, device=values.device), int(lines.shape[-1])
    for bit in reversed(range(length.bit_length())):
        further = (found + (1 << bit)).clamp(max=length)
        passed = _core.take_along_axis(lines, further - 1, -1)
        found = _core.where(passed > values if right else passed >= values, found, further)
    return found


@aten
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`searchsorted` of the values in a vector of boundaries."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
