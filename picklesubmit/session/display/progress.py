"""Progress during a wait: live in Jupyter and in a terminal, and as sparse lines anywhere else."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any, Protocol

from ..state import State
from ..tracking.snapshots import SweepSnapshot
from . import html
from .overview import COLOURS, Overview, rough_duration

_SECONDS_BETWEEN_FRAMES = 0.25
# Counting the tasks may take this share of the wait.
_COUNTING_SHARE = 0.05
_FIRST_LINE_AFTER, _LONGEST_GAP_BETWEEN_LINES = 5.0, 600.0
_BAR_WIDTH = 24


class Screen(Protocol):
    def show(self, overview: Overview, note: str, *, last: bool) -> None: ...


class Progress:
    """Shows nothing unless there is something to wait for."""

    def __init__(self) -> None:
        self._screen: Screen | None = None
        self._started = time.monotonic()
        self._next_frame = 0.0
        self._left_at_first = 0
        # When the first task was seen to run: time in the queue says nothing of the pace.
        self._busy_since: float | None = None

    def tick(self, sweep: SweepSnapshot) -> None:
        now = time.monotonic()
        if now < self._next_frame:
            return
        overview = Overview.of(sweep)
        self._next_frame = now + max(_SECONDS_BETWEEN_FRAMES, (time.monotonic() - now) / _COUNTING_SHARE)
        if self._screen is None:
            self._screen, self._left_at_first = _choose_screen(), overview.left
        self._screen.show(overview, self._estimate(overview, now), last=False)

    def close(self, sweep: SweepSnapshot) -> None:
        if self._screen:
            waited = rough_duration(time.monotonic() - self._started)
            self._screen.show(Overview.of(sweep), f"waited {waited}", last=True)

    def _estimate(self, overview: Overview, now: float) -> str:
        ended = self._left_at_first - overview.left
        if self._busy_since is None and (ended > 0 or overview.counts[State.RUNNING]):
            self._busy_since = now
        if ended <= 0 or self._busy_since is None or now == self._busy_since:
            return ""
        return f"about {rough_duration((now - self._busy_since) / ended * overview.left)} left"


def _choose_screen() -> Screen:
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if threading.current_thread() is not threading.main_thread():
        return _Lines()
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else _Lines()


class _Lines:
    def __init__(self) -> None:
        self._gap = _FIRST_LINE_AFTER
        self._next_line = time.monotonic() + self._gap

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        if last or time.monotonic() >= self._next_line:
            self._gap = min(2 * self._gap, _LONGEST_GAP_BETWEEN_LINES)
            self._next_line = time.monotonic() + self._gap
            print(overview.line() + (f"; {note}" if note else ""), file=sys.stderr, flush=True)


class _Notebook:
    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        bundle = {"text/html": html.render(overview, note), "text/plain": f"{overview.line()} {note}".strip()}
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle


class _Terminal:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # Prints are moved above the bar, unless they are bound for a file.
        self._live = Live(
            console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )
        self._live.start()

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        from rich.text import Text

        text = Text.assemble((overview.name, "bold"), " ")  # Text reads no markup.
        drawn = counted = 0
        for state, colour in COLOURS.items():
            if count := overview.counts[state]:
                counted += count
                width = max(1, round(_BAR_WIDTH * counted / overview.counts.total()) - drawn)
                drawn += width
                text.append(("─" if state is State.PENDING else "━") * width, colour)
        for state, phrase in overview.phrases():
            text.append(f"  {phrase}", COLOURS[state])
        self._live.update(text.append(f"  {note}", "dim"), refresh=True)
        if last:
            self._live.stop()
