"""The error for a name that PyTorch may have, and Pelton does not."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pelton.errors import UnsupportedError


class MissingNameError(UnsupportedError, AttributeError):
    """It is an AttributeError too, so that `hasattr` and `getattr` with a default work."""


def missing(name: str) -> str:
    return f"{name} is a PyTorch feature that Pelton lacks, unless it is misspelt"


def lacking(torch_name: str) -> Callable[[str], Any]:
    """The `__getattr__` of the module that stands for one of PyTorch's, such as "torch.nn"."""

    def refuse(name: str) -> Any:
        # As a package, it has a missing name of `from ... import` looked for as a module, which gives the same message.
        if name == "__path__":
            return []
        raise MissingNameError(missing(f"{torch_name}.{name}"))

    return refuse


def small_module(name: str, /, **members: Any) -> ModuleType:
    """A module of a few of PyTorch's names, with no file. It can be imported once its parent has made it."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __getattr__=lacking(f"torch.{name.removeprefix('pelton.').removeprefix('torch.')}"))
    return module


def unsupported(feature: str) -> UnsupportedError:
    """For an argument or a mode that would change a result, as in `unsupported("Embedding(sparse=True)")`."""
    return UnsupportedError(f"{feature} is a PyTorch feature that Pelton lacks")
