"""Times what jit does once: tracing and compiling a training step, and binding a new size to it."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import models
from workloads import MODELS, training_step

import pelton as pt

ROUNDS = 3


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - began)


def first_step(name: str) -> float:
    """To trace, compile and run."""
    step, batch = (
        pt.jit(training_step(models.build(name, pt), pt)),
        [pt.asarray(array) for array in models.batch(name, 0)],
    )
    pt.sync()
    return milliseconds(lambda: step(*batch).item())


def first_step_apart(name: str) -> float:
    """In a new process, where nothing is warm."""
    return float(subprocess.run([sys.executable, __file__, name], stdout=subprocess.PIPE, check=True).stdout)


def binding(name: str) -> float:
    """`compile` for a new batch size finds the trace, binds the size, and runs nothing."""
    step = pt.jit(training_step(models.build(name, pt), pt), dynamic={"inputs": {0: "batch"}})
    x, y = (pt.asarray(array) for array in models.batch(name, 0))
    step(x, y).item()
    times = [milliseconds(partial(step.compile, x[:rows], y[:rows])) for rows in range(2, 12)]
    assert step.traces == 1, step.explain()
    return statistics.median(times)


def main() -> None:
    if len(sys.argv) > 1:
        print(first_step(sys.argv[1]))
        return
    print("| workload | first step, ms | binding a new size, ms |\n|---|--:|--:|")
    for name in MODELS:
        first = min(first_step_apart(name) for _ in range(ROUNDS))
        print(f"| {name} | {first:.3g} | {binding(name):.2g} |", flush=True)


if __name__ == "__main__":
    main()
