"""Spans in the Chrome trace format."""

import os
from typing import Any

from pelton._debug.spans import Span


def events(spans: list[Span]) -> list[dict[str, Any]]:
    rows, process = _rows(spans), os.getpid()

    def event(span: Span) -> dict[str, Any]:
        number, row = rows[span.thread]
        known = {"site": span.site, "note": span.note, "flops": span.flops, "bytes": span.bytes}
        args = {"step": span.step, "row": row} | {key: value for key, value in known.items() if value}
        times = {"ts": span.began / 1e3, "dur": (span.ended - span.began) / 1e3}
        return {
            "name": span.name,
            "cat": span.category,
            "ph": "X",
            **times,
            "pid": process,
            "tid": number,
            "args": args,
        }

    return [*map(event, spans)]


def _rows(spans: list[Span]) -> dict[int, tuple[int, str]]:
    """The number and name of each thread's row. Threads of one name share a row if their lives do not overlap."""
    lives: dict[int, tuple[str, int, int]] = {}
    for span in spans:
        _, began, ended = lives.get(span.thread, ("", span.began, span.ended))
        lives[span.thread] = span.thread_name or f"Python thread {span.thread}", began, max(ended, span.ended)
    rows, free_from = {}, dict[str, dict[int, int]]()
    for thread, (name, began, ended) in lives.items():
        own = free_from.setdefault(name, {})
        number = next((row for row, free in own.items() if free <= began), 1 + sum(map(len, free_from.values())))
        rows[thread], own[number] = (number, name), ended
    return rows


def trace(events: list[dict[str, Any]], dropped: int) -> dict[str, Any]:
    names = {event["tid"]: event["args"]["row"] for event in events}
    written = [
        {"name": "thread_name", "ph": "M", "pid": os.getpid(), "tid": row, "args": {"name": name}}
        for row, name in names.items()
    ]
    for number, event in enumerate(events):
        if event["cat"] == "queue":
            # Queue spans overlap without nesting, which the format allows only of asynchronous events.
            common = {key: event[key] for key in ("cat", "pid", "tid")}
            common |= {"name": f"queue of {event['args']['row']}", "id": number}
            written += [common | {"ph": "b", "ts": event["ts"]}, common | {"ph": "e", "ts": event["ts"] + event["dur"]}]
        else:
            written.append(event)
    return {"traceEvents": written, "displayTimeUnit": "ms", "otherData": {"dropped_events": dropped}}
