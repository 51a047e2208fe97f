"""Binding values in the caller's own memory to a session."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from pelton._core import Tensor
from pelton.errors import ExecutionError, InvalidValueError
from pelton.onnx import _memory, _values
from pelton.onnx._memory import Dense
from pelton.onnx._ort_value import OrtValue, OrtValueVector, unwrapped
from pelton.onnx._providers import check_device

if TYPE_CHECKING:
    from pelton.onnx._session import InferenceSession


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> Dense:
    return _memory.at_address(address, _memory.element_named_by(element_type), shape)


class IOBinding:
    """Inputs that each run reads where they lie, and the places where it leaves its outputs."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # None where each run makes a new value.
        self._targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Each run reads what the array holds then."""
        self._session._inputs.feed({name: None}, lambda *_: None)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads what the value holds then."""
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The caller keeps the buffer alive. Elements of under a byte are packed in it."""
        check_device(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue(_at_address(buffer_ptr, element_type, shape)))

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
        check_device(device_type, device_id)
        if buffer_ptr is None:
            self._bind_target(name, None)
        elif element_type is None or shape is None:
            raise InvalidValueError(f"the buffer for the output {name!r} needs an element_type and a shape")
        else:
            self._bind_target(name, OrtValue(_at_address(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes the output into the value, which must have its shape and type."""
        if not _memory.memory_of(ortvalue._tensor()).flags.writeable:
            raise InvalidValueError(f"the value for the output {name!r} is read-only")
        self._bind_target(name, ortvalue)

    def _bind_target(self, name: str, target: OrtValue | None) -> None:
        self._session._output_positions([name])
        self._targets[name], self._results = target, None

    def _deliver(self, values: list[Any]) -> None:
        """Writes all of the outputs, or none."""
        bound = list(zip(self._targets, self._targets.values(), values, strict=True))
        for name, target, value in bound:
            if target is not None:
                has = _memory.describe(target._tensor())
                needs = _values.describe(value) if isinstance(value, tuple | Tensor) else ("no tensor", "")
                if has != needs:
                    problem = f"the output {name!r} is {needs[0]}{needs[1]}, but its buffer is {has[0]}{has[1]}"
                    raise InvalidValueError(problem)
        self._results = [target or OrtValue._of_output(value) for _, target, value in bound]
        for _, target, value in bound:
            if target is not None:
                _memory.read_into(value, target._tensor())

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

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs, and the results of the latest run."""
        self._targets.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Nothing is pending between runs."""

    def synchronize_outputs(self) -> None:
        """Nothing is pending between runs."""
