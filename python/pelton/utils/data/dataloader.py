"""The loader: its arguments, its epochs and its saved state."""

import copy
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, Generic, TypeVar

from pelton._array.generators import Generator, default_generator
from pelton.errors import DTypeError, InvalidValueError
from pelton.utils.data._fetching import Fetcher
from pelton.utils.data._iterators import Indices, LocalPass, ParallelPass
from pelton.utils.data._pool import Pool
from pelton.utils.data._progress import Epoch, beginning, get_randomness, is_stateful, new_lane, own_state, rewound
from pelton.utils.data._utils.collate import default_collate, default_convert
from pelton.utils.data._worker import get_worker_info
from pelton.utils.data.dataset import Dataset, IterableDataset
from pelton.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    count_batches,
    draw_seed,
    require_count,
)

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_Sample = TypeVar("_Sample", covariant=True)
# The samplers are made of these, and would not follow a change.
_FIXED = frozenset({"dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "persistent_workers"})


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InvalidValueError(f"DataLoader: {message}")


class DataLoader(Generic[_Sample]):
    """Iterates over a dataset in batches, which `num_workers` processes prepare ahead of time.

    The arguments are PyTorch's; `pin_memory` changes nothing. `state_dict` and `load_state_dict` resume an epoch.
    """

    _is_made = False
    # The latest epoch, and whether the next iteration goes on with it.
    _epoch: Epoch | None = None
    _is_resuming = False
    _persistent: ParallelPass | None = None

    def __init__(
        self,
        dataset: Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        require_count("DataLoader", "num_workers", num_workers, least=0)
        _require(timeout >= 0, f"timeout must not be negative, as {timeout} is")
        _require(num_workers or prefetch_factor is None, "prefetch_factor needs num_workers > 0")
        _require(num_workers or not persistent_workers, "persistent_workers needs num_workers > 0")
        _require(num_workers or multiprocessing_context is None, "multiprocessing_context needs num_workers > 0")
        if num_workers:
            prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
            require_count("DataLoader", "prefetch_factor", prefetch_factor)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if not isinstance(multiprocessing_context, multiprocessing.context.BaseContext | None):
            raise DTypeError(f"DataLoader: {multiprocessing_context!r} is no multiprocessing context or start method")

        _require(sampler is None or not shuffle, "a sampler and shuffle=True are mutually exclusive")
        if batch_sampler is not None:
            is_alone = batch_size == 1 and not shuffle and sampler is None and not drop_last
            _require(is_alone, "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last")
            batch_size = None
        elif batch_size is None:
            _require(not drop_last, "drop_last needs a batch_size")
        else:
            require_count("DataLoader", "batch_size", batch_size)
        if isinstance(dataset, IterableDataset):
            is_plain = not shuffle and sampler is None and batch_sampler is None
            _require(is_plain, "an IterableDataset has its own order, and takes no shuffle, sampler or batch_sampler")
        else:
            if sampler is None:
                sized: Any = dataset
                sampler = RandomSampler(sized, generator=generator) if shuffle else SequentialSampler(sized)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.generator = sampler, batch_sampler, generator
        self.collate_fn = (
            collate_fn if collate_fn is not None else default_collate if self._is_batched else default_convert
        )
        self.num_workers, self.prefetch_factor, self.in_order = num_workers, prefetch_factor, in_order
        self.timeout, self.worker_init_fn, self.persistent_workers = timeout, worker_init_fn, persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self._is_made = True

    def __setattr__(self, name: str, value: Any) -> None:
        _require(not (self._is_made and name in _FIXED), f"{name} cannot be changed; make a new loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    def __len__(self) -> int:
        return self._length()()

    def __iter__(self) -> Iterator[Any]:
        is_resuming, self._is_resuming = self._is_resuming, False
        if self._persistent is not None and not self._persistent.pool.is_open:
            self._persistent = None
        if is_resuming and self._epoch is not None and not self._epoch["is_over"]:
            with rewound(self._epoch["first_randomness"], self._generators):
                # The number is drawn only to bring the generator to where the sampler found it.
                draw_seed(self.generator)
                return self._pass(self._epoch)
        self._epoch = self._new_epoch(self.persistent_workers and (is_resuming or self._persistent is not None))
        return self._pass(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch of the latest iterator, as data that `pelton.save` can write."""
        return {
            "layout": self._layout,
            "generators": [generator.get_state() for generator in self._generators],
            "own": own_state(self._stateful),
            "epoch": copy.deepcopy(self._epoch),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from that place, or begin the next epoch if that one was over."""
        is_ours = state_dict.keys() == {"layout", "generators", "own", "epoch"}
        _require(is_ours, f"this is not the state_dict of a loader: {[*state_dict][:8]}")
        saved, layout = state_dict["layout"], self._layout
        _require(saved == layout, f"the state is that of a loader with {saved}, but this one has {layout}")
        if state_dict["own"] is not None:
            self._stateful.load_state_dict(copy.deepcopy(state_dict["own"]))
        for generator, state in zip(self._generators, state_dict["generators"], strict=True):
            generator.set_state(state)
        epoch: Epoch | None = copy.deepcopy(state_dict["epoch"])
        if epoch is not None:
            epoch["position"]["own"] = state_dict["own"]
            if len(epoch["lanes"]) != self.num_workers:
                epoch["lanes"] = [new_lane() for _ in range(self.num_workers)]
            if epoch["number"] is not None and not epoch["is_over"]:
                self._numbered.set_epoch(epoch["number"])
        self._epoch, self._is_resuming, self._persistent = epoch, True, None

    def _new_epoch(self, keeps_workers: bool) -> Epoch:
        """Persistent workers keep their seed, and their random numbers go on from the last batch that was taken."""
        randomness, seed = get_randomness(self._generators), draw_seed(self.generator)
        lanes = [new_lane() for _ in range(self.num_workers)]
        if keeps_workers and self._epoch is not None:
            seed, lanes = self._epoch["seed"], [new_lane(lane["randomness"]) for lane in self._epoch["lanes"]]
        number = getattr(self._numbered, "epoch", None)
        return Epoch(
            seed=seed, first_randomness=randomness, number=number, position=beginning(), latest=None, pending=[],
            lanes=lanes, turn=0, is_over=False,
        )  # fmt: skip

    def _pass(self, epoch: Epoch) -> Iterator[Any]:
        fetcher = Fetcher(self.dataset, self.collate_fn, self._is_batched, self.batch_size, self.drop_last)
        if not self.num_workers:
            return LocalPass(fetcher, self._order, epoch, self._length())
        indices = None if fetcher.is_stream else Indices(self._order, epoch)
        if (parallel := self._persistent) is None:
            depth = self.prefetch_factor or 2
            pool = Pool(
                fetcher, self.num_workers, depth, epoch["seed"], self.worker_init_fn, self.multiprocessing_context
            )
            parallel = ParallelPass(pool, depth, self.timeout, self.in_order, self.persistent_workers)
            self._persistent = parallel if self.persistent_workers else None
        parallel.begin(indices, epoch, self._length())
        return parallel

    def _length(self) -> Callable[[], int]:
        """It does not refer to the loader, which persistent workers would otherwise keep alive."""
        if not isinstance(self.dataset, IterableDataset):
            return partial(len, self._order)
        stream: Any = self.dataset
        size, drop_last = self.batch_size or 1, self.drop_last
        return lambda: count_batches(len(stream), size, drop_last)

    @property
    def _is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _order(self) -> Any:
        """The sampler that gives the indices of one batch at a time."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def _sources(self) -> list[Any]:
        """What in this process decides the order: the samplers from the outermost inwards, or a stream."""
        if isinstance(self.dataset, IterableDataset):
            return [] if self.num_workers else [self.dataset]
        sources = [self._order]
        while (inner := getattr(sources[-1], "sampler", None)) is not None:
            sources.append(inner)
        return sources

    @property
    def _generators(self) -> list[Generator]:
        found = (getattr(each, "generator", None) for each in (self, *self._sources))
        return [each for each in found if isinstance(each, Generator) and each is not default_generator]

    @property
    def _stateful(self) -> Any:
        return next(filter(is_stateful, self._sources), None)

    @property
    def _numbered(self) -> Any:
        return next((source for source in self._sources if hasattr(source, "set_epoch")), None)

    @property
    def _layout(self) -> dict[str, Any]:
        """What a saved place means nothing without."""
        layout = {"batch_size": self.batch_size, "generators": len(self._generators)}
        layout["has_state"] = self._stateful is not None
        if isinstance(self.dataset, IterableDataset):
            return layout | {"num_workers": self.num_workers}
        return layout | {"samples": len(self.dataset) if isinstance(self.dataset, Sized) else None}
