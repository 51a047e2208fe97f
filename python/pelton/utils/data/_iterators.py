"""One pass over a loader's batches, with or without workers. Both keep the record of its `Epoch` up to date."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pelton.errors import ExecutionError
from pelton.utils.data._fetching import Fetcher
from pelton.utils.data._pool import Pool
from pelton.utils.data._progress import Cursor, Epoch, integers_in
from pelton.utils.data._worker import Reply
from pelton.utils.data.sampler import BatchSampler

_END = object()


class Indices(Iterator[Any]):
    """What is left of an epoch's indices: first those that workers had been asked for, and then the sampler's."""

    def __init__(self, sampler: Iterable[Any], epoch: Epoch) -> None:
        size, repeated = sampler.batch_size if type(sampler) is BatchSampler else None, deque[Any](maxlen=1)
        self._epoch, self._cursor = epoch, Cursor(lambda: sampler, size, epoch["position"], repeated.append)
        # The last ones of `pending` have not been asked for since the epoch was resumed.
        self._unasked = len(epoch["pending"])
        if repeated and integers_in(repeated[0]) != integers_in(epoch["latest"]):
            raise ExecutionError(
                "DataLoader: cannot resume, because the sampler does not repeat its order; "
                "give it a `generator` attribute that it draws from, or state_dict and load_state_dict"
            )

    def __next__(self) -> Any:
        """They stay pending, in the order of these calls, until the caller removes them."""
        epoch = self._epoch
        if self._unasked:
            self._unasked -= 1
            return epoch["pending"][-1 - self._unasked]
        indices = epoch["latest"] = next(self._cursor)
        epoch["pending"].append(indices)
        return indices


class _Pass(Iterator[Any]):
    _epoch: Epoch
    _length: Callable[[], int]

    def __len__(self) -> int:
        return self._length()


class LocalPass(_Pass):
    """Makes each batch when it is asked for."""

    def __init__(self, fetcher: Fetcher, sampler: Iterable[Any], epoch: Epoch, length: Callable[[], int]) -> None:
        self._fetcher, self._epoch, self._length, self._is_stream = fetcher, epoch, length, fetcher.is_stream
        self._source = fetcher.stream(epoch["position"]) if self._is_stream else Indices(sampler, epoch)

    def __next__(self) -> Any:
        item = next(self._source, _END)
        if item is _END:
            self._epoch["is_over"] = True
            raise StopIteration
        return item if self._is_stream else self._fetcher.fetch(self._epoch["pending"].pop(0))


class ParallelPass(_Pass):
    """Keeps each worker `depth` requests ahead. A worker is asked again when one of its batches is taken."""

    def __init__(self, pool: Pool, depth: int, timeout: float, in_order: bool, is_persistent: bool) -> None:
        self.pool, self._depth, self._timeout = pool, depth, timeout
        self._in_order, self._is_persistent = in_order, is_persistent
        # The worker of each request that is open, oldest first. For indices, this runs parallel to `pending`.
        self._asked: list[int] = []

    def begin(self, indices: Indices | None, epoch: Epoch, length: Callable[[], int]) -> None:
        """Starts an epoch, or goes on with one. Without indices, it is an epoch of a stream."""
        try:
            while self._asked:
                self.pool.receive([self._asked.pop()], self._timeout)
            self._indices, self._epoch, self._length = indices, epoch, length
            count = len(epoch["lanes"])
            for worker, lane in enumerate(epoch["lanes"]):
                self.pool.send(worker, "begin", lane)
            for turn in range(epoch["turn"], epoch["turn"] + count * self._depth):
                self._ask(turn % count)
        except BaseException:
            self.pool.kill()
            raise

    def __next__(self) -> Any:
        try:
            if (reply := self._next_reply()) is None:
                raise StopIteration
            if reply.failure:
                raise reply.failure.error()
            return reply.batch
        finally:
            # The program may go on after a failure. If it does not, the traceback must not keep the workers alive.
            del self

    def _next_reply(self) -> Reply | None:
        if self._epoch["is_over"]:
            return None
        if not self.pool.is_open:
            raise ExecutionError("DataLoader: this iterator's workers are gone; call iter(loader) for new ones")
        try:
            while self._asked:
                if not (reply := self._receive()).is_end:
                    return reply
        except BaseException:
            self.pool.kill()
            raise
        self._epoch["is_over"] = True
        if not self._is_persistent:
            self.pool.close()
        return None

    def _receive(self) -> Reply:
        worker, reply = self.pool.receive(self._asked[:1] if self._in_order else self._asked, self._timeout)
        epoch, at = self._epoch, self._asked.index(worker)
        del self._asked[at]
        if self._indices is not None:
            del epoch["pending"][at]
        epoch["lanes"][worker], epoch["turn"] = reply.lane, worker + 1
        self._ask(worker)
        return reply

    def _ask(self, worker: int) -> None:
        indices = None if self._indices is None else next(self._indices, _END)
        if indices is not _END and not self._epoch["lanes"][worker]["position"]["has_ended"]:
            self.pool.send(worker, "fetch", indices)
            self._asked.append(worker)
