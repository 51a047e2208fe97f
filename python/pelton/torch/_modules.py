"""Lets PyTorch's submodules be imported where they have no file of their own."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from pelton._utils.lacking import missing

# These, with their submodules, are the very modules of `pelton`.
SHARED = ("distributions", "nn", "optim", "special", "utils")
_PREFIX = "pelton.torch."


class _Finder:
    """It comes first among Python's finders, so it sees the import of any module of `pelton.torch`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX).partition(".")[0] not in SHARED:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives what it finds in `sys.modules` after this."""
        sys.modules[module.__name__] = importlib.import_module(module.__name__.replace(_PREFIX, "pelton.", 1))


class _LastFinder:
    """It is asked only for what no other finder has."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        package, _, own = name.partition(".")
        if package == "pelton" and "." in own and own.partition(".")[0] in ("torch", *SHARED):
            raise ModuleNotFoundError(missing(f"torch.{own.removeprefix('torch.')}"))


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    sys.meta_path.append(_LastFinder())
