"""The negotiation that DLPack leaves to Python. The extension reads and writes the capsules."""

from typing import Any

from pelton import _core
from pelton._core import Device, Tensor
from pelton.errors import DTypeError, ExecutionError, InvalidValueError

CPU = (1, 0)
_CUDA = 2
_VERSION = (1, 0)
# With the pinned memory of CUDA and ROCm.
_HOST_DEVICE_TYPES = (1, 3, 11)
# CUDA's legacy default stream. The provider's own stream keeps its order with that, in both directions.
_DEFAULT_STREAM = 1


def place_of(device: Device) -> tuple[int, int]:
    """A tensor on any other provider's device is exported as a copy on the CPU."""
    return (_CUDA, device.index) if device.type == "cuda" else CPU


def export(
    x: Tensor, stream: Any, max_version: tuple[int, int] | None, device: tuple[int, int] | None, copy: bool | None
) -> Any:
    own, copy = place_of(x.device), None if copy is None else bool(copy)
    is_versioned = max_version is not None and max_version[0] >= _VERSION[0]
    if (place := own if device is None else tuple(device)) not in (own, CPU):
        raise BufferError(f"a tensor on {x.device} cannot be exported to DLPack's device {place}, but only to the CPU")
    if place == CPU:
        if stream is not None:
            raise InvalidValueError(f"__dlpack__: the CPU has no streams, so stream must be None, not {stream!r}")
        return _core.to_dlpack(x, is_versioned, copy)
    if not isinstance(stream, int | None):
        raise DTypeError(f"__dlpack__: a CUDA stream is an integer, not {stream!r}")
    if stream is not None and (stream == 0 or stream < -1):
        raise InvalidValueError(f"__dlpack__: stream must be None, -1, 1, 2 or a stream's address, not {stream}")
    return _core.to_dlpack_on_device(x, is_versioned, copy, own, _DEFAULT_STREAM if stream is None else stream)


def device_of(producer: Any) -> Device | None:
    """The device that can use the producer's memory as it is, unless that is the host's."""
    kind, index = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else CPU
    try:
        return Device(f"cuda:{index}") if kind == _CUDA else None
    except ExecutionError:
        return None


def receive(producer: Any, copy: bool | None, device: Device | None = None) -> Tensor:
    """A tensor on the producer's own `device`, or else one in the host's memory without a device of its own."""
    if hasattr(producer, "resolve_neg") and producer.is_neg():
        # PyTorch keeps such a tensor's sign in a flag, which it leaves out of the capsule.
        if copy is False:
            raise BufferError("a tensor that is negated lazily cannot be shared; allow a copy")
        producer = producer.resolve_neg()
    stream = {} if device is None else {"stream": _DEFAULT_STREAM}
    request: dict[str, Any] = {"max_version": _VERSION}
    if (
        not device
        and hasattr(producer, "__dlpack_device__")
        and producer.__dlpack_device__()[0] not in _HOST_DEVICE_TYPES
    ):
        request["dl_device"] = CPU
    if copy is False:
        request["copy"] = False
    try:
        capsule = producer.__dlpack__(**stream, **request)
    except TypeError:
        # A producer from before version 1 takes none of these.
        capsule = producer.__dlpack__(**stream)
    if device is None:
        return _core.from_dlpack(capsule, copy)
    shared = _core.from_dlpack_on(capsule, device, place_of(device))
    return _core.copy(shared) if copy else shared
