"""The GPU under test, and its counters."""

import gc
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np

import pelton as pt

# --device replaces it before any test is imported.
GPU = "gpu:0"


def call(name, *arguments):
    return pt.providers.get(GPU.partition(":")[0]).functions[name](*arguments)


def settled_stats():
    gc.collect()
    pt.sync(GPU)
    return call("stats", 0)


@contextmanager
def counting(settles=True):
    """Gives a dict that afterwards holds the change of each counter. Settling is itself a wait."""
    before, changes = settled_stats(), {}
    yield changes
    waits = call("stats", 0)["waits"]
    after = settled_stats() | ({} if settles else {"waits": waits})
    changes.update({name: value - before[name] for name, value in after.items()})


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run_python(script, **environment):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done
