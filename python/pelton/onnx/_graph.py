"""The part of a loaded model that never changes: its graph, and what is known of each weight."""

from dataclasses import dataclass
from typing import Any, Self

from pelton import _core
from pelton._core import DType
from pelton.onnx._ports import Inputs
from pelton.onnx._storage import model_bytes, open_model


@dataclass(frozen=True)
class Weight:
    name: str
    # What its module would call it, where an exporter has made up its name in the file.
    module_name: str | None
    role: str
    stored_dtype: DType
    nodes: tuple[str, ...]
    # None unless it is the matrix of a product or the filters of a convolution.
    has_outputs_first: bool | None


class Graph:
    def __init__(self, model: _core.OnnxModel, outputs: list[str] | None) -> None:
        self._model, self._outputs = model, outputs
        self.trainable = _core.OnnxTrainable(model)
        self.inputs = Inputs(model.inputs)
        self.output_names = [name for name, *_ in model.outputs]
        self.weights = [
            Weight(name, module_name, role, value.dtype, tuple(nodes), has_outputs_first)
            for name, value, role, nodes, has_outputs_first, module_name in self.trainable.weights()
        ]
        self._assumed: dict[tuple[str, bool], _core.OnnxTrainable] = {}

    def assuming(self, name: str, holds: bool) -> _core.OnnxTrainable:
        """As `trainable`, but with one branch in place of each `If` whose condition is this input."""
        if name not in self.inputs.names():
            return self.trainable
        if (name, holds) not in self._assumed:
            self._assumed[name, holds] = self.trainable.assuming(name, holds)
        return self._assumed[name, holds]

    def quantized_layers(self) -> list[tuple[str, str, int, int, str]]:
        return self._model.quantized_layers()

    def with_branches(self, layers: list[str], rank: int) -> tuple["Graph", list[list[str]]]:
        """The graph with a branch beside each of these quantized layers, and the names of each branch's weights."""
        model, added = self._model.with_branches(layers, rank, self._outputs)
        return Graph(model, self._outputs), added

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (model_bytes(self._model), self._outputs)


def _restore(data: bytes, outputs: list[str] | None) -> Graph:
    """Pickles name this function, so it must stay where it is."""
    return Graph(open_model(data, outputs), outputs)
