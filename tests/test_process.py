"""Forks, signals, exit and the environment, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import pelton as pt

PRELUDE = """
import os, signal, threading
import pelton as pt

def work(x):
    for _ in range(6):
        x = x @ pt.full((512, 512), 1 / 512)
    return x

def in_child(function):
    pid = os.fork()
    if pid == 0:
        function()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


def run(code, **environment):
    command = [sys.executable, "-u", "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def output_of(code, **environment):
    done = run(code, **environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


@needs_fork
def test_a_child_goes_on_with_work_that_was_in_flight():
    code = """
    x = pt.ones((512, 512), requires_grad=True)
    y = work(x)

    def finish():
        work(y).mean().backward()
        print(y.mean().item(), x.grad.sum().item())

    in_child(finish)
    finish()
    """
    assert output_of(code) == ["1.0"] * 4


@needs_fork
def test_forks_while_other_threads_compute():
    code = """
    total = pt.zeros((512, 512))

    def compute():
        while True:
            total.add_(work(pt.ones((512, 512))))
            total[0, 0].item()

    threading.Thread(target=compute, daemon=True).start()
    for _ in range(10):
        in_child(lambda: print((work(total) == total).all().item()))
    """
    assert output_of(code) == ["True"] * 10


@needs_fork
def test_each_child_has_its_own_reproducible_random_stream():
    code = """
    pt.manual_seed(1)
    for _ in range(2):
        in_child(lambda: print(pt.rand(()).item()))
    print(pt.rand(()).item())
    """
    draws = output_of(code)
    pt.manual_seed(1)
    assert (len(set(draws)), float(draws[-1]), output_of(code)) == (3, pt.rand(()).item(), draws)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there are no timers here")
def test_ctrl_c_ends_a_wait_and_spares_the_value():
    code = """
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    x = pt.ones((512, 512))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            x = work(x)
            x.numpy()
    except KeyboardInterrupt:
        print(x.mean().item())
    """
    assert output_of(code) == ["1.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_import_and_small_work_start_no_thread():
    code = """
    (pt.ones(16) * 2).sum().item()
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    print(sum(name.startswith("pelton") for name in names))
    """
    assert output_of(code) == ["0"]


def test_the_environment_chooses_blocking_and_the_instruction_set():
    code = "print(work(pt.ones((2048, 512))).is_ready(), pt.build_info()['isa'])"
    assert output_of(code, PELTON_BLOCKING="1", PELTON_ISA="portable") == ["True", "portable"]
    assert 'PELTON_ISA is "sse9", but this processor runs only: portable' in run("", PELTON_ISA="sse9").stderr


def test_a_training_step_has_the_same_bits_on_any_thread_count():
    def gradients(threads):
        pt.set_num_threads(threads)
        pt.manual_seed(0)
        nn = pt.nn
        model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.GELU(), nn.Flatten(), nn.Linear(21600, 70))
        nn.functional.cross_entropy(model(pt.randn(24, 3, 32, 32)), pt.randint(0, 70, (24,))).backward()
        return [parameter.grad.numpy().tobytes() for parameter in model.parameters()]

    usual = pt.get_num_threads()
    try:
        assert gradients(1) == gradients(2) == gradients(5)
    finally:
        pt.set_num_threads(usual)
    with pytest.raises(ValueError, match="from 1 to"):
        pt.set_num_threads(0)


def test_freed_memory_is_cached_until_it_is_given_back():
    pt.ones(1 << 20).sum().item()
    pt.sync()
    assert pt.memory_stats()["cached_bytes"] >= 4 << 20
    pt.empty_cache()
    assert pt.memory_stats()["cached_bytes"] == 0


def test_an_unknown_device_is_never_the_cpu():
    assert pt.devices()[0] == pt.Device("cpu") == pt.ones(1).device
    with pytest.raises(RuntimeError, match="no device 'tpu:0': there is no provider 'tpu'"):
        pt.ones(1, device="tpu:0")
