"""Runs an ONNX model once, and sums up its outputs."""

import argparse
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pelton as pt
from pelton._cli import arguments, feed
from pelton._cli.output import print_json, print_table, shape_text
from pelton._io import files
from pelton._terminal.tables import printable
from pelton.errors import InvalidValueError
from pelton.onnx._folders import model_file, open_folder

_SHOWN = 6
_HEAD_WIDTH = "kv_cache_dim"


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    feed.declare(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file for the outputs, or an .npy file for one")


def open_session(options: argparse.Namespace) -> pt.onnx.InferenceSession:
    settings = pt.onnx.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    session = pt.onnx.InferenceSession(path := model_file(options.model, options.file), settings)
    # onnxruntime-genai's builder leaves this size open in its files, though only one value works.
    if any(_HEAD_WIDTH in port.shape for port in session.get_inputs()):
        decoder = open_folder(path).settings("genai_config.json").get("model", {}).get("decoder", {})
        if "head_size" in decoder:
            options.size = [f"{_HEAD_WIDTH}={decoder['head_size']}", *options.size]
    return session


def run(options: argparse.Namespace) -> None:
    if options.output is not None and not options.output.endswith((".npy", ".npz")):
        raise InvalidValueError(f"--output must end in .npz or .npy, but is {options.output!r}")
    session = open_session(options)
    inputs = feed.Feed(session._model.inputs, options)
    pt.manual_seed(options.seed)
    outputs = named_arrays(session, session.run(None, inputs.arrays))
    if options.output is not None:
        _write(outputs, options.output)
    report = {"inputs": inputs.report(), "outputs": [_summary(name, array) for name, array in outputs.items()]}
    if options.json:
        print_json(report | {"written": options.output})
        return
    feed.print_inputs(report["inputs"])
    header = ("name", "type", "shape", "min", "mean", "max", "first values")
    print_table("Outputs", header, map(_row, report["outputs"]))
    if options.output is not None:
        print(f"Wrote {printable(options.output)}")


def named_arrays(session: pt.onnx.InferenceSession, results: list[Any]) -> dict[str, NDArray[Any]]:
    named = zip(session.get_outputs(), results, strict=True)
    return dict(pair for port, value in named for pair in _arrays(port.name, value))


def _arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    """A sequence's items get numbers, and an empty optional is left out. Types that .npy lacks are widened."""
    if isinstance(value, list):
        for at, item in enumerate(value):
            yield from _arrays(f"{name}[{at}]", item)
    elif value is not None:
        is_plain = value.dtype.type.__module__ == "numpy"
        yield name, value.astype(str) if value.dtype == object else value if is_plain else value.astype(np.float32)


def _summary(name: str, array: NDArray[Any]) -> dict[str, Any]:
    is_text = array.dtype.kind == "U"
    summary = {"name": name, "type": "string" if is_text else array.dtype.name, "shape": array.shape}
    statistics = dict.fromkeys(("min", "mean", "max"))
    if array.size and not is_text:
        numbers = array.view(np.uint8) if array.dtype == bool else array
        with np.errstate(all="ignore"):
            statistics.update(min=numbers.min().item(), mean=numbers.mean(dtype=float).item(), max=numbers.max().item())
    return summary | statistics | {"first_values": array.flat[:_SHOWN].tolist()}


def _row(summary: dict[str, Any]) -> list[Any]:
    first = [f"{value:.4g}" if isinstance(value, float) else repr(value) for value in summary["first_values"]]
    more = ["..."] if np.prod(summary["shape"]) > len(first) else []
    statistics = [summary[key] for key in ("min", "mean", "max")]
    return [summary["name"], summary["type"], shape_text(summary["shape"]), *statistics, " ".join(first + more)]


def _write(outputs: dict[str, NDArray[Any]], path: str) -> None:
    if path.endswith(".npy") and len(outputs) != 1:
        raise InvalidValueError(f"an .npy file holds one array, but the outputs are {list(outputs)}; name an .npz file")
    with files.replacing(path) as file:
        if path.endswith(".npy"):
            np.save(file, next(iter(outputs.values())), allow_pickle=False)
            return
        # `numpy.savez` would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{printable(name)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
