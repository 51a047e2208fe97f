"""An ONNX model as a module that trains."""

import math
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._array import dtypes
from pelton._core import DType, Tensor
from pelton._io import files
from pelton._lora import add_lora
from pelton._state.devices import get_default_device
from pelton._state.modes import autocast, no_grad
from pelton._tracing import session
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import Module, Parameter, _adapters
from pelton.nn._adapters import SUFFIXES, Matrix
from pelton.onnx import _values
from pelton.onnx._graph import Graph, Weight
from pelton.onnx._storage import Source, open_model, write_model

# So many rows and columns of a matrix tell whether it has been transposed.
_CORNER = 128


def load(path_or_bytes: Source, outputs: str | Sequence[str] | None = None) -> "OnnxModule":
    """A model as a module in eval mode, which trains eagerly and under `jit`.

    `outputs` may name any of the graph's values. The module then holds only what it takes to compute those.
    """
    names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise InvalidValueError(f"load: outputs must name at least one value, not {outputs!r}")
    return OnnxModule(Graph(open_model(path_or_bytes, names), names))


def _is_transposed(given: Tensor | NDArray[Any], own: Tensor) -> bool:
    """Whether a matrix has the shape of the other's transpose, or is square and resembles that far beyond chance."""
    if given.shape != own.shape or own.ndim != 2 or own.shape[0] != own.shape[1] or _core.is_tracing():
        return given.shape != own.shape and given.shape == own.shape[::-1]
    new, old = (Tensor(x[:_CORNER, :_CORNER]).astype(dtypes.float32).numpy().astype(float) for x in (given, own))
    if np.array_equal(new, old.T):
        return not np.array_equal(new, old)
    with np.errstate(all="ignore"):
        across, along = (np.vdot(new, x) / (np.linalg.norm(new) * np.linalg.norm(x)) for x in (old.T, old))
    # The cosine of unrelated matrices of n by n deviates from zero by about 1 / n.
    return bool(across - max(along, 0) > max(0.25, 6 / len(old)))


class OnnxModule(Module):
    """What `load` returns. Its parameters and buffers are the file's float tensors, under the file's names.

    A parameter whose name an exporter has made up, such as `onnx::MatMul_787`, is named after its module instead.
    A pattern is a glob. It matches a weight by either name, or by the name of a node that uses it.
    """

    # If this is set, a Dropout in training mode drops only if its own `training_mode` input is true.
    _has_own_dropout = False

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._keys: tuple[str, ...] = ()
        keys = []
        for weight, (_, value, role, *_) in zip(graph.weights, graph.trainable.weights(), strict=True):
            name = weight.module_name or weight.name
            while hasattr(self, name) or name.startswith("__") or name.endswith(("_extra_state", *SUFFIXES)):
                name = f"onnx::{name}:"
            self._set_member(
                name, *((Parameter(value), "parameter") if role == "parameter" else (Tensor(value), "buffer"))
            )
            keys.append(name)
        self._keys = tuple(keys)
        self.eval()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Pickles from before `_lora_scales` have the same numbers by position.
        if scales := vars(self).pop("_scales", None):
            self._lora_scales = {self._keys[position]: scale for position, scale in scales.items()}

    @property
    def input_names(self) -> list[str]:
        """The inputs that can be given by position, in order."""
        return self._graph.inputs.names()

    @property
    def output_names(self) -> list[str]:
        """The outputs, in order."""
        return list(self._graph.output_names)

    def forward(self, /, *inputs: Any, **inputs_by_name: Any) -> Any:
        """A Tensor, or a tuple where there are several outputs. A sequence is a list, and strings are NumPy's."""
        names = self.input_names
        if len(inputs) > len(names):
            raise DTypeError(f"the model takes the inputs {names}, but was given {len(inputs)}")
        given = dict(zip(names, inputs, strict=False))
        if twice := given.keys() & inputs_by_name.keys():
            raise DTypeError(f"the inputs {sorted(twice)} were given both by position and by name")
        feed = self._graph.inputs.feed(given | inputs_by_name, self._as_input)
        outputs = self._graph.trainable.forward(feed, self._state(), self.training, self._has_own_dropout)
        outputs = [_values.to_numpy(output) if isinstance(output, tuple) else output for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _as_input(self, data: Any, element: str | None, subject: str) -> Any:
        if not isinstance(data, Tensor) or (element is not None and element not in _core.DTYPES):
            array = _values.as_array(data, subject)
            array = array if element is None else _values.converted(array, element, subject)
            if not isinstance(data := _values.from_array(array, subject, False), Tensor):
                return data
        dtype = data.dtype if element is None else self._precision(_core.DTYPES[element])
        result = data.astype(dtype) if data.dtype != dtype else data
        if dtype.is_floating_point or result is data:
            return result
        is_kept = (result.astype(data.dtype) == data) & (
            (result.astype(dtypes.float32) < 0) == (data.astype(dtypes.float32) < 0)
        )
        return _core.require(result, is_kept, f"{subject} has a value that {dtype.name} cannot hold")

    def _precision(self, stored: DType) -> DType:
        """What `to` has made of the file's floats of this dtype."""
        alike = (key for key, weight in self._weights() if weight.stored_dtype == stored)
        # Within the trace, even this look would make the weight one of its inputs.
        return _core.outside_trace(lambda: next((getattr(self, key).dtype for key in alike), stored))

    def _weights(self) -> Iterable[tuple[str, Weight]]:
        return zip(self._keys, self._graph.weights, strict=True)

    def _state(self) -> tuple[list[Tensor], dict[int, tuple[Tensor, Tensor]], set[int]]:
        tensors, adapters = [getattr(self, key) for key in self._keys], {}
        positions = {key: position for position, key in enumerate(self._keys)} if self._lora_scales else {}
        for name in self._lora_scales:
            down, up = _adapters.factors(self, name)
            if (position := positions.get(name)) is None:
                # A quantized layer's adapter is a branch of the graph, whose weights are the two factors.
                tensors[positions[name + SUFFIXES[1]]] = up
            else:
                adapters[position] = (up, down) if self._graph.weights[position].has_outputs_first else (down.T, up.T)
        return tensors, adapters, self._fixed(tensors)

    def _fixed(self, tensors: list[Tensor]) -> set[int]:
        """In a trace, the small buffers whose present values it can rely on, with a guard that they stay so."""
        tracing = session.active()
        if tracing is None:
            return set()
        summarize, entries = _core.OnnxTrainable.summaries, vars(self)
        unused = [
            position
            for position, (tensor, weight) in enumerate(zip(tensors, self._graph.weights, strict=True))
            if weight.role in ("scalar", "setting") and _core.trace_position(tensor) is None
        ]
        summaries = dict(zip(unused, summarize([tensors[position] for position in unused]), strict=True))
        fixed = {position: summary for position, summary in summaries.items() if summary is not None}
        keys = [self._keys[position] for position in fixed]
        guard = (lambda: summarize([entries[key] for key in keys]), [*fixed.values()], "a scalar of the ONNX model")
        tracing.guards.append(guard)
        return set(fixed)

    def _names_of_inputs(self) -> list[str]:
        return self.input_names

    def _key_synonyms(self) -> dict[str, str]:
        """A state dict may also hold a weight, and its adapter, under the file's name for it."""
        renamed = [(weight.name, key) for key, weight in self._weights() if weight.module_name and weight.name != key]
        pairs = [(name + suffix, key + suffix) for name, key in renamed for suffix in ("", *SUFFIXES)]
        return {name: key for name, key in pairs if key in self._roles}

    def _objection(self, name: str, value: Any) -> str | None:
        """A `MatMul`'s matrix has the name of PyTorch's but is its transpose, which a square shape does not betray."""
        weight = self._graph.weights[self._keys.index(name)] if name in self._keys else None
        if weight is None or weight.module_name is None or weight.has_outputs_first is not False:
            return None
        if not _is_transposed(value, getattr(self, name)):
            return None
        return (
            "is the transpose of the module's matrix, as in a PyTorch state dict; give its .T, "
            f"or give it as {weight.name!r} to load it as it is"
        )

    # Choosing what trains.

    def _matching(self, pattern: str, role: str) -> list[str]:
        if not isinstance(pattern, str):
            raise DTypeError(f"a pattern is a string such as 'encoder.*', not {type(pattern).__name__}")
        return [
            key + suffix
            for key, weight in self._weights()
            for suffix in ("", *SUFFIXES)
            if self._roles.get(key + suffix) == role
            and any(
                name == pattern or fnmatchcase(name, pattern)
                for name in (key + suffix, weight.name + suffix, weight.module_name, weight.name, *weight.nodes)
                if name is not None
            )
        ]

    def _refuse(self, operation: str, what: str, pattern: str) -> InvalidValueError:
        some = [name for name, _ in self.named_parameters()][:5]
        return InvalidValueError(
            f"{operation}: no {what} matches {pattern!r}, by its name or that of a node that uses it; "
            f"the first are {some}, and `pelton inspect` lists all"
        )

    def freeze(self, glob: str = "*") -> list[str]:
        """Stops the matching parameters from training, and gives their names."""
        if not (names := self._matching(glob, "parameter")):
            raise self._refuse("freeze", "parameter", glob)
        for name in names:
            getattr(self, name).requires_grad_(False).grad = None
        return names

    def unfreeze(self, glob: str = "*") -> list[str]:
        """Lets the matching parameters train, and gives their names.

        A pattern that matches only buffers, or is the name of one, makes parameters of them.
        """
        names, buffers = self._matching(glob, "parameter"), self._matching(glob, "buffer")
        promoted = [name for name in buffers if name == glob] or ([] if names else buffers)
        if not names and not promoted:
            raise self._refuse("unfreeze", "weight", glob)
        for name in promoted:
            self._set_member(name, Parameter(getattr(self, name)), "parameter")
        for name in names:
            getattr(self, name).requires_grad_(True)
        return names + promoted

    def add_lora(self, rank: int, alpha: float | None = None, match: str | Sequence[str] = "*") -> list[str]:
        """The same as `pelton.add_lora(self, rank, alpha, match)`."""
        return add_lora(self, rank, alpha, match)

    def _matrices(self) -> list[Matrix]:
        found = []
        for key, weight in self._weights():
            # A saved file has the factors of a quantized layer's adapter as weights.
            is_adapter = any(suffix in weight.name for suffix in SUFFIXES)
            if weight.has_outputs_first is not None and self._roles[key] == "parameter" and not is_adapter:
                base = getattr(self, key)
                sizes = (base.shape[0], math.prod(base.shape[1:]))[:: 1 if weight.has_outputs_first else -1]
                aliases = (weight.module_name or key, weight.name, *weight.nodes)
                found.append(Matrix(key, sizes[0], sizes[1], base.dtype, base.device, aliases))
        device = getattr(self, self._keys[0]).device if self._keys else get_default_device()
        for name, node, outputs, inputs, dtype in self._graph.quantized_layers():
            aliases = (node, node.strip("/").replace("/", "."))
            found.append(Matrix(name, outputs, inputs, self._precision(_core.DTYPES[dtype]), device, aliases))
        return found

    def _make_room_for_adapters(self, names: list[str], rank: int) -> None:
        if layers := [name for name in names if name not in self._keys]:
            graph, added = self._graph.with_branches(layers, rank)
            keys = {
                stored: layer + suffix
                for layer, pair in zip(layers, added, strict=True)
                for stored, suffix in zip(pair, SUFFIXES, strict=True)
            }
            # The branches leave the order of the other weights as it was.
            old = iter(self._keys)
            self._graph, self._keys = graph, tuple(keys.get(weight.name) or next(old) for weight in graph.weights)

    def save(self, path: files.Path, external_data: bool | None = None) -> None:
        """Writes the file's whole graph with the present weights, atomically.

        In the file, an adapter is merged into a float weight, and is a branch beside a quantized one.
        Large tensors go to a second file if `external_data` says so, or by default if the model is over 2 GiB.
        """
        target = files.as_path(path, "save")
        with no_grad(), autocast(enabled=False):
            saved = self._graph.trainable.saved(self._state(), os.path.basename(target), external_data)
        write_model(saved, target)

    def extra_repr(self) -> str:
        trained = sum(parameter.size for parameter in self.parameters() if parameter.requires_grad)
        total = sum(parameter.size for parameter in self.parameters())
        return f"inputs={self.input_names}, outputs={self.output_names}, {trained:,} of {total:,} parameters train"
