"""Quantizes an ONNX model, and shows its new size and how far its outputs have moved."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

import pelton as pt
from pelton._cli import arguments, feed
from pelton._cli.output import print_json, print_table
from pelton._cli.run import named_arrays, open_session
from pelton._io import files
from pelton._terminal.progress import Progress
from pelton._terminal.tables import printable
from pelton.errors import InvalidValueError
from pelton.onnx._folders import model_file, open_folder
from pelton.onnx._quantize import write_quantized


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    feed.declare(parser)
    output = "an .onnx file, or a folder, which also gets the model's tokenizer and settings"
    parser.add_argument("-o", "--output", metavar="PATH", required=True, help=output)
    parser.add_argument("--bits", type=int, choices=(2, 4, 8), default=8, help="for each weight (default: 8)")
    parser.add_argument("--block", type=arguments.count, default=32, help="weights that share a scale (default: 32)")
    feeds = "typical inputs, a file for each run; with these, activations are quantized too"
    parser.add_argument("--calibration", nargs="+", metavar="FILE.npz", help=feeds)


def run(options: argparse.Namespace) -> None:
    with _paths(options) as (source, target):
        report = _quantize(argparse.Namespace(**vars(options) | {"model": source, "file": None}), target)
    if options.json:
        print_json(report | {"written": options.output})
        return
    feed.print_inputs(report["inputs"])
    rows = [(out["name"], f"{out['relative_error']:.2%}", f"{out['largest_error']:.3g}") for out in report["outputs"]]
    print_table("How far the outputs moved", ("name", "relative to its norm", "largest change"), rows)
    new, old = report["bytes_after"] / 1e6, report["bytes_before"] / 1e6
    print(f"Wrote {printable(options.output)}: {new:,.2f} MB, from {old:,.2f} MB")


@contextmanager
def _paths(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """The model's file, and the one to write. An output that is a folder gets its other files when the block ends."""
    output = options.output
    is_named_as_file = output.lower().endswith(".onnx") or os.path.isfile(options.model)
    if is_named_as_file and not os.path.isdir(output) and not output.endswith(("/", os.sep)):
        _check_writable(output)
        yield model_file(options.model, options.file), output
        return
    folder, root = open_folder(options.model, options.file), Path(output)
    if root.resolve() in (folder.root.resolve(), folder.model.parent.resolve()):
        raise InvalidValueError("--output is the model's own folder; choose another, or name an .onnx file")
    with folder.saving(root) as target:
        for path in folder.file, *folder.companions:
            _check_writable(str(root / path))
        yield str(folder.model), str(target)


def _check_writable(path: str) -> None:
    """Begins to write the file and gives up, so that the system's own error comes before the work."""

    class GivenUpError(Exception):
        pass

    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidValueError(f"cannot write the model to {path!r}, which is not a regular file")
    with suppress(GivenUpError), files.replacing(path):
        raise GivenUpError


def _quantize(options: argparse.Namespace, target: str) -> dict[str, Any]:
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

        write_quantized(original._model, target, options.bits, options.block, calibration, show)
        show("done", 1)
    quantized = open_session(argparse.Namespace(**vars(options) | {"model": target}))
    new_bytes, after = quantized._model.saved("", None).size, outputs_of(quantized)
    moves = [_move(name, old, after.get(name)) for name, old in before.items()]
    return {"inputs": inputs.report(), "outputs": moves, "bytes_before": old_bytes, "bytes_after": new_bytes}


def _move(name: str, old: Any, new: Any) -> dict[str, Any]:
    """The errors are NaN for an output that is not numbers, or whose shape has changed."""
    relative = largest = math.nan
    if new is not None and new.shape == old.shape and old.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            change = np.where(new == old, 0, new.astype(float) - old).ravel()
            largest = float(np.abs(change).max(initial=0))
            relative = largest and float(np.linalg.norm(change) / np.linalg.norm(old[np.isfinite(old)].astype(float)))
    return {"name": name, "relative_error": relative, "largest_error": largest}
