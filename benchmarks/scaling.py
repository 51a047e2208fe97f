"""Times what a second stage and a second rank gain, with one thread each, and what scheduling and exchanging cost."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import models
from workloads import training_step

import pelton as pt
from pelton import distributed as dist
from pelton.parallel import Pipeline

ROUNDS = 7


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(*timings: Callable[[], float]) -> list[float]:
    """The least of each, over rounds that they take in turns."""
    return [min(own) for own in zip(*([timing() for timing in timings] for _ in range(ROUNDS)), strict=True)]


def per_item(pipeline: Pipeline, item: object, count: int) -> Callable[[], float]:
    return lambda: seconds(lambda: deque(pipeline.map([item] * count), maxlen=0)) / count


def stages() -> None:
    blocks, x = models.build("gpt", pt).blocks, pt.randn(12, 64, 128)
    halves = [blocks[:2], blocks[2:]]
    ways = {
        "eager": (Pipeline([blocks]), Pipeline(halves, in_flight=3)),
        "compiled": (Pipeline([pt.jit(blocks)]), Pipeline(map(pt.jit, halves), in_flight=3)),
        "split by cost": (Pipeline.split(blocks, [x], 1), Pipeline.split(blocks, [x], 2, in_flight=3)),
    }
    print("| gpt's four blocks | one stage, ms an item | two stages, ms | speed-up |\n|---|--:|--:|--:|")
    for name, pipelines in ways.items():
        with pt.no_grad():
            one, two = in_turns(*(per_item(pipeline, x, 40) for pipeline in pipelines))
        print(f"| {name} | {1e3 * one:.3g} | {1e3 * two:.3g} | {one / two:.2f} |", flush=True)


def scheduling() -> None:
    counts = (1, 2, 4, 8)
    print(f"\n| in_flight | {' | '.join(f'{count} empty stages' for count in counts)} |\n|--:|{'--:|' * len(counts)}")
    for in_flight in (1, 2, 8):
        times = in_turns(*(per_item(Pipeline([abs] * count, in_flight=in_flight), 0, 3000) for count in counts))
        cells = (f"{1e6 * each / count:.2g} µs" for each, count in zip(times, counts, strict=True))
        print(f"| {in_flight} | {' | '.join(cells)} |", flush=True)


def be_a_rank(way: str, steps: int) -> None:
    """Prints the median seconds of a step, and its bytes. A lone rank trains the plain model."""
    dist.init()
    model = models.build("gpt", pt)
    step = training_step(dist.DistributedDataParallel(model) if dist.world_size() > 1 else model, pt)
    step = pt.jit(step) if way == "compiled" else step
    batch = [pt.asarray(array) for array in models.batch("gpt", dist.rank())]

    def whole_step() -> None:
        step(*batch)
        pt.sync()

    for _ in range(3):
        whole_step()
    before = dist.bytes_exchanged()
    median = statistics.median(seconds(whole_step) for _ in range(steps))
    if dist.rank() == 0:
        print(median, (dist.bytes_exchanged() - before) / steps)


def job(count: int, way: str, steps: int) -> list[float]:
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    command = [mpiexec or "mpiexec", "-n", str(count), sys.executable, __file__, way, str(steps)]
    return [*map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())]


def ranks() -> None:
    print("\n| a step of gpt | one rank, ms | two ranks, ms | throughput |\n|---|--:|--:|--:|")
    for way in ("eager", "compiled"):
        one, two = in_turns(*(partial(lambda count, way: job(count, way, 15)[0], count, way) for count in (1, 2)))
        print(f"| {way} | {1e3 * one:.3g} | {1e3 * two:.3g} | {2 * one / two:.2f} |", flush=True)
    print("\n| ranks | bytes that each hands to MPI in a step |\n|--:|--:|")
    for count in (2, 3, 4):
        print(f"| {count} | {job(count, 'compiled', 1)[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    pt.set_num_threads(1)
    if len(sys.argv) == 3:
        be_a_rank(sys.argv[1], int(sys.argv[2]))
    else:
        for part in (stages, scheduling, ranks):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part()
