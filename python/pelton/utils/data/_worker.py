"""What runs in a worker's process."""

import gc
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from pelton._array.generators import manual_seed
from pelton._state.devices import CPU, set_default_device
from pelton._state.process import set_blocking, set_num_threads
from pelton.utils.data._errors import Failure
from pelton.utils.data._fetching import Fetcher
from pelton.utils.data._progress import Lane, get_randomness, own_state, set_randomness
from pelton.utils.data._transfer import Mailbox


@dataclass(frozen=True)
class WorkerInfo:
    """Which of how many workers this is, the seed of its random numbers, and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class Reply(NamedTuple):
    """The answer to one request: a batch, a failure, or the news that a stream has no more."""

    lane: Lane
    batch: Any = None
    failure: Failure | None = None
    is_end: bool = False


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. None in any other process."""
    return _info


def serve(
    info: WorkerInfo, fetcher: Fetcher, init: Callable[[int], object] | None, connection: Connection, mailbox: Mailbox
) -> None:
    """Answers ("fetch", indices) with a receipt, starts an epoch on ("begin", lane), and ends on ("stop", None)."""
    _settle(info)
    requests, is_stopped = SimpleQueue[tuple[str, Any]](), threading.Event()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threading.Thread(target=_listen, args=(connection, requests, is_stopped), daemon=True).start()
    worker = _Worker(info.id, fetcher, init)
    for kind, argument in iter(requests.get, None):
        if is_stopped.is_set():
            return
        if kind == "begin":
            worker.begin(argument)
            continue
        try:
            receipt = mailbox.put(worker.answer(argument))
        except Exception as error:
            receipt = mailbox.put(Reply(worker.lane, failure=Failure.of(error, info.id)))
        with suppress(ConnectionError):
            connection.send(receipt)


def _settle(info: WorkerInfo) -> None:
    global _info
    _info = info
    # A terminal sends Ctrl-C to the workers too, but what follows is for the program to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A collection would write to, and so copy, every page of objects that a fork shares with its parent.
    gc.freeze()
    set_num_threads(1)
    set_blocking(True)
    set_default_device(CPU)
    manual_seed(info.seed)
    random.seed(info.seed)
    # NumPy and Python have the same generator, and must not give the same numbers.
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))


def _end_with_parent() -> None:
    parent = parent_process()
    assert parent is not None and parent.pid is not None
    # The sentinel alone stays open for as long as any later fork of the parent lives.
    signs = [parent.sentinel]
    with suppress(AttributeError, OSError):
        signs.append(os.pidfd_open(parent.pid))
    wait(signs)
    os._exit(1)


def _listen(connection: Connection, requests: SimpleQueue[tuple[str, Any]], is_stopped: threading.Event) -> None:
    """Takes requests as they come, so that the loader never waits to send one, and a stop overtakes the others."""
    try:
        with suppress(EOFError, ConnectionError):
            while (request := connection.recv())[0] != "stop":
                requests.put(request)
    finally:
        is_stopped.set()
        requests.put(("stop", None))


class _Worker:
    lane: Lane

    def __init__(self, number: int, fetcher: Fetcher, init: Callable[[int], object] | None) -> None:
        self._number, self._fetcher, self._init = number, fetcher, init
        self._stream: Iterator[Any] = iter(())
        self._failure: Failure | None = None

    def begin(self, lane: Lane) -> None:
        """If it fails, that is the answer to every request of the epoch."""
        self.lane, self._failure = lane, None
        try:
            if self._init is not None:
                self._init(self._number)
                self._init = None
            if self._fetcher.is_stream:
                set_randomness(lane["first_randomness"])
                if lane["position"]["own"] is not None:
                    self._fetcher.dataset.load_state_dict(lane["position"]["own"])
                self._stream = self._fetcher.stream(lane["position"])
            if lane["position"]["count"] or not self._fetcher.is_stream:
                set_randomness(lane["randomness"])
        except Exception as error:
            self._failure = Failure.of(error, self._number)

    def answer(self, indices: Any) -> Reply:
        if self._failure:
            return Reply(self.lane, failure=self._failure)
        try:
            batch = next(self._stream) if self._fetcher.is_stream else self._fetcher.fetch(indices)
        except StopIteration:
            return Reply(self.lane, is_end=True)
        finally:
            self.lane["randomness"] = get_randomness()
        if self._fetcher.is_stream:
            self.lane["position"]["own"] = own_state(self._fetcher.dataset)
        return Reply(self.lane, batch)
