"""A training model's outputs and gradients. Any gradient nodes in its file are dropped: Pelton differentiates."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton import _core, _transforms
from pelton._core import Tensor
from pelton._jit.function import TRACES_BEFORE_WARNING, CompiledFunction, jit
from pelton._state.modes import autocast, no_grad
from pelton._utils import log
from pelton.errors import Error, UnsupportedError
from pelton.onnx import _values
from pelton.onnx.training import _rewrites
from pelton.onnx.training._checkpoint import Entry
from pelton.onnx.training._errors import RefusedError
from pelton.onnx.training._model import Graph, Model, TensorType

# The metadata that marks a training model of Pelton's, which has no gradient nodes.
FORMAT_KEY, FORMAT_VERSION = "pelton.training_model", "1"

# The ports through which ONNX Runtime's training models accumulate gradients.
_RESET, _BUFFER, _FLAG = "lazy_reset_grad", "_grad.accumulation.buffer", "_grad.accumulation.out"


class Gradients:
    def __init__(self, model: Model, parameters: Mapping[str, Entry], blanks: Mapping[str, NDArray[Any]]) -> None:
        """`blanks` has an array of each parameter's shape and dtype."""
        graph = model.graph
        self.input_names = [
            name
            for name in graph.inputs
            if not (name in parameters or name in graph.initializers or name == _RESET or name.endswith(_BUFFER))
        ]
        outputs = {name: declared for name, declared in graph.outputs.items() if not name.endswith(_FLAG)}
        self.output_names = list(outputs)
        forward = _rewrites.for_training(model.giving(outputs))
        forward, self._statistics = _rewrites.with_own_statistics(forward)
        if unknown := sorted({origin for origin, _ in self._statistics.values()} - blanks.keys()):
            raise RefusedError(f"Module: the checkpoint lacks the running statistics {unknown}")
        # The user's inputs are checked even where nothing reads them.
        inputs = {name: graph.inputs[name] for name in self.input_names} | dict(forward.graph.inputs)
        statistics = {name: blanks[origin] for name, (origin, _) in self._statistics.items()}
        self._forward = forward.with_graph(inputs=inputs).loaded(statistics).requires_grad_(False).train()
        self._parameters = parameters
        self._used = [name for name in inputs if name in parameters]
        self._trained = {name for name in self._used if parameters[name].requires_grad}
        self._compiled: CompiledFunction | None = jit(self._step, _open_axes(graph, self.input_names))

    def accumulate(self, inputs: Mapping[str, Any], resets: bool) -> list[Any]:
        """Adds to each `grad`, or replaces it, and gives the outputs. A step that fails changes nothing."""
        entries, (grads, results) = self._parameters, self._compiled_or_eager(inputs)
        for name, entry in entries.items():
            if entry.grad is None:
                continue
            if resets and name in grads:
                _values.read_into(grads[name], entry.grad)
            elif resets:
                entry.grad[...] = 0
            elif name in grads:
                with np.errstate(all="ignore"):
                    entry.grad += _values.to_numpy(grads[name])
        for name, (origin, is_origin) in self._statistics.items():
            if is_origin:
                _values.read_into(getattr(self._forward, name), entries[origin].data)
        return results

    def _compiled_or_eager(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[Any]]:
        """A graph that no one program can express, or that needs another for every size, runs eagerly."""
        compiled, are_arrays = self._compiled, all(isinstance(each, np.ndarray) for each in inputs.values())
        if compiled is None or compiled.traces + 1 >= TRACES_BEFORE_WARNING or not are_arrays:
            return self._finished(self._step, inputs)
        try:
            return self._finished(compiled, inputs)
        except Error as error:
            obstacle = str(error)
        # If this fails too, the inputs were at fault.
        outcome, self._compiled = self._finished(self._step, inputs), None
        log.info("onnx", "a training model runs node by node: %s", obstacle)
        return outcome

    def _finished(self, step: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[Any]]:
        entries = self._parameters
        weights = {name: _values.from_array(entries[name].data, name, True) for name in self._used}
        with no_grad(), autocast(enabled=False):
            for name, (origin, _) in self._statistics.items():
                getattr(self._forward, name).copy_(_values.from_array(entries[origin].data, origin, False))
            grads, outputs = step(weights, **{_key(at): inputs[name] for at, name in enumerate(self.input_names)})
        results = [output if isinstance(output, np.ndarray) else _values.to_numpy(output) for output in outputs]
        for grad in grads.values():
            _core.wait_for(grad)
        return grads, results

    def _step(self, weights: dict[str, Tensor], **inputs: Any) -> Any:
        """The gradients by name, and the outputs."""
        trained = {name: weight for name, weight in weights.items() if name in self._trained}
        given = {name: inputs[_key(at)] for at, name in enumerate(self.input_names)}
        return _transforms.grad(self._loss, has_aux=True)(trained, given | weights)

    def _loss(self, trained: dict[str, Tensor], inputs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...]]:
        outputs = self._forward(**inputs | trained)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not (isinstance(loss := outputs[0], Tensor) and loss.dtype.is_floating_point):
            raise RefusedError(f"the first output, {self.output_names[0]!r}, is the loss, and so must hold floats")
        return loss.sum(), outputs


def _key(position: int) -> str:
    """An input's keyword. Its own name could be any text."""
    return f"input{position}"


def _open_axes(graph: Graph, names: list[str]) -> dict[str, dict[int, str]]:
    """As `jit` takes them. Axes that the file gives one name have one symbol."""
    symbols, axes = dict[object, str](), {}
    for at, name in enumerate(names):
        axes[_key(at)] = {
            axis: symbols.setdefault(size or (at, axis), f"size{len(symbols)}")
            for axis, size in enumerate(TensorType.parse(graph.inputs[name]).shape or ())
            if not isinstance(size, int) or size < 0
        }
    return axes


def read_training_model(path: str, parameters: Mapping[str, Entry]) -> Model:
    model = Model.read(path)
    inputs, version = model.graph.inputs, model.metadata.get(FORMAT_KEY)
    if version is None and _RESET not in inputs:
        raise RefusedError("Module: train_model_uri must be the training_model.onnx that generate_artifacts writes")
    if version not in (None, FORMAT_VERSION):
        raise UnsupportedError(f"Module: the training model has version {version!r}; Pelton reads {FORMAT_VERSION}")
    trained = [name.removesuffix(_BUFFER) for name in inputs if name.endswith(_BUFFER)]
    if missing := [name for name in trained if name not in parameters]:
        raise RefusedError(f"Module: the checkpoint lacks the parameters {missing[:5]}; is it another model's?")
    return model
