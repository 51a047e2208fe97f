"""Times Pelton's GPU providers beside PyTorch on the same GPU, on random weights, and checks that the answers agree.

Each engine has a process. They all compile at once, and are then timed in turns. PyTorch keeps its defaults, which
let its convolutions round their operands to TF32.
"""

import argparse
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import models
import numpy as np
from workloads import SEEDS, training_step

PEERS = ("torch", "torch.compile", "torch.compile reduce-overhead")
# Training amplifies rounding from step to step, and half precision has three digits.
TOLERANCE = 2e-2

Job = Callable[[int], float]


class Engine:
    """One of `PEERS`, or a device of Pelton's followed by "eager" or "jit"."""

    def __init__(self, name: str) -> None:
        self.kind, _, self.mode = name.partition(" ")
        self.fw = import_module("torch" if name in PEERS else "pelton")
        self.device = "cuda:0" if name in PEERS else self.kind

    def tensor(self, array: np.ndarray, dtype: str | None = None) -> Any:
        tensor = self.fw.asarray(array, device=self.device)
        return tensor.to(getattr(self.fw, dtype)) if dtype else tensor


def training(name: str, engine: Engine, autocast: bool = False) -> Job:
    fw = engine.fw
    model = models.build(name, fw).to(engine.device)
    module = fw.compile(model, mode=engine.mode or None) if engine.kind == "torch.compile" else model

    def forward(*inputs: Any) -> Any:
        with fw.autocast(engine.device.partition(":")[0], fw.bfloat16, enabled=autocast):
            return module(*inputs)

    step = training_step(model, fw, forward)
    step = fw.jit(step) if engine.mode == "jit" else step
    batches = [[engine.tensor(array) for array in models.batch(name, seed)] for seed in SEEDS]
    return lambda seed: step(*batches[seed]).item()


def operation(name: str, shapes: list[tuple[int, ...]], dtype: str, engine: Engine) -> Job:
    """Ten calls, so that the wait at the end counts for little."""
    rng, functional = np.random.default_rng(0), engine.fw.nn.functional
    operands = [engine.tensor(rng.random(shape, np.float32), dtype) for shape in shapes]
    function = getattr(functional if hasattr(functional, name) else engine.fw, name)

    def job(_: int) -> float:
        for _ in range(10):
            result = function(*operands)
        return float(result.reshape(-1)[-1].item())

    return job


STEPS = {name: partial(training, name) for name in ("mlp", "cnn", "gpt", "rnn", "finetune", "cnn-large", "gpt-large")}
STEPS["gpt-large-bfloat16"] = partial(training, "gpt-large", autocast=True)
OPERATIONS = {
    "product": partial(operation, "matmul", [(4096, 4096)] * 2, "float32"),
    "product-bfloat16": partial(operation, "matmul", [(8192, 8192)] * 2, "bfloat16"),
    "add": partial(operation, "add", [(1 << 26,)] * 2, "float32"),
    "attention": partial(operation, "scaled_dot_product_attention", [(8, 16, 1024, 64)] * 3, "float32"),
}
WORKLOADS = STEPS | OPERATIONS


def serve(name: str, engine: str, pipe: Connection) -> None:
    """Sends its first answers, and then the milliseconds of a job each time that it is given seconds to spend."""
    try:
        job = WORKLOADS[name](Engine(engine))
        pipe.send([job(seed) for seed in SEEDS])
        while seconds := pipe.recv():
            times, deadline = list[float](), time.perf_counter() + seconds
            while len(times) < 3 or time.perf_counter() < deadline:
                began = time.perf_counter()
                job(len(times) % len(SEEDS))
                times.append(time.perf_counter() - began)
            pipe.send(1e3 * statistics.median(times))
    except Exception:
        traceback.print_exc()


def start(name: str, engine: str) -> Connection:
    context = multiprocessing.get_context("spawn")
    own, other = context.Pipe()
    context.Process(target=serve, args=(name, engine, other)).start()
    return own


def receive(pipe: Connection) -> Any:
    """None if its process has failed."""
    try:
        return pipe.recv()
    except EOFError:
        return None


def measure(pipes: dict[str, Connection], answers: dict[str, Any], rounds: int, seconds: float) -> dict[str, str]:
    """Each engine's best round, or what went wrong with it. The first engine's answers are the expected ones."""
    expected, times = next(iter(answers.values())), dict[str, float]()
    running = {engine: pipe for engine, pipe in pipes.items() if answers[engine]}
    for _ in range(rounds):
        for engine, pipe in running.items():
            pipe.send(seconds)
            times[engine] = min(times.get(engine, np.inf), pipe.recv())
    for pipe in running.values():
        pipe.send(0)
    is_right = {engine: expected and np.allclose(answers[engine], expected, TOLERANCE) for engine in running}
    cells = {engine: f"{times[engine]:.3g}" if is_right[engine] else "WRONG" for engine in running}
    return dict.fromkeys(pipes, "FAILED") | cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--devices", nargs="+", default=["cuda:0", "gpu:0"])
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.15, help="for which each engine is timed in a round")
    parser.add_argument("--together", type=int, default=3, help="how many workloads compile at once")
    args = parser.parse_args()
    engines = [*args.peers, *(f"{device} {mode}" for device in args.devices for mode in ("eager", "jit"))]
    uncompiled = [engine for engine in engines if engine == "torch" or engine.endswith("eager")]
    print(f"| ms | {' | '.join(engines)} |\n|---|{'--:|' * len(engines)}", flush=True)
    names, is_sound = args.names or list(WORKLOADS), True
    # The engines of one large workload fill the GPU's memory.
    large, small = ([name for name in names if ("gpt-large" in name) == is_large] for is_large in (True, False))
    groups = [small[first : first + args.together] for first in range(0, len(small), args.together)]
    for group in groups + [[name] for name in large]:
        pipes = {name: {it: start(name, it) for it in (engines if name in STEPS else uncompiled)} for name in group}
        answers = {name: {engine: receive(pipe) for engine, pipe in pipes[name].items()} for name in group}
        for name in group:
            cells = measure(pipes[name], answers[name], args.rounds, args.seconds)
            is_sound &= not {"WRONG", "FAILED"} & set(cells.values())
            print(f"| {name} | {' | '.join(cells.get(engine, '') for engine in engines)} |", flush=True)
    raise SystemExit(not is_sound)


if __name__ == "__main__":
    main()
