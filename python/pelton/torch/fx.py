"""What models call to prepare for `torch.fx`, which itself is missing."""

from typing import TYPE_CHECKING, Any

from pelton._utils.lacking import lacking


def wrap(fn_or_name: Any) -> Any:
    """Its argument."""
    return fn_or_name


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.fx")
