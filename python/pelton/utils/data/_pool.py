"""A loader's workers, as its own process sees them."""

import multiprocessing
import os
import select
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from pelton._utils.cleanup import with_cleanup
from pelton.errors import ExecutionError
from pelton.utils.data._fetching import Fetcher
from pelton.utils.data._transfer import Mailbox
from pelton.utils.data._worker import Reply, WorkerInfo, serve

# How long a worker may take to finish its present batch, and to flush what it has printed, before it is killed.
_GRACE_SECONDS = 2.0


class _Member(NamedTuple):
    process: Any
    connection: Connection
    mailbox: Mailbox


class Pool:
    """The processes end when it is closed or dropped, and when this process ends in any way."""

    def __init__(
        self, fetcher: Fetcher, size: int, depth: int, seed: int, init: Callable[[int], object] | None, context: Any
    ) -> None:
        self._members: list[_Member] = []
        # It does nothing in a fork. At exit it runs before `multiprocessing` waits for the process's children.
        self._finalizer = Finalize(self, _stop, (self._members,), exitpriority=10)
        self._owner = os.getpid()
        context = context or multiprocessing
        try:
            for number in range(size):
                (ours, theirs), mailbox = context.Pipe(), Mailbox(depth)
                arguments = WorkerInfo(number, size, seed + number, fetcher.dataset), fetcher, init, theirs, mailbox
                process = context.Process(target=serve, args=arguments, name=f"DataLoader-{number}", daemon=True)
                self._members.append(_Member(process, ours, mailbox))
                with theirs:
                    process.start()
        except BaseException:
            # Ctrl-C may have come between a fork and the record of its pid. Such a worker can only be asked to stop.
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return bool(self._members) and self._owner == os.getpid()

    def close(self) -> None:
        self._finalizer()

    def kill(self) -> None:
        _kill(self._members)

    def send(self, worker: int, kind: str, argument: Any) -> None:
        # If the worker is dead, `receive` tells how it died.
        with suppress(ConnectionError):
            self._members[worker].connection.send((kind, argument))

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Reply]:
        """The next reply of one of these workers: the first that has one. It raises if any other has died instead."""
        replies = {self._members[worker].connection.fileno(): worker for worker in workers}
        deaths = {member.process.sentinel: worker for worker, member in enumerate(self._members)}
        poll = select.poll()
        for descriptor in (*replies, *deaths):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(timeout * 1000 if timeout else None))
        for descriptor, worker in (*replies.items(), *deaths.items()):
            if descriptor in ready:
                process, connection, mailbox = self._members[worker]
                try:
                    receipt = connection.recv() if descriptor in replies else None
                except (EOFError, OSError):
                    receipt = None
                if receipt is None:
                    raise _death(worker, process)
                return worker, mailbox.take(receipt)
        raise ExecutionError(f"DataLoader timed out after {timeout} seconds, waiting for worker {next(iter(workers))}")


def _death(worker: int, process: Any) -> ExecutionError:
    process.join(_GRACE_SECONDS)
    code = process.exitcode
    if code is None:
        how = "closed its connection"
    elif code >= 0:
        how = f"exited unexpectedly with exit code {code}"
    else:
        name = next((each.name for each in signal.Signals if each == -code), "unnamed")
        how = f"was killed by signal {-code} ({name})" + ", as happens when memory runs out" * (name == "SIGKILL")
    return ExecutionError(f"DataLoader worker {worker} (pid {process.pid}) {how}; num_workers=0 may show the cause")


def _stop(members: list[_Member]) -> None:
    def ask() -> None:
        for member in members:
            with suppress(OSError):
                # A worker that hangs may have left the connection full.
                os.set_blocking(member.connection.fileno(), False)
                member.connection.send(("stop", None))
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in _started(members):
            process.join(max(deadline - time.monotonic(), 0))

    with_cleanup(ask, lambda: _kill(members))


def _started(members: list[_Member]) -> list[Any]:
    return [member.process for member in members if member.process.pid is not None]


def _kill(members: list[_Member]) -> None:
    for process in _started(members):
        process.kill()
    for process in _started(members):
        process.join()
    while members:
        process, connection, mailbox = members.pop()
        for each in (connection, mailbox, process):
            each.close()
