"""Each test here runs in a process of its own, in an empty folder. It must end well, in silence and in time."""

import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from providers.conftest import EXAMPLE, compiled  # noqa: F401

HERE = Path(__file__).parent

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def launcher():
    paths = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    # NumPy's own threads would count as ours.
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}
    command = [sys.executable, "-u", "-m", "reliability.isolation"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


@pytest.fixture(autouse=True)
def _isolated(launcher, tmp_path):
    """Gives each test what `pytest_pyfunc_call` needs."""


def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    launcher, folder = given["launcher"], given["tmp_path"]
    arguments = {name: given[name] for name in inspect.signature(pyfuncitem.function).parameters}
    pickle.dump((f"reliability.{pyfuncitem.path.stem}", pyfuncitem.originalname, arguments, folder), launcher.stdin)
    launcher.stdin.flush()
    outcome = launcher.stdout.readline().decode().strip()
    output = (folder / "output").read_text(errors="replace")
    if (outcome, output) != ("exit status 0", ""):
        pytest.fail(f"{outcome}\n{output}", pytrace=False)
    return True


@pytest.fixture(scope="session")
def plugin(compiled):  # noqa: F811
    """The example plugin's library."""
    return compiled(EXAMPLE / "example.c", "-pedantic")


@pytest.fixture(scope="session")
def many_cpus(compiled):  # noqa: F811
    """A library that, preloaded, gives a process 96 CPUs."""
    return compiled(HERE / "many_cpus.c")
