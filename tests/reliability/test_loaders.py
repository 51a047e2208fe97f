"""However an epoch ends, its workers and their shared memory go with it."""

import multiprocessing
import os
import select
import signal
import sys
import time
from pathlib import Path

import pytest

from loading.samples import Calling
from pelton.utils.data import DataLoader
from reliability.processes import fork, status_of


def assert_nothing_is_left():
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    assert "pelton-batches" not in Path("/proc/self/maps").read_text()
    assert not any("pelton-batches" in str(link.resolve()) for link in Path("/proc/self/fd").iterdir())


def stuck_after_two(**options):
    return DataLoader(Calling(99, lambda index: index if index < 2 else time.sleep(600)), num_workers=2, **options)


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_break_ends_the_workers(is_stuck):
    for _ in stuck_after_two() if is_stuck else DataLoader(range(99), num_workers=2):
        assert "pelton-batches" in Path("/proc/self/maps").read_text()
        break
    assert_nothing_is_left()


def test_ctrl_c_while_waiting_ends_the_workers_in_silence():
    batches = iter(stuck_after_two(persistent_workers=True))
    next(batches), next(batches)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        next(batches)
    assert_nothing_is_left()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_workers_end_with_their_parent(ending):
    reader, writer = os.pipe()

    def program():
        global batches
        batches = iter(stuck_after_two() if ending == "kill" else DataLoader(range(99), num_workers=2))
        next(batches), next(batches)
        if ending == "kill":
            # This one outlives the parent, and holds its ends of all pipes but the one that the test watches.
            fork(lambda: (os.close(writer), time.sleep(600)))
            os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(fork(program, sys.exit)) == (-signal.SIGKILL if ending == "kill" else 0)
    os.close(writer)
    assert select.select([reader], [], [], 60)[0]


def test_a_fork_neither_uses_nor_ends_the_workers_of_its_parent():
    loader = DataLoader(range(3), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [0, 1, 2]
    workers = multiprocessing.active_children()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(sum(loader)))
    child.start()
    child.join()
    assert (child.exitcode, list(loader), multiprocessing.active_children()) == (3, [0, 1, 2], workers)
