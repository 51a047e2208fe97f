"""Times Pelton beside PyTorch, in turns and a process each, checks that their answers agree, and prints a table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from workloads import SEEDS, SUITES

ENGINES = ("torch", "pelton")
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
# The relative error allowed. Training amplifies rounding from step to step, most of all through batch norm.
TOLERANCE = 5e-4


def measure(name: str, engine: str, seconds: float = 2.0) -> dict[str, Any]:
    fw = import_module(engine)
    fw.set_num_threads(len(os.sched_getaffinity(0)))
    job = WORKLOADS[name](fw)
    answers = [job(seed) for seed in SEEDS]
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        began = time.perf_counter()
        for seed in SEEDS:
            job(seed)
        times.append((time.perf_counter() - began) / len(SEEDS))
    # Not ru_maxrss, which a child inherits from its parent.
    peak_kb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"answers": answers, "ms": 1e3 * statistics.median(times), "mb": peak_kb / 1024}


def measure_apart(name: str, engine: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--measure", name, engine]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def row(name: str, rounds: int) -> str:
    """Each engine's best figures over the rounds, since noise only ever adds time."""
    turns = [[measure_apart(name, engine) for engine in ENGINES] for _ in range(rounds)]
    for theirs, ours in turns:
        error = np.linalg.norm(np.subtract(ours["answers"], theirs["answers"])) / np.linalg.norm(theirs["answers"])
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the answers differ by {error:.1e}")
    ms, mb = ([min(turn[engine][key] for turn in turns) for engine in (0, 1)] for key in ("ms", "mb"))
    return f"| {name} | {ms[0]:.3g} | {ms[1]:.3g} | {ms[0] / ms[1]:.2f} | {mb[0]:.0f} | {mb[1]:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"suites ({', '.join(SUITES)}) or single workloads; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*args.measure)))
        return
    names = [name for chosen in args.names or SUITES for name in SUITES.get(chosen, [chosen])]
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no suite or workload {unknown[0]!r}")
    print("| workload | PyTorch, ms | Pelton, ms | speed-up | PyTorch, MB | Pelton, MB |\n|---|--:|--:|--:|--:|--:|")
    for name in names:
        print(row(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
