"""One named plugin: its builds, the one that was taken, and its shared instances."""

from collections.abc import Hashable
from typing import Any

from pelton import _core
from pelton._utils import log
from pelton.errors import Error, ExecutionError
from pelton.providers._discovery import Source
from pelton.providers._elf import is_cut_short
from pelton.providers._provider import PluginProvider, as_texts


class Plugin:
    def __init__(
        self, name: str, sources: list[Source], entry: str = _core.DEFAULT_ENTRY, defaults: dict[str, Any] | None = None
    ) -> None:
        self.name, self.sources, self.entry, self.defaults = name, sources, entry, defaults or {}
        # Why each build that was tried was not taken.
        self.failures: list[str] = []
        self.instances: dict[Hashable, PluginProvider] = {}
        self._taken: tuple[_core.Library, str] | None = None

    @property
    def is_loaded(self) -> bool:
        return self._taken is not None

    def load(self) -> tuple[_core.Library, str]:
        """The library and its path. A failure is kept until `unload`."""
        if self._taken is None and not self.failures:
            self._taken, self.failures = _newest_that_starts(self.sources, self.entry)
            for outcome in [*self.failures, *([f"loaded {self._taken[1]}"] if self._taken else [])]:
                log.info("providers", "%s: %s", self.name, outcome)
        if self._taken is None:
            raise ExecutionError(f"the provider {self.name!r} cannot be loaded: {'; '.join(self.failures)}")
        try:
            self._taken[0].check()
        except Error as error:
            raise ExecutionError(f"the provider {self.name!r}: {error}") from None
        return self._taken

    def instance(self, own: dict[str, Any]) -> PluginProvider:
        (library, path), options = self.load(), self.defaults | own
        texts = as_texts(options)
        try:
            key: Hashable = library.sharing_key(texts)
            if key is None:
                key = frozenset(texts.items())
            provider = self.instances.get(key) or PluginProvider(self.name, options, library, path)
        except Error as error:
            raise type(error)(f"the provider {self.name!r} with the options {options}: {error}") from None
        if key != "":
            self.instances[key] = provider
        return provider

    def unload(self) -> None:
        self._taken, self.failures, self.instances = None, [], {}


def _newest_that_starts(sources: list[Source], entry: str) -> tuple[tuple[_core.Library, str] | None, list[str]]:
    paths, builds, failures = [], [], []
    for source in sources:
        try:
            paths += source.paths()
        except Exception as error:
            failures.append(f"{source.label}: {error!r}")
    for path in dict.fromkeys(paths):
        try:
            if is_cut_short(path):
                raise ExecutionError("the file is cut short; copy it again")
            builds.append((_core.Library(path, entry), path))
        except Error as error:
            failures.append(f"{path}: {error}")
    for library, path in sorted(builds, key=lambda build: build[0].version, reverse=True):
        try:
            library.start()
        except Error as error:
            failures.append(f"{path}: {error}")
        else:
            return (library, path), failures
    return None, failures or ["no library is named for it"]
