"""``sweep.watch()``: a thread that keeps one output current until the sweep has ended."""

from __future__ import annotations

import base64
import contextlib
import io
import threading
import time
from pathlib import Path

from ...errors import require
from ...options.pruning import Mode
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import curve_plot
from .overview import Overview
from .screens import Lines, Notebook, is_in_notebook

_SECONDS_BETWEEN_FRAMES = 1.0
# The thread competes with the user's cells for the interpreter, so counting and drawing may each take
# only this share of the time.
_WORKING_SHARE = 0.1

# By sweep: what ends its watch. Running a cell again must not leave a second thread behind.
_stops: dict[Path, threading.Event] = {}


class _Picture:
    """It is drawn without pyplot, whose state belongs to the user's thread."""

    def __init__(self, metric: str, mode: Mode | None) -> None:
        self._new_figure = require("matplotlib.figure", "plot", "watch() of a metric").Figure
        self._metric, self._mode = metric, mode
        self._drawn: object = None
        self._labelled: object = None
        self._labels: list[str] = []
        self._html = ""
        self._next_drawing = 0.0

    def html(self, sweep: SweepSnapshot, *, last: bool) -> str:
        # A task that ends may have failed, and is then no longer among the best.
        content = [
            (owner.reports.version, len(owner.pruned_by_hand), owner.ended_count)
            for owner in sweep.submissions.values()
        ]
        if content != self._drawn and (last or time.monotonic() >= self._next_drawing):
            began = time.thread_time()
            # The tasks of a search get their labels as they start.
            labelled = sweep.rows, [len(owner.choices) for owner in sweep.submissions.values()]
            if labelled != self._labelled:
                self._labelled, self._labels = labelled, curve_plot.labels_of(sweep)
            figure = self._new_figure(figsize=curve_plot.SIZE, layout="constrained")
            curve_plot.draw(figure, sweep, self._metric, self._mode, self._labels)
            figure.savefig(png := io.BytesIO(), format="png", dpi=100)
            source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            self._drawn, self._html = content, f"<img alt='curves' style='max-width:100%' src='{source}'>"
            self._next_drawing = time.monotonic() + (time.thread_time() - began) / _WORKING_SHARE
        return self._html


def watch(tracker: SweepTracker, metric: str | None, mode: Mode | None) -> None:
    screen = Notebook() if is_in_notebook() else Lines()
    picture = _Picture(metric, mode) if metric is not None and isinstance(screen, Notebook) else None
    if picture:
        tracker.require_trust()
    # The first frame is shown here, so that it belongs to the calling cell.
    sweep = tracker.begin_wait(0.0, ())
    mode = mode or (curves.mode_of(sweep, metric) if metric else None)
    goal = curves.Goal(metric, mode) if metric and mode else None
    screen.show(Overview.of(sweep, goal), "watching", last=False)
    stop = threading.Event()
    if earlier := _stops.get(tracker.folder.path):
        earlier.set()
    _stops[tracker.folder.path] = stop

    def show_until_over() -> str:
        """Returns the note for the last frame."""
        while not stop.is_set():
            began = time.thread_time()
            overview = Overview.of(sweep := tracker.refresh_and_feed(0.0, may_skip=True), goal)
            screen.show(overview, "watching", last=False)
            pause = max(_SECONDS_BETWEEN_FRAMES, (time.thread_time() - began) / _WORKING_SHARE)
            if picture and isinstance(screen, Notebook):
                screen.footer = picture.html(sweep, last=not overview.left)
            if not overview.left:
                return ""
            stop.wait(pause)
        return "no longer current: a later watch() has taken over"

    def run() -> None:
        try:
            note = show_until_over()
        except Exception as error:  # Nobody joins this thread, so the output itself must tell.
            note = f"no longer current: {type(error).__name__}: {error}"
        with contextlib.suppress(OSError):
            screen.show(Overview.of(tracker.snapshot, goal), note, last=True)

    threading.Thread(target=run, name="picklesubmit-watch", daemon=True).start()
