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
from pelton.onnx._storage import open_model
from pelton.onnx.training._errors import RefusedError
from pelton.optim._fused import as_settings

_ADAMW, _SGD, _CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"
# After so many steps, AdamW's correction of the bias does nothing.
_FOR_EVER = 2.0**100


@dataclass(frozen=True)
class Update:
    op: str
    settings: dict[str, float]
    max_norm: float | None

    @classmethod
    def read(cls, path: str) -> Self:
        nodes = open_model(path, must_run=False).node_settings
        ops = [op for op, _ in nodes]
        if not {_ADAMW, _SGD} & set(ops):
            raise RefusedError(f"Optimizer: {path!r} is not an optimizer_model.onnx: it has no {_ADAMW} or {_SGD} node")
        if ops[:-1] not in ([], [_CLIP]):
            raise UnsupportedError(f"Optimizer: {path!r} has the nodes {ops}, but only {_CLIP} may go with the update")
        return cls(*nodes[-1], nodes[0][1].get("max_norm", 1.0) if len(nodes) > 1 else None)

    @property
    def moments(self) -> tuple[str, ...]:
        """Names the moments. ONNX Runtime's SGD never uses a moment, but expects one in a checkpoint."""
        return ("momentum0", "momentum1") if self.op == _ADAMW else ("momentum0",)

    def clip(self, grads: list[NDArray[Any]]) -> None:
        if self.max_norm is not None:
            norm = math.hypot(*(float(np.linalg.norm(grad.astype(np.float64))) for grad in grads))
            for grad in grads if norm + 1e-6 > self.max_norm else ():
                grad *= self.max_norm / (norm + 1e-6)

    def applied(self, weight: Tensor, grad: Tensor, moments: list[Tensor], rate: float, steps_taken: int) -> Tensor:
        """Gives the new weight. The moments change in place."""
        if self.op == _SGD:
            return weight - rate * grad
        setting = self.settings.get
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
