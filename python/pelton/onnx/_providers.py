"""Pelton's devices under ONNX Runtime's names for them."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

from pelton.errors import DTypeError, ExecutionError, InvalidValueError

CPU = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, dict[str, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[str, Any]] | None


def get_available_providers() -> list[str]:
    """The execution providers that a session can be given, best first."""
    return [CPU]


def get_all_providers() -> list[str]:
    """The same as `get_available_providers`."""
    return get_available_providers()


def get_device() -> str:
    """The kind of device that sessions use."""
    return "CPU"


def choose(providers: Providers, options: ProviderOptions) -> dict[str, dict[str, str]]:
    """Those that can be had, with their options. The CPU stands in for the others only if it is listed too."""
    providers = [providers] if isinstance(providers, str) else list(providers or [CPU])
    if options is not None and len(options) not in (0, len(providers)):
        raise InvalidValueError(f"{len(options)} provider_options do not suit {len(providers)} providers")
    chosen, missing = {}, []
    for provider, own in zip(providers, options or [{}] * len(providers), strict=True):
        name, own = provider if isinstance(provider, tuple) and len(provider) == 2 else (provider, own)
        if not isinstance(name, str):
            raise DTypeError(f"a provider is a name or a pair of a name and options, not {provider!r}")
        if name in (CPU, "cpu"):
            chosen[CPU] = {key: str(value) for key, value in own.items()}
        else:
            missing.append(name)
    problem = f"the providers {missing} are not available; those that are: {get_available_providers()}"
    if not chosen:
        raise ExecutionError(problem)
    if missing:
        warnings.warn(problem, UserWarning, stacklevel=3)
    return chosen


def check_device(device_type: str, device_id: int) -> None:
    if str(device_type).lower() != "cpu" or device_id != 0:
        raise ExecutionError(f"there is no device {device_type}:{device_id}; ONNX values are on cpu:0")
