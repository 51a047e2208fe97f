"""Turning the graphs of artifacts into ones that Pelton runs and differentiates as ONNX Runtime would."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pelton.onnx.training._model import MICROSOFT, Model, Node, attribute

# ONNX Runtime's variants that also give what their gradients need: the standard operator, and its count of outputs.
_STANDARD = {
    "BatchNormInternal": ("BatchNormalization", 1),
    "ConcatTraining": ("Concat", 1),
    "GRUTraining": ("GRU", 2),
    "LSTMTraining": ("LSTM", 3),
}


class Steps:
    """The nodes that compute one value. Those on the way are named after it."""

    def __init__(self, result: str) -> None:
        self._result, self._nodes = result, list[Node]()

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [
            each if isinstance(each, str) else self("Constant", value=np.array(each, np.float32)) for each in inputs
        ]
        self._nodes.append(Node.new(op, names, name := f"{self._result}::{op}::{len(self._nodes)}", **attributes))
        return name

    def finished(self) -> list[Node]:
        """The last step gives the result."""
        return [*self._nodes[:-1], replace(self._nodes[-1], outputs=[self._result])]


def for_evaluation(model: Model) -> Model:
    """With dropout off, and with batch normalization by the running statistics."""

    def rewrite(node: Node) -> Iterable[Node]:
        if (node.domain, node.op) == ("", "Dropout"):
            return [replace(node, inputs=node.inputs[:2])]
        if (node.domain, node.op) == ("", "BatchNormalization"):
            return [replace(node.without("training_mode"), outputs=node.outputs[:1])]
        return [_ignoring_minus_one(node)]

    return model.rewritten(rewrite)


def for_training(model: Model) -> Model:
    """The forward part of a training model, in standard operators, for a module that is in training mode."""

    def rewrite(node: Node) -> Iterable[Node]:
        if node.domain == MICROSOFT and node.op in _STANDARD:
            op, outputs = _STANDARD[node.op]
            return [replace(node.without("training_mode"), op=op, domain="", outputs=node.outputs[:outputs])]
        if not node.outputs:
            return []
        if (node.domain, node.op) == ("", "Dropout"):
            return _dropout(node)
        return [_ignoring_minus_one(node)]

    return model.rewritten(rewrite)


def _ignoring_minus_one(node: Node) -> Node:
    """Where ONNX's cross-entropy ignores no label, ONNX Runtime's ignores -1."""
    if (node.domain, node.op) != ("", "SoftmaxCrossEntropyLoss"):
        return node
    return replace(node, attributes={"ignore_index": attribute("ignore_index", -1), **node.attributes})


def _dropout(node: Node) -> list[Node]:
    """A module's mode switches every Dropout on. One that its own input leaves off therefore gets a ratio of 0."""
    x, ratio, is_on = map(node.input, range(3))
    if is_on:
        steps = Steps(chosen := f"{node.outputs[0]}::ratio")
        steps("Where", is_on, ratio or 0.5, 0.0)
        return [*steps.finished(), replace(node, inputs=[x, chosen, is_on])]
    if any(node.outputs[1:]):
        return [replace(node, inputs=[x], attributes={"ratio": attribute("ratio", 0.0)})]
    return [Node.new("Identity", [x], node.outputs[0])]


def with_own_statistics(model: Model) -> tuple[Model, Mapping[str, tuple[str, bool]]]:
    """A loaded module can update only running statistics that it holds itself, so they must not be graph inputs.

    Such a statistic gets a new name, which is left to be defined. For each, this also gives the input that it stands
    for, and whether it is that very input rather than a copy.
    """
    graph, origins = model.graph, {}
    copies = {node.outputs[0]: node.input(0) for node in graph.nodes if node.op == "Identity" and node.outputs}

    def own(node: Node, position: int) -> str:
        origin = name = node.inputs[position]
        while origin in copies:
            origin = copies[origin]
        if node.op != "BatchNormalization" or position < 3 or origin not in graph.inputs:
            return name
        origins[private := f"{node.outputs[0]}::statistic::{position}"] = origin, origin == name
        return private

    nodes = [replace(node, inputs=[own(node, at) for at in range(len(node.inputs))]) for node in graph.nodes]
    return model.with_graph(nodes=nodes), origins
