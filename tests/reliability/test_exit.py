"""Exit is clean whatever is going on. That a process ends well and in silence is checked for every test here."""

import itertools
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pelton as pt
from pelton.parallel import Pipeline
from reliability.processes import fork, in_child, keep_busy, status_of
from reliability.workloads import endless_loop, long_work, queued_callback, workloads

KEPT = []


def test_with_work_queued_the_status_is_the_programs():
    def queue():
        KEPT.append(long_work(long_work(pt.ones((512, 512)))))

    def fail():
        queue()
        KEPT.append(KEPT[0][pt.asarray([512])])
        os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)

    assert [status_of(fork(work, lambda _: sys.exit(7))) for work in (queue, fail)] == [7, 7]
    assert "index 512 is out of range" in Path("errors").read_text()


def test_pending_callbacks_run_first():
    def note():
        time.sleep(0.02)
        with open("calls", "a") as file:
            file.write(str(pt.ones(()).item()))

    program = queued_callback(note)
    in_child(lambda: [program(pt.zeros(())) for _ in range(5)], sys.exit)
    assert Path("calls").read_text() == "1.0" * 5


class SlowToGo:
    """It lets other threads run while the interpreter is being taken apart."""

    def __del__(self, sleep=time.sleep):
        sleep(0.05)


def quietly(work):
    """Once the exit has begun, callbacks and plugins refuse a daemon thread's work, and its loops are ended."""
    with suppress(pt.Error):
        work()


def leave_busy(work):
    def program():
        sys.modules["__main__"].slow = SlowToGo()
        for _ in range(2):
            keep_busy(lambda: quietly(work))

    return status_of(fork(program, sys.exit))


def test_with_daemon_threads_busy(plugin):
    works = workloads(plugin, count=64, width=128)
    callback, x = queued_callback(lambda: pt.ones(3).sum().item()), pt.ones(2, requires_grad=True)
    x.register_hook(lambda _: time.sleep(0.001))
    works |= {
        "tracing": lambda: pt.jit(lambda x: time.sleep(0.001))(x),
        "callback": lambda: callback(pt.zeros(())).item(),
        "hook": lambda: x.sum().backward(),
    }
    failures = {name: status for name, work in works.items() if (status := leave_busy(work))}
    assert not failures


def test_with_a_map_under_way():
    def program():
        KEPT.append(Pipeline([long_work, long_work]).map(itertools.repeat(pt.ones((512, 512)))))
        next(KEPT[0])

    in_child(program, sys.exit)


def test_with_objects_that_queued_runs_keep_alive():
    def program():
        sys.modules["__main__"].slow = SlowToGo()
        for _ in range(5):
            executable = pt.jit(long_work).compile(x := pt.ones((512, 512)))
            executable.keep_alive(threading.Event())
            executable(x)

    in_child(program, sys.exit)


def test_with_a_compiled_loop_that_never_ends():
    in_child(lambda: KEPT.append(endless_loop()(pt.zeros(()))), sys.exit)


def test_with_a_daemon_thread_in_such_a_loop_or_in_a_callback_that_never_returns():
    def program():
        is_inside, loop = threading.Event(), endless_loop()
        stuck = queued_callback(lambda: (is_inside.set(), threading.Event().wait()))
        for work in (lambda: stuck(pt.zeros(())).item(), lambda: Pipeline([loop]).run(pt.zeros(()))):
            threading.Thread(target=quietly, args=(work,), daemon=True).start()
        is_inside.wait()

    in_child(program, sys.exit)
