"""Quantizes an ONNX model, and shows its new size and how far its outputs have moved."""

import argparse
import math
from contextlib import nullcontext
from typing import Any

import numpy as np

import pelton as pt
from pelton._cli import arguments, feed
from pelton._cli.output import print_json, print_table
from pelton._cli.run import named_arrays, open_session
from pelton._terminal.progress import Progress
from pelton._terminal.tables import printable
from pelton.onnx._quantize import write_quantized


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    feed.declare(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the .onnx file to write")
    parser.add_argument("--bits", type=int, choices=(2, 4, 8), default=8, help="for each weight (default: 8)")
    parser.add_argument("--block", type=arguments.count, default=32, help="weights that share a scale (default: 32)")
    feeds = "typical inputs, a file for each run; with these, activations are quantized too"
    parser.add_argument("--calibration", nargs="+", metavar="FILE.npz", help=feeds)


def run(options: argparse.Namespace) -> None:
    original = open_session(options)

    def feed_from(inputs: list[str]) -> feed.Feed:
        return feed.Feed(original._model.inputs, argparse.Namespace(**vars(options) | {"inputs": inputs}))

    def outputs_of(session: pt.onnx.InferenceSession) -> dict[str, Any]:
        pt.manual_seed(options.seed)
        return named_arrays(session, session.run(None, inputs.arrays))

    inputs = feed_from(options.inputs or (options.calibration or [])[:1])
    before, old_bytes = outputs_of(original), original._model.saved("", None).size
    calibration = options.calibration and (feed_from([path]).given() for path in options.calibration)
    with nullcontext() if options.json else Progress() as bar:

        def show(name: str, done: float) -> None:
            if bar is not None:
                bar.show(done, printable(name))

        write_quantized(original._model, options.output, options.bits, options.block, calibration, show)
        show("done", 1)
    quantized = open_session(argparse.Namespace(**vars(options) | {"model": options.output}))
    new_bytes, after = quantized._model.saved("", None).size, outputs_of(quantized)
    moves = [_move(name, old, after.get(name)) for name, old in before.items()]
    if options.json:
        sizes = {"bytes_before": old_bytes, "bytes_after": new_bytes}
        print_json({"inputs": inputs.report(), "outputs": moves, **sizes, "written": options.output})
        return
    feed.print_inputs(inputs.report())
    rows = [(move["name"], f"{move['relative_error']:.2%}", f"{move['largest_error']:.3g}") for move in moves]
    print_table("How far the outputs moved", ("name", "relative to its norm", "largest change"), rows)
    print(f"Wrote {printable(options.output)}: {new_bytes / 1e6:,.2f} MB, from {old_bytes / 1e6:,.2f} MB")


def _move(name: str, old: Any, new: Any) -> dict[str, Any]:
    """The errors are NaN for an output that is not numbers, or whose shape has changed."""
    relative = largest = math.nan
    if new is not None and new.shape == old.shape and old.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            change = np.where(new == old, 0, new.astype(float) - old).ravel()
            largest = float(np.abs(change).max(initial=0))
            relative = largest and float(np.linalg.norm(change) / np.linalg.norm(old[np.isfinite(old)].astype(float)))
    return {"name": name, "relative_error": relative, "largest_error": largest}
