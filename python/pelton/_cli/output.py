"""Tables and JSON on the standard output."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from pelton._terminal.tables import table


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "?"
    return f"({', '.join('?' if size is None else str(size) for size in shape)}{',' * (len(shape) == 1)})"


def print_table(title: str, header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    print(table(title, header, rows), end="")


def print_json(report: dict[str, Any]) -> None:
    """JSON has no NaN or infinities, so they are the strings "NaN", "Infinity" and "-Infinity"."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False).replace("\x7f", "\\u007f"))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
