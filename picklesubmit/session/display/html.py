"""A sweep as HTML, of a size that does not grow with its tasks."""

from __future__ import annotations

from collections import Counter
from html import escape

from ..state import State
from .metrics_table import Brief, brief
from .overview import COLOURS, Overview

_MOST_CELLS = 240
# A cell that stands for several tasks takes the colour of the first of these among them.
_URGENCY = (State.FAILED, State.CANCELLED, State.RUNNING, State.PENDING, State.DONE)
_CELL = "'text-align:right;padding:1px .7em'"
_SQUARE = "display:inline-block;width:12px;height:12px;border-radius:2px;background:"


def render(overview: Overview, note: str = "") -> str:
    legend = "".join(
        f"<span style='margin-left:1em;white-space:nowrap'><span style='{_SQUARE}{COLOURS[state]};"
        f"vertical-align:-1px'></span> {escape(text)}</span>"
        for state, text in overview.phrases()
    )
    return (
        f"<div style='line-height:1.6'><b>{escape(overview.name)}</b>{legend or ' has no tasks'}"
        f"<span style='margin-left:1em;opacity:.7'>{escape(note)}</span>"
        "<div style='display:flex;flex-wrap:wrap;gap:2px;max-width:840px;margin:4px 0'>"
        f"{''.join(_cells(overview.states))}</div>{_table(brief(overview.sweep, overview.goal))}</div>"
    )


def _table(latest: Brief | None) -> str:
    if latest is None:
        return ""

    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag} style={_CELL}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return (
        f"<table style='margin:4px 0'><thead>{row('th', latest.headings)}</thead>"
        f"<tbody>{''.join(row('td', cells) for cells in latest.rows)}</tbody></table>"
        f"<div style='opacity:.7'>{escape(latest.caption)}</div>"
    )


def _cells(states: list[State]) -> list[str]:
    tasks_per_cell = max(1, -(-len(states) // _MOST_CELLS))
    cells = []
    for first in range(0, len(states), tasks_per_cell):
        counts = Counter(states[first : first + tasks_per_cell])
        shown = next(state for state in _URGENCY if counts[state])
        title = f"task {first}: {shown}"
        if tasks_per_cell > 1:
            title = f"tasks {first}-{first + counts.total() - 1}: " + ", ".join(
                f"{n} {s}" for s, n in counts.items()
            )
        cells.append(f"<i title='{title}' style='{_SQUARE}{COLOURS[shown]}'></i>")
    return cells
