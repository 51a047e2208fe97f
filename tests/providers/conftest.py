"""Builds of the example plugin, and processes to load them in."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pelton as pt
from pelton.providers import _registry

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "plugins" / "example"

PRELUDE = """
import atexit, gc, os, sys, threading
import numpy as np
import pelton as pt

# In one write, so that no line from a plugin's thread lands inside it.
def print(*values):
    os.write(1, (" ".join(map(str, values)) + os.linesep).encode())

def complaint(function):
    try:
        function()
    except pt.Error as error:
        return str(error)
"""


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    """Each test starts with none, whatever is installed, and leaves none."""
    monkeypatch.delenv("PELTON_PLUGIN_PATH", raising=False)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    monkeypatch.setattr(_registry, "_registry", _registry._Registry())


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Compiles each library once."""
    folder, numbers = tmp_path_factory.mktemp("builds"), itertools.count()

    @functools.cache
    def compiled(source, *flags):
        compiler, standard = ("c++", "c++11") if source.suffix == ".cpp" else ("cc", "c11")
        if not shutil.which(compiler):
            pytest.skip(f"there is no {compiler} here")
        library = folder / f"libbuild{next(numbers)}.so"
        strict = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        command = [compiler, *strict, source, *flags, f"-I{pt.providers.include_folder()}", "-o", library]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return library

    return compiled


@pytest.fixture
def build(compiled, tmp_path):
    """A file of its own, and so with counters of its own: the example, or variant.c with these statements."""
    numbers = itertools.count()

    def build(alter=None, *flags, file=None):
        if alter is None:
            library = compiled(EXAMPLE / "example.c", "-pedantic")
        else:
            library = compiled(HERE / "variant.c", f"-I{EXAMPLE}", f"-DALTER={alter}", *flags)
        path = tmp_path / (file or f"plugin{next(numbers)}.so")
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(library, path))

    return build


@pytest.fixture
def plugin(build):
    """Registers a build, and gives its instance."""

    def plugin(alter=None, name="example", **defaults):
        pt.providers.register(name, build(alter), **defaults)
        return pt.providers.get(name)

    return plugin


@pytest.fixture
def example(plugin):
    return plugin()


@pytest.fixture
def python():
    """The lines that a new process prints. It must end well, and in silence."""

    def python(code, first="", **environment):
        program = textwrap.dedent(first) + PRELUDE + textwrap.dedent(code)
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout.splitlines()

    return python
