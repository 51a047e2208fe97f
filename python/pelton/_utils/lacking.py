"""The error for a name that PyTorch may have, and Pelton does not."""

from collections.abc import Callable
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


def unsupported(feature: str) -> UnsupportedError:
    """For an argument or a mode that would change a result, as in `unsupported("Embedding(sparse=True)")`."""
    return UnsupportedError(f"{feature} is a PyTorch feature that Pelton lacks")
