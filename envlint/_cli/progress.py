"""A progress line on the terminal, shown once a run has taken two seconds."""

import sys
import time
from typing import Any
lazy import signal

from envlint._cli.terminal import OutputStream
from envlint._facade import ProgressListener

_DELAY_SECONDS = 2.0
_REDRAW_INTERVAL_SECONDS = 0.2


class ProgressLine(ProgressListener):
    def __init__(self, stream: OutputStream, *, is_requested: bool) -> None:
        self._stream = stream
        self._is_enabled = is_requested and stream.is_interactive
        self._start_time = time.monotonic()
        self._next_draw_time = self._start_time + _DELAY_SECONDS
        self._phase, self._completed_count, self._total_count = "Looking for tests", 0, 0
        self._is_drawn = False
        self._previous_handler: Any = None

    def __enter__(self) -> ProgressLine:
        # A timer signal redraws the line during a slow file. A thread would make forking unsafe.
        if self._is_enabled and sys.platform != "win32":
            self._previous_handler = signal.signal(signal.SIGALRM, lambda *_: self._draw())
            signal.setitimer(signal.ITIMER_REAL, _DELAY_SECONDS, _REDRAW_INTERVAL_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_enabled and sys.platform != "win32":
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._previous_handler)
        if self._is_drawn:
            self._stream.write("\r\x1b[K")

    def begin_phase(self, phase: str, total_count: int) -> None:
        self._phase, self._completed_count, self._total_count = phase, 0, total_count

    def advance(self, count: int = 1) -> None:
        self._completed_count += count
        if self._is_enabled and sys.platform == "win32":
            self._draw()

    def _draw(self) -> None:
        now = time.monotonic()
        if now < self._next_draw_time:
            return
        self._next_draw_time = float("inf")  # prevents reentry from the timer signal
        self._is_drawn = True
        counter = f" {self._completed_count}/{self._total_count} files" if self._total_count else ""
        self._stream.write(f"\r{self._phase}{counter} ({now - self._start_time:.0f} s)\x1b[K")
        self._next_draw_time = now + _REDRAW_INTERVAL_SECONDS / 2
