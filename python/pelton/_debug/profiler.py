"""The profiler, which records what each thread does as spans of time."""

import atexit
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pelton import _core
from pelton._debug import chrome, summary
from pelton._debug.spans import Span
from pelton._io import files
from pelton.errors import DTypeError, InvalidValueError


class _Recorder:
    """The extension has one recording, which all open profiles share."""

    def __init__(self) -> None:
        self.lock, self.open = threading.RLock(), list[Profile]()
        _core.set_profiling(False)

    def share_out(self) -> None:
        with self.lock:
            flat, dropped = _core.take_spans()
            spans = [*map(Span._make, flat)]
            for profile in dict.fromkeys(self.open):
                profile._add(spans, dropped)


class Profile:
    """What all threads and streams do within `with pelton.profile() as p:`. Each `pelton.sync()` ends a step.

    The block waits for queued work at both ends. It can be entered again, and then adds to the profile.
    """

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._dropped = 0
        # The clock and the step at which the profile was first entered.
        self._origin: tuple[int, int] | None = None

    def __enter__(self) -> Self:
        _core.sync(None, False)
        self._start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                _core.sync(None, False)
        finally:
            self._stop()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Records without waiting for queued work, for a block that has finished its work when it ends."""
        self._start()
        try:
            yield
        finally:
            self._stop()

    def _start(self) -> None:
        with _recorder.lock:
            _recorder.share_out()
            self._origin = self._origin or (_core.profile_clock(), _core.step())
            _recorder.open.append(self)
            _core.set_profiling(True)

    def _stop(self) -> None:
        with _recorder.lock:
            _core.set_profiling(_recorder.open not in ([], [self]))
            _recorder.share_out()
            if self in _recorder.open:
                _recorder.open.remove(self)

    def _add(self, spans: list[Span], dropped: int) -> None:
        clock, step = self._origin or (0, 0)
        own = [span for span in spans if span.began >= clock]
        room = _core.MOST_SPANS - len(self._spans)
        self._dropped += dropped + len(own[room:])
        self._spans += (
            span._replace(step=span.step - step, began=span.began - clock, ended=span.ended - clock)
            for span in own[:room]
        )

    def _so_far(self) -> list[Span]:
        _recorder.share_out()
        return sorted(self._spans, key=lambda span: (span.began, -span.ended))

    @property
    def events(self) -> list[dict[str, Any]]:
        """Complete events of the Chrome trace format, by their start. `args` has each one's `step` and `row`."""
        return chrome.events(self._so_far())

    def save(self, path: files.Path) -> None:
        """Writes a trace for Perfetto, with a row for each thread, stream and stage."""
        with files.replacing(files.as_path(path, "save(path)")) as file:
            file.write(json.dumps(chrome.trace(self.events, self._dropped)).encode())

    def table(self, by: str | None = None, *, step: int | None = None, rows: int | None = 20) -> str:
        """Time, share, GFLOP/s and GB/s by "operation", "site", "category" or "step"; by default, each in turn.

        A site is a source line or an ONNX node. Only the costliest `rows` are given, of one `step` or of all.
        """
        if not isinstance(step, int | None):
            raise DTypeError(f"table: step is a number or None, not {step!r}")
        text = summary.tables([span for span in self._so_far() if step in (None, span.step)], by, rows)
        return text + f"\n\nThe profile was full, and lacks {self._dropped:,} later events." * bool(self._dropped)


def profile() -> Profile:
    """A context that records dispatch, waits, kernels, compilation, copies, collectives and pipeline stages."""
    return Profile()


def profile_process(path: str) -> None:
    """What PELTON_PROFILE asks for: a profile from now on, which is saved at exit."""
    whole, process = Profile(), os.getpid()

    def finish() -> None:
        if os.getpid() == process:
            whole._stop()
            whole.save(path.replace("{pid}", str(process)))

    if not os.access(os.path.dirname(path), os.W_OK):
        raise InvalidValueError(f"PELTON_PROFILE: cannot write in the folder of {path!r}")
    whole._start()
    atexit.register(finish)


_recorder = _Recorder()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Recorder.__init__(_recorder))
