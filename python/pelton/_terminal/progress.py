"""Showing how far a long job has come."""

import math
import shutil
import sys
import time
from typing import Self

_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1
_PLAIN_LINES = 5


class Progress:
    """A bar that is redrawn in place on a terminal, and a few plain lines anywhere else."""

    def __init__(self) -> None:
        self._on_terminal = sys.stdout.isatty()
        self._drawn_at = -math.inf
        self._lines = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._on_terminal:
            print()

    def show(self, done: float, status: str) -> None:
        """`done` goes from 0 to 1."""
        if not self._on_terminal:
            if (due := int(done * _PLAIN_LINES)) > self._lines:
                self._lines = due
                print(f"{done:4.0%}  {status}", flush=True)
        elif done == 1 or time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            # A line that wrapped could not be drawn over.
            columns = max(shutil.get_terminal_size().columns - 1, 1)
            bar = ("#" * round(done * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            print("\r" + f"{done:4.0%} [{bar}] {status}".ljust(columns)[:columns], end="", flush=True)
