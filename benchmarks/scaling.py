"""Times what a second stage and a second rank gain, with one thread each, and what scheduling and exchanging cost.

The ceiling is what two copies gain that have nothing to do with each other. Virtual cores often keep it well under 2.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import models
from workloads import training_step

import pelton as pt
from pelton import distributed as dist
from pelton.parallel import Pipeline

Work = Callable[[], object]


def seconds(work: Work, before: Work) -> float:
    before()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(rounds: int, *works: Work, before: Work = pt.sync) -> list[float]:
    """The median seconds of each, over rounds that they take in turns. A first round warms up."""
    times = [[seconds(work, before) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*times[1:], strict=True)]


@pt.no_grad()
def pass_through(pipeline: Pipeline, item: object, count: int) -> None:
    deque(pipeline.map([item] * count), maxlen=0)


def twice_at_once(work: Work) -> None:
    with ThreadPoolExecutor(2) as threads:
        [copy.result() for copy in [threads.submit(work) for _ in range(2)]]


def stages() -> None:
    blocks, x, count = models.build("gpt", pt).blocks, pt.randn(4, 64, 128), 32
    halves = [blocks[:2], blocks[2:]]
    ways = {
        "eager": (Pipeline([blocks]), Pipeline(halves, in_flight=4)),
        "compiled": (Pipeline([pt.jit(blocks)]), Pipeline(map(pt.jit, halves), in_flight=4)),
        "split by cost": (Pipeline.split(blocks, [x], 1), Pipeline.split(blocks, [x], 2, in_flight=4)),
    }
    print("| gpt's four blocks | one stage, ms | two stages, ms | throughput | ceiling |\n|---|--:|--:|--:|--:|")
    for name, (whole, halved) in ways.items():
        works = [partial(pass_through, pipeline, x, count) for pipeline in (whole, halved)]
        one, two, apart = in_turns(15, *works, partial(twice_at_once, partial(pass_through, whole, x, count // 2)))
        print(f"| {name} | {1e3 * one / count:.3g} | {1e3 * two / count:.3g} | {one / two:.2f} | {one / apart:.2f} |")


def scheduling() -> None:
    sizes, count = (2, 4, 8), 3000
    print(f"\n| in_flight | {' | '.join(f'{size} empty stages' for size in sizes)} |\n|--:|{'--:|' * len(sizes)}")
    for in_flight in (2, 8):
        pipelines = [Pipeline([abs] * size, in_flight=in_flight) for size in sizes]
        times = in_turns(7, *(partial(pass_through, pipeline, 0, count) for pipeline in pipelines))
        cells = (f"{1e6 * each / size / count:.2g} µs" for each, size in zip(times, sizes, strict=True))
        print(f"| {in_flight} | {' | '.join(cells)} |")


def steps(model: pt.nn.Module, is_compiled: bool, count: int) -> Work:
    step, batch = training_step(model, pt), [pt.asarray(array) for array in models.batch("gpt", dist.rank())]
    step = pt.jit(step) if is_compiled else step
    return lambda: ([step(*batch) for _ in range(count)], pt.sync())


def time_as_a_rank() -> None:
    """In turns: rank 0 trains while the other sleeps, both train together, and both train apart."""
    for name, is_compiled in (("eager", False), ("compiled", True)):
        plain = steps(models.build("gpt", pt), is_compiled, 2)
        joint = steps(dist.DistributedDataParallel(models.build("gpt", pt)), is_compiled, 2)
        alone = plain if dist.rank() == 0 else pt.sync
        one, two, apart = in_turns(25, alone, joint, lambda plain=plain: (plain(), dist.barrier()), before=line_up)
        if dist.rank() == 0:
            print(f"| {name} | {500 * one:.3g} | {500 * two:.3g} | {2 * one / two:.2f} | {2 * one / apart:.2f} |")


def line_up() -> None:
    """A rank that has waited long is slow to wake from the first."""
    dist.barrier()
    dist.barrier()


def count_as_a_rank() -> None:
    step = steps(dist.DistributedDataParallel(models.build("gpt", pt)), True, 1)
    before = dist.bytes_exchanged()
    step()
    if dist.rank() == 0:
        print(f"| {dist.world_size()} | {dist.bytes_exchanged() - before:,} |")


def launch(count: int, work: Work) -> None:
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    sys.stdout.flush()
    subprocess.run([mpiexec or "mpiexec", "-n", str(count), sys.executable, __file__, work.__name__], check=True)


def ranks() -> None:
    print("\n| a step of gpt | one rank, ms | two ranks, ms | throughput | ceiling |\n|---|--:|--:|--:|--:|")
    launch(2, time_as_a_rank)


def traffic() -> None:
    print("\n| ranks | bytes that each hands to MPI in a step |\n|--:|--:|")
    for count in (2, 3, 4):
        launch(count, count_as_a_rank)


if __name__ == "__main__":
    pt.set_num_threads(1)
    for part in sys.argv[1:] or ("stages", "scheduling", "ranks", "traffic"):
        if part.endswith("_as_a_rank"):
            dist.init()
        globals()[part]()
