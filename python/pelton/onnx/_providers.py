"""Pelton's devices under ONNX Runtime's names for them."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from pelton import providers as registry
from pelton._core import Device
from pelton._state.devices import CPU as CPU_DEVICE
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError
from pelton.providers._provider import as_texts
from pelton.providers._registry import find_device

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
# These tune ONNX Runtime's own allocator, streams and libraries, and change no result.
_CUDA_TUNING = (
    "arena_extend_strategy", "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_algo_search", "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream", "enable_cuda_graph", "gpu_mem_limit", "prefer_nhwc", "use_ep_level_unified_stream",
)  # fmt: skip
_PRECISIONS = ("float32", "bfloat16")
Providers: TypeAlias = Sequence[str | tuple[str, dict[str, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[str, Any]] | None


class Chosen(NamedTuple):
    name: str
    options: dict[str, str]
    device: Device


def get_available_providers() -> list[str]:
    """The execution providers that a session can be given, best first. Any other plugin goes by its own name."""
    return [{"cpu": CPU, "cuda": CUDA}.get(name, name) for name in registry.available()]


def get_all_providers() -> list[str]:
    """The same as `get_available_providers`."""
    return get_available_providers()


def get_device() -> str:
    """It is "GPU" if a session can be given CUDA, and otherwise "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose(providers: Providers, options: ProviderOptions) -> list[Chosen]:
    """Those that can be had, in order. The CPU stands in for the others only if it is listed too."""
    providers = [providers] if isinstance(providers, str) else list(providers or [CPU])
    if options is not None and len(options) not in (0, len(providers)):
        raise InvalidValueError(f"{len(options)} provider_options do not suit {len(providers)} providers")
    chosen, missing = [], {}
    for provider, own in zip(providers, options or [{}] * len(providers), strict=True):
        if isinstance(provider, tuple) and own:
            raise InvalidValueError(f"{provider!r} has its own options, so provider_options must not have any for it")
        name, own = provider if isinstance(provider, tuple) and len(provider) == 2 else (provider, own)
        if not isinstance(name, str) or not isinstance(own, dict):
            raise DTypeError(f"a provider is a name or a pair of a name and a dict of options, not {provider!r}")
        try:
            chosen.append(_chosen(name, own))
        except ExecutionError as error:
            missing[name] = str(error)
    if missing:
        problem = f"the providers {[*missing]} are not available: {'; '.join(missing.values())}"
        if not chosen:
            raise ExecutionError(problem)
        warnings.warn(problem, UserWarning, stacklevel=4)
    return chosen


def _chosen(name: str, options: dict[str, Any]) -> Chosen:
    if name in (CPU, "cpu", "cpu:0"):
        if str(device_id := options.get("device_id", 0)) != "0":
            raise UnsupportedError(f"{CPU} cannot honour the option device_id={device_id!r}; leave it out")
        if not isinstance(precision := options.get("precision", "float32"), str) or precision not in _PRECISIONS:
            raise InvalidValueError(
                f"{CPU}: the option precision must be 'float32' or 'bfloat16', not {precision!r}; "
                "leave it out to compute in the file's own types"
            )
        return Chosen(CPU, {key: str(value) for key, value in options.items()}, CPU_DEVICE)
    provider, unneeded = ("cuda", _CUDA_TUNING) if name == CUDA else (name, ())
    # A device_id picks a device, and so it does not tell instances apart.
    own = {key: value for key, value in options.items() if key not in ("device_id", *unneeded)}
    device = find_device(provider if ":" in provider else f"{provider}:{options.get('device_id', 0)}", own)
    return Chosen(name, as_texts(registry.get(device.type, **own).options | options), device)


def allows_bfloat16(chosen: Sequence[Chosen]) -> bool:
    """Whether the first choice is the CPU, and may round the operands of products."""
    return chosen[0].name == CPU and chosen[0].options.get("precision") == "bfloat16"


def value_device(device_type: str, device_id: int) -> Device | None:
    """The device that a value is wanted on, or None for the CPU."""
    kind = str(device_type).lower()
    if kind == "cuda":
        return find_device(f"cuda:{device_id}")
    if kind != "cpu" or device_id != 0:
        raise ExecutionError(f"there is no device {device_type}:{device_id}; ONNX values are on cpu:0 or on cuda")
    return None


def check_device(device_type: str, device_id: int) -> None:
    """For the interfaces that take only the CPU."""
    if str(device_type).lower() != "cpu" or device_id != 0:
        raise ExecutionError(f"there is no device {device_type}:{device_id} in this interface, which runs on cpu:0")
