"""Dividing a dataset among the ranks of a job."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, TypeVar

from pelton._array.generators import Generator
from pelton.errors import InvalidValueError
from pelton.utils.data.sampler import Sampler, count_batches, permutation

__all__ = ["DistributedSampler"]

_Index = TypeVar("_Index", covariant=True)


class DistributedSampler(Sampler[_Index]):
    """This rank's share of the indices. The ranks are those of `pelton.distributed`, unless they are given.

    All shares have one length: the first indices are repeated to that end, or the last are dropped. Call `set_epoch`
    before each epoch, or all will have the same order.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            # It is imported here because it loads `nn` and the tracer, which a loader does not need.
            import pelton.distributed as distributed

            num_replicas = distributed.world_size() if num_replicas is None else num_replicas
            rank = distributed.rank() if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise InvalidValueError(f"DistributedSampler: there is no rank {rank} among {num_replicas} replicas")
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.num_samples = count_batches(len(dataset), num_replicas, drop_last)
        self.total_size = self.num_samples * num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order, which is the same on all ranks that give the same number."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        count = len(self.dataset)
        order = permutation(count, Generator().manual_seed(self.seed + self.epoch)) if self.shuffle else range(count)
        return islice(cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
