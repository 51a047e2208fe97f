from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of one thread's time, in nanoseconds. A thread's spans nest, except those of category "queue"."""

    category: str
    name: str
    site: str | None
    note: str
    flops: int
    bytes: int
    thread: int
    thread_name: str | None
    step: int
    began: int
    ended: int
