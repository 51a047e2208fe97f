"""Tables as text. Every cell is escaped, since the names in a model file may hold control characters."""

import unicodedata
from collections.abc import Iterable, Sequence

# A longer cell pushes the rest of its own row aside, and not the whole column.
_WIDEST_COLUMN = 72


def printable(text: str) -> str:
    """With escapes in place of control characters, line breaks and marks that reorder text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _cell(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return "" if value is None else printable(str(value))


def table(title: str, header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> str:
    """Columns of numbers are aligned on the right. A table without rows is left out."""
    if not (rows := list(rows)):
        return ""
    is_numeric = [not any(isinstance(value, str) for value in column) for column in zip(*rows, strict=True)]
    lines = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    text = [printable(title)]
    for line in lines:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (gap + cell if right else cell + gap for cell, gap, right in zip(line, gaps, is_numeric, strict=True))
        text.append(f"  {'  '.join(cells)}".rstrip())
    return "\n".join([*text, "", ""])
