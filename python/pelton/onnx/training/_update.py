"""How an optimizer's model says to update parameters. Its few nodes are read as settings, not run."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Tensor
from pelton.errors import UnsupportedError
from pelton.onnx import _values
from pelton.onnx._values import CODES
from pelton.onnx.training._errors import RefusedError
from pelton.onnx.training._model import MICROSOFT, Graph, Model, Node, TensorType
from pelton.optim._fused import as_settings

_ADAMW, _SGD, _CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"
# So many steps that no bias is left to correct.
_FOR_EVER = 2.0**100


def optimizer_model(is_adamw: bool, element: int, opset: int) -> Model:
    """The same graph as ONNX Runtime's, with its settings."""
    sequences = ["params", "gradients", "first_order_moments", *["second_order_moments"] * is_adamw]
    rate, step, flag = (TensorType(CODES[name], (1,)).declared() for name in ("float32", "int64", "bool"))
    inputs = {"learning_rate": rate, "step": step}
    inputs |= dict.fromkeys(sequences, TensorType(element, None).declared_sequence())
    if is_adamw:
        settings = {
            "alpha": 0.9,
            "beta": 0.999,
            "epsilon": 1e-6,
            "weight_decay": 0.0,
            "correct_bias": 1,
            "adam_mode": 1,
        }
        node = Node.new(_ADAMW, list(inputs), "updated", MICROSOFT, **settings)
    else:
        node = Node.new(_SGD, ["learning_rate", "params", "gradients"], "updated", MICROSOFT)
    return Model.new(Graph([node], inputs, {"updated": flag}), {MICROSOFT: 1, "": opset})


@dataclass(frozen=True)
class Update:
    node: Node
    max_norm: float | None

    @classmethod
    def read(cls, path: str) -> Self:
        nodes = Model.read(path).graph.nodes
        ops = [node.op for node in nodes]
        if not {_ADAMW, _SGD} & set(ops):
            raise RefusedError(f"Optimizer: {path!r} is not an optimizer_model.onnx: it has no {_ADAMW} or {_SGD} node")
        if ops[:-1] not in ([], [_CLIP]):
            raise UnsupportedError(f"Optimizer: {path!r} has the nodes {ops}, but only {_CLIP} may go with the update")
        return cls(nodes[-1], nodes[0].number("max_norm", 1.0) if len(nodes) > 1 else None)

    @property
    def moments(self) -> tuple[str, ...]:
        """ONNX Runtime's SGD never uses its one, but expects it in a checkpoint."""
        return ("momentum0", "momentum1") if self.node.op == _ADAMW else ("momentum0",)

    def clip(self, grads: list[NDArray[Any]]) -> None:
        if self.max_norm is not None:
            norm = math.hypot(*(float(np.linalg.norm(grad.astype(np.float64))) for grad in grads))
            for grad in grads if norm + 1e-6 > self.max_norm else ():
                grad *= self.max_norm / (norm + 1e-6)

    def applied(self, weight: Tensor, grad: Tensor, moments: list[Tensor], rate: float, steps_taken: int) -> Tensor:
        """The new weight. The moments change in place."""
        if self.node.op == _SGD:
            return weight - rate * grad
        setting = self.node.number
        beta1, beta2, epsilon = setting("alpha", 0.9), setting("beta", 0.999), setting("epsilon", 1e-8)
        decay, count = setting("weight_decay", 1e-2), steps_taken if setting("correct_bias", 1) else _FOR_EVER
        # Mode 0 is PyTorch's AdamW, as the kernel is. Mode 1 is Hugging Face's, which adds epsilon before it corrects
        # the bias, and decays the weight after the step.
        is_late = setting("adam_mode", 0) == 1
        if is_late:
            epsilon /= math.sqrt(max(1 - abs(beta2) ** (count + 1), 1e-300))
        settings = as_settings([rate, beta1, beta2, epsilon, 0 if is_late else decay])
        step = _values.from_array(np.array(count, np.float32), "the step", False)
        _core.optimizer_step([("adamw", settings, [(weight, None, [*moments, step], grad)])])
        return weight * (1 - rate * decay) if is_late and decay else weight
