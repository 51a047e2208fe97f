"""Sequences of different lengths without their padding, and the way there and back."""

from typing import Any, NamedTuple, Self

from pelton import _core
from pelton._array.dtypes import float64
from pelton._array.searching import nonzero
from pelton._core import Tensor


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """A named tuple. `data` has the first step of each sequence, then the second, and so on, from the longest sequence.

    `batch_sizes` counts the sequences at each step. `sorted_indices` has the place of each in the original batch, and
    `unsorted_indices` the reverse; both are None if the batch was in order.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = _core.argsort(sorted_indices, 0, False)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts or moves `data`, as `Tensor.to` does."""
        return self._replace(data=self.data.to(*args, **kwargs))

    def cpu(self) -> Self:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        """Moves `data`, as `Tensor.cuda` does."""
        return self._replace(data=self.data.cuda(*args, **kwargs))


def reordered(x: Tensor, order: Tensor | None, axis: int) -> Tensor:
    return x if order is None else _core.take(x, order.to_device(x.device), axis)


def rows_or_padding(data: Tensor, places: Tensor, padding: float) -> Tensor:
    """The rows at `places`, where -1 stands for a row of padding."""
    row = _core.astype(_core.full((1, *data.shape[1:]), padding, float64), data.dtype)
    return reordered(_core.concat([data, row.to_device(data.device)], 0), places, 0)


def unpacked(sequence: PackedSequence, padding: float, steps: int | None = None) -> tuple[Tensor, Tensor]:
    """(steps, batch, ...) and the lengths, both from the longest sequence."""
    data, sizes, order, _ = sequence
    # Counted without reading a value, which a trace could not do.
    rows = nonzero(_core.arange(data.shape[0]) < sizes[0])[0] if order is None else _core.arange(order.shape[0])
    if steps is not None:
        sizes = _core.concat([sizes, _core.full((steps - sizes.shape[0],), 0, sizes.dtype)], 0)
    is_step = rows < sizes[:, None]
    places = _core.where(is_step, (_core.scan("sum", sizes, 0) - sizes)[:, None] + rows, -1)
    return rows_or_padding(data, places, padding), _core.reduce("sum", is_step, 0, False)


def packed(padded: Tensor, batch_sizes: Tensor) -> Tensor:
    """The `data` of sequences that are (steps, batch, ...), from the longest."""
    steps, rows = nonzero(_core.arange(padded.shape[1]) < batch_sizes[:, None])
    return reordered(padded.flatten(0, 1), steps * padded.shape[1] + rows, 0)
