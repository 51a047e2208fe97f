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
from pelton._array.creation import zeros
from pelton._array.random import rand
from pelton._core import DType, Tensor
from pelton._io import files
from pelton._state.modes import autocast, no_grad
from pelton._tracing import session
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import Module, Parameter
from pelton.onnx import _values
from pelton.onnx._graph import Graph, Weight
from pelton.onnx._storage import Source, open_model, write_model

_ADAPTER = (".lora_A", ".lora_B")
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
        # By the position of the weight, the factor on its adapter.
        self._scales: dict[int, float] = {}
        self._keys: tuple[str, ...] = ()
        keys = []
        for weight, (_, value, role, *_) in zip(graph.weights, graph.trainable.weights(), strict=True):
            name = weight.module_name or weight.name
            while hasattr(self, name) or name.startswith("__") or name.endswith(("_extra_state", *_ADAPTER)):
                name = f"onnx::{name}:"
            self._set_member(
                name, *((Parameter(value), "parameter") if role == "parameter" else (Tensor(value), "buffer"))
            )
            keys.append(name)
        self._keys = tuple(keys)
        self.eval()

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
        tensors = [getattr(self, key) for key in self._keys]
        adapters = {}
        for position, scale in self._scales.items():
            down, up = (getattr(self, self._keys[position] + suffix) for suffix in _ADAPTER)
            has_outputs_first = self._graph.weights[position].has_outputs_first
            adapters[position] = (up * scale, down) if has_outputs_first else (down.T, up.T * scale)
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
        pairs = [(name + suffix, key + suffix) for name, key in renamed for suffix in ("", *_ADAPTER)]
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
            for suffix in ("", *_ADAPTER)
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

    def add_lora(self, rank: int, alpha: float | None = None, match: str = "*") -> list[str]:
        """Gives each matching matrix or filter bank a low-rank update, scaled by `alpha / rank`, and gives their names.

        From then on only such updates train. `alpha` is `rank` by default. The results do not change until they do.
        """
        if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
            raise InvalidValueError(f"add_lora: the rank must be a whole number above 0, not {rank!r}")
        if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise InvalidValueError(f"add_lora: alpha must be a finite number, not {alpha!r}")
        matched = set(self._matching(match, "parameter"))
        chosen = {
            position: (key, weight)
            for position, (key, weight) in enumerate(self._weights())
            if key in matched and weight.has_outputs_first is not None and position not in self._scales
        }
        if not chosen:
            raise self._refuse("add_lora", "matrix or filter bank that has no adapter yet", match)
        for key in self._keys:
            if self._roles[key] == "parameter":
                getattr(self, key).requires_grad_(False).grad = None
        for position, (key, weight) in chosen.items():
            base = getattr(self, key)
            rows, columns = base.shape[0], math.prod(base.shape[1:])
            outputs, inputs = (rows, columns) if weight.has_outputs_first else (columns, rows)
            down = (rand(rank, inputs, dtype=base.dtype, device=base.device) * 2 - 1) / math.sqrt(max(inputs, 1))
            for suffix, value in zip(
                _ADAPTER, (down, zeros((outputs, rank), dtype=base.dtype, device=base.device)), strict=True
            ):
                self._set_member(key + suffix, Parameter(value), "parameter")
            self._scales = self._scales | {position: 1.0 if alpha is None else alpha / rank}
        return [key for key, _ in chosen.values()]

    def save(self, path: files.Path, external_data: bool | None = None) -> None:
        """Writes the file's whole graph with the present weights, atomically. Adapters are merged in the file only.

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
