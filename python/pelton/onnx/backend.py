"""The interface of `onnx.backend`, through which ONNX's own test runner can drive Pelton."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pelton import _core
from pelton.errors import InvalidValueError
from pelton.onnx._providers import check_device
from pelton.onnx._session import InferenceSession
from pelton.onnx._storage import open_model

__all__ = ["BackendRep", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class BackendRep:
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._names = [output.name for output in session.get_outputs()]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From one array, a list in the order of the inputs or a dict, to outputs by position or by name."""
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in (*self._session.get_inputs(), *self._session.get_overridable_initializers())]
            if len(given) > len(names):
                raise InvalidValueError(f"the model takes {len(names)} inputs, not {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        return _named(self._names, self._session.run(None, inputs))


def _named(names: list[str], values: list[Any]) -> tuple[Any, ...]:
    class Outputs(namedtuple("Outputs", names, rename=True)):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(names.index(key) if isinstance(key, str) else key)

    return Outputs(*values)


def _source(model: Any) -> Any:
    return model.SerializeToString() if hasattr(model, "SerializeToString") else model


def supports_device(device: str) -> bool:
    """Whether models can run on a device such as "CPU" or "CUDA:0"."""
    return device.upper() in ("CPU", "CPU:0")


def is_compatible(model: Any, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether Pelton has every operator and attribute of the model."""
    return supports_device(device) and not open_model(_source(model), must_run=False).problems


def prepare(model: Any, device: str | None = "CPU", **kwargs: Any) -> BackendRep:
    """Takes a `ModelProto`, a path, bytes or a session."""
    kind, _, number = (device or "CPU").partition(":")
    check_device(kind, int(number or 0))
    if isinstance(model, BackendRep):
        return model
    return BackendRep(model if isinstance(model, InferenceSession) else InferenceSession(_source(model)))


def run_model(model: Any, inputs: Any, device: str | None = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepares the model, and runs it once."""
    return prepare(model, device).run(inputs)


run = run_model


def run_node(
    node: Any, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one `NodeProto`, by the opset that `opset_version` gives or else by the newest."""
    from onnx import helper  # type: ignore[import-not-found, unused-ignore]

    feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    ports = [[helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feed, node.output)]
    opset = helper.make_opsetid("", kwargs.get("opset_version", _core.ONNX_OPSET))
    model = helper.make_model(helper.make_graph([node], "node", ports[0], ports[1]), opset_imports=[opset])
    return run_model(model, feed, device)
