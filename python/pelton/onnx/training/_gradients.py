"""A training model's outputs and gradients. Any gradient nodes in its file are dropped: Pelton differentiates."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pelton import _core, _transforms
from pelton._core import Tensor
from pelton._jit.function import TRACES_BEFORE_WARNING, CompiledFunction, jit
from pelton._state.modes import autocast, no_grad
from pelton._utils import log
from pelton.errors import Error, UnsupportedError
from pelton.onnx import _values
from pelton.onnx._graph import Graph
from pelton.onnx._module import OnnxModule
from pelton.onnx._storage import open_model
from pelton.onnx.training._checkpoint import Entry
from pelton.onnx.training._errors import RefusedError

# ONNX Runtime's training models accumulate gradients through inputs and outputs with these names and suffixes.
_RESET, _BUFFER, _FLAG = "lazy_reset_grad", "_grad.accumulation.buffer", "_grad.accumulation.out"


class Gradients:
    def __init__(self, model: _core.OnnxModel, parameters: Mapping[str, Entry]) -> None:
        self.input_names = [
            name
            for name, _, _, has_default in model.inputs
            if not (name in parameters or has_default or name == _RESET or name.endswith(_BUFFER))
        ]
        self.output_names = [name for name, *_ in model.outputs if not name.endswith(_FLAG)]
        # Each running statistic is a buffer of the module. It has the parameter that it is copied from before a step,
        # and whether it is copied back afterwards.
        forward, self._statistics = model.forward_model(self.input_names, self.output_names)
        if unknown := sorted({origin for _, origin, _ in self._statistics} - parameters.keys()):
            raise RefusedError(f"Module: the checkpoint lacks the running statistics {unknown}")
        self._forward = OnnxModule(Graph(open_model(forward), None)).requires_grad_(False).train()
        self._forward._has_own_dropout = True
        self._parameters = parameters
        self._used = [name for name, *_ in forward.inputs if name in parameters]
        self._trained = {name for name in self._used if parameters[name].requires_grad}
        self._compiled: CompiledFunction | None = jit(self._step, _open_axes(model, self.input_names))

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
        for name, origin, is_copied_back in self._statistics:
            if is_copied_back:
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
            for name, origin, _ in self._statistics:
                getattr(self._forward, name).copy_(_values.from_array(entries[origin].data, origin, False))
            grads, outputs = step(weights, **{_key(at): inputs[name] for at, name in enumerate(self.input_names)})
        results = [output if isinstance(output, np.ndarray) else _values.to_numpy(output) for output in outputs]
        for grad in grads.values():
            _core.wait_for(grad)
        return grads, results

    def _step(self, weights: dict[str, Tensor], **inputs: Any) -> Any:
        """Gives the gradients by name, and the outputs."""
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
    """Gives the keyword for an input, whose own name could be any text."""
    return f"input{position}"


def _open_axes(model: _core.OnnxModel, names: list[str]) -> dict[str, dict[int, str]]:
    """Gives the inputs' axes of open size, as `jit` takes them. Axes that the file gives one name have one symbol."""
    shapes, symbols, axes = {name: shape for name, _, shape, _ in model.inputs}, dict[object, str](), {}
    for at, name in enumerate(names):
        axes[_key(at)] = {
            axis: symbols.setdefault(size or (at, axis), f"size{len(symbols)}")
            for axis, size in enumerate(shapes[name] or ())
            if not isinstance(size, int)
        }
    return axes


def read_training_model(path: str, parameters: Mapping[str, Entry]) -> _core.OnnxModel:
    model, (key, known) = open_model(path, must_run=False), _core.ONNX_TRAINING_MODEL_MARK
    inputs, version = [name for name, *_ in model.inputs], dict(model.metadata["custom"]).get(key)
    if version is None and _RESET not in inputs:
        raise RefusedError("Module: train_model_uri must be the training_model.onnx that generate_artifacts writes")
    if version not in (None, known):
        raise UnsupportedError(f"Module: the training model has version {version!r}; Pelton reads {known}")
    trained = [name.removesuffix(_BUFFER) for name in inputs if name.endswith(_BUFFER)]
    if missing := [name for name in trained if name not in parameters]:
        raise RefusedError(f"Module: the checkpoint lacks the parameters {missing[:5]}; is it another model's?")
    return model
