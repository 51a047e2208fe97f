"""Which nodes Pelton can run, and the report of the others."""

import operator
import warnings
from collections import Counter
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

import pelton as pt
from pelton import Tensor, _core
from pelton._dynamo.operators.table import lowering_of
from pelton._dynamo.step import Step
from pelton._dynamo.values import DTYPES, example, example_shape, is_symbolic, value_of
from pelton._dynamo.warning import FallbackWarning


def find_obstacles(graph: torch.fx.Graph) -> dict[Node, str]:
    """The calls that stay in PyTorch, each with its reason."""
    obstacles: dict[Node, str] = {}
    for node in graph.nodes:
        if node.target is operator.getitem:
            if node.args[0] in obstacles:
                obstacles[node] = obstacles[node.args[0]]
        elif node.op == "call_function" and (obstacle := _obstacle(node)):
            obstacles[node] = obstacle
    return obstacles


def _tensors(node: Node) -> list[torch.Tensor]:
    """The traced tensors among the node's operands and results."""
    return [*filter(torch.is_tensor, tree_leaves([value_of(each) for each in (*node.all_input_nodes, node)]))]


def _obstacle(node: Node) -> str | None:
    for tensor in _tensors(node):
        if not tensor.is_cpu:
            return f"a tensor on the device {tensor.device}"
        if tensor.layout != torch.strided:
            return f"a tensor with the layout {tensor.layout}"
        if tensor.dtype not in DTYPES:
            return f"a tensor of {tensor.dtype}"
        if tensor.is_neg():
            return "a tensor whose negation is pending"
    if lowering_of(node.target) is None:
        return "no such operation"
    try:
        _rehearse(node)
    except Exception as error:  # PyTorch has accepted the call, so whatever goes wrong is a limit of ours.
        return str(error)
    return None


def _rehearse(node: Node) -> None:
    """Traces the node alone. Pelton's own checks thus say what it can do, and no list of them is kept here."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return example(value)
        dtype, shape = DTYPES[value.dtype], example_shape(value)
        zeros = _core.outside_trace(lambda: _core.broadcast_to(pt.zeros((), dtype), shape))
        return _core.trace_argument(zeros, [None] * value.ndim)[0]

    def run() -> list[tuple[Tensor, int | None]]:
        results = Step(node)({each.name: map_aggregate(value_of(each), stand_in) for each in node.all_input_nodes})
        for result, traced in zip(tree_leaves(results), tree_leaves(value_of(node)), strict=True):
            if isinstance(traced, torch.Tensor) and result.shape != (shape := example_shape(traced)):
                raise pt.errors.UnsupportedError(f"a result of shape {shape}, for Pelton's {result.shape}")
        return []

    _core.trace_function(run)


def report(obstacles: dict[Node, str], graph_name: str) -> None:
    """Arithmetic on sizes and checks of them are Python's business, and are left out."""
    counts = Counter(
        (str(node.target), reason)
        for node, reason in obstacles.items()
        if node.target is not operator.getitem and not is_symbolic(value_of(node)) and _tensors(node)
    )
    if counts:
        operators = Counter[str]()
        for (name, _), count in counts.items():
            operators[name] += count
        lines = [f"  {count} x {name}: {reason}" for (name, reason), count in counts.items()]
        message = "\n".join([f"Pelton leaves these operators of {graph_name} to PyTorch:", *lines])
        warnings.warn(FallbackWarning(message, dict(operators)), stacklevel=2)
