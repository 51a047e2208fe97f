"""How far an epoch has come, as plain data that `pelton.save` can write, and the way back to that point."""

import copy
import operator
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeAlias, TypedDict

import numpy as np

from pelton._array.generators import Generator, default_generator
from pelton.errors import ExecutionError
from pelton.utils.data.sampler import once

# The states of Python's random numbers, of NumPy's, and of some of Pelton's generators.
Randomness: TypeAlias = dict[str, Any]


class Position(TypedDict):
    """A place among the batches of a sampler or a stream."""

    count: int
    has_ended: bool
    # The source's own `state_dict()`. Without one, the way back is to draw the same batches again.
    own: Any


class Lane(TypedDict):
    """A worker, as of the latest batch that the program has had from it."""

    position: Position
    # None stands for the state in which a new worker is.
    first_randomness: Randomness | None
    randomness: Randomness | None


class Epoch(TypedDict):
    seed: int
    first_randomness: Randomness
    # What was given to the sampler's `set_epoch`.
    number: Any
    position: Position
    # The indices that the sampler gave last, and those that it has given for batches that the program has not had.
    latest: Any
    pending: list[Any]
    lanes: list[Lane]
    turn: int
    is_over: bool


def beginning() -> Position:
    return Position(count=0, has_ended=False, own=None)


def new_lane(randomness: Randomness | None = None) -> Lane:
    return Lane(position=beginning(), first_randomness=randomness, randomness=randomness)


def is_stateful(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def own_state(source: Any) -> Any:
    return copy.deepcopy(source.state_dict()) if is_stateful(source) else None


class Cursor(Iterator[Any]):
    """Goes on with some batches from a position, and keeps that up to date. It outlives an error in one batch."""

    def __init__(
        self, begin: Callable[[], Iterable[Any]], size: int | None, position: Position, redo: Callable[[Any], object]
    ) -> None:
        """A batch of fewer than `size` is the last. `redo` is given those that are drawn again on the way back."""
        self._position, self._size = position, size
        self._batches = once(() if position["has_ended"] else begin())
        if position["own"] is None and not position["has_ended"]:
            count = 0
            for batch in islice(self._batches, position["count"]):
                redo(batch)
                count += 1
            if count < position["count"]:
                raise ExecutionError(f"DataLoader: cannot resume after {position['count']} batches, of only {count}")

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._position["has_ended"] = True
            raise
        self._position["count"] += 1
        # By then the source has run to its end, and its own state may be that of the next epoch.
        self._position["has_ended"] = self._size is not None and len(batch) < self._size
        return batch


def integers_in(indices: Any) -> list[int] | None:
    """A sampler's indices in a form that can be compared after saving, unless they are other objects."""
    try:
        return list(map(operator.index, indices if isinstance(indices, Iterable) else [indices]))
    except TypeError:
        return None


def get_randomness(generators: Sequence[Generator] = ()) -> Randomness:
    """That of the process, and of these generators."""
    version, words, spare = random.getstate()
    return {
        "python": (version, struct.pack(f"<{len(words)}I", *words), spare),
        "numpy": np.random.get_state(legacy=False),
        "pelton": [generator.get_state().tolist() for generator in (default_generator, *generators)],
    }


def set_randomness(randomness: Randomness | None, generators: Sequence[Generator] = ()) -> None:
    if randomness is None:
        return
    version, packed, spare = randomness["python"]
    random.setstate((version, struct.unpack(f"<{len(packed) // 4}I", packed), spare))
    np.random.set_state(randomness["numpy"])
    for generator, state in zip((default_generator, *generators), randomness["pelton"], strict=True):
        generator.set_state(np.array(state, np.uint64))


@contextmanager
def rewound(randomness: Randomness, generators: Sequence[Generator]) -> Iterator[None]:
    """Within it, random numbers come as they once did. After it, they go on as if it had drawn none."""
    present = get_randomness(generators)
    try:
        set_randomness(randomness, generators)
        yield
    finally:
        set_randomness(present, generators)
