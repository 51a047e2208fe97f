"""Unloading, exit and fork. The plugin prints each call that it gets."""

import gc
from pathlib import Path

import pytest

import pelton as pt
from onnx_models import normal, perceptron

LOGGING = "logs = true, table.run = run_with_ticket, table.wait = wait_for_ticket"
TEARDOWN = ["release_program", "release_buffer", "destroy_instance", "close_device", "stop", "unloaded"]


@pytest.fixture
def logged(build, python):
    def logged(code, first="", alter=LOGGING):
        return python(code, first, PELTON_PLUGIN_PATH=build(alter, file="libpelton_toy.so"))

    return logged


def after(mark, lines):
    return lines[lines.index(mark) + 1 :]


def executable():
    compiled = pt.jit(lambda x: -x).compile(pt.ones(2, device="toy"))
    return lambda: compiled.execute([normal(2)])[0].tolist() == (-normal(2)).tolist()


def session():
    loaded = pt.onnx.InferenceSession(perceptron().SerializeToString(), providers=["toy"])
    return lambda: loaded.run(None, {"x": normal(2, 4)})[0].shape == (2, 3)


def tensor():
    x = pt.asarray([1.0, 2.0], device="toy")
    return lambda: (x * x).tolist() == [1, 4]


@pytest.mark.parametrize("make", [tensor, executable, session])
def test_a_library_is_unloaded_only_after_its_last_user(build, make):
    pt.providers.register("toy", path := build())
    works = make()
    assert works()
    pt.providers.unload("toy")
    gc.collect()
    assert works()
    pt.sync()
    del works
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert pt.providers.get("toy").functions["stats"]()["instances_made"] == 1


def test_a_library_that_is_still_in_use_is_not_started_again(build):
    pt.providers.register("toy", build())
    old = pt.asarray([1.0], device="toy")
    pt.providers.unload("toy")
    assert (old + pt.asarray([2.0], device="toy")).item() == 3
    assert pt.providers.get("toy").functions["stats"]()["devices_opened"] == 1


def test_unloading_releases_everything_in_order(logged):
    code = """
    y = -pt.asarray([1.0], device="toy")
    pt.sync()
    pt.providers.unload("toy")
    print("let go")
    del y
    print("gone")
    """
    *calls, last = after("let go", logged(code))
    assert (sorted(calls[:2]), calls[2:], last) == (sorted(TEARDOWN[:2]), TEARDOWN[2:], "gone")


def test_at_exit_work_drains_before_instances_and_then_libraries_go(logged):
    code = """
    x = y = pt.ones((64, 64), device="toy")
    for _ in range(30):
        y = y @ x
    """
    calls = logged(code)
    assert calls.count("run") == 30
    assert calls.count("release_buffer") == calls.count("run") + calls.count("upload")
    last_calls = list(dict.fromkeys(reversed(calls)))[::-1]
    assert last_calls[-8:] == ["run", "wait", *TEARDOWN]


def test_use_after_the_exit_is_an_error(logged):
    # Handlers run in reverse, so this one comes after Pelton's.
    first = """
    import atexit

    @atexit.register
    def late():
        for use in (x.tolist, lambda: (-x).tolist(), lambda: pt.Device("toy:1"), stats):
            print(complaint(use))
        print((pt.ones(2) + 1).tolist())
    """
    code = """
    x, stats = pt.asarray([1.0], device="toy"), pt.providers.get("toy").functions["stats"]
    atexit.register(lambda: print("in time", (x + x).tolist()))
    """
    lines = logged(code, first)
    assert "in time [2.0]" in lines
    *errors, on_cpu = after("unloaded", lines)
    assert (["the process is exiting" in error for error in errors], on_cpu) == ([True] * 4, "[2.0, 2.0]")


def test_a_daemon_thread_may_be_computing_at_exit(logged):
    code = """
    x, is_busy = pt.ones((8, 8), device="toy"), threading.Event()

    def work():
        while not complaint(lambda: (x @ x).numpy()):
            is_busy.set()

    threading.Thread(target=work, daemon=True).start()
    is_busy.wait()
    """
    assert logged(code)[-3:] == TEARDOWN[-3:]


FORK = """
x = pt.asarray([1.0, 2.0], device="toy")
y = x * x
if (child := os.fork()) == 0:
    print("child")
    print(complaint(lambda: print((y + x).tolist())))
    print(complaint(lambda: pt.ones(1, device="toy:1").item()))
    print(pt.providers.load_errors().get("toy"))
    del x, y
    pt.sync()
    pt.providers.unload("toy")
    print(complaint(lambda: pt.ones(1, device="toy").item()))
    print((pt.ones(2) + 1).tolist())
    sys.exit()
status = os.waitpid(child, 0)[1]
print("parent")
print(status, (y + x).tolist())
"""


def test_a_plugin_that_survives_a_fork_is_told_first(logged):
    lines = logged(FORK)
    child = after("child", lines[: lines.index("parent")])
    assert (child[0], lines.count("after_fork"), child[-1]) == ("after_fork", 1, "unloaded")
    assert [line for line in child if not line.islower()] == ["[2.0, 6.0]", *["None"] * 4, "[2.0, 2.0]"]
    assert "0 [2.0, 6.0]" in lines


@pytest.mark.parametrize(
    ("alter", "reason"), [("table.after_fork = NULL", "spawn"), ('fail_in("after_fork")', "after_fork went wrong")]
)
def test_any_other_is_never_called_in_the_child(logged, alter, reason):
    lines = logged(FORK, alter=f"{LOGGING}, {alter}")
    # The system runs the library's destructor as the child ends.
    child = [line for line in after("child", lines[: lines.index("parent")]) if line not in ("after_fork", "unloaded")]
    assert [("after a fork" in line and reason in line) for line in child[:-1]] == [True] * 4
    assert child[-1] == "[2.0, 2.0]"
    assert "0 [2.0, 6.0]" in lines


def test_a_child_can_be_the_first_to_load_a_plugin(logged):
    code = """
    if os.fork() == 0:
        print((-pt.ones(1, device="toy")).tolist())
        os._exit(0)
    print(os.wait()[1])
    """
    assert {"[-1.0]", "0"} <= set(logged(code, alter=f"{LOGGING}, table.after_fork = NULL"))
