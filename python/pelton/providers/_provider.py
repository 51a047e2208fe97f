"""A provider with one set of options."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from pelton import _core
from pelton._core import Device


class Provider:
    """What `get` returns. Any number of threads and models may share it."""

    def __init__(
        self, name: str, options: dict[str, Any], version: str = _core.VERSION, path: str | None = None
    ) -> None:
        self._name, self._options, self._version, self._path = name, options, version, path

    @property
    def name(self) -> str:
        """The part of its devices' names before the colon."""
        return self._name

    @property
    def options(self) -> dict[str, Any]:
        """Those that it was made with, the registered defaults included."""
        return dict(self._options)

    @property
    def devices(self) -> list[Device]:
        """Work on tensors that were put on these devices is compiled with this instance's options."""
        return _core.host_devices(1)

    @property
    def descriptions(self) -> list[str]:
        """The hardware of each device, for people."""
        return [f"this processor, with {_core.instruction_set()} and {_core.get_num_threads()} threads"] * len(
            self.devices
        )

    @property
    def version(self) -> str:
        """Of the build that was loaded."""
        return self._version

    @property
    def path(self) -> str | None:
        """The library that was loaded, or None for the built-in provider."""
        return self._path

    @property
    def functions(self) -> Mapping[str, Callable[..., Any]]:
        """What the plugin adds for Python, by name. Each takes and gives None, ints, floats and strings."""
        return MappingProxyType({})

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"Provider({self._name!r}{options})"


class PluginProvider(Provider):
    def __init__(self, name: str, options: dict[str, Any], library: _core.Library, path: str) -> None:
        super().__init__(name, options, ".".join(map(str, library.version)), path)
        self._library = library
        self._instance = _core.Instance(library, name, as_texts(options))

    @property
    def devices(self) -> list[Device]:
        return self._instance.devices

    @property
    def descriptions(self) -> list[str]:
        return [self._library.describe_device(device.index) for device in self.devices]

    @property
    def functions(self) -> Mapping[str, Callable[..., Any]]:
        return MappingProxyType({name: _function(self._instance, name) for name in self._instance.function_names})


def as_texts(options: Mapping[str, Any]) -> dict[str, str]:
    """Options as a plugin gets them."""
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in options.items()}


def _function(instance: _core.Instance, name: str) -> Callable[..., Any]:
    def function(*arguments: float | str | None) -> Any:
        answer = dict(instance.call(name, arguments))
        return answer.pop(None) if None in answer else answer or None

    function.__name__ = function.__qualname__ = name
    return function
