"""Names for annotations."""

from typing import TYPE_CHECKING, TypeAlias

from pelton import _core
from pelton._utils.lacking import lacking

Number: TypeAlias = int | float | bool
Device: TypeAlias = _core.Device | str | int | None

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.types")
