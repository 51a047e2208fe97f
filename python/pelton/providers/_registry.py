"""The providers that this process knows, by name."""

import atexit
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import Device
from pelton._io import files
from pelton.errors import DTypeError, Error, ExecutionError, InvalidValueError
from pelton.providers._discovery import NAME, Source, as_paths, discover
from pelton.providers._plugin import Plugin
from pelton.providers._provider import Provider

_CPU = Provider("cpu", {})


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.registered: dict[str, Plugin] = {}
        self.found: dict[str, Plugin] = {}
        self.problems: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self.first_gpu = 0
        # A search takes milliseconds, and programs ask in every step. It holds until the next search or registration.
        self.has_no_gpu = False

    def search(self) -> dict[str, Plugin]:
        """All of them. Those that have been found before stay as they are."""
        self.problems, self.has_no_gpu, fresh = {}, False, dict[str, Plugin]()
        for source in discover(self.problems):
            fresh.setdefault(source.name, Plugin(source.name, [])).sources.append(source)
        if fresh.pop("cpu", None):
            self.problems["cpu"] = "a plugin cannot have the name of the built-in provider"
        self.found = fresh | self.found
        return self.found | self.registered

    def plugin(self, name: str) -> Plugin:
        if not isinstance(name, str):
            raise DTypeError(f"a provider's name is a string, not {name!r}")
        plugin = self.registered.get(name) or self.found.get(name) or self.search().get(name)
        if plugin is None:
            names = ", ".join([*(self.found | self.registered), "cpu"])
            hint = [f"pip install pelton-{name} adds it"] if name in ("gpu", "cuda") else []
            hint += ["the meta device is a PyTorch feature that Pelton lacks"] * (name == "meta")
            known = [f"there is no provider {name!r}", f"the known ones are: {names}"]
            raise ExecutionError("; ".join([*known, *hint, *self.problems.values()]))
        return plugin


_registry = _Registry()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_registry, "lock", threading.RLock()))

# This early, it runs after the exit handlers of the program that imports Pelton.
atexit.register(_core.close_plugins)


def register(
    name: str,
    library_path: files.Path | Sequence[files.Path],
    *,
    entry_symbol: str = _core.DEFAULT_ENTRY,
    **default_options: Any,
) -> None:
    """Makes a plugin known under a name, in place of any other of that name. Nothing is loaded yet.

    Of several paths, the newest build that loads and accepts this machine's driver is taken.
    """
    if not isinstance(name, str) or not NAME.fullmatch(name) or name == "cpu":
        raise InvalidValueError(f"register: a name is letters, digits and underscores, and not 'cpu'; got {name!r}")
    if not isinstance(entry_symbol, str):
        raise DTypeError(f"register: entry_symbol is a string, not {entry_symbol!r}")
    paths = as_paths(library_path)
    with _registry.lock:
        _registry.has_no_gpu = False
        _registry.found.pop(name, None)
        _registry.registered[name] = Plugin(name, [Source(name, name, paths.copy)], entry_symbol, default_options)


def get(name: str, /, **options: Any) -> Provider:
    """The shared instance of a provider with these options, which win over the registered defaults."""
    if name == "cpu":
        if options:
            raise InvalidValueError(f"the provider 'cpu' takes no options, but got {sorted(options)}")
        return _CPU
    with _registry.lock:
        return _registry.plugin(name).instance(options)


def available() -> list[str]:
    """The names of the providers that load and have a device, best first."""
    return [provider.name for provider in _load_all()[0]]


def load_errors() -> dict[str, str]:
    """By name, why a plugin or one of its devices cannot be used, or why some of its builds were passed over.

    It loads every plugin, and copies a number to each device and back.
    """
    providers, errors = _load_all()
    for provider in providers:
        errors.setdefault(provider.name, []).extend(filter(None, map(_fault_of, provider.devices)))
    return {name: "; ".join(reasons) for name, reasons in errors.items() if reasons}


def in_use() -> list[str]:
    """The names of those that are loaded."""
    with _registry.lock:
        return [*(name for name, plugin in (_registry.found | _registry.registered).items() if plugin.is_loaded), "cpu"]


def _load_all() -> tuple[list[Provider], dict[str, list[str]]]:
    priorities: dict[Provider, int] = {}
    with _registry.lock:
        plugins = _registry.search()
        errors = {name: [problem] for name, problem in _registry.problems.items()}
        for name, plugin in plugins.items():
            try:
                priorities[plugin.instance({})] = plugin.load()[0].priority
            except Error as error:
                errors[name] = [str(error), *plugin.failures] if plugin.is_loaded else [*plugin.failures]
            else:
                errors[name] = [*plugin.failures]
    priorities[_CPU] = 0
    return sorted(priorities, key=lambda provider: -priorities[provider]), errors


def _fault_of(device: Device) -> str | None:
    number = _core.from_numpy(np.zeros(1, np.float32), _core.DTYPES["float32"], False)
    try:
        _core.to_bytes(_core.to_device(number, device))
    except Error as error:
        return str(error)
    return None


def clear_cache() -> None:
    """Forgets the shared instances. Each lives on for as long as tensors or models use it."""
    with _registry.lock:
        for plugin in (_registry.found | _registry.registered).values():
            plugin.instances = {}


def unload(name: str) -> None:
    """Lets go of a plugin, whose library is unloaded once its last tensor, program and `Device` are gone.

    The name stays known, and its next use loads it again, also after a failure.
    """
    if name == "cpu":
        raise InvalidValueError("unload: the CPU is built in")
    with _registry.lock:
        _registry.plugin(name).unload()
        _registry.found.pop(name, None)


def devices() -> list[Device]:
    """The devices that tensors can be on, the CPU first. It loads every plugin."""
    providers = sorted(_load_all()[0], key=lambda provider: provider is not _CPU)
    return [device for provider in providers for device in provider.devices]


def gpus() -> list[Device]:
    """The devices of the best provider of GPUs, if any. From then on, for PyTorch's programs, "cuda" names them."""
    if "cuda" not in _registry.aliases:
        if _registry.has_no_gpu or not (names := [name for name in available() if name in ("cuda", "gpu")]):
            _registry.has_no_gpu = True
            return []
        _registry.aliases["cuda"] = names[0]
    return get(_registry.aliases["cuda"]).devices


def gpu_device(index: int | None = None) -> Device:
    gpus()
    return find_device("cuda" if index is None else f"cuda:{index}")


def choose_gpu(index: int) -> None:
    """Lets "cuda" without an index name this GPU."""
    _registry.first_gpu = gpu_device(index).index


def find_device(name: str, options: dict[str, Any] | None = None) -> Device:
    """Takes "gpu:1", or "gpu" for the first."""
    provider, colon, number = (
        f"cuda:{_registry.first_gpu}" if name == "cuda" and _registry.first_gpu else name
    ).partition(":")
    if provider == "cpu" and number in map(str, range(_core.MOST_HOST_DEVICES)):
        _core.host_devices(int(number) + 1)
    try:
        known = get(_registry.aliases.get(provider, provider), **options or {}).devices
    except ExecutionError as error:
        raise ExecutionError(f"there is no device {name!r}: {error}") from None
    for device in known:
        if not colon or number == str(device.index):
            return device
    raise ExecutionError(f"there is no device {name!r}; the devices are: {', '.join(map(str, known))}")
