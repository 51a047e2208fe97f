"""Making batches, in the loader's process or in a worker's."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._core import Tensor
from pelton.errors import ExecutionError
from pelton.utils.data._progress import Cursor, Position
from pelton.utils.data._utils.collate import default_collate
from pelton.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at
from pelton.utils.data.sampler import in_batches


@dataclass
class Fetcher:
    """All of a loader that a worker needs to make batches."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    # These two apply to a stream. Otherwise the sampler has made the batches.
    batch_size: int | None
    drop_last: bool

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def stream(self, position: Position) -> Iterator[Any]:
        """The batches of an `IterableDataset`, from a position on."""
        size = self.batch_size

        def begin() -> Any:
            return self.dataset if size is None else in_batches(self.dataset, size, self.drop_last)

        def redo(samples: Any) -> None:
            # Collating may draw from the same random numbers as the stream. Its errors have been reported before.
            with suppress(Exception):
                self.collate_fn(samples)

        return map(self.collate_fn, Cursor(begin, size, position, redo))

    def fetch(self, indices: Any) -> Any:
        """The batch at these indices, or without batching, the sample at this one."""
        try:
            if not self.is_batched:
                return self.collate_fn(self.dataset[indices])
            if self.collate_fn is default_collate and (batch := _gathered(self.dataset, indices)) is not None:
                return batch
            return self.collate_fn(samples_at(self.dataset, indices))
        except StopIteration as error:
            raise ExecutionError(
                "DataLoader: fetching a batch raised StopIteration, which would end the epoch"
            ) from error


def _is_plain(dataset: Any, kind: Any) -> bool:
    """Whether it is of this class, and finds its samples as the class does."""
    own = type(dataset)
    return (
        isinstance(dataset, kind)
        and own.__getitem__ is kind.__getitem__
        and getattr(own, "__getitems__", None) is getattr(kind, "__getitems__", None)
    )


def _gathered(dataset: Any, indices: Any) -> Any:
    """What collating rows of tensors would give, in one operation for each tensor. None for any other dataset."""
    subsets = []
    while _is_plain(dataset, Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    tensors = dataset.tensors if _is_plain(dataset, TensorDataset) else [dataset]
    if not all(type(tensor) is Tensor for tensor in tensors) or not isinstance(indices, list | np.ndarray | Tensor):
        return None
    for within in subsets:
        indices = list(map((np.asarray(within) if isinstance(within, Tensor) else within).__getitem__, indices))
    if (rows := _as_rows(indices, min(map(len, tensors)))) is None:
        return None
    batch = [_core.take(tensor, rows, 0) for tensor in tensors]
    return batch[0] if isinstance(dataset, Tensor) else batch


def _as_rows(indices: Any, count: int) -> Tensor | None:
    """None unless they are integers in range, so that indexing gives any others their meaning or their error."""
    if not len(indices) or not isinstance(indices[0], int | np.integer | Tensor):
        return None
    rows = np.array(indices)
    if rows.ndim != 1 or rows.dtype.kind != "i" or rows.min() < 0 or rows.max() >= count:
        return None
    return as_tensor(rows)
