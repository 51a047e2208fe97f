"""Tables and JSON. A model's names may hold anything, so nothing reaches the terminal as it is."""

import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

# A longer cell pushes the rest of its own row aside, and not the whole column.
_WIDEST_COLUMN = 72


def printable(text: str) -> str:
    """With escapes in place of control characters, line breaks and marks that reorder text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "?"
    return f"({', '.join('?' if size is None else str(size) for size in shape)}{',' * (len(shape) == 1)})"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _cell(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return "" if value is None else printable(str(value))


def print_table(title: str, header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are aligned on the right. A table without rows is left out."""
    if not (rows := list(rows)):
        return
    is_numeric = [not any(isinstance(value, str) for value in column) for column in zip(*rows, strict=True)]
    lines = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    print(printable(title))
    for line in lines:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (gap + cell if right else cell + gap for cell, gap, right in zip(line, gaps, is_numeric, strict=True))
        print(f"  {'  '.join(cells)}".rstrip())
    print()


def print_json(report: dict[str, Any]) -> None:
    """JSON has no NaN or infinities, so they are the strings "NaN", "Infinity" and "-Infinity"."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False).replace("\x7f", "\\u007f"))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
