"""Times an ONNX model: loading it, its first run, which compiles it, and the runs after that."""

import argparse
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import pelton as pt
from pelton._cli import arguments, feed
from pelton._cli.output import print_json, print_table
from pelton._cli.run import open_session

_Result = TypeVar("_Result")
_FEWEST_RUNS = 3


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    feed.declare(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=arguments.positive, default=3.0, help="how long to go on (default: 3)")
    length.add_argument("--runs", type=arguments.count, metavar="N", help="how many runs to time")


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    began = time.perf_counter()
    return work(), 1e3 * (time.perf_counter() - began)


def run(options: argparse.Namespace) -> None:
    session, loading = _timed(lambda: open_session(options))
    inputs = feed.Feed(session._model.inputs, options)

    def one_run() -> float:
        return _timed(lambda: session.run(None, inputs.arrays))[1]

    first, times = one_run(), list[float]()
    deadline = time.perf_counter() + (0 if options.runs else options.seconds)
    while len(times) < (options.runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
        times.append(one_run())
    fastest, median, slow, slowest = np.percentile(times, [0, 50, 90, 100]).tolist()
    report: dict[str, Any] = {
        "inputs": inputs.report(),
        "threads": min(options.threads or pt.get_num_threads(), pt.get_num_threads()),
        "instruction_set": pt._core.instruction_set(),
        "execution": session.explain(),
        "runs": len(times),
        "load_ms": loading,
        "first_run_ms": first,
        "min_ms": fastest,
        "median_ms": median,
        "p90_ms": slow,
        "max_ms": slowest,
    }
    if options.json:
        print_json(report)
        return
    feed.print_inputs(report["inputs"])
    labels = ("loading", "first run", "fastest", "median", "90th percentile", "slowest")
    figures = (loading, first, fastest, median, slow, slowest)
    title = f"{len(times):,} runs on {report['threads']} threads with {report['instruction_set']}; {session.explain()}"
    print_table(title, ("", "ms"), [(label, round(ms, 3)) for label, ms in zip(labels, figures, strict=True)])
