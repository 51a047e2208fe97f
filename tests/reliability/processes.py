"""Children, threads and made-up machines."""

import ctypes
import functools
import os
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


def fork(function, leave=os._exit):
    """Starts a child. With `leave=sys.exit`, it shuts its interpreter down."""
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    leave(0)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_child(function, leave=os._exit):
    assert status_of(fork(function, leave)) == 0


def from_child(function):
    """The text of what a child returns, which must be short."""
    reader, writer = os.pipe()
    with open(reader) as pipe:
        in_child(lambda: os.write(writer, str(function()).encode()))
        os.close(writer)
        return pipe.read()


def keep_busy(work):
    """Repeats `work` on a daemon thread. It returns after the first round, with a function that ends the thread."""
    has_begun, is_over = threading.Event(), threading.Event()

    def repeat():
        while not is_over.is_set():
            try:
                work()
            finally:
                has_begun.set()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    has_begun.wait()
    return lambda: (is_over.set(), thread.join())


def at_once(function, count=8):
    """The results of `function(0)` and so on, from threads that start together and change places often."""
    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: (barrier.wait(), function(number))[1], range(count)))


def our_threads():
    """The folders in /proc of the threads that the extension has started."""
    return [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().startswith("pelton")]


def allocated_by_malloc():
    """Unlike resident memory, it does not depend on what else the machine does."""

    class Totals(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Totals
    _, _, _, _, mapped, _, _, in_use, *_ = mallinfo().fields
    return mapped + in_use


@functools.cache
def _has_namespaces():
    command = "unshare --map-root-user --mount mount -t tmpfs none /proc"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(not _has_namespaces(), reason="a process cannot have mounts of its own here")


def mount_empty(*folders, options=""):
    """Hides folders behind empty ones, for this process alone, which must have one thread."""
    libc, ids = ctypes.CDLL(None, use_errno=True), {"uid": os.getuid(), "gid": os.getgid()}
    new_user, new_mounts, all_private = 0x10000000, 0x20000, 0x44000
    assert libc.unshare(new_user | new_mounts) == 0, os.strerror(ctypes.get_errno())
    Path("/proc/self/setgroups").write_text("deny")
    for kind, number in ids.items():
        Path(f"/proc/self/{kind}_map").write_text(f"0 {number} 1")
    assert libc.mount(None, b"/", None, all_private, None) == 0
    for folder in folders:
        assert libc.mount(b"none", os.fsencode(folder), b"tmpfs", 0, options.encode()) == 0


def join_cgroup(version, controller, files):
    """Makes up the cgroup /pod/box. `files` are by their paths from the controller's root."""
    mount_empty("/sys", "/proc")
    root = Path("/sys/fs/cgroup", controller if version == 1 else "")
    mount = f"cgroup cgroup rw,{controller}" if version == 1 else "cgroup2 cgroup2 rw"
    made_up = {
        "/proc/self/cgroup": f"1:{controller}:/pod/box" if version == 1 else "0::/pod/box",
        "/proc/self/mountinfo": f"30 20 0:30 / {root} rw - {mount}",
    }
    if version == 2:
        made_up |= {f"{group}/cgroup.controllers": controller for group in (".", "pod", "pod/box")}
    (root / "pod/box").mkdir(parents=True)
    for name, text in (made_up | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
