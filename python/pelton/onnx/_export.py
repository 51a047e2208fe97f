"""Writing a function or a module as an ONNX model."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton._io import files
from pelton._jit.arguments import Dynamic, Parameters, flatten_call
from pelton._jit.locks import Locks
from pelton._jit.trace import Trace
from pelton._jit.tracer import trace_call
from pelton._state.modes import no_grad
from pelton._utils import pytree
from pelton.errors import DTypeError, Error, ExecutionError, InvalidValueError, UnsupportedError
from pelton.nn import Module
from pelton.onnx._module import OnnxModule
from pelton.onnx._storage import write_model


def export(
    fn_or_module: Callable[..., Any],
    args: Any,
    path: files.Path,
    dynamic: Dynamic | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    external_data: bool | None = None,
) -> None:
    """Traces a call on `args`, a tuple or one tensor, and writes it as a model of opset 18, atomically.

    The inputs are the tensors and dynamic ints among the arguments, and the outputs are the tensors in the result.
    `dynamic` is as in `jit`, and may also go by `input_names`. Weights bear their names in the module's `state_dict`.
    A module is traced in the mode that it is in, so call `eval()` first. `external_data` is as in a model's `save`.
    """
    target = files.as_path(path, "export")
    if not callable(fn_or_module):
        raise DTypeError(f"export: needs a function or a Module, not {type(fn_or_module).__name__}")
    if _core.is_tracing():
        raise ExecutionError("export: it cannot be called during a trace")
    given = (tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    input_names, output_names = _listed(input_names, "input_names"), _listed(output_names, "output_names")
    trace = _trace(fn_or_module, *given, dynamic, input_names or [])
    if trace.rebindings:
        raise UnsupportedError(
            f"export: the function assigns to {trace.rebindings[0].place.label}, but an ONNX model has no state; "
            "take the tensor as an argument and return its new value"
        )
    inputs, outputs = _inputs(trace, input_names), _output_names(fn_or_module, trace, output_names)
    ports = _ports(fn_or_module, trace, inputs)
    try:
        saved, is_random, restrictions = _core.onnx_export(
            trace.program, ports, inputs, outputs, os.path.basename(target), external_data
        )
    except Error as error:
        raise type(error)(f"export: {error}") from None
    if is_random and any(place.name == "training" and place.value() for place in trace.steady):
        message = "export: a module is in training mode, so the model will draw random numbers; call eval() first"
        warnings.warn(message, UserWarning, stacklevel=2)
    if restrictions:
        message = (
            f"export: the function chose by its sizes, so the model will run only where {' and '.join(restrictions)}"
        )
        warnings.warn(message, UserWarning, stacklevel=2)
    write_model(saved, target)


def _listed(names: Sequence[str] | None, option: str) -> list[str] | None:
    if names is None or (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        return None if names is None else list(names)
    raise DTypeError(f"export: {option} must be a list of strings, not {names!r}")


class _Parameters(Parameters):
    """A function's parameters, where `dynamic` may also go by the names of the model's inputs."""

    def __init__(self, function: Any, leaves: list[Any], dynamic: Dynamic | None, input_names: list[str]) -> None:
        self._own_names = function.input_names if isinstance(function, OnnxModule) else []
        self._leaves, self._input_names = leaves, input_names
        if isinstance(dynamic, Mapping):
            # They are checked as the entries of a function that takes any keyword.
            self._by_name = Parameters(lambda **_: None, dynamic).dynamic
            dynamic = {name: spec for name, spec in dynamic.items() if name not in (*input_names, *self._own_names)}
        else:
            self._by_name = {}
        super().__init__(function, dynamic)

    def describe(self, structure: pytree.Structure) -> list[tuple[str, Any]]:
        described, names, known = [], iter(self._input_names), {self._rest, *self._input_names}
        for leaf, (path, spec) in zip(self._leaves, super().describe(structure), strict=True):
            spec = self._by_name.get(path, spec)
            name = next(names, None) if isinstance(leaf, Tensor) or isinstance(spec, str) else None
            described.append((path, spec if name is None else self._by_name.get(name, spec)))
            known.add(re.split(r"[\[.]", path)[0] if path not in self._own_names else path)
        if unknown := self._by_name.keys() - known:
            paths = ", ".join(path for path, _ in described)
            raise InvalidValueError(f"export: dynamic names {sorted(unknown)}, but the arguments are: {paths}")
        return described


def _trace(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Dynamic | None, input_names: list[str]
) -> Trace:
    def call(*args: Any, **kwargs: Any) -> Any:
        _core.keep_attention_as_written()
        return function(*args, **kwargs)

    leaves, structure = flatten_call(args, kwargs)
    with Locks.tracing, no_grad():
        return trace_call(call, _Parameters(function, leaves, dynamic, input_names), None, leaves, structure)


def _chosen(given: list[str] | None, defaults: list[str], option: str) -> list[str]:
    if given is not None and len(given) != len(defaults):
        raise InvalidValueError(f"export: {option} has {len(given)} names, but must have one for each of {defaults}")
    return defaults if given is None else given


def _distinct(paths: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Plain names for paths such as `past[0]` and `batch['mask']`."""
    names, used = [], set(taken)
    for path in paths:
        name = re.sub(r"\['?(.*?)'?\]", r"_\1", path)
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names


def _inputs(trace: Trace, given: list[str] | None) -> list[tuple[str, int | str]]:
    signature = trace.signature
    sources: dict[int, int | str] = dict(signature.tensors)
    sources.update(signature.integers)
    leaves = sorted(sources)
    names = _chosen(given, _distinct(signature.names[at] for at in leaves), "input_names")
    return [(name, sources[at]) for name, at in zip(names, leaves, strict=True)]


def _output_names(function: Any, trace: Trace, given: list[str] | None) -> list[str]:
    results = trace.results
    if not results.count:
        raise InvalidValueError("export: the function returns no tensor, but a model needs an output")
    paths = pytree.paths(results.structure, "output")
    # A dict's or a dataclass's own keys are names enough.
    paths = [re.sub(r"^output(?:\['(.+?)'\]|\.)", r"\1", path) for path in paths]
    paths = [path for path, kind in zip(paths, results.leaves, strict=True) if isinstance(kind, str)]
    if isinstance(function, OnnxModule) and len(function.output_names) == len(paths):
        paths = function.output_names
    return _chosen(given, _distinct(paths, trace.signature.names), "output_names")


def _ports(function: Any, trace: Trace, inputs: list[tuple[str, int | str]]) -> list[tuple[str, Tensor | None]]:
    """For each tensor of the trace a name and, unless it is an input, its value."""
    names = {_core.handle_id(tensor): name for name, tensor in reversed(_named_state(function, trace))}
    arguments = {source: name for name, source in inputs}
    return [
        (arguments[at], None) if at in arguments else (names.get(_core.handle_id(tensor), "tensor"), tensor)
        for at, tensor in enumerate(trace.state("export"))
    ]


def _named_state(function: Any, trace: Trace) -> list[tuple[str, Tensor]]:
    """The tensors of the module, or of the outermost modules that a function uses, and then other attributes."""
    owners = [getattr(function, "__self__", None), function, *(place.owner for place in trace.steady)]
    modules = {id(owner): owner for owner in owners if isinstance(owner, Module)}
    inner = {id(child) for module in modules.values() for child in module.modules() if child is not module}
    roots = [module for key, module in modules.items() if key not in inner]
    named = [member for root in roots for member in (*root.named_parameters(), *root.named_buffers())]
    return named + [(place.name, value) for place in trace.steady if isinstance(value := place.value(), Tensor)]
