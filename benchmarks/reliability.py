"""Measures the promises of docs/reliability.md that are about time and resident memory. It needs Linux.

python benchmarks/reliability.py [--scale 0.01] [interrupts idle neighbours long_runs depth workers]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import pelton as pt
from pelton import Tensor, nn
from pelton.parallel import Pipeline

FORK = multiprocessing.get_context("fork")
BATCH = {"input": {0: "batch"}}
MIB = 1 << 20


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process, which no earlier measurement has left anything in."""
    with ProcessPoolExecutor(1, FORK) as process:
        return process.submit(function, *args).result()


def table(*headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")


def row(name: str, *figures: float, digits: int = 1) -> None:
    print(f"| {name} | {' | '.join(f'{figure:,.{digits}f}' for figure in figures)} |", flush=True)


def memory(*fields: str) -> float:
    lines = map(str.split, Path("/proc/self/smaps_rollup").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in fields) / 1024


def network(width: int, layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers))).eval()


def as_session(model: nn.Module, width: int) -> Callable[[Tensor], Any]:
    pt.onnx.export(model, (pt.ones((2, width)),), "model.onnx", dynamic=BATCH)
    session = pt.onnx.InferenceSession("model.onnx")
    return lambda x: session.run(None, {"input": x.numpy()})


def training_step(model: nn.Module) -> Callable[[Tensor], Tensor]:
    optimizer = pt.optim.AdamW(model.parameters())

    def step(input: Tensor) -> Tensor:
        optimizer.zero_grad()
        # A target of zero would lead to subnormal numbers, which are slow.
        (loss := (model(input) - input).square().mean()).backward()
        optimizer.step()
        return loss

    return step


def delays_of_interrupt(work: Callable[[], object]) -> tuple[float, float]:
    """The milliseconds until it gets through, and until all that it left queued has ended."""
    delay = random.uniform(0.1, 0.3)
    due = time.perf_counter() + delay
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            work()
    except KeyboardInterrupt:
        caught = time.perf_counter()
    pt.sync()
    return (caught - due) * 1000, (time.perf_counter() - due) * 1000


def interrupts(scale: float) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    model, x = network(512, 8), pt.randn(512, 512)
    step, compiled, session = training_step(model), pt.jit(training_step(model)), as_session(model, 512)
    loop = pt.jit(lambda steps: pt.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, model(s[1])), (0, x))[0])
    pipeline, mapped = Pipeline([model[:4], model[4:]]), pt.parallel.pmap(loop, pt.parallel.cpu_devices(2))
    works: dict[str, Callable[[int], object]] = {
        "eager steps": lambda _: step(x).item(),
        "compiled steps": lambda _: compiled(x).item(),
        "one endless compiled loop": lambda steps: loop(pt.asarray(steps)).item(),
        "such a loop in two shards": lambda steps: mapped(pt.asarray([steps] * 2)),
        "an ONNX session": lambda _: session(x),
        "a pipeline": lambda steps: pipeline.run(x, loops=steps),
    }
    table("Ctrl-C during", "median, ms", "longest, ms", "longest until idle, ms")
    for name, work in works.items():
        work(1)
        delays = [delays_of_interrupt(lambda work=work: work(1 << 60)) for _ in range(max(2, int(20 * scale)))]
        caught, idle = zip(*delays, strict=True)
        row(name, statistics.median(caught), max(caught), max(idle))


def idle(scale: float) -> None:
    model, x, seconds = network(512, 2), pt.randn(512, 512), max(1, 10 * scale)
    pt.jit(training_step(model))(x).item()
    as_session(model, 512)(x)
    next(items := Pipeline(model).map(itertools.repeat(x)))
    time.sleep(0.5)
    began = time.process_time()
    time.sleep(seconds)
    table("idle", "CPU, ms in a second")
    row("after training, a session and a map that is paused", (time.process_time() - began) * 1000 / seconds, digits=3)
    del items


def count_steps(compiles: bool, seconds: float, start: Any, counts: Any) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    pt.set_num_threads(2)
    step, x = training_step(network(256, 4)), pt.randn(256, 256)
    step = pt.jit(step) if compiles else step
    for _ in range(5):
        step(x).item()
    start.wait()
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        step(x).item()
        count += 1
    counts.put(count / seconds)


def neighbours(scale: float) -> None:
    def speeds(compiles: bool, count: int) -> list[float]:
        arguments = compiles, max(0.5, 5 * scale), FORK.Barrier(count), (counts := FORK.SimpleQueue())
        processes = [FORK.Process(target=count_steps, args=arguments) for _ in range(count)]
        [process.start() for process in processes]
        [process.join() for process in processes]
        return [counts.get() for _ in processes]

    table("two processes on two cores", "steps a second, alone", "the slower of two", "% kept")
    for name, compiles in (("eager", False), ("compiled", True)):
        alone, shared = speeds(compiles, 1)[0], min(speeds(compiles, 2))
        row(name, alone, shared, 100 * shared / alone)


def resident_over_calls(way: str, calls: int) -> list[float]:
    warnings.filterwarnings("ignore", ".*has been traced")
    model, source = network(64, 1), pt.randn(512, 64)
    call = {
        "eager steps": training_step(model),
        "compiled steps, dynamic sizes": pt.jit(training_step(model), BATCH),
        "jit that traces again": pt.jit(lambda x: (x * x).sum(1)),
        "an ONNX session": as_session(model, 64),
    }[way]
    sizes, figures = random.Random(0), [memory("Rss")]
    for share in (0.1, 0.4, 0.5):
        for _ in range(int(calls * share)):
            np.asarray(call(source[: sizes.randint(2, 512)]))
        figures.append(memory("Rss"))
    pt.empty_cache()
    return [*figures, memory("Rss")]


def long_runs(scale: float) -> None:
    calls = int(100_000 * scale)
    table(
        f"resident MiB, {calls:,} calls of 2 to 512 rows",
        "before",
        "at 10%",
        "at 50%",
        "at 100%",
        "after empty_cache()",
    )
    for way in ("eager steps", "compiled steps, dynamic sizes", "jit that traces again", "an ONNX session"):
        row(way, *apart(resident_over_calls, way, calls))


def seconds_for_chain(way: str, nodes: int) -> float:
    def chain(x: Tensor) -> Tensor:
        for _ in range(nodes // 2):
            x = pt.sqrt(x * x)
        return x.sum()

    x = pt.ones(4, requires_grad=True)
    if "ONNX" in way:
        pt.onnx.export(chain, (x,), "chain.onnx")
    began = time.process_time()
    {
        "a tape and its backward pass": lambda: chain(x).backward(),
        "jit, traced and run": lambda: pt.jit(chain)(x.detach()).item(),
        "jit of a gradient": lambda: pt.jit(pt.grad(chain))(x.detach()).numpy(),
        "an ONNX session, loaded and run": lambda: pt.onnx.InferenceSession("chain.onnx").run(None, {"x": x.numpy()}),
        "an ONNX module and its backward pass": lambda: pt.onnx.load("chain.onnx")(x).backward(),
    }[way]()
    return time.process_time() - began


def depth(scale: float) -> None:
    counts = [int(nodes * scale) for nodes in (10_000, 100_000, 1_000_000)]
    table("CPU seconds for a chain", *(f"{count:,} nodes" for count in counts))
    for way in (
        "a tape and its backward pass",
        "jit, traced and run",
        "jit of a gradient",
        "an ONNX session, loaded and run",
        "an ONNX module and its backward pass",
    ):
        # A file of a million nodes is past the limit on its parts.
        own = [count // 2 for count in counts] if "ONNX" in way else counts
        label = f"{way}, of half as many" if "ONNX" in way else way
        row(label, *(apart(seconds_for_chain, way, count) for count in own), digits=3)


def memory_of_a_worker(way: str, layers: int) -> list[float]:
    model = network(2048, layers).requires_grad_(False)
    call = as_session(model, 2048) if way == "an ONNX session" else pt.jit(model, BATCH) if way == "jit" else model
    for rows in (1, 1, 16, 16):
        np.asarray(call(pt.randn(rows, 2048)))
    figures = FORK.SimpleQueue()

    def work() -> None:
        for rows in (1, 8, 64) * 3:
            np.asarray(call(pt.randn(rows, 2048)))
        figures.put([memory("Shared_Clean", "Shared_Dirty"), memory("Private_Dirty")])

    (worker := FORK.Process(target=work)).start()
    worker.join()
    return [sum(weight.size for weight in model.parameters()) * 4 / MIB, *figures.get()]


def workers(scale: float) -> None:
    table("a forked worker, MiB", "weights", "shared with its parent", "its own")
    for way in ("eager", "jit", "an ONNX session"):
        row(way, *apart(memory_of_a_worker, way, max(2, int(16 * scale))))


def main() -> None:
    parts = {part.__name__: part for part in (interrupts, idle, neighbours, long_runs, depth, workers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the counts and durations")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        sys.exit(f"there is no part {unknown.pop()!r}; the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in options.parts or parts:
            (process := FORK.Process(target=parts[name], args=(options.scale,))).start()
            process.join()
            if process.exitcode:
                sys.exit(f"{name} ended with the status {process.exitcode}")


if __name__ == "__main__":
    main()
