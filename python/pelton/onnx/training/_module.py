"""A model that trains and evaluates on a checkpoint's parameters."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._io import files
from pelton.errors import DTypeError, ExecutionError
from pelton.onnx import _values
from pelton.onnx._options import SessionOptions
from pelton.onnx._ort_value import OrtValue
from pelton.onnx._ports import element_of
from pelton.onnx._providers import check_device
from pelton.onnx._session import InferenceSession
from pelton.onnx._storage import open_model, write_model
from pelton.onnx.training._checkpoint import Checkpoint
from pelton.onnx.training._errors import RefusedError, refusing
from pelton.onnx.training._gradients import Gradients, read_training_model
from pelton.onnx.training._state import CheckpointState, checkpoint_of


class Module:
    """Calling it runs the training model and accumulates gradients or, after `eval()`, runs the eval model.

    The parameters are those of `state`. `session_options` applies to the eval model.
    """

    def __init__(
        self,
        train_model_uri: files.Path,
        state: CheckpointState,
        eval_model_uri: files.Path | None = None,
        device: str = "cpu",
        session_options: SessionOptions | None = None,
    ) -> None:
        kind, _, index = str(device).partition(":")
        check_device(kind, int(index) if index.isdecimal() else -1 if index else 0)
        if not isinstance(session_options, SessionOptions | None):
            raise DTypeError(f"Module: session_options must be a SessionOptions, not {type(session_options).__name__}")
        if session_options is not None:
            session_options._check()
        self.training = True
        self._checkpoint, self._resets = checkpoint_of(state, "Module"), False
        model = read_training_model(files.as_path(train_model_uri, "Module"), self._checkpoint.parameters)
        self._blanks = _blanks(model, self._checkpoint)
        self._gradients = Gradients(model, self._checkpoint.parameters)
        self._evaluation = None
        if eval_model_uri is not None:
            self._evaluation = _Evaluation(files.as_path(eval_model_uri, "Module"), self._checkpoint, session_options)
        for name, blank in self._blanks.items():
            if (entry := self._checkpoint.parameters[name]).requires_grad:
                entry.grad = np.zeros(blank.shape, blank.dtype)

    def __call__(self, *user_inputs: Any) -> Any:
        """The loss, or a tuple of it and the additional outputs: `OrtValue`s if all inputs are, and else arrays."""
        self._checkpoint.check_complete("Module")
        if len(user_inputs) != len(names := self.input_names()):
            raise RefusedError(f"Module: the model takes the inputs {names}, but was given {len(user_inputs)}")
        inputs = {name: _unwrapped(value) for name, value in zip(names, user_inputs, strict=True)}
        if self.training:
            outputs, self._resets = self._gradients.accumulate(inputs, self._resets), False
        else:
            outputs = self._evaluated("Module").run(inputs)
        if user_inputs and all(map(_is_ort_value, user_inputs)):
            outputs = [OrtValue(output) for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def train(self, mode: bool = True) -> Self:
        """Chooses between the training model and the eval model."""
        self.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """Makes the next training step replace the gradients instead of adding to them. Until then they stay."""
        self._resets = True

    def input_names(self) -> list[str]:
        """What a call takes in the present mode."""
        return list((self._gradients if self.training else self._evaluated("input_names")).input_names)

    def output_names(self) -> list[str]:
        """What a call gives in the present mode."""
        return list((self._gradients if self.training else self._evaluated("output_names")).output_names)

    def _evaluated(self, operation: str) -> "_Evaluation":
        if self._evaluation is None:
            raise ExecutionError(f"{operation}: this needs the eval model; give the Module an eval_model_uri")
        return self._evaluation

    # These methods treat all parameters as one vector, in the order of the training model's inputs.

    def _chosen(self, trainable_only: bool) -> dict[str, NDArray[Any]]:
        entries = self._checkpoint.parameters
        return {
            name: blank for name, blank in self._blanks.items() if entries[name].requires_grad or not trainable_only
        }

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """How many numbers the parameters hold."""
        return sum(blank.size for blank in self._chosen(trainable_only).values())

    def get_contiguous_parameters(self, trainable_only: bool = False) -> OrtValue:
        """A copy of the parameters, as one vector of float32. Unlike its neighbours, it includes the frozen ones."""
        self._checkpoint.check_complete("get_contiguous_parameters")
        parts = [np.empty(0, np.float32)]
        for name in self._chosen(trainable_only):
            data = self._checkpoint.parameters[name].data.reshape(-1)
            parts.append(_values.converted(data, "float32", f"the parameter {name!r}"))
        return OrtValue(np.concatenate(parts))

    def copy_buffer_to_parameters(self, buffer: OrtValue, trainable_only: bool = True) -> None:
        """The reverse of `get_contiguous_parameters`. With all parameters, it completes a nominal checkpoint."""
        checkpoint, chosen, size = self._checkpoint, self._chosen(trainable_only), self.get_parameters_size(False)
        if len(chosen) < len(self._blanks):
            checkpoint.check_complete("copy_buffer_to_parameters")
        if (flat := _values.as_array(_unwrapped(buffer), "the buffer").reshape(-1)).size != (
            needed := self.get_parameters_size(trainable_only)
        ):
            raise RefusedError(
                f"copy_buffer_to_parameters: the buffer has {flat.size} numbers, but needs {needed}; "
                f"trainable_only is {trainable_only}, and with the frozen parameters there are {size}"
            )
        parts = np.split(flat, np.cumsum([blank.size for blank in chosen.values()], dtype=np.int64))
        values = {
            name: _values.converted(part.reshape(blank.shape), blank.dtype.name, f"the value for {name!r}")
            for (name, blank), part in zip(chosen.items(), parts, strict=False)
        }
        for name, value in values.items():
            if checkpoint.is_nominal:
                checkpoint.parameters[name].data = np.empty(value.shape, chosen[name].dtype)
            checkpoint.parameters[name].data[...] = value
        checkpoint.is_nominal = False

    def export_model_for_inferencing(self, inference_model_uri: files.Path, graph_output_names: Sequence[str]) -> None:
        """Writes the part of the eval model that computes these values, with the present parameters, atomically."""
        operation = "export_model_for_inferencing"
        path, evaluation = files.as_path(inference_model_uri, operation), self._evaluated(operation)
        self._checkpoint.check_complete(operation)
        if isinstance(graph_output_names, str) or not graph_output_names:
            raise RefusedError(f"{operation}: needs a list of at least one name, not {graph_output_names!r}")
        weights = {name: _values.from_array(entry.data, name, True) for name, entry in evaluation.parameters.items()}
        with refusing():
            model = evaluation.model.inference_model([*map(str, graph_output_names)], weights)
        write_model(open_model(model).saved(os.path.basename(path), None), path)


class _Evaluation:
    def __init__(self, path: str, checkpoint: Checkpoint, options: SessionOptions | None) -> None:
        self.model = open_model(path, is_eval_model=True, must_run=False)
        inputs = {name: has_default for name, _, _, has_default in self.model.inputs}
        self.parameters = {name: entry for name, entry in checkpoint.parameters.items() if name in inputs}
        self.input_names = [name for name in inputs if not (name in self.parameters or inputs[name])]
        self.output_names = [name for name, *_ in self.model.outputs]
        self.session = InferenceSession(self.model, copy.deepcopy(options))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self.session.run(None, {**inputs, **{name: entry.data for name, entry in self.parameters.items()}})


def _blanks(model: _core.OnnxModel, checkpoint: Checkpoint) -> dict[str, NDArray[Any]]:
    """Gives each parameter, in the model's order, zeros that take no memory. A nominal checkpoint has no shapes."""
    inputs = {name: (declared, shape) for name, declared, shape, _ in model.inputs}
    entries, blanks = checkpoint.parameters, {}
    if unknown := [name for name in entries if name not in inputs]:
        raise RefusedError(
            f"Module: the checkpoint's parameters {unknown[:5]} are not inputs of the training model; "
            "both must come from one call of generate_artifacts"
        )
    for name in filter(entries.__contains__, inputs):
        (declared, sizes), data = inputs[name], entries[name].data
        element = _values.CODES.get(element_of(declared) or "", 0) if declared.startswith("tensor") else 0
        shape = tuple(size if isinstance(size, int) else -1 for size in sizes or ())
        suits = min(shape, default=0) >= 0 if checkpoint.is_nominal else shape == data.shape
        if not suits or element != _values.CODES[data.dtype.name]:
            raise RefusedError(
                f"Module: the parameter {name!r} is {data.dtype}{data.shape} in the checkpoint, "
                f"but the training model declares the shape {shape} and ONNX's element type {element}"
            )
        if entries[name].requires_grad and "float" not in data.dtype.name:
            raise RefusedError(f"Module: the parameter {name!r} is {data.dtype}, and so cannot train")
        blanks[name] = np.broadcast_to(np.zeros((), data.dtype), shape)
    return blanks


def _is_ort_value(value: object) -> bool:
    """The real ONNX Runtime's OrtValue counts too, since a program may still import it for inference."""
    return type(value).__name__ == OrtValue.__name__


def _unwrapped(value: Any) -> Any:
    return value.numpy() if _is_ort_value(value) else value
