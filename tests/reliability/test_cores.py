"""The pool fits what the process may use, and rests when there is nothing to do."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import pelton as pt
from reliability.processes import from_child, needs_namespaces, our_threads
from reliability.workloads import long_work, results, workloads

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one CPU here")


def printed(code, **environment):
    """For what the import itself does."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_an_idle_process_never_wakes(plugin):
    def activity():
        statuses = [(task / "status").read_text().splitlines() for task in our_threads()]
        return [line for lines in statuses for line in lines if line.startswith("State") or "ctxt_switches" in line]

    pt.set_num_threads(3)
    works = workloads(plugin)
    results(works)
    long_work(pt.ones((512, 512))).numpy()
    assert len(our_threads()) >= 3
    # However busy the machine, threads that rest get there at last, and those that spin or poll never do.
    while True:
        before = activity()
        time.sleep(0.5)
        if activity() == before and not any("running" in line for line in before):
            break


def test_a_map_that_is_paused_never_wakes():
    def wakings():
        tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
        return [line for task in tasks for line in (task / "status").read_text().splitlines() if "ctxt_sw" in line]

    items = pt.parallel.Pipeline([pt.abs, pt.abs]).map([pt.ones(())] * 9)
    next(items)
    while True:
        before = wakings()
        time.sleep(0.5)
        if wakings() == before:
            break
    assert len(list(items)) == 8


@needs_two_cpus
def test_the_pool_fits_the_affinity():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    long_work(pt.ones((512, 512))).numpy()
    assert (pt.get_num_threads(), len(our_threads())) == (1, 1)


@needs_two_cpus
def test_a_child_that_pins_itself_gets_a_pool_to_match():
    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return pt.get_num_threads()

    long_work(pt.ones((512, 512))).numpy()
    assert from_child(pinned) == "1"
    pt.set_num_threads(3)
    assert from_child(pinned) == "3"


@needs_namespaces
def test_the_pool_fits_the_quota_on_a_host_of_96_cpus(many_cpus):
    def v1(group, quota):
        return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100_000}

    cases = [
        (1, v1("pod/box", 200_000), 2),
        (1, v1("pod/box", -1), 96),
        (1, v1("pod/box", -1) | v1("pod", 300_000), 3),
        (2, {"pod/box/cpu.max": "200000 100000"}, 2),
        (2, {"pod/box/cpu.max": "max 100000"}, 96),
        (2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "150000 50000"}, 3),
        (2, {"pod/box/cpu.max": "50000 100000"}, 1),
        (2, {"pod/box/cpu.max": "250000 100000"}, 2),
        (2, {"pod/box/cpu.max": "nonsense"}, 96),
    ]
    code = f"""
    import pelton as pt
    from reliability.processes import from_child, join_cgroup

    for version, files, _ in {cases}:
        print(from_child(lambda: join_cgroup(version, "cpu", files) or pt.get_num_threads()))
    """
    threads = printed(code, LD_PRELOAD=str(many_cpus)).split()
    assert threads == [str(expected) for *_, expected in cases]


@needs_namespaces
def test_it_works_without_sys_and_proc():
    code = """
    from reliability.processes import mount_empty

    mount_empty("/sys", "/proc")
    import pelton as pt

    print((pt.ones((512, 512)) @ pt.ones((512, 512))).mean().item(), pt.get_num_threads())
    """
    assert printed(code) == f"512.0 {len(os.sched_getaffinity(0))}\n"


def test_import_and_small_work_start_no_thread():
    code = """
    import os, pelton as pt

    (pt.ones(16) * 2).sum().item()
    print(len(os.listdir("/proc/self/task")))
    """
    assert printed(code) == "1\n"
