"""The tables of a profile: its spans, totalled by operation, site, category or step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pelton._debug.spans import Span
from pelton._terminal.tables import table
from pelton.errors import InvalidValueError

_WORK = ("kernel", "copy", "collective")
# For each grouping: the table's title, and a function that gives a span's group, or None to leave the span out.
_WAYS: dict[str, tuple[str, Callable[[Span], str | int | None]]] = {
    "operation": ("By operation", lambda span: span.name if span.category in _WORK else None),
    "site": ("By source line or node", lambda span: (span.site or "unknown") if span.category in _WORK else None),
    "category": ("By category, over all threads", lambda span: span.category),
    "step": ("By step", lambda span: span.step if span.category in _WORK else None),
}


@dataclass
class _Sum:
    calls: int = 0
    nanoseconds: int = 0
    flops: int = 0
    bytes: int = 0


def tables(spans: list[Span], by: str | None, most: int | None) -> str:
    if by not in (None, *_WAYS):
        raise InvalidValueError(f"table: by must be one of {[*_WAYS]}, not {by!r}")
    if most is not None and (not isinstance(most, int) or most < 1):
        raise InvalidValueError(f"table: rows must be None or a count from 1, not {most!r}")

    def one(way: str) -> str:
        found = rows(spans, way)
        title = _WAYS[way][0] + f" ({most} of {len(found):,})" * (len(found) > (most or len(found)))
        header = ("calls", "ms", "share, %", "GFLOP/s", "GB/s", way)
        return table(title, header, [[*row.values()] for row in found[:most]])

    return "".join(map(one, [by] if by else _WAYS)).rstrip() or "Nothing was recorded."


def rows(spans: list[Span], by: str) -> list[dict[str, Any]]:
    """One row for each group. Steps are listed in order, and other groups with the slowest first."""
    sums: dict[str | int, _Sum] = {}
    for span, nanoseconds in _own_times(spans):
        if (key := _WAYS[by][1](span)) is not None:
            total = sums.setdefault(key, _Sum())
            total.calls, total.nanoseconds = total.calls + 1, total.nanoseconds + nanoseconds
            total.flops, total.bytes = total.flops + span.flops, total.bytes + span.bytes
    whole = sum(total.nanoseconds for total in sums.values()) or 1

    def rate(amount: int, total: _Sum) -> float | None:
        return float(f"{amount / total.nanoseconds:.3g}") if amount and total.nanoseconds else None

    return [
        {
            "calls": total.calls,
            "ms": round(total.nanoseconds / 1e6, 3),
            "share": round(100 * total.nanoseconds / whole, 1),
            "gflops": rate(total.flops, total),
            "gbps": rate(total.bytes, total),
            by: key,
        }
        for key, total in sorted(sums.items(), key=lambda item: item[0] if by == "step" else -item[1].nanoseconds)
    ]


def _own_times(spans: list[Span]) -> Iterator[tuple[Span, int]]:
    """Each span with its self time, which excludes nested spans. `spans` must be sorted by start."""
    times, open_by_thread = [span.ended - span.began for span in spans], dict[int, list[int]]()
    for at, span in enumerate(spans):
        if span.category != "queue":
            enclosing = open_by_thread.setdefault(span.thread, [])
            while enclosing and spans[enclosing[-1]].ended < span.ended:
                enclosing.pop()
            if enclosing:
                times[enclosing[-1]] -= span.ended - span.began
            enclosing.append(at)
    return zip(spans, times, strict=True)
