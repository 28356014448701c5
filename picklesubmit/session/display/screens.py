"""Where a sweep's progress is shown: live in Jupyter and in a terminal, and as sparse lines anywhere else."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any, Protocol

from ..state import State
from . import html
from .metrics_table import best_so_far
from .overview import COLOURS, Overview

_FIRST_LINE_AFTER, _LONGEST_GAP_BETWEEN_LINES = 5.0, 600.0
_BAR_WIDTH = 24


class Screen(Protocol):
    def show(self, overview: Overview, note: str, *, last: bool) -> None: ...


def choose() -> Screen:
    if is_in_notebook():
        return Notebook()
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return Terminal() if is_terminal and threading.current_thread() is threading.main_thread() else Lines()


def is_in_notebook() -> bool:
    return hasattr(_shell(), "kernel") and threading.current_thread() is threading.main_thread()


def _shell() -> Any:
    return (ipython := sys.modules.get("IPython")) and ipython.get_ipython()


class Lines:
    def __init__(self) -> None:
        self._gap = _FIRST_LINE_AFTER
        self._next_line = time.monotonic() + self._gap

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        if last or time.monotonic() >= self._next_line:
            self._gap = min(2 * self._gap, _LONGEST_GAP_BETWEEN_LINES)
            self._next_line = time.monotonic() + self._gap
            parts = overview.line(), note, best_so_far(overview.sweep, overview.goal)
            print("; ".join(filter(None, parts)), file=sys.stderr, flush=True)


class Notebook:
    """One output of the cell in which it is first shown. It can be updated after that cell has ended."""

    def __init__(self) -> None:
        # More HTML, to go below the sweep's own.
        self.footer = ""
        self._cell = _shell().execution_count
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    @property
    def is_of_this_cell(self) -> bool:
        return bool(_shell().execution_count == self._cell)

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        bundle = {
            "text/html": html.render(overview, note) + self.footer,
            "text/plain": f"{overview.line()} {note}".strip(),
        }
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle


class Terminal:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # Prints are moved above the bar, unless they are bound for a file.
        # The terminal wraps them, so that a long command or path can be copied whole.
        self._live = Live(
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._live.start()

    def show(self, overview: Overview, note: str, *, last: bool) -> None:
        from rich.text import Text

        text = Text.assemble(
            (overview.name, "bold"), " ", no_wrap=False, overflow="fold"
        )  # It reads no markup.
        drawn = counted = 0
        for state, colour in COLOURS.items():
            if count := overview.counts[state]:
                counted += count
                width = max(1, round(_BAR_WIDTH * counted / overview.counts.total()) - drawn)
                drawn += width
                text.append(("─" if state is State.PENDING else "━") * width, colour)
        for state, phrase in overview.phrases():
            text.append(f"  {phrase}", COLOURS[state])
        text.append(f"  {note}", "dim")
        if best := best_so_far(overview.sweep, overview.goal):
            text.append(f"\n{best}")
        self._live.update(text, refresh=True)
        if last:
            self._live.stop()
