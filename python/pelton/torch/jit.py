"""TorchScript's marks and questions. Scripting keeps a function's meaning, so here it leaves the function as it is."""

from typing import TYPE_CHECKING, Any
from typing import Final as Final

from pelton._utils.lacking import lacking


def _unchanged(function: Any = None, **options: Any) -> Any:
    return function if callable(function) else _unchanged


def is_scripting() -> bool:
    """False: nothing is scripted."""
    return False


def annotate(the_type: Any, the_value: Any) -> Any:
    """The value."""
    return the_value


script = script_if_tracing = export = ignore = unused = interface = _overload = _overload_method = _unchanged
is_tracing = is_scripting

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.jit")
