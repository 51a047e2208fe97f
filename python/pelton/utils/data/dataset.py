"""Datasets, and the ways to combine and split them."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Generic, TypeVar

from pelton._array.generators import Generator
from pelton._core import Tensor
from pelton.errors import DTypeError, InvalidValueError, OutOfRangeError, UnsupportedError
from pelton.utils.data.sampler import permutation

__all__ = [
    "ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "StackDataset", "Subset", "TensorDataset",
    "random_split",
]  # fmt: skip

_Sample = TypeVar("_Sample", covariant=True)


class Dataset(Generic[_Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`, and may fetch a list with `__getitems__`."""

    def __getitem__(self, index: Any) -> _Sample:
        raise UnsupportedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: "Dataset[_Sample]") -> "Dataset[_Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_Sample], Iterable[_Sample]):
    """A stream of samples. Each worker iterates over a copy, and finds its share with `get_worker_info`."""

    def __add__(self, other: Dataset[_Sample]) -> Dataset[_Sample]:
        return ChainDataset([self, other])


def samples_at(dataset: Any, indices: Any) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


def _common_length(name: str, parts: Iterable[Any]) -> int:
    if len(set(lengths := [len(part) for part in parts])) != 1:
        raise InvalidValueError(f"{name}: needs one or more parts of the same length, but the lengths are {lengths}")
    return lengths[0]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A sample is one row of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        _common_length("TensorDataset", tensors)
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """A sample is one of each dataset: a tuple of them, or a dict if the datasets are given by keyword."""

    def __init__(self, *args: Dataset[Any], **kwargs: Dataset[Any]) -> None:
        if args and kwargs:
            raise InvalidValueError("StackDataset: give the datasets by position or by keyword, not both")
        self.datasets: Any = args or kwargs
        self._length = _common_length("StackDataset", self._parts())

    def _parts(self) -> Iterable[Any]:
        return self.datasets.values() if isinstance(self.datasets, dict) else list(self.datasets)

    def _sample(self, fields: Iterable[Any]) -> Any:
        return dict(zip(self.datasets, fields, strict=True)) if isinstance(self.datasets, dict) else tuple(fields)

    def __getitem__(self, index: Any) -> Any:
        return self._sample(part[index] for part in self._parts())

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        if type(self).__getitem__ is not StackDataset.__getitem__:
            return [self[index] for index in indices]
        columns = [samples_at(part, indices) for part in self._parts()]
        return [self._sample(fields) for _, *fields in zip(indices, *columns, strict=True)]

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[_Sample]):
    """Datasets with indices, one after another."""

    def __init__(self, datasets: Iterable[Dataset[_Sample]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets:
            raise InvalidValueError("ConcatDataset: needs at least one dataset")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise DTypeError("ConcatDataset: an IterableDataset has no indices; use ChainDataset")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> _Sample:
        count = self.cumulative_sizes[-1]
        if not -count <= index < count:
            raise OutOfRangeError(f"ConcatDataset: the index {index} is out of range for {count} samples")
        index = int(index) % count
        part = bisect_right(self.cumulative_sizes, index)
        sample: _Sample = self.datasets[part][index - self.cumulative_sizes[part - 1] if part else index]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[_Sample]):
    """Streams, one after another."""

    def __init__(self, datasets: Iterable[Dataset[_Sample]]) -> None:
        self.datasets: Iterable[Any] = datasets

    def _streams(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise DTypeError(f"ChainDataset: a {type(dataset).__name__} is no IterableDataset; use ConcatDataset")
            yield dataset

    def __iter__(self) -> Iterator[_Sample]:
        return chain.from_iterable(self._streams())

    def __len__(self) -> int:
        return sum(map(len, self._streams()))


class Subset(Dataset[_Sample]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Dataset[_Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> _Sample:
        return self.dataset[[self.indices[at] for at in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: list[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Dataset[_Sample], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[_Sample]]:
    """Deals the samples out at random, to subsets of these lengths, or of these fractions if they add up to 1."""
    count, total = len(dataset), sum(lengths)  # type: ignore[arg-type]
    if math.isclose(total, 1) and all(0 <= fraction <= 1 for fraction in lengths):
        sizes = [math.floor(count * fraction) for fraction in lengths]
        for at in range(count - sum(sizes)):
            sizes[at % len(sizes)] += 1
        if 0 in sizes:
            warnings.warn(f"random_split: subset {sizes.index(0)} is empty", stacklevel=2)
    elif total == count and all(length >= 0 and length == int(length) for length in lengths):
        sizes = list(map(int, lengths))
    else:
        raise InvalidValueError(
            f"random_split: needs lengths that add up to {count}, or fractions that add up to 1, not {list(lengths)}"
        )
    order = permutation(count, generator)
    return [Subset(dataset, order[end - size : end]) for size, end in zip(sizes, accumulate(sizes), strict=True)]
