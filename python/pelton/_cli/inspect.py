"""Describes an ONNX model without running it: its values, what would train, and what is unsupported."""

import argparse
import math
import re
from collections import Counter
from typing import Any

import pelton as pt
from pelton import _core
from pelton._cli import arguments, shapes
from pelton._cli.feed import random_inputs
from pelton._cli.output import print_json, print_table, shape_text
from pelton._cli.shapes import Port, Shapes
from pelton._utils import pytree
from pelton.onnx._folders import model_file
from pelton.onnx._graph import Graph
from pelton.onnx._module import OnnxModule
from pelton.onnx._ports import element_of
from pelton.onnx._storage import open_model

_Rows = list[dict[str, Any]]


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    shapes.declare(parser)
    parser.add_argument(
        "--brief", action="store_true", help="leave out inner values and weights, and list like rows once"
    )


def run(options: argparse.Namespace) -> None:
    model = open_model(model_file(options.model, options.file), must_run=False)
    sizes, about = Shapes(model.inputs, options), model.metadata
    found = _survey(model, sizes)
    weights = _weights(model, sizes)
    inner = [
        {"name": name, "operator": operator, "node": node} | found.get(name, {"type": None, "shape": None})
        for name, operator, node in model.inner_values
    ]
    report = {
        "producer": f"{about['producer_name']} {about['producer_version']}".strip(),
        "ir_version": about["ir_version"],
        "opsets": {domain or "ai.onnx": version for domain, version in about["opsets"]},
        "metadata": dict(about["custom"]),
        "can_run": not model.problems,
        "parameters": sum(weight["elements"] for weight in weights if weight["trains"]),
        "inputs": [_port(port) | {"has_default": port[3]} for port in model.inputs],
        "outputs": [_port(port) | found.get(port[0], {}) for port in model.outputs],
        "values": inner,
        "weights": weights,
        "unsupported": [{"reason": reason, "node": node} for reason, node in model.problems],
    }
    if options.brief:
        del report["values"], report["weights"]
    if options.json:
        print_json(report)
    else:
        _print(report, weights)


def _port(port: Port) -> dict[str, Any]:
    name, declared, shape, _ = port
    element = element_of(declared) if declared.startswith("tensor") else None
    return {"name": name, "type": "string" if element == "object" else element or declared, "shape": shape}


def _survey(model: _core.OnnxModel, sizes: Shapes) -> dict[str, dict[str, Any]]:
    """The type and the shape of each value that a trace gets as far as."""
    names = [value[0] for value in model.inner_values] + [port[0] for port in model.outputs]
    examples = [None if has_default else sizes.example(name) for name, _, _, has_default in model.inputs]
    types = model.giving(names).survey(examples)
    return {name: {"type": ty[0], "shape": ty[1]} for name, ty in zip(names, types, strict=True) if ty is not None}


def _weights(model: _core.OnnxModel, sizes: Shapes) -> _Rows:
    """The float tensors, and the others that are too large to be mere shapes and axes."""
    module = OnnxModule(Graph(model, None))
    unreached, rows = set() if model.problems else _without_gradient(module, model.inputs, sizes), []

    def add(name: str, element: str, shape: Any, reason: str | None, in_file: str | None = None) -> None:
        row = {"name": name, "name_in_file": in_file or name, "type": element, "shape": shape}
        rows.append(row | {"elements": math.prod(shape), "trains": reason is None, "reason": reason})

    for key, weight in module._weights():
        reason = weight.role if weight.role != "parameter" else "no gradient reaches it" if key in unreached else None
        add(key, weight.stored_dtype.name, getattr(module, key).shape, reason, weight.name)
    for name, (element, shape) in model.stored:
        is_float = element in _core.DTYPES and _core.DTYPES[element].is_floating_point
        if not is_float and (len(shape) > 1 or math.prod(map(int, filter(None, shape))) > 64):
            is_quantized = element not in ("bool", "string", "int64")
            add(name, element, shape, "quantized or integer" if is_quantized else "not a float")
    return rows


def _without_gradient(module: OnnxModule, ports: list[Port], sizes: Shapes) -> set[str]:
    """The parameters that a traced backward pass does not reach, as those before a quantization. Nothing is run."""
    parameters, unreached = dict(module.named_parameters()), set[str]()

    def differentiate() -> list[tuple[pt.Tensor, int | None]]:
        outputs = pytree.leaves(module(**feed))
        totals = [output.sum() for output in outputs if isinstance(output, pt.Tensor) and output.requires_grad]
        variables = [*parameters.values()]
        grads = pt.autograd.grad(totals, variables, allow_unused=True) if totals else [None] * len(variables)
        unreached.update(name for name, grad in zip(parameters, grads, strict=True) if grad is None)
        return []

    try:
        feed = {name: pt.asarray(array) for name, array in random_inputs(ports, sizes, 0).items()}
        _core.trace_function(differentiate)
    except pt.Error:
        return set()
    return unreached


def _verdict(weight: dict[str, Any]) -> str:
    return "yes" if weight["trains"] else f"no: {weight['reason']}"


def _folded(rows: list[Any]) -> list[Any]:
    """Rows that differ only by the numbers in their names, as a decoder's caches do, become one."""
    groups: dict[tuple[str, ...], list[Any]] = {}
    for row in rows:
        groups.setdefault((re.sub(r"\d+", "*", row[0]), *row[1:]), []).append(row)
    return [
        row
        for (name, *rest), group in groups.items()
        for row in (group if len(group) < 3 else [(f"{name} ({len(group)})", *rest)])
    ]


def _print(report: dict[str, Any], weights: _Rows) -> None:
    def typed(row: dict[str, Any]) -> tuple[str, str, str]:
        return row["name"], row["type"] or "?", shape_text(row["shape"])

    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    about = [("producer", report["producer"]), ("IR version", str(report["ir_version"])), ("opsets", opsets)]
    notes = [(key, value if len(value) <= 80 else f"{value[:77]}...") for key, value in report["metadata"].items()]
    print_table("Model", None, about + notes)
    columns = ("name", "type", "shape")
    values = [(*typed(row), row["operator"]) for row in report.get("values", ())]
    print_table("Inner values, for pt.onnx.load(outputs=...)", (*columns, "operator"), values)
    print_table("Weights", (*columns, "trains"), [(*typed(row), _verdict(row)) for row in report.get("weights", ())])
    renamed = [(row["name"], row["name_in_file"]) for row in report.get("weights", ())]
    print_table("Weights named after their modules", ("name", "in the file"), [(a, b) for a, b in renamed if a != b])
    inputs = [(*typed(row), "has a default" if row["has_default"] else "") for row in report["inputs"]]
    shortened = list if "values" in report else _folded
    print_table("Inputs", (*columns, ""), shortened(inputs))
    print_table("Outputs", columns, shortened([*map(typed, report["outputs"])]))

    tensors, elements = Counter[str](), Counter[str]()
    for weight in weights:
        kind = "would train" if weight["trains"] else f"would not: {weight['reason']}"
        tensors[kind] += 1
        elements[kind] += weight["elements"]
    print_table("Training", ("", "tensors", "elements"), [(k, tensors[k], n) for k, n in elements.most_common()])
    print_table(
        "Unsupported", ("node", "reason"), shortened([(row["node"], row["reason"]) for row in report["unsupported"]])
    )
    print("Every operator is supported." if report["can_run"] else "The model cannot run.")
