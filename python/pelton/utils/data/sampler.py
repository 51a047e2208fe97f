"""The orders in which a loader takes samples.

Each sampler here draws all its random numbers in `__iter__`, so that its order follows from the state of the generator
at that moment. Resuming an epoch relies on that.
"""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeVar

import numpy as np

from pelton._array.creation import asarray
from pelton._array.dtypes import float64
from pelton._array.generators import Generator
from pelton._array.random import multinomial, randint, randperm
from pelton._state.devices import CPU, default_device
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError

__all__ = [
    "BatchSampler", "RandomSampler", "Sampler", "SequentialSampler", "SubsetRandomSampler", "WeightedRandomSampler",
]  # fmt: skip

_Index = TypeVar("_Index", covariant=True)
# A sampler with replacement may be as good as endless, and so draws this many indices at a time.
_DRAWS = 4096


def permutation(count: int, generator: Generator | None) -> list[int]:
    with default_device(CPU):
        order: list[int] = randperm(count, generator=generator).tolist()
    return order


def draw_seed(generator: Generator | None) -> int:
    return int(randint(1 << 62, (), device=CPU, generator=generator).item())


def require_count(owner: str, name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise InvalidValueError(f"{owner}: {name} must be an integer of at least {least}, not {value!r}")


def _require_flag(owner: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise DTypeError(f"{owner}: {name} must be True or False, not {value!r}")


def once(items: Iterable[Any]) -> Iterator[Any]:
    """An iterator that cannot start again. Many datasets are their own, and rewind in `__iter__` or at their end."""
    return chain(map(next, repeat(iter(items))))


def in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    source = once(items)

    def take() -> list[Any] | None:
        batch = list(islice(source, size))
        return batch if len(batch) >= (size if drop_last else 1) else None

    return iter(take, None)


def count_batches(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)


class Sampler(Generic[_Index]):
    """A subclass defines `__iter__`, which gives indices, and usually `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """`data_source` is not used, but older programs pass it."""

    def __iter__(self) -> Iterator[_Index]:
        raise UnsupportedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a random order. Without replacement, none comes again before all have come."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _require_flag("RandomSampler", "replacement", replacement)
        require_count("RandomSampler", "num_samples, by default the dataset's length,", self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices it gives: by default, as many as the dataset has now."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        count = len(self.data_source)
        if not count:
            raise InvalidValueError("RandomSampler: the dataset is empty")
        if not self.replacement and self.num_samples <= count:
            return iter(permutation(count, self.generator)[: self.num_samples])
        return islice(self._endless(count, Generator().manual_seed(draw_seed(self.generator))), self.num_samples)

    def _endless(self, count: int, generator: Generator) -> Iterator[int]:
        while True:
            if self.replacement:
                yield from randint(count, (_DRAWS,), device=CPU, generator=generator).tolist()
            else:
                yield from permutation(count, generator)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """These indices, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return map(self.indices.__getitem__, permutation(len(self.indices), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Indices drawn in proportion to their weights."""

    def __init__(
        self, weights: Sequence[float], num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        require_count("WeightedRandomSampler", "num_samples", num_samples)
        _require_flag("WeightedRandomSampler", "replacement", replacement)
        self.weights = asarray(weights, float64, CPU)
        if self.weights.ndim != 1:
            raise InvalidValueError(f"WeightedRandomSampler: needs a vector of weights, not shape {self.weights.shape}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        drawn = multinomial(self.weights, self.num_samples, self.replacement, generator=self.generator)
        indices: list[int] = drawn.tolist()
        return iter(indices)

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`. The last may be shorter, unless it is dropped."""

    def __init__(self, sampler: Sampler[int] | Iterable[int], batch_size: int, drop_last: bool) -> None:
        require_count("BatchSampler", "batch_size", batch_size)
        _require_flag("BatchSampler", "drop_last", drop_last)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]
