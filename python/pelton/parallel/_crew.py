"""The threads of a pipeline's stages, which the caller's thread never handles itself."""

import _thread
import os
import sys
import threading
from collections.abc import Callable


class Crew:
    """Runs `serve(0)`, `serve(1)` and so on, each on a thread of its own.

    A helper thread makes, starts, joins and drops the `Thread` objects. On the main thread, Ctrl-C in `Thread.start`
    can hang the new thread, and Python discards one that arrives in the callback that runs when a `Thread` is freed.
    """

    def __init__(self, serve: Callable[[int], None], count: int) -> None:
        self._serve, self._count, self._process = serve, count, os.getpid()
        self._starting, self._running = threading.Lock(), threading.Lock()
        self._members: set[int] = set()
        self._failure: Exception | None = None

    def start(self) -> None:
        """Returns when all threads run."""
        self._starting.acquire()
        _thread.start_new_thread(self._supervise, ())
        self._starting.acquire()
        if self._failure is not None:
            raise self._failure

    def join(self) -> None:
        """Waits for all threads, unless they cannot end while this one waits."""
        # The collector may close an abandoned `map` on any thread, even one of its own, or in a fork's child.
        if not sys.is_finalizing() and threading.get_ident() not in self._members and os.getpid() == self._process:
            with self._running:
                pass

    def _supervise(self) -> None:
        self._members.add(threading.get_ident())
        with self._running:
            threads = []
            try:
                for at in range(self._count):
                    thread = threading.Thread(target=self._run, args=(at,), name=f"pelton-stage-{at}", daemon=True)
                    thread.start()
                    threads.append(thread)
            except Exception as error:
                self._failure = error
            finally:
                self._starting.release()
            for thread in threads:
                thread.join()
            # Joining enters this thread in the list of `threading`, where before Python 3.13 it would stay for ever.
            vars(threading)["_active"].pop(threading.get_ident(), None)

    def _run(self, at: int) -> None:
        self._members.add(threading.get_ident())
        self._serve(at)
