"""Binding values in the caller's own memory to a session."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import Device, Tensor
from pelton._state.process import sync
from pelton.errors import ExecutionError, InvalidValueError
from pelton.onnx import _memory, _values
from pelton.onnx._device_memory import DeviceTensor, address_of
from pelton.onnx._memory import Dense
from pelton.onnx._ort_value import OrtValue, OrtValueVector, unwrapped
from pelton.onnx._providers import value_device

if TYPE_CHECKING:
    from pelton.onnx._session import InferenceSession


def _at_address(address: int, element_type: Any, shape: Sequence[int], device: Device | None) -> Dense | DeviceTensor:
    element = _memory.element_named_by(element_type)
    return (
        DeviceTensor.at_address(address, element, shape, device)
        if device
        else _memory.at_address(address, element, shape)
    )


def _span(data: Any) -> tuple[int, int] | None:
    """The addresses at which a plain, contiguous array begins and ends. CUDA's are apart from the host's."""
    if isinstance(data, DeviceTensor):
        return data.address, data.address + data.nbytes
    if not (isinstance(data, np.ndarray) and data.flags.c_contiguous and data.flags.aligned):
        return None
    start = data.ctypes.data
    return start, start + data.nbytes


def _address(value: Any) -> int | None:
    """Where a result lies, if that is in the caller's memory."""
    if isinstance(value, Tensor) and value.device.type == "cuda":
        return address_of(value)
    shared = _core.shared_memory(value) if isinstance(value, Tensor) else None
    return None if shared is None else shared[0]


def _copied(value: Any) -> Any:
    """An operation on the caller's memory has read it by the time that it returns."""
    return value.clone() if isinstance(value, Tensor) else value


class IOBinding:
    """Inputs that each run reads where they lie, and the places where it leaves its outputs."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # None where each run makes a new value.
        self._targets: dict[str, OrtValue | None] = {}
        # Where each output is wanted, with None for the CPU.
        self._devices: dict[str, Device | None] = {}
        self._input_spans: dict[str, tuple[int, int] | None] = {}
        self._target_spans: dict[str, tuple[int, int] | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Each run reads what the array holds then."""
        self._session._inputs.feed({name: None}, lambda *_: None)
        self._inputs[name], self._input_spans[name] = arr_on_cpu, _span(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads what the value holds then."""
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The caller keeps the buffer alive. Elements of under a byte are packed in it."""
        device = value_device(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue(_at_address(buffer_ptr, element_type, shape, device)))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run makes a new value."""
        device = value_device(device_type, device_id)
        if buffer_ptr is None:
            self._bind_target(name, None, device)
        elif element_type is None or shape is None:
            raise InvalidValueError(f"the buffer for the output {name!r} needs an element_type and a shape")
        else:
            self._bind_target(name, OrtValue(_at_address(buffer_ptr, element_type, shape, device)), device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes the output into the value, which must have its shape and type."""
        if not ortvalue._is_writable():
            raise InvalidValueError(f"the value for the output {name!r} is read-only")
        self._bind_target(name, ortvalue, ortvalue._data.device if isinstance(ortvalue._data, DeviceTensor) else None)

    def _bind_target(self, name: str, target: OrtValue | None, device: Device | None) -> None:
        self._session._output_positions([name])
        self._targets[name], self._devices[name], self._results = target, device, None
        self._target_spans[name] = None if target is None else _span(target._data)

    def _donated(self) -> list[str]:
        """The inputs whose buffers are also bound as their cache's present. There are none if inputs may overlap."""
        inputs, targets = self._input_spans, self._target_spans
        pasts = [past for past, present in self._session._caches if inputs.get(past, 0) == targets.get(present, 1)]
        spans = sorted(span for span in inputs.values() if span is not None) if pasts else []
        if len(spans) < len(self._inputs) or any(end > start for (_, end), (start, _) in pairwise(spans)):
            return []
        return pasts

    def _deliver(self, values: list[Any]) -> None:
        """Writes all of the outputs, or none. One that the run has left in its donated buffer stays there."""
        bound = list(zip(self._targets, self._targets.values(), values, strict=True))
        pending = []
        for name, target, value in bound:
            if target is not None:
                has = _memory.describe(tensor := target._tensor())
                needs = _values.describe(value) if isinstance(value, tuple | Tensor) else ("no tensor", "")
                if has != needs:
                    problem = f"the output {name!r} is {needs[0]}{needs[1]}, but its buffer is {has[0]}{has[1]}"
                    raise InvalidValueError(problem)
                if (span := self._target_spans[name]) is None or _address(value) != span[0]:
                    pending.append((tensor, value, span))
        self._results = [target or self._new_value(name, value) for name, target, value in bound]
        if any(span in self._input_spans.values() for *_, span in pending if span is not None):
            # One value may lie in the donated buffer that another is about to fill.
            pending = [(tensor, _copied(value), span) for tensor, value, span in pending]
        for tensor, value, _ in pending:
            _memory.read_into(value, tensor)
        for device in {tensor.device for tensor, *_ in pending if isinstance(tensor, DeviceTensor)}:
            sync(device)

    def _new_value(self, name: str, value: Any) -> OrtValue:
        """On a device, the run may have left it in a donated buffer."""
        device = self._devices[name]
        return OrtValue._of_output(_copied(value) if device and self._donated() else value, device)

    def get_outputs(self) -> list[OrtValue]:
        """Of the latest run, in the order in which they were bound."""
        results = self._results or [target for target in self._targets.values() if target is not None]
        if len(results) != len(self._targets):
            raise ExecutionError("the outputs are not there until run_with_iobinding has run")
        return list(results)

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        """`get_outputs`, as the list that `run_with_ortvaluevector` takes."""
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """The outputs of the latest run, with a copy of each array."""
        return [output.numpy().copy() if output.is_tensor() else output._data for output in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()
        self._input_spans.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs, and the results of the latest run."""
        self._targets.clear()
        self._devices.clear()
        self._target_spans.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Nothing is pending between runs."""

    def synchronize_outputs(self) -> None:
        """Nothing is pending between runs."""
